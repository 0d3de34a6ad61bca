"""Cutting a set of nodes down to the smallest part that still meets a test."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from bitwatch.probes.ort.cause.anatomy import Nodes
from bitwatch.probes.ort.cause.faults import Fault
from bitwatch.probes.ort.cause.shrink import Attempt, by_removal, by_tail, by_windows
from bitwatch.probes.ort.cause.trials import Trial, Trials

SMALL = 4
"""A cut of up to this many nodes is an answer as it stands."""
LARGE = 48
"""Beyond the largest pattern that ONNX Runtime fuses. Only runs of nodes are dropped from a cut above it."""

Test = Callable[[Trial], Fault | None]


@dataclass(frozen=True)
class Place:
    trial: Trial
    fault: Fault


class Cutter:
    """`best` is the smallest so far, whenever time runs out."""

    def __init__(self, trials: Trials, is_gradual: Callable[[Place], bool], fresh_process: bool) -> None:
        self._trials, self._is_gradual, self._fresh_process = trials, is_gradual, fresh_process
        self._anatomy = trials.candidate.anatomy
        self.repeats = 1
        """A cut passes only if it does so this many times."""
        self.best: Place | None = None
        self._passed: set[tuple[Nodes, bool]] = set()

    def smallest(self, start: Nodes, test: Test) -> Place | None:
        self.best, self._passed = None, set()
        attempt: Attempt[int] = functools.partial(self._attempt, test, start)
        items = self._with_either_shapes(by_windows, sorted(start - self._anatomy.constant), attempt)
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
        inside = set(self._anatomy.writes(self.best.trial.nodes))
        feeding = self._anatomy.upstream([self.best.fault.tensor], lambda name: name not in inside)
        return attempt([place for place in items if place in feeding]) or items

    def _attempt(
        self, test: Test, start: Nodes, items: Sequence[int], whole: bool = False, with_weights: bool = True
    ) -> list[int] | None:
        anatomy, seams = self._anatomy, self._trials.seams
        limit = len(self.best.trial.nodes if self.best else start)
        asked = seams.with_weights(anatomy, frozenset(items)) if with_weights else frozenset(items)
        nodes = seams.with_weights(anatomy, seams.closed(asked)) if with_weights else seams.closed(asked)
        if len(nodes) >= limit and not whole:  # closing it brought back all that was taken away
            nodes = seams.trimmed(asked)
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
                    return sorted(nodes - anatomy.constant if with_weights else nodes)
            trial.discard()
        self._passed.add((nodes, self._trials.fixed_shapes))
        return None
