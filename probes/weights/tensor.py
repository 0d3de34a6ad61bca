"""Tensors as they are matched, links between them, and finding them by their values."""

import hashlib
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bitwatch.probes.files.checkpoints.contents import StoredTensor
from bitwatch.probes.files.ordering import grouped
from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.runtimes.time_limit import check_time
from bitwatch.probes.weights import values
from bitwatch.probes.weights.names import Label, Words, label_of

Twins = list["Tensor"]
Pair = tuple["Tensor", "Tensor"]


@dataclass(eq=False)
class Tensor(StoredTensor):
    position: int = 0
    """Its place in its file."""
    whole: "Tensor | None" = None
    place: tuple[int, ...] = ()
    """Which part of `whole` it is. A part of a part has two numbers."""

    @cached_property
    def known_as(self) -> str:
        """The name by which it is paired. A baseline's tensor may be given the one expected in the candidate."""
        return f"{self.whole.known_as}{list(self.place)}" if self.whole else self.name

    @cached_property
    def label(self) -> Label:
        return self.whole.label.of_part(self.place) if self.whole else label_of(self.known_as)

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """Its shape, in a form that transposing keeps."""
        return tuple(sorted(self.array.shape))

    @cached_property
    def sample(self) -> Array:
        return values.diagonal(self.array)

    @cached_property
    def is_uniform(self) -> bool:
        """Such values say nothing about which tensor it is."""
        return values.is_uniform(self.array)

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(f"{self.array.dtype} {self.array.shape}".encode())
        for chunk in values.rows(self.array):
            digest.update(chunk.tobytes())
        return digest.hexdigest()


@dataclass(eq=False)
class Link:
    """Two tensors that stand for each other."""

    baseline: Tensor
    candidate: Tensor
    axes: values.Axes | None
    """The order of the baseline's axes that gives the candidate's values. None if no order does."""
    found_in: Tensor | None = None
    """Where the baseline's values are, if they are under the wrong name."""

    @property
    def sides(self) -> Pair:
        return self.baseline, self.candidate

    @property
    def whole(self) -> Tensor | None:
        """The tensor of which one of them is a part."""
        return self.baseline.whole or self.candidate.whole

    @property
    def words(self) -> tuple[Words, Words]:
        return self.baseline.label.words, self.candidate.label.words

    @property
    def leaves(self) -> tuple[str, str]:
        return self.baseline.label.leaf, self.candidate.label.leaf


def signature_of(tensor: Tensor) -> Hashable:
    return tensor.array.dtype, tensor.array.shape, tensor.sample.tobytes()


def twins_among(tensors: Iterable[Tensor]) -> list[Twins]:
    """Groups of the same type, shape and bits. Only tensors that look alike are hashed."""
    found: list[Twins] = []
    for alike in grouped(tensors, signature_of).values():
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
    """The tensors of one side. A few elements narrow a search, and then every element is compared."""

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
