"""How a conversion renames, learnt from the tensors whose values show where they went."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial

from bitwatch.probes.files.ordering import grouped
from bitwatch.probes.weights.names import Words, affinity, label_of
from bitwatch.probes.weights.tensor import Link, Pair, Tensor
from bitwatch.probes.weights.ties import role_of

Pairing = Callable[[list[Tensor], list[Tensor]], Iterable[Pair]]
_LARGEST_MODULE = 32  # more tensors than this under one parent is a flat list, which says nothing


class Scheme:
    def __init__(self) -> None:
        self._modules: dict[str, set[str]] = defaultdict(set)
        self._words: set[tuple[Words, Words]] = set()
        self._leaves: set[tuple[str, str]] = set()
        self._numbers: dict[tuple[int, ...], set[tuple[int, ...]]] = defaultdict(set)

    def learn(self, baseline: Tensor, candidate: Tensor) -> None:
        old, new = baseline.label, candidate.label
        if old.module and new.module:
            self._modules[old.module].add(new.module)
        self._words.add((old.words, new.words))
        self._leaves.add((old.leaf, new.leaf))
        self._numbers[old.numbers].add(new.numbers)

    def evidence(self, baseline: Tensor, candidate: Tensor) -> tuple[int, ...]:
        """Greater where the names are likelier to stand for each other."""
        old, new = baseline.label, candidate.label
        return (
            baseline.known_as == candidate.known_as,
            new.module in self._modules.get(old.module, ()),
            (old.words, new.words) in self._words,
            affinity(old.words, new.words),
            (old.leaf, new.leaf) in self._leaves,
            new.numbers in self._numbers.get(old.numbers, (old.numbers,)),
            old.numbers[:1] == new.numbers[:1],
        )

    def pair_up(self, baseline: Sequence[Tensor], candidate: Sequence[Tensor], insist: bool) -> list[Pair]:
        """The pairs that the names support. With `insist`, as many as there can be."""
        pairs: list[Pair] = []
        taken: set[Tensor] = set()
        steps: list[Pairing] = [by_name, self._by_module, partial(self._by_words, taken)]
        if insist:
            steps += [self._by_module_alone, partial(self._by_best_guess, taken)]
        for propose in steps:
            olds, news = ([each for each in side if each not in taken] for side in (baseline, candidate))
            for pair in propose(olds, news):
                if taken.isdisjoint(pair):
                    taken.update(pair)
                    pairs.append(pair)
        return pairs

    def namesakes(self, baseline: list[Tensor], candidate: list[Tensor]) -> Iterator[Pair]:
        """Pairs of one shape, with the same name or in modules that correspond."""
        taken: set[Tensor] = set()
        for pair in (*by_name(baseline, candidate), *self._by_module_alone(baseline, candidate)):
            if pair[0].sizes == pair[1].sizes and taken.isdisjoint(pair):
                taken.update(pair)
                yield pair

    def by_spelling(self, baseline: Sequence[Tensor], candidate: Sequence[Tensor]) -> Iterator[Pair]:
        """Tensors of one shape whose names are mostly the same, where no other tensor shows how such names change."""
        slots = grouped(candidate, lambda each: (each.sizes, each.label.numbers))
        for old in baseline:
            expected = sorted(self._numbers.get(old.label.numbers, {old.label.numbers}))
            near = [new for numbers in expected for new in slots.get((old.sizes, numbers), ())]
            if new := max(near, key=lambda each: self.evidence(old, each), default=None):
                one, other = set(old.label.words), set(new.label.words)
                if len(one & other) >= 0.6 * max(len(one), len(other), 1):
                    slots[new.sizes, new.label.numbers].remove(new)
                    yield old, new

    def _by_module(self, baseline: list[Tensor], candidate: list[Tensor]) -> Iterator[Pair]:
        for old, new in self._by_module_alone(baseline, candidate):
            if (old.label.leaf, new.label.leaf) in self._leaves or old.label.words[-1:] == new.label.words[-1:]:
                yield old, new

    def _by_module_alone(self, baseline: list[Tensor], candidate: list[Tensor]) -> Iterator[Pair]:
        modules = grouped(candidate, lambda each: each.label.module)
        pairs = [
            (old, new)
            for old in baseline
            for module in sorted(self._modules.get(old.label.module, ()))[:_LARGEST_MODULE]
            for new in modules.get(module, [])[:_LARGEST_MODULE]
        ]
        yield from sorted(pairs, key=lambda pair: self.evidence(*pair), reverse=True)

    def _by_words(self, taken: set[Tensor], baseline: list[Tensor], candidate: list[Tensor]) -> Iterator[Pair]:
        olds, news = _by_layer(baseline), _by_layer(candidate)
        known = [pair for pair in self._words if pair[0] in olds and pair[1] in news]
        for old, new in sorted(known, key=lambda pair: (-affinity(*pair), pair)):
            yield from self._across_layers(olds[old], news[new], taken, insist=False)

    def _by_best_guess(self, taken: set[Tensor], baseline: list[Tensor], candidate: list[Tensor]) -> Iterator[Pair]:
        olds, news = _by_layer(baseline), _by_layer(candidate)
        roles = {words: role_of(alike[0]) for words, alike in (*olds.items(), *news.items())}

        def likelihood(pair: tuple[Words, Words]) -> tuple[int, ...]:
            same_role = roles[pair[0]] is not None and roles[pair[0]] == roles[pair[1]]
            return pair in self._words, same_role, affinity(*pair), len(olds[pair[0]]) == len(news[pair[1]])

        for old, new in sorted(itertools.product(olds, news), key=likelihood, reverse=True):
            if not (taken.issuperset(news[new]) or taken.issuperset(olds[old])):
                yield from self._across_layers(olds[old], news[new], taken, insist=True)

    def _across_layers(
        self, olds: list[Tensor], news: list[Tensor], taken: set[Tensor], insist: bool
    ) -> Iterator[Pair]:
        def free(side: list[Tensor]) -> list[Tensor]:
            side[:] = itertools.filterfalse(taken.__contains__, side)
            return side[:]

        if len(free(olds)) != len(free(news)):
            numbered = {each.label.numbers: each for each in free(news)}
            for old in free(olds):
                expected = sorted(self._numbers.get(old.label.numbers, {old.label.numbers}))
                yield from ((old, numbered[numbers]) for numbers in expected if numbers in numbered)
            if not insist:
                return
        yield from zip(free(olds), free(news), strict=False)


def by_name(baseline: list[Tensor], candidate: list[Tensor]) -> Iterator[Pair]:
    named = {each.known_as: each for each in candidate}
    return ((each, named.pop(each.known_as)) for each in baseline if each.known_as in named)


def _by_layer(tensors: list[Tensor]) -> dict[Words, list[Tensor]]:
    return grouped(sorted(tensors, key=lambda each: each.label.order), lambda each: each.label.words)


class _Correspondence:
    """What one part of a name, such as its module, becomes on the other side."""

    def __init__(self, part: Callable[[Tensor], Hashable], links: Sequence[Link], unchanged: bool) -> None:
        self._part = part
        self._votes = Counter(map(self.of, links))
        self._from = grouped(self._votes, lambda pair: pair[0])
        olds, news = (Counter(self.of(link)[side] for link in links) for side in (0, 1))
        groups = {pair: votes for pair, votes in self._votes.items() if pair[0] and olds[pair[0]] > 1}
        kept = sum(votes for (old, new), votes in groups.items() if 2 * votes > max(olds[old], news[new]))
        self._is_regular = unchanged or 2 * kept > sum(groups.values())

    def of(self, link: Link) -> tuple[Hashable, Hashable]:
        return self._part(link.baseline), self._part(link.candidate)

    def supports(self, link: Link) -> bool:
        return self._is_regular and all(self.of(link)) and self._votes[self.of(link)] > 1

    def against(self, link: Link) -> int:
        """How many others of its group there are, if they all went to one place, and it alone to another."""
        own = self.of(link)
        pairs = self._from[own[0]]
        alone = self._is_regular and own[0] and self._votes[own] == 1 and len(pairs) == 2
        return sum(self._votes[pair] for pair in pairs if pair != own) if alone else 0


class ConstantTensors:
    """Any two tensors of one value, such as fresh biases, look alike, so only the scheme can tell them apart."""

    def __init__(self, links: Sequence[Link]) -> None:
        links = [link for link in links if not link.whole]
        telling = [link for link in links if not link.baseline.is_uniform]
        renamed = [link for link in links if link.baseline.known_as != link.candidate.known_as]
        self._unchanged = len(renamed) < len(links) and all(link.baseline.is_uniform for link in renamed)
        self._modules, self._blocks, self._kinds = (
            _Correspondence(part, links, self._unchanged) for part in (_module, _block, _kind)
        )
        self._shown_modules = set(map(self._modules.of, telling))
        self._leaves = Counter(link.leaves for link in links)
        suspects = [link for link in renamed if link.baseline.is_uniform and not link.found_in]
        self.unrelated = [link for link in suspects if self._breaks_scheme(link)]
        """Each is a tensor that was lost and another that was added."""
        self.unconfirmed = [link for link in suspects if not (self._breaks_scheme(link) or self._is_supported(link))]

    def _breaks_scheme(self, link: Link) -> bool:
        if _is_respelt(link) or (self._modules.of(link) in self._shown_modules and self._leaves[link.leaves] > 1):
            return False
        # One other layer is too little to outweigh a module that stays together, such as a fresh norm.
        together = self._modules.supports(link)
        if self._kinds.against(link) > together or self._modules.against(link) or self._blocks.against(link) > 1:
            return True
        similar = not _innermost(link.baseline).isdisjoint(_innermost(link.candidate))
        return self._unchanged and not (self._kinds.supports(link) or (together and similar))

    def _is_supported(self, link: Link) -> bool:
        return _is_respelt(link) or self._modules.supports(link) or self._kinds.supports(link)


def _is_respelt(link: Link) -> bool:
    old, new = link.baseline.label, link.candidate.label
    return bool(old.words) and (old.words, old.numbers) == (new.words, new.numbers)


def _innermost(tensor: Tensor) -> set[str]:
    return set(label_of(label_of(tensor.label.module).leaf).words)


def _module(tensor: Tensor) -> Hashable:
    return tensor.label.module


def _block(tensor: Tensor) -> Hashable:
    return tensor.label.numbers and tensor.label.block


def _kind(tensor: Tensor) -> Hashable:
    """The same for a tensor and its like in every other layer."""
    return tensor.label.words and (tensor.label.words, tensor.array.ndim)
