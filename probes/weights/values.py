"""Whether one tensor's values are another's, perhaps transposed or cast. It works in blocks that fit the cache."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from bitwatch.probes.numerics.chunks import CHUNK
from bitwatch.probes.numerics.formats import Array

Axes = tuple[int, ...]
DType = np.dtype[Any]

MAX_AXIS_ORDERS = 5040
_SAMPLES = 16


@functools.cache
def is_float(dtype: DType) -> bool:
    return "float" in dtype.name


def blocks(left: Array, right: Array) -> Iterator[tuple[Array, Array]]:
    """The same region of two tensors of one shape, region after region."""
    if left.flags.c_contiguous and right.flags.c_contiguous:
        yield from zip(rows(left), rows(right), strict=True)
    elif left.size <= CHUNK:
        yield left, right
    else:
        # Halving the longest axis gives tiles, which are quick to read in either tensor's memory order.
        size = max(left.shape)
        for half in (slice(size // 2), slice(size // 2, None)):
            index = (*[slice(None)] * left.shape.index(size), half)
            yield from blocks(left[index], right[index])


def rows(array: Array) -> Iterator[Array]:
    """The elements in row-major order, a chunk at a time."""
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    return (flat[start : start + CHUNK] for start in range(0, array.size, CHUNK))


def _bits(array: Array) -> Array:
    width = array.dtype.itemsize
    return array.view(f"u{width}" if width in (1, 2, 4, 8) else f"V{width}")


def same_bits(left: Array, right: Array) -> bool:
    return all((one == other).all() for one, other in blocks(_bits(left), _bits(right)))


def same_bytes(left: Array, right: Array) -> bool:
    """In row-major order, whatever the shapes and types."""
    if left.nbytes != right.nbytes:
        return False
    return same_bits(*(np.ascontiguousarray(each).reshape(-1).view(np.uint8) for each in (left, right)))


def is_uniform(array: Array) -> bool:
    return not array.size or same_bits(array, np.broadcast_to(array.flat[:1].reshape(()), array.shape))


def holds_no_number(array: Array) -> bool:
    """Whether it is NaN or infinite throughout. The first chunk of a sound tensor shows that it is not."""
    return (is_float(array.dtype) or array.dtype.kind == "c") and not any(np.isfinite(row).any() for row in rows(array))


@functools.cache
def _spread(size: int) -> Array:
    return np.arange(_SAMPLES) * (size - 1) // (_SAMPLES - 1)


def diagonal(array: Array) -> Array:
    """A few elements between the first corner and the last, which are the same in any order of the axes."""
    return array[tuple(map(_spread, array.shape))] if array.size and array.ndim else array.reshape(-1)


def casts(array: Array, dtype: DType) -> Iterator[Array]:
    """What a faithful cast can give: floats round to the nearest, and any other type must keep each value."""
    if array.dtype == dtype:
        yield array
    elif is_float(array.dtype) and is_float(dtype):
        yield converted(array, dtype)
        if array.itemsize == 8 and dtype.itemsize < 4:  # torch rounds to float32 on the way
            yield converted(converted(array, np.dtype("float32")), dtype)
    elif array.dtype.kind == dtype.kind == "c":
        yield converted(array, dtype)
    elif not {array.dtype.kind, dtype.kind} & {"c", "S"}:
        cast = converted(array, dtype)
        wide = np.dtype("float64")
        if (converted(cast, array.dtype) == array).all() and (converted(cast, wide) == converted(array, wide)).all():
            yield cast


def converted(array: Array, dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        # Not every pair of narrow types has a cast of its own, and float32 holds all their values.
        direct = np.can_cast(array.dtype, dtype, "unsafe")
        return (array if direct else array.astype(np.float32)).astype(dtype, copy=False)


def _is_cast(baseline: Array, candidate: Array) -> bool:
    def equal(cast: Array, found: Array) -> bool:
        with np.errstate(all="ignore"):  # libraries differ in which NaN a cast gives
            same = _bits(cast) == _bits(found)
            return bool(same.all() or (same | (np.isnan(cast) & np.isnan(found))).all())

    floats = is_float(baseline.dtype) and is_float(candidate.dtype)
    if not floats and baseline.itemsize == candidate.itemsize and same_bits(baseline, candidate):
        return False  # only the type was changed, which is no change of precision
    return all(
        any(equal(cast, found) for cast in casts(one, found.dtype)) for one, found in blocks(baseline, candidate)
    )


def axis_orders(shape: tuple[int, ...], wanted: tuple[int, ...]) -> Iterator[Axes]:
    """Those that turn one shape into the other, the least changed first."""

    def extend(order: Axes) -> Iterator[Axes]:
        if len(order) == len(shape):
            yield order
            return
        size = wanted[len(order)]
        fitting = [axis for axis, each in enumerate(shape) if each == size and axis not in order]
        for axis in fitting[: 1 if size < 2 else None]:
            yield from extend((*order, axis))

    return itertools.islice(extend(()), MAX_AXIS_ORDERS if sorted(shape) == sorted(wanted) else 0)


def agree(baseline: Array, candidate: Array, axes: Axes) -> bool:
    """Whether the baseline in that order of its axes, or its cast, has all of the candidate's bits."""
    equal, baseline = same_bits if baseline.dtype == candidate.dtype else _is_cast, baseline.transpose(axes)
    return baseline.shape == candidate.shape and equal(baseline, candidate)


def relation(baseline: Array, candidate: Array) -> Axes | None:
    """The first order of axes in which they agree."""
    orders = axis_orders(baseline.shape, candidate.shape)
    return next((axes for axes in orders if agree(baseline, candidate, axes)), None)


def is_transposed(axes: Axes) -> bool:
    return axes != tuple(range(len(axes)))
