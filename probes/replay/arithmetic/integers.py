"""Integer arithmetic, also with a carry.

The GPU subtracts by adding the complement, so after a subtraction its flag means "no borrow". The ISA speaks of a
borrow, which comes to the same unless a chain mixes additions with subtractions.
"""

from functools import partial

import numpy as np

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.arithmetic.formula import (
    Compute,
    Formula,
    FormulaMaker,
    clamp,
    on_parts,
    select,
    split,
    then,
    unsigned,
)
from bitwatch.probes.replay.ptx.types import B32, S32, TYPES, U32, Modifiers, PtxType

INTEGER_TYPES = ("u16", "u32", "u64", "s16", "s32", "s64")
_PAIRS, _QUADS = ("u16x2", "s16x2"), ("u8x4", "s8x4")


def _element(name: str) -> PtxType:
    return TYPES[name.partition("x")[0]]


def _on_elements(compute: Compute, name: str, operands: int) -> Formula:
    kind = B32 if "x" in name else TYPES[name]
    return Formula(on_parts(compute, _element(name).dtype) if "x" in name else compute, (kind,), (kind,) * operands)


def _saturating(operation: Compute, kind: PtxType = S32) -> Compute:
    limits = np.iinfo(kind.dtype)
    return lambda a, b: clamp(operation(a, b, dtype=np.int64), limits.min, limits.max).astype(kind.dtype)


def _sum(
    operation: Compute, packed: tuple[str, ...], may_saturate: tuple[str, ...], modifiers: Modifiers, _: int
) -> Formula:
    name = modifiers.required(*INTEGER_TYPES, *packed)
    saturates = name in (*packed, *may_saturate) and modifiers.flag("sat")
    return _on_elements(_saturating(operation, _element(name)) if saturates else operation, name, 2)


def _doubled(kind: PtxType) -> PtxType:
    return TYPES[f"{kind.name[0]}{2 * kind.bits}"]


def _high_product_64(a: Array, b: Array) -> Array:
    x, y, low = unsigned(a), unsigned(b), 0xFFFFFFFF
    x_low, x_high, y_low, y_high = x & low, x >> 32, y & low, y >> 32
    middle = x_high * y_low + (x_low * y_low >> 32)
    high: Array = (x_high * y_high + (middle >> 32) + (x_low * y_high + (middle & low) >> 32)).view(a.dtype)
    if a.dtype.kind == "i":
        high -= (a >> 63 & b) + (b >> 63 & a)
    return high


def product(kind: PtxType, part: str) -> Compute:
    if part == "lo":
        return np.multiply
    if kind.bits == 64:
        return _high_product_64
    wide = _doubled(kind).dtype
    if part == "wide":
        return lambda a, b: a.astype(wide) * b.astype(wide)
    return lambda a, b: (a.astype(wide) * b.astype(wide) >> kind.bits).astype(kind.dtype)


def _product_24(kind: PtxType, part: str) -> Compute:
    whole, shift = product(kind, "wide"), 16 if part == "hi" else 0
    return lambda a, b: (whole(a << 8 >> 8, b << 8 >> 8) >> shift).astype(kind.dtype)


def _multiply(modifiers: Modifiers, _: int, *, adds: bool, short: bool = False) -> Formula:
    kind = modifiers.type(*(("u32", "s32") if short else INTEGER_TYPES))
    part = modifiers.required("lo", "hi", *(() if short or kind.bits == 64 else ("wide",)))
    result = _doubled(kind) if part == "wide" else kind
    multiply = (_product_24 if short else product)(kind, part)
    if not adds:
        return Formula(multiply, (result,), (kind, kind))
    add: Compute = _saturating(np.add) if kind is S32 and part == "hi" and modifiers.flag("sat") else np.add
    return Formula(lambda a, b, c: add(multiply(a, b), c), (result,), (kind, kind, result))


def _sad(modifiers: Modifiers, _: int) -> Formula:
    kind = modifiers.type(*INTEGER_TYPES)
    return Formula(lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c, (kind,), (kind,) * 3)


def _quotient(a: Array, b: Array) -> Array:
    """Toward zero. Dividing magnitudes lets the least number over -1 wrap around."""
    quotient: Array
    if a.dtype.kind == "u":
        quotient = a // b
    else:
        negative = (a ^ b) >> 8 * a.itemsize - 1
        quotient = ((unsigned(np.abs(a)) // unsigned(np.abs(b))).view(a.dtype) ^ negative) - negative
    return quotient


def _divide(modifiers: Modifiers, _: int, *, remainder: bool) -> Formula:
    kind = modifiers.type(*INTEGER_TYPES)

    def divide(a: Array, b: Array) -> Array:
        result = a - _quotient(a, b) * b if remainder else _quotient(a, b)
        # The ISA leaves division by zero open. The code that ptxas emits sets every bit of both results.
        return result if b.all() else select(b == 0, ~np.zeros(1, kind.dtype), result)

    return Formula(divide, (kind,), (kind, kind))


def _unary(operation: Compute, packed: tuple[str, ...], modifiers: Modifiers, _: int) -> Formula:
    return _on_elements(operation, modifiers.required("s16", "s32", "s64", *packed), 1)


def _extreme(pick: Compute, modifiers: Modifiers, _: int) -> Formula:
    name = modifiers.required(*INTEGER_TYPES, *_PAIRS, *_QUADS)
    if name in ("s32", "s16x2", "s8x4") and modifiers.flag("relu"):
        pick = then(pick, lambda result: np.maximum(result, 0))
    return _on_elements(pick, name, 2)


def _dot(modifiers: Modifiers, _: int, *, terms: int) -> Formula:
    a_type, b_type = modifiers.type("u32", "s32"), modifiers.type("u32", "s32")
    first = 2 if terms == 2 and modifiers.required("lo", "hi") == "hi" else 0
    a_part, b_part = TYPES[f"{a_type.name[0]}{32 // terms}"].dtype, TYPES[f"{b_type.name[0]}8"].dtype
    result = U32 if a_type is b_type is U32 else S32

    def dot(a: Array, b: Array, c: Array) -> Array:
        x, y, total = split(a, a_part), split(b, b_part), c.view(np.int32)
        for term in range(terms):
            total = total + x[term::terms].astype(np.int32) * y[first + term :: 4].astype(np.int32)
        return total

    return Formula(dot, (result,), (a_type, b_type, result))


MAKERS: dict[str, FormulaMaker] = {
    "add": partial(_sum, np.add, _PAIRS + _QUADS, ("s32", "u32")),
    "sub": partial(_sum, np.subtract, _QUADS, ("s32",)),
    "mul": partial(_multiply, adds=False),
    "mad": partial(_multiply, adds=True),
    "mul24": partial(_multiply, adds=False, short=True),
    "mad24": partial(_multiply, adds=True, short=True),
    "sad": _sad,
    "div": partial(_divide, remainder=False),
    "rem": partial(_divide, remainder=True),
    "abs": partial(_unary, np.abs, ()),
    "neg": partial(_unary, np.negative, ("s8x4",)),
    "min": partial(_extreme, np.minimum),
    "max": partial(_extreme, np.maximum),
    "dp4a": partial(_dot, terms=4),
    "dp2a": partial(_dot, terms=2),
}


def _chain(opcode: str, modifiers: Modifiers, _: int, *, reads: bool) -> Formula:
    kind = modifiers.type("u32", "s32", "u64", "s64")
    writes = modifiers.flag("cc")
    multiply = product(kind, modifiers.required("lo", "hi")) if opcode == "mad" else None
    subtracts = opcode == "sub"

    def link(*operands: Array) -> Array | tuple[Array, Array]:
        if multiply:
            operands = (multiply(*operands[:2]), *operands[2:])
        a, b = unsigned(operands[0]), unsigned(operands[1])
        if not reads:
            total = a - b if subtracts else a + b
            return (total, a >= b if subtracts else total < a) if writes else total
        partial_sum = a + (~b if subtracts else b)
        total = partial_sum + operands[2]
        return (total, (partial_sum < a) | (total < partial_sum)) if writes else total

    return Formula(link, (kind,), (kind,) * (3 if multiply else 2), reads_carry=reads, writes_carry=writes)


CARRY_MAKERS: dict[str, FormulaMaker] = {
    opcode + suffix: partial(_chain, opcode, reads=bool(suffix))
    for opcode in ("add", "sub", "mad")
    for suffix in ("", "c")
}
