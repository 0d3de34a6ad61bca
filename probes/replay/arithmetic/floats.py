"""Floating-point instructions: those that round, those that only pick a value or set its sign, and approximate ones.

f32 and narrower floats are worked out in a type that is wide enough to round from. The ISA only bounds the error of an
approximate instruction, and here each gives the true value, rounded to nearest.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.arithmetic import doubles
from bitwatch.probes.replay.arithmetic.doubles import QUIET, with_payloads
from bitwatch.probes.replay.arithmetic.formats import (
    BFLOAT,
    DOUBLE,
    FORMATS,
    HALF,
    MODES,
    SINGLE,
    FloatFormat,
    any_nan,
    canonical,
    claim_ftz,
    flushing,
    flushing_operands,
    flushing_rounded,
    is_nan,
    narrow,
    rectify,
    saturate,
    sign_zero_sums,
    sum_to_odd,
    widen,
)
from bitwatch.probes.replay.arithmetic.formula import (
    Compute,
    Formula,
    FormulaMaker,
    at,
    on_parts,
    select,
    signed,
    then,
    unsigned,
)
from bitwatch.probes.replay.ptx.types import F32, TYPES, Modifiers, PtxType

_LEAST_NORMAL = 2.0**-126
_HALFWAY = 1 << 28
"""What float64 has beyond float32's last place, for a value midway between two of those."""

HALF_TYPES = ("f16", "f16x2", "bf16", "bf16x2")
FLOAT_TYPES = ("f32", "f64", "f32x2", *HALF_TYPES)

_SIGNED_TYPES = ("f32", "f64", *HALF_TYPES)

_UPPER_WORD = 0xFFFFFFFF << 32


def _wide_add(a: Array, b: Array, mode: str) -> Array:
    return sign_zero_sums(sum_to_odd(a, b), a, b, mode)


def _wide_sub(a: Array, b: Array, mode: str) -> Array:
    return _wide_add(a, -b, mode)


def _wide_fma(a: Array, b: Array, c: Array, mode: str) -> Array:
    return _wide_add(a * b, c, mode)


def _nearest_fma(a: Array, b: Array, c: Array) -> Array:
    """fma.rn.f32. Rounding first to float64 does harm only where it lands midway between two float32 values."""
    product = a.astype(np.float64) * b.astype(np.float64)
    addend = c.astype(np.float64)
    total = product + addend
    result: Array = total.astype(np.float32)
    suspect = (unsigned(total).astype(np.uint32) & 2 * _HALFWAY - 1) == _HALFWAY
    sizes = np.abs(result)
    ordinary = sizes.item(sizes.argmin()) > _LEAST_NORMAL  # argmin finds a NaN too
    if not ordinary:
        suspect |= (sizes <= _LEAST_NORMAL) & (sizes > 0)
    lanes = suspect.nonzero()[0]
    if lanes.size:
        product, addend, total = at(lanes, product, addend, total)
        if ((total - product != addend) | (total - addend != product)).any():
            result[lanes] = sum_to_odd(product, addend)
    return result if ordinary else canonical(result)


def format_of(kind: PtxType) -> FloatFormat:
    return FORMATS[kind.name.removesuffix("x2")]


def _on_elements(compute: Compute, kind: PtxType) -> Compute:
    return on_parts(compute, TYPES[kind.name.removesuffix("x2")].dtype) if kind.kind == "packed" else compute


@dataclass(frozen=True)
class _Operation:
    operands: int
    types: tuple[str, ...]
    nearest: Compute | None
    """numpy's own, which rounds to nearest."""
    double: Compute
    """Takes f64 operands and the mode."""
    wide: Compute | None = None
    """Takes narrower operands as float64, and the mode. Without it, `nearest` in float64 is close enough to round."""
    mode_is_optional: bool = False
    saturates: bool = True

    def __call__(self, modifiers: Modifiers, _: int) -> Formula:
        kind = modifiers.type(*self.types)
        layout = format_of(kind)
        # ptxas takes every mode for a bf16 FMA, though the ISA lists only one.
        modes = ("rn",) if layout is HALF or (layout is BFLOAT and self.operands < 3) else MODES
        mode = (modifiers.optional(*modes) or "rn") if self.mode_is_optional else modifiers.required(*modes)
        arguments = (kind,) * self.operands
        if kind is F32 and self.wide and (mixed := modifiers.optional("f16", "bf16")):
            arguments = (*(TYPES[mixed],) * (self.operands - 1), F32)
            compute = _narrowed(self._unrounded([format_of(each) for each in arguments], mode), layout, mode)
        else:
            unrounded = self._unrounded([layout] * self.operands, mode)
            compute = self._direct(layout, mode) or _narrowed(unrounded, layout, mode)
            if claim_ftz(modifiers, layout):
                compute = flushing_operands(flushing_rounded(compute, unrounded, layout, mode), layout)
        if layout is DOUBLE and self.nearest is np.reciprocal:
            modifiers.flag("ftz")  # ptxas emits the same code with it and without
        if self.saturates and kind.name in ("f32", "f16", "f16x2") and modifiers.flag("sat"):
            compute = then(compute, partial(saturate, layout=layout))
        elif self.operands == 3 and kind.name in HALF_TYPES and modifiers.flag("relu"):
            compute = then(compute, partial(rectify, layout=layout))
        return Formula(_on_elements(compute, kind), (kind,), arguments)

    def _direct(self, layout: FloatFormat, mode: str) -> Compute | None:
        """A way that needs no detour through `wide`."""
        nearest = self.nearest if mode == "rn" else None
        if layout is DOUBLE:
            return doubles.with_payloads(nearest or partial(self.double, mode=mode))
        if layout is SINGLE and mode == "rn":
            return then(nearest, canonical) if nearest else _nearest_fma
        if nearest:
            # With more than twice the precision, rounding a second time changes nothing.
            return lambda *operands: narrow(nearest(*(widen(each, layout, np.float32) for each in operands)), layout)
        return None

    def _unrounded(self, sources: list[FloatFormat], mode: str) -> Compute:
        operation = partial(self.wide, mode=mode) if self.wide else self.nearest
        assert operation
        return lambda *operands: operation(*map(widen, operands, sources))


def _narrowed(unrounded: Compute, layout: FloatFormat, mode: str) -> Compute:
    return then(unrounded, partial(narrow, layout=layout, mode=mode))


def _change_sign(modifiers: Modifiers, _: int, *, clear: bool) -> Formula:
    kind = modifiers.type(*_SIGNED_TYPES)
    layout = format_of(kind)

    def change(a: Array) -> Array:
        bits = unsigned(a)
        result: Array = bits & layout.nan if clear else bits ^ layout.sign
        if any_nan(a, layout):
            # The GPU adds zero, so a NaN comes out as it does from any sum.
            lanes = is_nan(a, layout)
            result[lanes] = bits[lanes] | QUIET if layout is DOUBLE else layout.nan
        return result

    compute = flushing_operands(change, layout) if claim_ftz(modifiers, layout) else change
    return Formula(_on_elements(compute, kind), (kind,), (kind,))


def _copysign(modifiers: Modifiers, _: int) -> Formula:
    kind = modifiers.type("f32", "f64")
    layout = format_of(kind)
    return Formula(lambda a, b: unsigned(a) & layout.sign | unsigned(b) & layout.nan, (kind,), (kind, kind))


def _extreme_of_two(pick: Compute, layout: FloatFormat, nan_wins: bool) -> Compute:
    def extreme(a: Array, b: Array) -> Array:
        # As signed integers, floats keep their order, with -0 below +0, unless both are negative.
        x, y = signed(a), signed(b)
        result = unsigned(pick(x, y) ^ (x ^ y) & (x & y) >> 8 * x.itemsize - 1)
        if any_nan(a, layout) or any_nan(b, layout):
            a_nan, b_nan = is_nan(a, layout), is_nan(b, layout)
            nan = unsigned(b) | QUIET if layout is DOUBLE else np.full(1, layout.nan, result.dtype)
            result = select(a_nan, b, select(b_nan, a, result))
            result = select(a_nan | b_nan if nan_wins else a_nan & b_nan, nan, result)
        return result.view(a.dtype)

    return extreme


def _of_three(of_two: Compute) -> Compute:
    return lambda a, b, c: of_two(of_two(a, b), c)


def _on_magnitudes(compute: Compute, layout: FloatFormat) -> Compute:
    return lambda *operands: compute(*(unsigned(each) & layout.nan for each in operands))


def _with_xor_of_signs(compute: Compute, layout: FloatFormat) -> Compute:
    def resigned(a: Array, b: Array) -> Array:
        result: Array = compute(a, b)
        return select(is_nan(result, layout), result, result | (unsigned(a) ^ unsigned(b)) & layout.sign)

    return resigned


def _extreme(pick: Compute, modifiers: Modifiers, sources: int) -> Formula:
    kind = modifiers.type(*_SIGNED_TYPES)
    layout = format_of(kind)
    compute = _extreme_of_two(pick, layout, layout is not DOUBLE and modifiers.flag("NaN"))
    count = 3 if kind is F32 and sources == 3 else 2
    if count == 3:
        compute = _of_three(compute)
        if modifiers.flag("abs"):
            compute = _on_magnitudes(compute, layout)
    elif layout is not DOUBLE and modifiers.flag("xorsign"):
        modifiers.required("abs")
        compute = _with_xor_of_signs(_on_magnitudes(compute, layout), layout)
    if claim_ftz(modifiers, layout):
        compute = flushing_operands(compute, layout)
    return Formula(_on_elements(compute, kind), (kind,), (kind,) * count)


def _rsqrt(values: Array) -> Array:
    result: Array = 1 / np.sqrt(values)
    return result


def _in_upper_word(function: Compute) -> Compute:
    """The gross f64 forms read and write only the upper 32 bits."""

    def gross(a: Array) -> Array:
        result = function((unsigned(a) & _UPPER_WORD).view(np.float64))
        bits: Array = unsigned(result) + (1 << 31) & _UPPER_WORD
        bits[np.isnan(result) | np.isnan(a)] = DOUBLE.nan & _UPPER_WORD
        return bits

    return gross


def _function(function: Compute, types: tuple[str, ...], modifiers: Modifiers, _: int) -> Formula:
    modifiers.required("approx")
    kind = modifiers.type(*types)
    layout = format_of(kind)
    if (layout is BFLOAT and function is np.exp2) or (layout is DOUBLE and function is np.reciprocal):
        ftz = bool(modifiers.required("ftz"))
    else:
        ftz = layout in (SINGLE, DOUBLE) and function is not np.tanh and modifiers.flag("ftz")

    def rounded(a: Array) -> Array:
        return narrow(function(widen(a, layout)), layout)

    compute: Compute = rounded
    if layout is DOUBLE:
        compute = _in_upper_word(function) if ftz else with_payloads(function)
    return Formula(
        _on_elements(flushing(compute, layout) if ftz else compute, kind), (kind,), (kind,), approximate=True
    )


def _fast_quotient(a: Array, b: Array) -> Array:
    """It multiplies by a reciprocal, which is flushed to zero for the largest divisors."""
    return _quotient(a, np.where(np.abs(b) > 2.0**126, b * np.float32(np.inf), b))


def _quotient(a: Array, b: Array) -> Array:
    return canonical(a / b)


def _div(modifiers: Modifiers, _: int) -> Formula:
    compute: Compute = _fast_quotient if modifiers.required("approx", "full") == "approx" else _quotient
    modifiers.required("f32")
    return Formula(
        flushing(compute, SINGLE) if modifiers.flag("ftz") else compute, (F32,), (F32, F32), approximate=True
    )


APPROXIMATE_MAKERS: dict[str, FormulaMaker] = {
    "sin": partial(_function, np.sin, ("f32",)),
    "cos": partial(_function, np.cos, ("f32",)),
    "lg2": partial(_function, np.log2, ("f32",)),
    "ex2": partial(_function, np.exp2, ("f32", *HALF_TYPES)),
    "tanh": partial(_function, np.tanh, ("f32", *HALF_TYPES)),
    "sqrt": partial(_function, np.sqrt, ("f32",)),
    "rsqrt": partial(_function, _rsqrt, ("f32", "f64")),
    "rcp": partial(_function, np.reciprocal, ("f32", "f64")),
    "div": _div,
}


MAKERS: dict[str, FormulaMaker] = {
    "add": _Operation(2, FLOAT_TYPES, np.add, doubles.add, _wide_add, mode_is_optional=True),
    "sub": _Operation(2, FLOAT_TYPES, np.subtract, doubles.sub, _wide_sub, mode_is_optional=True),
    "mul": _Operation(2, FLOAT_TYPES, np.multiply, doubles.mul, mode_is_optional=True),
    "fma": _Operation(3, FLOAT_TYPES, None, doubles.fma, _wide_fma),
    "mad": _Operation(3, ("f32", "f64"), None, doubles.fma, _wide_fma),
    "div": _Operation(2, ("f32", "f64"), np.divide, doubles.div, saturates=False),
    "rcp": _Operation(1, ("f32", "f64"), np.reciprocal, doubles.rcp, saturates=False),
    "sqrt": _Operation(1, ("f32", "f64"), np.sqrt, doubles.sqrt, saturates=False),
    "abs": partial(_change_sign, clear=True),
    "neg": partial(_change_sign, clear=False),
    "copysign": _copysign,
    "min": partial(_extreme, np.minimum),
    "max": partial(_extreme, np.maximum),
}
