"""Explaining the tensors whose values the other side lacks, or has fewer times."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, permutations

import numpy as np

from bitwatch.probes.files.ordering import grouped
from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.runtimes.time_limit import check_time
from bitwatch.probes.weights import values
from bitwatch.probes.weights.matching import Matching, Side
from bitwatch.probes.weights.renames import matches
from bitwatch.probes.weights.scheme import by_name
from bitwatch.probes.weights.tensor import Link, Pair, Tensor, signature_of
from bitwatch.probes.weights.ties import are_tied_by_name, role_of

_SAMPLES = 64
_LEAST_SIMILARITY = 0.75
_MOST_ORDERS = 24
_MOST_RIVALS = 400


@dataclass(frozen=True)
class Unpaired:
    """A tensor that has no partner."""

    tensor: Tensor
    in_baseline: bool
    copy_of: Tensor | None
    """A tensor of its own side that has the same values, and a partner."""
    tied: bool
    across: Link | None = None
    """To the tensor of the other side that has its values, perhaps after a cast."""


class Unmatched:
    def __init__(self, matching: Matching, tied: Sequence[str]) -> None:
        self._matching, self._tied = matching, tied
        self._partner = {link.baseline: link.candidate for link in matching.links}
        self._partner |= {new: old for old, new in self._partner.items()}
        placed = [*self._partner, *(cut.whole for cut in matching.cuts)]
        self._in_memory = {each.memory: each for each in placed if each.memory}
        self._in_baseline = {link.baseline for link in matching.links}
        self._partners_of_parts = grouped((each for each, other in self._partner.items() if other.whole), signature_of)
        self._changed: list[Link] = []
        self.unpaired = {
            tensor: self._explain(tensor, side, other)
            for side, other in ((matching.baseline, matching.candidate), (matching.candidate, matching.baseline))
            for tensor in side.free
        }
        self.copies: dict[Tensor, Tensor] = {}
        """For a tensor that was overwritten with another's values, that other."""
        scheme = matching.scheme
        surest_first = (by_name, self._by_similarity, self._by_scheme, scheme.namesakes, scheme.by_spelling)
        for find in (*surest_first, self._into_gaps, self._by_role, self._tied_and_changed, self._tied_differently):
            for old, new in list(find(self._free(True), self._free(False))):
                if matching.unrelated.isdisjoint((old, new)) or values.relation(old.array, new.array) is None:
                    self._pair(old, new)
        self._tie_to_the_paired()

    def _free(self, in_baseline: bool) -> list[Tensor]:
        return [tensor for tensor, each in self.unpaired.items() if each.in_baseline == in_baseline]

    def _explain(self, tensor: Tensor, side: Side, other: Side) -> Unpaired:
        if shared := self._in_memory.get(tensor.memory):
            return Unpaired(tensor, side.is_baseline, shared, tied=True)
        links = {link.candidate if side.is_baseline else link.baseline: link for link in other.lookup.links_to(tensor)}
        across = [each for each in links if each not in other.free]
        across.sort(key=lambda each: each.array.dtype != tensor.array.dtype)
        # Where the other side's tensor was cut, its parts hold the copy.
        copies = [self._partner.get(each, each) for each in across]
        # A part of a cut is in no lookup, but its partner is on this side.
        alike = self._partners_of_parts.get(signature_of(tensor), ())
        copies += [
            each
            for each in alike
            if (each in self._in_baseline) == side.is_baseline and values.same_bits(each.array, tensor.array)
        ]
        tied = bool(copies) and self._are_tied(tensor, copies, (each for each in other.tensors if each not in links))
        copy_of = copies[0] if copies and (tied or not tensor.is_uniform) else None
        return Unpaired(tensor, side.is_baseline, copy_of, tied, links[across[0]] if across else None)

    def _are_tied(self, tensor: Tensor, copies: list[Tensor], unlike: Iterable[Tensor]) -> bool:
        declared = any(matches(self._tied, each) for each in (tensor, *copies))
        return declared or are_tied_by_name(tensor, copies, unlike)

    def _pair(self, old: Tensor, new: Tensor) -> None:
        if (source := self.unpaired[new].copy_of) and not new.is_uniform:
            self.copies[new] = source
        del self.unpaired[old], self.unpaired[new]
        self._in_memory |= {each.memory: each for each in (old, new) if each.memory}
        self._changed.append(Link(old, new, None))
        self._matching.add(self._changed[-1])
        self._matching.scheme.learn(old, new)

    def _by_similarity(self, olds: list[Tensor], news: list[Tensor]) -> Iterator[Pair]:
        return _similar_pairs(*([each for each in side if not self.unpaired[each].copy_of] for side in (olds, news)))

    def _by_scheme(self, olds: list[Tensor], news: list[Tensor]) -> Iterator[Pair]:
        for old, new in self._matching.scheme.pair_up(olds, news, insist=False):
            if old.sizes == new.sizes or not (self.unpaired[old].tied or self.unpaired[new].tied):
                yield old, new

    def _into_gaps(self, olds: list[Tensor], news: list[Tensor]) -> Iterator[Pair]:
        """What is missing from a cut is likely to be a tensor of that shape whose name has a word of the whole's."""
        slots = grouped(news, lambda each: each.sizes)
        for sizes, alike in grouped(olds, lambda each: each.sizes).items():
            if any(each.whole for each in (*alike, *slots.get(sizes, ()))):
                for old, new in self._matching.scheme.pair_up(alike, slots.get(sizes, []), insist=True):
                    if (old.whole or new.whole) and set(old.label.words) & set(new.label.words):
                        yield old, new

    def _by_role(self, olds: list[Tensor], news: list[Tensor]) -> Iterator[Pair]:
        """A head stands for a head, and embeddings for embeddings, where one of them is a copy of the other."""
        slots = grouped(news, lambda each: (each.sizes, role_of(each)))
        for old in filter(role_of, olds):
            alike = slots.get((old.sizes, role_of(old)))
            if alike and (self.unpaired[old].copy_of or self.unpaired[alike[0]].copy_of):
                yield old, alike.pop(0)

    def _tied_and_changed(self, olds: list[Tensor], news: list[Tensor]) -> Iterator[Pair]:
        """The candidate does not store them once if it has a spoilt second copy."""
        spare = [each for each in olds if self.unpaired[each].tied]
        return _similar_pairs(spare, [each for each in news if not self.unpaired[each].copy_of])

    def _tied_differently(self, olds: list[Tensor], news: list[Tensor]) -> Iterator[Pair]:
        """If each side has a spare name, tied to another tensor, then one name has lost its values."""
        spare = [grouped((t for t in side if self.unpaired[t].tied), lambda t: t.sizes) for side in (olds, news)]
        for sizes, alike in spare[0].items():
            yield from self._matching.scheme.pair_up(alike, spare[1].get(sizes, []), insist=True)

    def _tie_to_the_paired(self) -> None:
        """A fault in tied weights is told once."""
        sides = {
            True: (grouped((link.baseline for link in self._changed), signature_of), self._matching.candidate),
            False: (grouped((link.candidate for link in self._changed), signature_of), self._matching.baseline),
        }
        partner = {one: other for link in self._changed for one, other in permutations(link.sides)}
        for tensor, unpaired in self.unpaired.items():
            changed, other = sides[unpaired.in_baseline]
            copies = [
                each for each in changed.get(signature_of(tensor), ()) if values.same_bits(each.array, tensor.array)
            ]
            partners = {partner[each] for each in copies}
            if shared := self._in_memory.get(tensor.memory):
                self.unpaired[tensor] = Unpaired(tensor, unpaired.in_baseline, shared, tied=True)
            elif copies and self._are_tied(tensor, copies, (each for each in other.tensors if each not in partners)):
                self.unpaired[tensor] = Unpaired(tensor, unpaired.in_baseline, copies[0], tied=True)


def _similar_pairs(baseline: Sequence[Tensor], candidate: Sequence[Tensor]) -> Iterator[Pair]:
    """Tensors that were both renamed and spoilt. This only words a fault: it never makes anything pass."""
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


def _most_alike(olds: list[Tensor], news: list[Tensor]) -> Iterator[Pair]:
    spreads, taken = np.stack([_spread(new.array) for new in news]), np.zeros(len(news), bool)
    shapes = grouped(range(len(news)), lambda at: news[at].array.shape)
    for old in olds:
        check_time()
        scores = _similarity(_spread(old.array), spreads)
        for shape, places in shapes.items():
            for axes in _orders(old.array, shape):
                transposed = _similarity(_spread(old.array.transpose(axes)), spreads[places])
                scores[places] = np.maximum(scores[places], transposed)
        scores[taken] = 0
        if scores[best := int(scores.argmax())] >= _LEAST_SIMILARITY:
            taken[best] = True
            yield old, news[best]


def _orders(array: Array, shape: tuple[int, ...]) -> list[values.Axes]:
    return list(islice(values.axis_orders(array.shape, shape), _MOST_ORDERS))


def nearest_axes(baseline: Array, candidate: Array) -> values.Axes | None:
    """The order of axes in which to set a changed tensor against its baseline. None if its shape is just another."""
    wanted = _spread(candidate)[None]
    scores = {
        axes: _similarity(_spread(baseline.transpose(axes)), wanted)[0] for axes in _orders(baseline, candidate.shape)
    }
    if scores and scores[best := max(scores, key=lambda axes: scores[axes])] >= _LEAST_SIMILARITY:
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


def _similarity(one: Array, others: Array) -> Array:
    """For each row of `others`: the share of its values that are nearly the same, or a high correlation."""
    if not one.size:
        return np.zeros(len(others))
    margin = np.minimum(0.01 * np.abs(one), 0.1 * one.std())
    near: Array = ((np.abs(others - one) <= margin) & (one != 0)).sum(axis=1) / max(np.count_nonzero(one), 1)
    if one.size < 16:
        return near
    one, others = one - one.mean(), others - others.mean(axis=1, keepdims=True)
    correlation = (others * one).sum(axis=1) / np.maximum(np.sqrt((others**2).sum(axis=1) * (one**2).sum()), 1e-300)
    similarity: Array = np.maximum(near, correlation**3)
    return similarity
