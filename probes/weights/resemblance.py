"""Recognising a tensor that was both renamed and spoilt. This only words a fault: it never makes anything pass."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from bitwatch.probes.files.ordering import grouped
from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.runtimes.time_limit import check_time
from bitwatch.probes.weights import values
from bitwatch.probes.weights.tensor import Tensor

_SAMPLES = 64
_LEAST_LIKENESS = 0.75
_MOST_ORDERS = 24
_MOST_RIVALS = 400


def pairs(baseline: Sequence[Tensor], candidate: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    free = dict.fromkeys(each for each in candidate if not each.is_uniform)
    by_start = grouped(free, _start)
    unpaired = []
    for old in (each for each in baseline if not each.is_uniform):
        alike = (new for new in by_start.get(_start(old), ()) if new in free)
        if same := next((new for new in alike if values.same_bytes(old.array, new.array)), None):
            del free[same]
            yield old, same
        else:
            unpaired.append(old)
    # Setting thousands of tensors against thousands takes minutes, so those are only sought within their own layer.
    crowded = {size for size, count in Counter(each.array.size for each in free).items() if count > _MOST_RIVALS}

    def pool(tensor: Tensor) -> tuple[int, tuple[int, ...]]:
        return tensor.array.size, tensor.label.numbers[:1] if tensor.array.size in crowded else ()

    pools = grouped(free, pool)
    for key, olds in grouped(unpaired, pool).items():
        if news := pools.get(key):
            yield from _most_alike(olds, news)


def _start(tensor: Tensor) -> tuple[int, bytes]:
    return tensor.array.nbytes, tensor.array.flat[:16].tobytes()[:16]


def _most_alike(olds: list[Tensor], news: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    spreads, taken = np.stack([_spread(new.array) for new in news]), np.zeros(len(news), bool)
    shapes = grouped(range(len(news)), lambda at: news[at].array.shape)
    for old in olds:
        check_time()
        scores = _likeness(_spread(old.array), spreads)
        for shape, places in shapes.items():
            for axes in _orders(old.array, shape):
                scores[places] = np.maximum(
                    scores[places], _likeness(_spread(old.array.transpose(axes)), spreads[places])
                )
        scores[taken] = 0
        if scores[best := int(scores.argmax())] >= _LEAST_LIKENESS:
            taken[best] = True
            yield old, news[best]


def _orders(array: Array, shape: tuple[int, ...]) -> list[values.Axes]:
    return [axes for axes, _ in zip(values.axis_orders(array.shape, shape), range(_MOST_ORDERS), strict=False)]


def nearest_axes(baseline: Array, candidate: Array) -> values.Axes | None:
    """The order of axes in which to set a changed tensor against its baseline. None if its shape is just another."""
    wanted = _spread(candidate)[None]
    scores = {
        axes: _likeness(_spread(baseline.transpose(axes)), wanted)[0] for axes in _orders(baseline, candidate.shape)
    }
    if scores and scores[best := max(scores, key=lambda axes: scores[axes])] >= _LEAST_LIKENESS:
        return best
    if baseline.shape == candidate.shape or values.is_uniform(baseline) or values.is_uniform(candidate):
        return next(iter(scores), None)
    return None


def _spread(array: Array) -> Array:
    count = min(array.size, _SAMPLES)
    if array.dtype.kind in "cS" or not count:
        return np.zeros(count)
    # Steps of the golden ratio keep off any one row, column or diagonal.
    places = (np.arange(count) * 0.6180339887 % 1 * array.size).astype(np.int64) if array.size > count else slice(None)
    sample = values.converted(array.flat[places], np.dtype("float64"))
    bounded: Array = np.clip(np.nan_to_num(sample, posinf=0, neginf=0), -1e30, 1e30)
    return bounded


def _likeness(one: Array, others: Array) -> Array:
    """For each row of `others`: the share of its values that are nearly the same, or a high correlation."""
    if not one.size:
        return np.zeros(len(others))
    margin = np.minimum(0.01 * np.abs(one), 0.1 * one.std())
    near: Array = ((np.abs(others - one) <= margin) & (one != 0)).sum(axis=1) / max(np.count_nonzero(one), 1)
    if one.size < 16:
        return near
    one, others = one - one.mean(), others - others.mean(axis=1, keepdims=True)
    correlation = (others * one).sum(axis=1) / np.maximum(np.sqrt((others**2).sum(axis=1) * (one**2).sum()), 1e-300)
    likeness: Array = np.maximum(near, correlation**3)
    return likeness
