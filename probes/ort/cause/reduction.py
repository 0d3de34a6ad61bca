"""Reducing a set of nodes to the smallest part that still meets a test, which need not be monotonic."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from bitwatch.probes.ort.cause.faults import Fault
from bitwatch.probes.ort.cause.model_graph import Nodes
from bitwatch.probes.ort.cause.trials import Trial, Trials

Item = TypeVar("Item")
SMALL = 4
"""A cut of up to this many nodes is an answer as it stands."""
LARGE = 48
"""Beyond the largest pattern that ONNX Runtime fuses. Only runs of nodes are dropped from a cut above it."""

Test = Callable[[Trial], Fault | None]


Attempt = Callable[[list[Item]], list[Item] | None]
"""None if the test fails, or else the list to go on with, which is shorter than the one being shrunk."""


def by_windows(items: list[Item], attempt: Attempt[Item]) -> list[Item]:
    """Keep a half, or failing that three quarters, for as long as one will do.

    The windows overlap, so a group of neighbours that the middle splits is whole in another.
    """
    while len(items) > 1:
        count = len(items)
        half, quarter = (count + 1) // 2, max(1, count // 4)
        spans = [(0, half), (half, count), (quarter, quarter + half), (0, count - quarter), (quarter, count)]
        tries = (attempt(items[start:stop]) for start, stop in dict.fromkeys(spans) if stop - start < count)
        if (smaller := next((found for found in tries if found is not None), None)) is None:
            break
        items = smaller
    return items


def by_removal(items: list[Item], attempt: Attempt[Item], finest: int = 1) -> list[Item]:
    """Drop ever shorter runs, earliest first, until no run of `finest` items can go."""
    size = max(finest, len(items) // 2)
    while True:
        before, start = len(items), 0
        while start < len(items):
            rest = items[:start] + items[start + size :]
            if rest and (smaller := attempt(rest)) is not None:
                items = smaller
            else:
                start += size
        if size > finest:
            size = max(finest, min(size, len(items)) // 2)
        elif len(items) == before:
            return items


def keeping(test: Callable[[Sequence[Item]], bool]) -> Attempt[Item]:
    return lambda items: items if test(items) else None


def by_tail(items: list[Item], attempt: Attempt[Item]) -> list[Item]:
    """Bisect for a start of the list that will do, and that would not with one item fewer."""
    too_few = 0
    while too_few < len(items) - 1:
        middle = (too_few + len(items)) // 2
        if (smaller := attempt(items[:middle])) is None:
            too_few = middle
        else:
            items = smaller
    return items


@dataclass(frozen=True)
class Place:
    trial: Trial
    fault: Fault


class Reducer:
    """`best` is the smallest so far, whenever time runs out."""

    def __init__(self, trials: Trials, is_gradual: Callable[[Place], bool], fresh_process: bool) -> None:
        self._trials, self._is_gradual, self._fresh_process = trials, is_gradual, fresh_process
        self._model_graph = trials.candidate.graph
        self.repeats = 1
        """A cut passes only if it does so this many times."""
        self.best: Place | None = None
        self._passed: set[tuple[Nodes, bool]] = set()

    def smallest(self, start: Nodes, test: Test) -> Place | None:
        self.best, self._passed = None, set()
        attempt: Attempt[int] = functools.partial(self._attempt, test, start)
        items = self._with_either_shapes(by_windows, sorted(start - self._model_graph.constant), attempt)
        if self.best is None and self._attempt(test, start, items, whole=True) is None:
            return None
        assert self.best
        while len(items) > LARGE:
            before = len(items)
            items = by_tail(self._feeding_the_fault(items, attempt), attempt)
            items = by_removal(items, attempt, finest=len(items) // 12 + 1)
            if len(items) > 0.8 * before:
                break
        if len(items) > LARGE and self._is_gradual(self.best):
            return self.best
        self._with_either_shapes(by_removal, self._feeding_the_fault(items, attempt), attempt)
        by_removal(sorted(self.best.trial.nodes), functools.partial(self._attempt, test, start, with_weights=False))
        return self.best

    def _with_either_shapes(
        self, method: Callable[[list[int], Attempt[int]], list[int]], items: list[int], attempt: Attempt[int]
    ) -> list[int]:
        """Nodes that only tell ONNX Runtime a shape, or only hide one, can go once it is declared the other way."""
        trials, usual = self._trials, self._trials.fixed_shapes
        items = method(items, attempt)
        if len(items) > SMALL:
            trials.fixed_shapes = not usual
            items = method(items, attempt)
        trials.fixed_shapes = self.best.trial.fixed_shapes if self.best else usual
        return items

    def _feeding_the_fault(self, items: list[int], attempt: Attempt[int]) -> list[int]:
        """Without the branches that do not lead to the tensor that differs."""
        if self.best is None or self.best.fault.tensor is None:
            return items
        inside = set(self._model_graph.writes(self.best.trial.nodes))
        feeding = self._model_graph.upstream([self.best.fault.tensor], lambda name: name not in inside)
        return attempt([place for place in items if place in feeding]) or items

    def _attempt(
        self, test: Test, start: Nodes, items: Sequence[int], whole: bool = False, with_weights: bool = True
    ) -> list[int] | None:
        graph, cut_points = self._model_graph, self._trials.cut_points
        limit = len(self.best.trial.nodes if self.best else start)
        asked = cut_points.with_weights(graph, frozenset(items)) if with_weights else frozenset(items)
        nodes = cut_points.with_weights(graph, cut_points.closed(asked)) if with_weights else cut_points.closed(asked)
        if len(nodes) >= limit and not whole:  # closing it brought back all that was taken away
            nodes = cut_points.trimmed(asked)
        if not nodes or (len(nodes) >= limit and not whole) or (nodes, self._trials.fixed_shapes) in self._passed:
            return None
        if self._fresh_process:
            self._trials.candidate.runner.restart()  # or one cut's damage to the heap could kill the next
        if trial := self._trials.run(nodes):
            for repeat in range(self.repeats):
                trial = self._trials.again(trial) if repeat else trial
                if fault := test(trial):
                    if self.best:
                        self.best.trial.discard()
                    self.best = Place(trial, fault)
                    return sorted(nodes - graph.constant if with_weights else nodes)
            trial.discard()
        self._passed.add((nodes, self._trials.fixed_shapes))
        return None
