"""FMA and directed rounding in f64. numpy has no portable wider type, so rounding errors are carried exactly."""

import numpy as np

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.arithmetic.formats import redirect, sign_zero_sums, sum_to_odd, two_sum
from bitwatch.probes.replay.arithmetic.formula import Compute, at, has_nan, signed, unsigned

QUIET = 1 << 51
INVALID = 0xFFF8 << 48
"""The NaN of an operation that had none among its operands."""

_NEGLIGIBLE = -200
"""A term this many binades below the other only tips the rounding, however much smaller it is."""
_SAFE_PRODUCT = 2.0**-900
"""The error of a larger product cannot underflow."""


def with_payloads(compute: Compute) -> Compute:
    """Pass on the first NaN operand, made quiet, whatever the host's processor does."""

    def propagating(*operands: Array) -> Array:
        result: Array = compute(*operands)
        if has_nan(result):
            lanes = np.flatnonzero(np.isnan(result))
            bits = np.full(1, INVALID, np.uint64)
            for each in reversed(at(lanes, *operands)):
                bits = np.where(np.isnan(each), unsigned(each) | QUIET, bits)
            unsigned(result)[lanes] = bits
        return result

    return propagating


def add(a: Array, b: Array, mode: str) -> Array:
    return fma(a, np.ones(1), b, mode)


def sub(a: Array, b: Array, mode: str) -> Array:
    return add(a, -b, mode)


def mul(a: Array, b: Array, mode: str) -> Array:
    return fma(a, b, np.copysign(0.0, a * b), mode)


def fma(a: Array, b: Array, c: Array, mode: str) -> Array:
    product, rest = _two_product(a, b)
    high, low = _three_sum(product, rest, c)
    if mode == "rn":
        result = high + low
        trouble = ~np.isfinite(result)
    else:
        nearest, error = two_sum(high, low)
        result, trouble = redirect(nearest, error, mode), ~np.isfinite(error)
    if not result.all():
        result = np.where(result == 0, sign_zero_sums(product + c, product, c, mode), result)
    if (tiny := np.abs(product) < _SAFE_PRODUCT).any():
        trouble |= tiny & (a != 0) & (b != 0)
    if trouble.any():
        lanes = np.flatnonzero(trouble)
        a, b, c = at(lanes, a, b, c)
        result[lanes] = _scaled_fma(a, b, c, mode)
    return result


def _scaled_fma(a: Array, b: Array, c: Array, mode: str) -> Array:
    """Works near 1, where nothing overflows or underflows."""
    (a_part, a_power), (b_part, b_power), (c_part, c_power) = np.frexp(a), np.frexp(b), np.frexp(c)
    product_power = np.where((a == 0) | (b == 0), c_power, a_power + b_power)
    power = np.where(c == 0, product_power, np.maximum(product_power, c_power))
    product, rest = _two_product(np.ldexp(a_part, np.maximum(product_power - power, _NEGLIGIBLE)), b_part)
    addend = np.ldexp(c_part, np.maximum(c_power - power, _NEGLIGIBLE))
    nearest, error = two_sum(*_three_sum(product, rest, addend))
    nearest = np.where(nearest == 0, sign_zero_sums(product + addend, product, addend, mode), nearest)
    finite = np.isfinite(a) & np.isfinite(b) & np.isfinite(c)
    return np.where(finite, _scale(nearest, error, power, mode), a_part * b_part + c)


def div(a: Array, b: Array, mode: str) -> Array:
    (a_part, a_power), (b_part, b_power) = np.frexp(a), np.frexp(b)
    quotient = a_part / b_part
    product, rest = _two_product(quotient, b_part)
    return _scale(quotient, (a_part - product - rest) * b_part, a_power - b_power, mode)


def rcp(a: Array, mode: str) -> Array:
    return div(np.ones(1), a, mode)


def sqrt(a: Array, mode: str) -> Array:
    half_power = np.frexp(a)[1] >> 1
    part = np.ldexp(a, -2 * half_power)
    root = np.sqrt(part)
    square, rest = _two_product(root, root)
    return _scale(root, part - square - rest, half_power, mode)


def _scale(nearest: Array, error: Array, power: Array, mode: str) -> Array:
    """Round (nearest + error) * 2**power once, though `ldexp` rounds again where it underflows."""
    result: Array = np.ldexp(nearest, power)
    lost = nearest - np.ldexp(result, -power)
    if mode != "rn":
        return redirect(result, np.where(lost == 0, error, lost), mode)
    tie = (lost != 0) & (np.abs(lost) == np.ldexp(1.0, -1075 - power))
    wrong_way = tie & (np.sign(error) == np.sign(lost))
    bits: Array = signed(result) + wrong_way * np.where(np.signbit(lost) == np.signbit(nearest), 1, -1)
    return bits.view(np.float64)


def _halves(values: Array) -> tuple[Array, Array]:
    spread = values * (2.0**27 + 1)
    high = spread - (spread - values)
    return high, values - high


def _two_product(a: Array, b: Array) -> tuple[Array, Array]:
    """Dekker's: a rounded product and its exact error."""
    product = a * b
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def _three_sum(product: Array, rest: Array, addend: Array) -> tuple[Array, Array]:
    """Boldo and Melquiond's: two terms whose sum rounds as that of the three does."""
    high, low = two_sum(product, addend)
    return high, sum_to_odd(low, rest)
