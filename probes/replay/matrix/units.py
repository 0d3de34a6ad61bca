"""The models of matrix units: which GPUs have them, how each sums a dot product, and where all give the same bits.

Values are float64: A is [count, m, k], B is [count, n, k], and C is [count, m, n].
"""

from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.arithmetic.formats import DOUBLE, HALF, SINGLE, FloatFormat, narrow, widen
from bitwatch.probes.replay.ptx.types import Unsupported

MMA_MODELS = ("exact", "split16", "volta", "ampere", "ada", "hopper", "blackwell")

# 8.6 is on the word of the measurements' authors, who model their A2 as they do their A100.
_BY_CAPABILITY = {
    (7, 0): "volta",
    (8, 0): "ampere",
    (8, 6): "ampere",
    (8, 9): "ada",
    (9, 0): "hopper",
    (10, 0): "blackwell",
}

FP8 = ("e4m3", "e5m2")
FP8_FRACTION_BITS = 13

_EXPONENT_OF_ZERO = -4000
_EXPONENT_LIMIT = 400
"""Beyond that of any finite product, yet a scale made from it is a normal float64."""

# The largest of up to 63 powers of two can be read off the sum of their sixth powers, which BLAS computes quickly.
_POWER = 6
_LIMIT = 2.0**80
"""The sixth power of a product of two such numbers still fits a float64."""


class _Unit(NamedTuple):
    block: int
    """For 16-bit inputs. It is half as long for tf32."""
    fraction_bits: int
    inputs: tuple[str, ...]


_UNITS = {
    "volta": _Unit(4, 23, ("f16",)),
    "ampere": _Unit(8, 24, ("f16", "bf16", "tf32")),
    "ada": _Unit(8, 24, ("f16", "bf16", "tf32", *FP8)),
    "hopper": _Unit(16, 25, ("f16", "bf16", "tf32", *FP8)),
    "blackwell": _Unit(16, 25, ("f16", "bf16", "tf32", *FP8)),
}


@dataclass(frozen=True)
class Summation:
    method: Literal["nearest", "aligned", "two_passes", "chain"]
    block: int
    """How many products are added between two roundings."""
    fraction_bits: int = 0
    """How many are kept below the largest exponent in a block."""


def model_for(capability: tuple[int, int] | None) -> str | None:
    """None where no measured model is known to apply."""
    return _BY_CAPABILITY.get(capability) if capability else None


def nearest_model(capability: tuple[int, int]) -> str:
    """That of the latest measured GPU which is no newer."""
    return _BY_CAPABILITY[max((each for each in _BY_CAPABILITY if each <= capability), default=min(_BY_CAPABILITY))]


def summation(model: str, opcode: str, inputs: str, k: int) -> Summation:
    """How a model sums the `k` products of one instruction, whose A has the float type `inputs`."""
    if model not in _UNITS:
        return Summation("nearest", 16 if model == "split16" and k == 32 else k)
    unit = _UNITS[model]
    if inputs not in unit.inputs:
        raise Unsupported(f"the matrix unit of the {model} model has no .{inputs}")
    if inputs in FP8:
        if model == "ada":
            return Summation("aligned", 16, FP8_FRACTION_BITS)
        if opcode != "wgmma":
            return Summation("two_passes", k // 2, unit.fraction_bits)
        if model != "hopper":
            raise Unsupported(f"the matrix unit of the {model} model has no .{inputs} for wgmma")
        return Summation("aligned", 32, FP8_FRACTION_BITS)
    if inputs == "tf32":  # ptxas makes two instructions of k = 4 from a wmma
        return Summation("aligned", min(4 if opcode == "wmma" else k, unit.block // 2), unit.fraction_bits)
    if k == 4 and model != "volta":  # ptxas emulates this shape from sm_80 on
        return Summation("chain", 1)
    return Summation("aligned", min(k, unit.block), unit.fraction_bits)


def accumulate(how: Summation, a: Array, b: Array, c: Array, formats: tuple[FloatFormat, ...]) -> Array:
    """`formats` are those of A, B and the accumulator. The result lacks only a last rounding to nearest."""
    accumulator = formats[2]
    if how.method == "aligned":
        return _aligned(how, a, b, c, formats)
    if how.method == "two_passes":
        order = np.argsort(np.arange(a.shape[2]) % 4 >= 2, kind="stable")
        return _aligned(how, a[..., order], b[..., order], np.zeros_like(c), (HALF, HALF, accumulator)) + c
    if how.method == "chain":
        total = np.zeros_like(c)
        for k in range(a.shape[2]):
            total = nearest(total + a[:, :, None, k] * b[:, None, :, k], SINGLE)
        return nearest(total + c, SINGLE)
    for start in range(0, a.shape[2], how.block):
        block = slice(start, start + how.block)
        c = dot(a[..., block], b[..., block]) + (nearest(c, accumulator) if start else c)
    return c + 0.0  # no unit gives -0 for a sum of zeros, and BLAS libraries differ


def dot(a: Array, b: Array) -> Array:
    products: Array = np.matmul(a, b.swapaxes(1, 2))
    return products


def nearest(values: Array, layout: FloatFormat) -> Array:
    return widen(narrow(values, layout), layout)


def _least_exponent(layout: FloatFormat) -> int:
    return 1 - layout.bias


def _aligned(how: Summation, a: Array, b: Array, c: Array, formats: tuple[FloatFormat, ...]) -> Array:
    # numpy is fast only along the last axis, so the longest goes there.
    axes = (1, 2, 0) if len(c) > c.shape[2] else (0, 1, 2)
    by_k = (3, *axes)
    a, b = (np.ascontiguousarray(each.transpose(by_k)) for each in (a[:, :, None], b[:, None]))
    c = np.ascontiguousarray(c.transpose(axes))
    a_exponents, b_exponents = _exponents(a, formats[0]), _exponents(b, formats[1])
    accumulator, term = formats[2], np.empty_like(c)
    for start in range(0, len(a), how.block):
        block = range(start, start + how.block)
        largest = _exponents(c, accumulator)
        for k in block:
            np.maximum(largest, a_exponents[k] + b_exponents[k], out=largest)
        largest = largest.clip(-_EXPONENT_LIMIT, _EXPONENT_LIMIT)
        scale = ((DOUBLE.bias + how.fraction_bits - largest).astype(np.int64) << DOUBLE.fraction_bits).view(np.float64)
        total = np.trunc(c * scale) + 0.0
        for k in block:
            np.multiply(a[k], b[k], out=term)
            term *= scale
            total += np.trunc(term, out=term)
        total /= scale
        c = nearest(total, HALF) if accumulator is HALF else _cut(total, min(how.fraction_bits, SINGLE.fraction_bits))
    return c.transpose(np.argsort(axes))


def _exponents(values: Array, layout: FloatFormat) -> Array:
    biased = (values.view(np.int64) >> DOUBLE.fraction_bits).astype(np.int16) & 0x7FF
    exponents: Array = np.maximum(biased - DOUBLE.bias, _least_exponent(layout))
    exponents += (biased == 0) * np.int16(_EXPONENT_OF_ZERO)
    return exponents


def _cut(values: Array, fraction_bits: int) -> Array:
    """Toward zero, in the range of f32. Unlike IEEE 754's rounding toward zero, overflow gives infinity."""
    cut: Array = (values.view(np.int64) & -1 << DOUBLE.fraction_bits - fraction_bits).view(np.float64)
    magnitudes, least_normal = np.abs(cut), 2.0 ** _least_exponent(SINGLE)
    if (tiny := (magnitudes < least_normal) & (magnitudes > 0)).any():
        quantum = least_normal / 2**fraction_bits
        cut[tiny] = np.trunc(cut[tiny] / quantum) * quantum
    if (huge := magnitudes >= 2.0 ** (SINGLE.bias + 1)).any():
        cut[huge] *= np.inf
    return cut


def units_agree(a: Array, b: Array, c: Array, total: Array, formats: tuple[FloatFormat, ...]) -> Array:
    """For each element of the exact `total`. A and B are bits, C is values, and the shapes are those of `accumulate`.

    All terms are multiples of some power of two. If neither a term nor any partial sum, in whatever order, needs more
    bits above that quantum than the narrowest unit keeps, nothing is lost at any stage.
    """
    accumulator = formats[2]
    kept = min(accumulator.fraction_bits, FP8_FRACTION_BITS if formats[0].name in FP8 else SINGLE.fraction_bits)
    (a_size, a_fineness), (b_size, b_fineness) = _measures(a, formats[0]), _measures(b, formats[1])
    # Half of this is the larger of the positive terms' sum and the negative ones'.
    bound = (dot(a_size, b_size) + np.abs(c) + np.abs(total)) / 2
    np.maximum(bound, 2.0 ** _least_exponent(accumulator), out=bound)
    exponents = bound.view(np.int64) >> DOUBLE.fraction_bits
    per_quantum = (2 * DOUBLE.bias + kept - exponents << DOUBLE.fraction_bits).view(np.float64)
    quanta_in_c = c * per_quantum
    finest = (dot(a_fineness, b_fineness).view(np.int64) >> DOUBLE.fraction_bits & 0x7FF) - DOUBLE.bias
    agree: Array = finest < _POWER * (kept + DOUBLE.bias + 1 - exponents)
    agree &= (np.trunc(quanta_in_c) == quanta_in_c) & (bound < 2.0 ** (accumulator.bias + 1))
    return agree


def _measures(bits: Array, layout: FloatFormat) -> tuple[Array, Array]:
    sizes, finenesses = _tables(layout)
    codes = (bits >> layout.padding if layout.padding else bits).astype(np.intp)
    return sizes.take(codes), finenesses.take(codes)


@cache
def _tables(layout: FloatFormat) -> tuple[Array, Array]:
    """For each code, the magnitude, and a power of the reciprocal of its lowest set bit. Both are 0 for zero."""
    sizes = np.abs(widen(np.arange(2 * layout.sign, dtype=layout.storage) << layout.padding, layout))
    ordinary = np.isfinite(sizes) & (sizes > 0)
    fractions, exponents = np.frexp(np.where(ordinary, sizes, 1))
    whole = (fractions * 2**24).astype(np.int64)
    finenesses = np.maximum(np.ldexp(1 / (whole & -whole), 24 - exponents), 1 / _LIMIT)
    finenesses = np.where(finenesses > _LIMIT, np.inf, finenesses**_POWER) * (sizes != 0)
    # A subnormal is aligned as if it were the least normal number. It counts twice, since the bound is halved.
    least_normal = 2.0 ** _least_exponent(layout)
    return np.where(ordinary & (sizes < least_normal), 2 * least_normal, sizes), finenesses
