"""What an arithmetic instruction computes, and small operations on arrays with an element a thread, or one for all."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.ptx.types import Modifiers, PtxType

Compute = Callable[..., Any]

UNSIGNED: dict[int, np.dtype[Any]] = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
SIGNED: dict[int, np.dtype[Any]] = {size: np.dtype(f"i{size}") for size in (1, 2, 4, 8)}


def unsigned(values: Array) -> Array:
    return values.view(UNSIGNED[values.itemsize])


def signed(values: Array) -> Array:
    return values.view(SIGNED[values.itemsize])


def select(condition: Array, chosen: Array, other: Array) -> Array:
    """`np.where` without its branch for each element, which is several times slower on an irregular condition."""
    bits = unsigned(other)
    result: Array = (unsigned(chosen) ^ bits) * condition
    result ^= bits
    return result.view(other.dtype)


def clamp(values: Array, least: int, most: int) -> Array:
    """Integers limited to a range, which may reach beyond their own."""
    limits = np.iinfo(values.dtype)
    low, high = values.dtype.type(max(least, limits.min)), values.dtype.type(min(most, limits.max))
    result: Array = np.minimum(np.maximum(values, low), high)
    return result


def at(lanes: Array, *operands: Array) -> list[Array]:
    """The operands of some lanes, for the slow path that few of them need."""
    return [each if each.size == 1 else each[lanes] for each in operands]


def has_nan(values: Array) -> bool:
    """`argmax` stops at the first NaN, and costs less than `isnan` or a reduction."""
    if not values.size:
        return False
    largest = values.item(values.argmax())
    return bool(largest != largest)


def split(values: Array, part: np.dtype[Any]) -> Array:
    """Packed elements side by side, the low one first."""
    return np.ascontiguousarray(values).view(part)


def on_parts(compute: Compute, part: np.dtype[Any]) -> Compute:
    """Apply a function of scalars to each element of packed operands."""

    def packed(*operands: Array) -> Array:
        size = max(each.size for each in operands)
        parts = [split(each if each.size == size else each.repeat(size), part) for each in operands]
        result: Array = compute(*parts)
        return result.view(operands[0].dtype)

    return packed


def then(first: Compute, second: Compute) -> Compute:
    return lambda *operands: second(first(*operands))


@dataclass(frozen=True)
class Formula:
    """`compute` takes a one-dimensional array for each argument, in its type's dtype, and changes none of them.

    An array has an element for each thread, or a single one that all share, so `compute` must broadcast. It returns
    an array of the result's width, or a tuple of them if there are several results. Floating-point warnings are off.
    """

    compute: Callable[..., Any]
    results: tuple[PtxType, ...]
    """Two stand for `p|q`, whose second half a statement may leave out."""
    arguments: tuple[PtxType, ...]
    approximate: bool = False
    """The ISA bounds its error but does not fix its bits."""
    reads_carry: bool = False
    """If so, the carry flag comes as a further, last argument of bools."""
    writes_carry: bool = False
    """If so, the carry flag goes back as a further, last result of bools."""


FormulaMaker = Callable[[Modifiers, int], Formula]
"""Gets a statement's modifiers and its number of source operands. It claims each modifier that it honours."""
