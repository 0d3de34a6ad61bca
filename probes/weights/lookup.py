"""Finding tensors by their values. A few elements narrow the search, and then every element is compared."""

from collections.abc import Hashable, Iterable

import numpy as np

from bitwatch.probes.files.ordering import grouped
from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.runtimes.time_limit import check_time
from bitwatch.probes.weights import values
from bitwatch.probes.weights.tensor import Link, Tensor

Twins = list[Tensor]


def look_of(tensor: Tensor) -> Hashable:
    return tensor.array.dtype, tensor.array.shape, tensor.sample.tobytes()


def twins_among(tensors: Iterable[Tensor]) -> list[Twins]:
    """Groups of the same type, shape and bits. Only tensors that look alike are hashed."""
    found: list[Twins] = []
    for alike in grouped(tensors, look_of).values():
        one_memory = len({(each.memory or each, each.array.strides) for each in alike}) == 1
        found += [alike] if one_memory else grouped(alike, lambda each: each.digest).values()
    return found


def _keys(sample: Array, dtype: values.DType) -> set[bytes]:
    keys = set()
    for cast in values.casts(sample, dtype):
        if values.is_float(dtype):
            cast = values.converted(cast, np.dtype("float64"))
            cast = np.where(cast == cast, cast, np.nan)
        keys.add(cast.tobytes())
    return keys


class Lookup:
    """The tensors of one side."""

    def __init__(self, tensors: Iterable[Tensor], is_baseline: bool) -> None:
        self._is_baseline = is_baseline
        self._by_sizes = {
            sizes: grouped(alike, lambda each: each.array.dtype)
            for sizes, alike in grouped(tensors, lambda each: each.sizes).items()
        }
        self._tables: dict[Hashable, dict[bytes, list[Twins]]] = {}

    def links_to(self, other: Tensor) -> list[Link]:
        """One for each tensor here that has the values of `other`, which is from the other side."""
        check_time()
        links = []
        for dtype in self._by_sizes.get(other.sizes, ()):
            cast_to = other.array.dtype if self._is_baseline else dtype
            table = self._table(other.sizes, dtype, cast_to)
            alike = {twins[0]: twins for key in _keys(other.sample, cast_to) for twins in table.get(key, ())}
            for twins in alike.values():
                pairs = [(each, other) if self._is_baseline else (other, each) for each in twins]
                if (axes := values.relation(pairs[0][0].array, pairs[0][1].array)) is not None:
                    links += [Link(*pair, axes) for pair in pairs]
        return links

    def _table(self, sizes: tuple[int, ...], dtype: values.DType, cast_to: values.DType) -> dict[bytes, list[Twins]]:
        if (sizes, dtype, cast_to) not in self._tables:
            table = self._tables[sizes, dtype, cast_to] = {}
            for twins in twins_among(self._by_sizes[sizes][dtype]):
                for key in _keys(twins[0].sample, cast_to):
                    table.setdefault(key, []).append(twins)
        return self._tables[sizes, dtype, cast_to]
