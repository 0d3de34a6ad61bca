"""How a conversion renames, learnt from the tensors whose values show where they went."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from bitwatch.probes.files.ordering import grouped
from bitwatch.probes.weights.names import Words, affinity
from bitwatch.probes.weights.tensor import Tensor
from bitwatch.probes.weights.ties import role_of

Pair = tuple[Tensor, Tensor]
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
        supported = (_by_name, self._by_module, self._by_words)
        for propose in (*supported, self._by_module_alone, self._somehow) if insist else supported:
            olds, news = ([each for each in side if each not in taken] for side in (baseline, candidate))
            for pair in propose(olds, news, taken):
                if taken.isdisjoint(pair):
                    taken.update(pair)
                    pairs.append(pair)
        return pairs

    def namesakes(self, baseline: list[Tensor], candidate: list[Tensor]) -> Iterator[Pair]:
        """Pairs of one shape, with the same name or in modules that correspond."""
        taken: set[Tensor] = set()
        for pair in (*_by_name(baseline, candidate, taken), *self._by_module_alone(baseline, candidate, taken)):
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

    def _by_module(self, baseline: list[Tensor], candidate: list[Tensor], taken: set[Tensor]) -> Iterator[Pair]:
        for old, new in self._by_module_alone(baseline, candidate, taken):
            if (old.label.leaf, new.label.leaf) in self._leaves or old.label.words[-1:] == new.label.words[-1:]:
                yield old, new

    def _by_module_alone(self, baseline: list[Tensor], candidate: list[Tensor], _: set[Tensor]) -> Iterator[Pair]:
        modules = grouped(candidate, lambda each: each.label.module)
        pairs = [
            (old, new)
            for old in baseline
            for module in sorted(self._modules.get(old.label.module, ()))[:_LARGEST_MODULE]
            for new in modules.get(module, [])[:_LARGEST_MODULE]
        ]
        yield from sorted(pairs, key=lambda pair: self.evidence(*pair), reverse=True)

    def _by_words(self, baseline: list[Tensor], candidate: list[Tensor], taken: set[Tensor]) -> Iterator[Pair]:
        olds, news = _by_layer(baseline), _by_layer(candidate)
        known = [pair for pair in self._words if pair[0] in olds and pair[1] in news]
        for old, new in sorted(known, key=lambda pair: (-affinity(*pair), pair)):
            yield from self._across_layers(olds[old], news[new], taken, insist=False)

    def _somehow(self, baseline: list[Tensor], candidate: list[Tensor], taken: set[Tensor]) -> Iterator[Pair]:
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


def _by_name(baseline: list[Tensor], candidate: list[Tensor], _: set[Tensor]) -> Iterator[Pair]:
    named = {each.known_as: each for each in candidate}
    return ((each, named[each.known_as]) for each in baseline if each.known_as in named)


def _by_layer(tensors: list[Tensor]) -> dict[Words, list[Tensor]]:
    return grouped(sorted(tensors, key=lambda each: each.label.order), lambda each: each.label.words)
