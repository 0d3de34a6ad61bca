"""Floating-point formats: their layouts, rounding between them in every mode, and the .ftz modifier."""

from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, Literal

import numpy as np

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.arithmetic.formula import UNSIGNED, Compute, at, has_nan, signed, then, unsigned
from bitwatch.probes.replay.ptx.types import Modifiers

MODES = ("rn", "rz", "rm", "rp")


@dataclass(frozen=True)
class FloatFormat:
    name: str
    exponent_bits: int
    fraction_bits: int
    specials: Literal["ieee", "nan", "none"] = "ieee"
    """What the top exponent holds besides numbers: infinities and NaNs, one NaN of each sign, or nothing."""
    padding: int = 0
    """Unused bits below the fraction. The codes below leave them out."""

    @cached_property
    def storage(self) -> np.dtype[Any]:
        return UNSIGNED[(self.exponent_bits + self.fraction_bits + self.padding + 8) // 8]

    @cached_property
    def bias(self) -> int:
        return (1 << self.exponent_bits - 1) - 1

    @cached_property
    def sign(self) -> int:
        return 1 << self.exponent_bits + self.fraction_bits

    @cached_property
    def nan(self) -> int:
        """The canonical NaN, which is also the mask of the magnitude."""
        return self.sign - 1

    @cached_property
    def infinity(self) -> int:
        """Also the mask of the exponent."""
        return self.sign - (1 << self.fraction_bits)

    @cached_property
    def largest(self) -> int:
        return {"ieee": self.infinity - 1, "nan": self.nan - 1, "none": self.nan}[self.specials]

    @cached_property
    def one(self) -> int:
        return self.bias << self.fraction_bits


FORMATS = {
    each.name: each
    for each in (
        FloatFormat("f64", 11, 52),
        FloatFormat("f32", 8, 23),
        FloatFormat("tf32", 8, 10, padding=13),
        FloatFormat("f16", 5, 10),
        FloatFormat("bf16", 8, 7),
        FloatFormat("e5m2", 5, 2),
        FloatFormat("e4m3", 4, 3, "nan"),
        FloatFormat("e3m2", 3, 2, "none"),
        FloatFormat("e2m3", 2, 3, "none"),
        FloatFormat("e2m1", 2, 1, "none"),
    )
}
DOUBLE, SINGLE, HALF, BFLOAT = (FORMATS[name] for name in ("f64", "f32", "f16", "bf16"))


def is_nan(values: Array, layout: FloatFormat) -> Array:
    found: Array = (unsigned(values) & layout.nan) > layout.infinity
    return found


def any_nan(values: Array, layout: FloatFormat) -> bool:
    return has_nan(values) if values.dtype.kind == "f" else bool(is_nan(values, layout).any())


def canonical(result: Array) -> Array:
    """Give a new array of float32 the GPU's only NaN, in place."""
    if has_nan(result):
        unsigned(result)[np.isnan(result)] = SINGLE.nan
    return result


def flush(values: Array, layout: FloatFormat) -> Array:
    """`.ftz`: subnormals become zeros of the same sign."""
    bits = unsigned(values)
    flushed: Array = bits * ((bits & layout.infinity) != 0)
    flushed |= bits & layout.sign
    return flushed.view(values.dtype)


def saturate(values: Array, layout: FloatFormat) -> Array:
    """`.sat`: the range is +0 to 1, and NaN becomes +0."""
    bits = unsigned(values)
    limited: Array = np.minimum(bits, layout.one) * (bits <= layout.infinity)
    return limited.view(values.dtype)


def rectify(values: Array, layout: FloatFormat) -> Array:
    """`.relu`, for results whose NaNs are canonical already."""
    kept: Array = signed(values) * (unsigned(values) < layout.sign << layout.padding)
    return kept.view(values.dtype)


def widen(values: Array, layout: FloatFormat, to: type[np.floating[Any]] = np.float64) -> Array:
    """The exact values of a format's bits, in an array of any shape. All but f64 also fit in float32."""
    if layout is DOUBLE:
        return values.view(np.float64)
    bits = unsigned(values)
    if layout.exponent_bits < SINGLE.exponent_bits:
        return _values(layout.name, np.dtype(to)).take(bits)
    if layout is BFLOAT:
        bits = bits.astype(np.uint32) << 16
    elif layout.padding:
        bits = bits >> layout.padding << layout.padding
    return bits.view(np.float32).astype(to, copy=False)


@cache
def _values(name: str, dtype: np.dtype[Any]) -> Array:
    layout = FORMATS[name]
    codes = np.arange(1 << 8 * layout.storage.itemsize, dtype=np.int32)
    magnitudes = codes & layout.nan
    steps = np.maximum(magnitudes >> layout.fraction_bits, 1) - 1
    significands = (magnitudes - (steps << layout.fraction_bits)).astype(dtype)
    values: Array = np.ldexp(significands, steps + 1 - layout.bias - layout.fraction_bits)
    values[magnitudes > layout.largest] = np.nan
    if layout.specials == "ieee":
        values[magnitudes == layout.infinity] = np.inf
    return np.where(codes & layout.sign, -values, values)


def narrow(values: Array, layout: FloatFormat, mode: str = "rn", *, finite: bool = False) -> Array:
    """The bits of float32 or float64 values, of any shape, rounded once to a narrower format. NaNs become canonical.

    `mode` is one of `MODES` or "rna". With `finite`, or in a format without infinities, overflow gives the largest
    number. Call it with floating-point warnings off.
    """
    if mode == "rn" and not finite and layout is SINGLE:
        return unsigned(canonical(values.astype(np.float32)))
    if values.itemsize == 4 and layout.exponent_bits == SINGLE.exponent_bits:
        if mode == "rn" and not finite and layout is BFLOAT:
            return _nearest_bfloat(values)
        values = values.astype(np.float64)
    source = DOUBLE if values.itemsize == 8 else SINGLE
    codes = _magnitude_codes(values, source, layout, mode)
    overflow = layout.largest if finite or layout.specials != "ieee" else layout.infinity
    bits: Array = np.minimum(codes, overflow, out=codes).astype(layout.storage)
    if mode not in ("rn", "rna") and overflow == layout.infinity:
        bits -= (bits == overflow) & np.isfinite(values) & ~_outward(values, mode)
    bits |= np.signbit(values) * layout.storage.type(layout.sign)
    if has_nan(values):
        bits[np.isnan(values)] = layout.nan
    return bits << layout.padding if layout.padding else bits


def _nearest_bfloat(values: Array) -> Array:
    bits = unsigned(values)
    rounded: Array = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    if has_nan(values):
        rounded[np.isnan(values)] = BFLOAT.nan
    return rounded


def _magnitude_codes(values: Array, source: FloatFormat, layout: FloatFormat, mode: str) -> Array:
    """Adding a power of two whose last place is the target's makes the processor round, subnormals included."""
    dropped = source.fraction_bits - layout.fraction_bits
    least_normal = source.bias + 1 - layout.bias << source.fraction_bits
    beyond_range = source.bias + 2 + layout.bias << source.fraction_bits
    bits = signed(values) & source.nan
    magnitudes = np.minimum(bits, beyond_range, out=bits).view(values.dtype)
    binades = bits & source.infinity
    np.maximum(binades, least_normal, out=binades)
    offsets = (binades + (dropped << source.fraction_bits)).view(values.dtype)
    sums = magnitudes + offsets
    binades -= least_normal
    binades >>= dropped
    codes: Array = signed(sums) - signed(offsets)
    codes += binades
    if mode == "rna":
        codes += magnitudes - (sums - offsets) == offsets * 2.0 ** -(source.fraction_bits + 1)
    elif mode != "rn":
        nearest, outward = sums - offsets, _outward(values, mode)
        codes += (nearest < magnitudes) & outward
        codes -= (nearest > magnitudes) & ~outward
    return codes


def _outward(values: Array, mode: str) -> Array:
    """Where a directed mode rounds away from zero."""
    if mode == "rz":
        return np.zeros(values.shape, bool)
    negative: Array = np.signbit(values)
    return negative if mode == "rm" else ~negative


def redirect(nearest: Array, error: Array, mode: str) -> Array:
    """Round float64 in a directed mode, given the nearest value and the sign of what the true one has beyond it."""
    if mode == "rn":
        return nearest
    inexact, inward_error = np.abs(error) > 0, np.signbit(error) != np.signbit(nearest)
    outward = _outward(nearest, mode)
    bits: Array = signed(nearest) + (inexact & outward & ~inward_error) - (inexact & ~outward & inward_error)
    return bits.view(np.float64)


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """A rounded sum and its exact error, which is NaN where the sum is not finite."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def sum_to_odd(a: Array, b: Array) -> Array:
    """A float64 sum whose last bit is set if it is inexact, so that rounding it again is as good as rounding once."""
    total, error = two_sum(a, b)
    inexact = np.abs(error) > 0
    if inexact.any():
        bits = signed(total)
        bits -= inexact & (np.signbit(error) != np.signbit(total))
        bits |= inexact
    return total


def sign_zero_sums(total: Array, a: Array, b: Array, mode: str) -> Array:
    """Rounding down, terms that cancel give -0."""
    if mode != "rm":
        return total
    return np.where((total == 0) & (np.signbit(a) != np.signbit(b)) & (a == -b), -0.0, total)


def claim_ftz(modifiers: Modifiers, layout: FloatFormat) -> bool:
    return (layout is SINGLE or layout is HALF) and modifiers.flag("ftz")


def flushing_operands(compute: Compute, layout: FloatFormat) -> Compute:
    return lambda *operands: compute(*(flush(each, layout) for each in operands))


def flushing(compute: Compute, layout: FloatFormat) -> Compute:
    return then(flushing_operands(compute, layout), partial(flush, layout=layout))


def flushing_rounded(compute: Compute, unrounded: Compute, layout: FloatFormat, mode: str) -> Compute:
    """Flush results that are subnormal when rounded to full precision, which is the threshold that ptxas uses.

    Some of them reach the least normal number when rounded as subnormals. Doubling the float64 value that `unrounded`
    gives tells which.
    """
    least_normal = 1 << layout.fraction_bits

    def flushed(*operands: Array) -> Array:
        result: Array = compute(*operands)
        bits = unsigned(result)
        magnitudes = bits & layout.nan
        if (magnitudes - 1).min() >= least_normal:
            return result
        lanes = (magnitudes == least_normal).nonzero()[0]
        if lanes.size:
            doubled = narrow(2 * unrounded(*at(lanes, *operands)), layout, mode)
            bits[lanes] -= doubled & layout.nan < 2 * least_normal
        return flush(result, layout)

    return flushed
