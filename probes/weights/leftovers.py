"""Explaining the tensors whose values the other side lacks, or has fewer times."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations

from bitwatch.probes.files.ordering import grouped
from bitwatch.probes.weights import resemblance
from bitwatch.probes.weights.lookup import look_of
from bitwatch.probes.weights.matching import Matching, Side
from bitwatch.probes.weights.patterns import matches
from bitwatch.probes.weights.scheme import Pair
from bitwatch.probes.weights.tensor import Link, Tensor
from bitwatch.probes.weights.ties import are_tied_by_name, role_of
from bitwatch.probes.weights.values import relation, same_bits


@dataclass(frozen=True)
class Single:
    """A tensor that has no partner."""

    tensor: Tensor
    in_baseline: bool
    copy_of: Tensor | None
    """A tensor of its own side that has the same values, and a partner."""
    tied: bool
    across: Link | None = None
    """To the tensor of the other side that has its values, perhaps after a cast."""


class Leftovers:
    def __init__(self, matching: Matching, tied: Sequence[str]) -> None:
        self._matching, self._tied = matching, tied
        self._partner = {link.baseline: link.candidate for link in matching.links}
        self._partner |= {new: old for old, new in self._partner.items()}
        placed = [*self._partner, *(cut.whole for cut in matching.cuts)]
        self._in_memory = {each.memory: each for each in placed if each.memory}
        self._in_baseline = {link.baseline for link in matching.links}
        self._partners_of_parts = grouped((each for each, other in self._partner.items() if other.whole), look_of)
        self._changed: list[Link] = []
        self.singles = {
            tensor: self._single(tensor, side, other)
            for side, other in ((matching.baseline, matching.candidate), (matching.candidate, matching.baseline))
            for tensor in side.free
        }
        self.copies: dict[Tensor, Tensor] = {}
        """For a tensor that was overwritten with another's values, that other."""
        scheme = matching.scheme
        surest_first = (self._by_name, self._by_resemblance, self._by_scheme, scheme.namesakes, scheme.by_spelling)
        for find in (*surest_first, self._into_gaps, self._by_role, self._tied_and_changed, self._tied_differently):
            for old, new in list(find(self._free(True), self._free(False))):
                if matching.unrelated.isdisjoint((old, new)) or relation(old.array, new.array) is None:
                    self._pair(old, new)
        self._tie_to_the_paired()

    def _free(self, in_baseline: bool) -> list[Tensor]:
        return [tensor for tensor, single in self.singles.items() if single.in_baseline == in_baseline]

    def _single(self, tensor: Tensor, side: Side, other: Side) -> Single:
        if shared := self._in_memory.get(tensor.memory):
            return Single(tensor, side.is_baseline, shared, tied=True)
        links = {link.candidate if side.is_baseline else link.baseline: link for link in other.lookup.links_to(tensor)}
        across = [each for each in links if each not in other.free]
        across.sort(key=lambda each: each.array.dtype != tensor.array.dtype)
        # Where the other side's tensor was cut, its parts hold the copy.
        copies = [self._partner.get(each, each) for each in across]
        # A part of a cut is in no lookup, but its partner is on this side.
        alike = self._partners_of_parts.get(look_of(tensor), ())
        copies += [
            each
            for each in alike
            if (each in self._in_baseline) == side.is_baseline and same_bits(each.array, tensor.array)
        ]
        tied = bool(copies) and self._are_tied(tensor, copies, (each for each in other.tensors if each not in links))
        copy_of = copies[0] if copies and (tied or not tensor.is_uniform) else None
        return Single(tensor, side.is_baseline, copy_of, tied, links[across[0]] if across else None)

    def _are_tied(self, tensor: Tensor, copies: list[Tensor], unlike: Iterable[Tensor]) -> bool:
        declared = any(matches(pattern, each) for pattern in self._tied for each in (tensor, *copies))
        return declared or are_tied_by_name(tensor, copies, unlike)

    def _pair(self, old: Tensor, new: Tensor) -> None:
        if (source := self.singles[new].copy_of) and not new.is_uniform:
            self.copies[new] = source
        del self.singles[old], self.singles[new]
        self._in_memory |= {each.memory: each for each in (old, new) if each.memory}
        self._changed.append(Link(old, new, None))
        self._matching.add(self._changed[-1])
        self._matching.scheme.learn(old, new)

    def _by_name(self, olds: list[Tensor], news: list[Tensor]) -> Iterator[Pair]:
        named = {each.known_as: each for each in news}
        return ((old, named.pop(old.known_as)) for old in olds if old.known_as in named)

    def _by_resemblance(self, olds: list[Tensor], news: list[Tensor]) -> Iterator[Pair]:
        return resemblance.pairs(*([each for each in side if not self.singles[each].copy_of] for side in (olds, news)))

    def _by_scheme(self, olds: list[Tensor], news: list[Tensor]) -> Iterator[Pair]:
        for old, new in self._matching.scheme.pair_up(olds, news, insist=False):
            if old.sizes == new.sizes or not (self.singles[old].tied or self.singles[new].tied):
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
            if alike and (self.singles[old].copy_of or self.singles[alike[0]].copy_of):
                yield old, alike.pop(0)

    def _tied_and_changed(self, olds: list[Tensor], news: list[Tensor]) -> Iterator[Pair]:
        """The candidate does not store them once if it has a spoilt second copy."""
        spare = [each for each in olds if self.singles[each].tied]
        return resemblance.pairs(spare, [each for each in news if not self.singles[each].copy_of])

    def _tied_differently(self, olds: list[Tensor], news: list[Tensor]) -> Iterator[Pair]:
        """If each side has a spare name, tied to another tensor, then one name has lost its values."""
        spare = [grouped((t for t in side if self.singles[t].tied), lambda t: t.sizes) for side in (olds, news)]
        for sizes, alike in spare[0].items():
            yield from self._matching.scheme.pair_up(alike, spare[1].get(sizes, []), insist=True)

    def _tie_to_the_paired(self) -> None:
        """A fault in tied weights is told once."""
        sides = {
            True: (grouped((link.baseline for link in self._changed), look_of), self._matching.candidate),
            False: (grouped((link.candidate for link in self._changed), look_of), self._matching.baseline),
        }
        partner = {one: other for link in self._changed for one, other in permutations((link.baseline, link.candidate))}
        for tensor, single in self.singles.items():
            changed, other = sides[single.in_baseline]
            copies = [each for each in changed.get(look_of(tensor), ()) if same_bits(each.array, tensor.array)]
            partners = {partner[each] for each in copies}
            if shared := self._in_memory.get(tensor.memory):
                self.singles[tensor] = Single(tensor, single.in_baseline, shared, tied=True)
            elif copies and self._are_tied(tensor, copies, (each for each in other.tensors if each not in partners)):
                self.singles[tensor] = Single(tensor, single.in_baseline, copies[0], tied=True)
