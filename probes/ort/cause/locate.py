"""The search for the smallest cut that fails as the whole model does."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from bitwatch.probes.numerics.compare import DEFAULT
from bitwatch.probes.ort.cause.anatomy import Nodes
from bitwatch.probes.ort.cause.faults import WRONG_NUMBERS, Fault, Judge, error_size, worst
from bitwatch.probes.ort.cause.shrink import Attempt, by_removal, by_tail, by_windows
from bitwatch.probes.ort.cause.trials import Trial, Trials

SMALL = 4
"""A cut of up to this many nodes is an answer as it stands."""
LARGE = 48
"""Beyond the largest pattern that ONNX Runtime fuses. Only runs of nodes are dropped from a cut above it."""
LEAST_JUMP = 30
"""How many times a cut's last node must multiply the error for it to count as a place, and not as build-up."""
SCAN_NODES = 32
WORSE_BY = 3

Test = Callable[[Trial], Fault | None]


@dataclass(frozen=True)
class Place:
    trial: Trial
    fault: Fault


class Locator:
    """`shown` and `origin` hold the best so far, whenever time runs out."""

    def __init__(self, trials: Trials, judge: Judge, whole: Fault) -> None:
        self._trials, self._judge, self._whole, self._repeats = trials, judge, whole, 1
        self._anatomy = trials.candidate.anatomy
        self.shown: Place | None = None
        """The smallest cut with the whole's symptom."""
        self.origin: Place | None = None
        """A smaller one that starts it, such as the wrong shape behind an error."""
        self.gradual = False
        self._best: Place | None = None
        self._passed: set[tuple[Nodes, bool]] = set()

    @property
    def place(self) -> Place | None:
        return self.origin or self.shown

    def locate(self, repeats: int) -> None:
        """A cut passes only if it does so `repeats` times. A second search starts from the first one's result."""
        start = self.shown.trial.nodes if self.shown else self._anatomy.all
        self._repeats = repeats
        try:
            self._shrink(start, self._is_like_whole)
            if (
                self._best
                and not self._whole.is_crash
                and not self._is_gradual(self._best)
                and not self._matters(self._best.trial)
            ):
                # A difference that never reaches the outputs, such as one under a mask. Every cut must now prove that.
                self._shrink(self._anatomy.all, lambda trial: self._is_like_whole(trial, must_matter=True))
        finally:
            self.shown = self._best or self.shown
        self._trace_origin()

    def look_for_worse(self, place: Place) -> None:
        """Halving stops at the first place that fails, which may be mere noise ahead of a gross fault."""
        anatomy, seams = self._anatomy, self._trials.seams
        items, sizes = sorted(anatomy.all - anatomy.constant), {}
        for start in range(0, len(items), SCAN_NODES // 2):
            nodes = seams.with_weights(anatomy, seams.closed(frozenset(items[start : start + SCAN_NODES])))
            if nodes not in sizes and (trial := self._trials.run(nodes)):
                sizes[nodes] = fault.size if (fault := self._is_like_whole(trial)) else 0
                trial.discard()
        window = max(sizes, key=sizes.__getitem__, default=None)
        if window is None or sizes[window] <= WORSE_BY * place.fault.size:
            return
        least = sizes[window] / WORSE_BY
        self._shrink(
            window, lambda trial: fault if (fault := self._is_like_whole(trial)) and fault.size >= least else None
        )
        if self._best and not self._is_gradual(self._best) and self._matters(self._best.trial):
            self.shown = self._best
            self._trace_origin()

    def _trace_origin(self) -> None:
        self.origin = None
        if self.shown and len(self.shown.trial.nodes) > SMALL:
            self._shrink(self.shown.trial.nodes, self._departs)
            found = self._best
            if found and len(found.trial.nodes) < len(self.shown.trial.nodes) and self._matters(found.trial):
                self.origin = found
        self.gradual = bool(self.place and self._is_gradual(self.place))

    def fails_elsewhere(self, place: Place) -> bool:
        """Whether the rest of the graph still fails, given the baseline's results for this place."""
        seams, anatomy = self._trials.seams, self._anatomy
        rest = seams.with_weights(anatomy, seams.closed(anatomy.all - anatomy.constant - place.trial.nodes))
        trial = self._trials.run(rest)
        return bool(trial and self._is_like_whole(trial))

    def widen(self, place: Place, is_enough: Callable[[Trial], bool]) -> bool:
        """Look around a place for a cut that is enough. Half of a pattern may fuse too, and be wrong its own way."""
        near = range(
            min(place.trial.nodes - self._anatomy.constant, default=0) - LARGE // 2, max(place.trial.nodes) + LARGE // 2
        )
        self._shrink(
            self._anatomy.all.intersection(near),
            lambda trial: fault if (fault := self._is_like_whole(trial)) and is_enough(trial) else None,
        )
        if self._best:
            self.shown, self.origin = self._best, None
        return self._best is not None

    def _is_like_whole(self, trial: Trial, must_matter: bool = False) -> Fault | None:
        faults = [fault for fault in self._judge.faults(trial.baseline, trial.candidate) if fault.is_like(self._whole)]
        return worst(faults) if faults and (not must_matter or self._matters(trial)) else None

    def _departs(self, trial: Trial) -> Fault | None:
        """By more than rounding, whatever the probe's own tolerance."""
        faults = replace(self._judge, tolerance_for=lambda _: DEFAULT).faults(trial.baseline, trial.candidate)
        return worst([fault for fault in faults if not fault.is_crash or fault.is_like(self._whole)])

    def _matters(self, trial: Trial) -> bool:
        """Whether the cut's difference alone, carried to the end of the model, brings about the whole's symptom."""
        ends = self._trials.carried_on(trial)
        if ends is None:
            return True
        return any(
            fault.is_like(self._whole) or (fault.is_crash and self._whole.symptom != "values")
            for fault in self._judge.faults(*ends)
        )

    def _is_gradual(self, place: Place) -> bool:
        nodes, size = place.trial.nodes, place.fault.size
        if len(nodes - self._anatomy.constant) <= SMALL or place.fault.symptom not in WRONG_NUMBERS:
            return False
        seams = self._trials.seams
        last = self._anatomy.producer.get(place.fault.tensor or "", max(nodes))
        inside = set(self._anatomy.writes(nodes))

        def is_edge(name: str) -> bool:
            return name not in inside or seams.carries(name)

        # The tensors that the last node reads, or the nearest before them that can be shown.
        tail = self._anatomy.upstream(self._anatomy.nodes[last].output, is_edge)
        before = [name for name in self._anatomy.needs(tail) if name in inside]
        earlier = self._trials.run(self._anatomy.upstream(before, lambda name: name not in inside), before)
        if earlier is None or self._is_like_whole(earlier):
            return False
        sizes = map(error_size, self._judge.compare(earlier.baseline, earlier.candidate))
        return LEAST_JUMP * max(sizes, default=0) > size

    def _shrink(self, start: Nodes, test: Test) -> None:
        self._best, self._passed = None, set()
        attempt: Attempt[int] = functools.partial(self._attempt, test, start)
        items = self._with_either_shapes(by_windows, sorted(start - self._anatomy.constant), attempt)
        if self._best is None and self._attempt(test, start, items, whole=True) is None:
            return
        assert self._best
        while len(items) > LARGE:
            before = len(items)
            items = by_tail(self._feeding_the_fault(items, attempt), attempt)
            items = by_removal(items, attempt, finest=len(items) // 12 + 1)
            if len(items) > 0.8 * before:
                break
        if len(items) > LARGE and self._is_gradual(self._best):
            return
        self._with_either_shapes(by_removal, self._feeding_the_fault(items, attempt), attempt)
        by_removal(sorted(self._best.trial.nodes), functools.partial(self._attempt, test, start, with_weights=False))

    def _with_either_shapes(
        self, method: Callable[[list[int], Attempt[int]], list[int]], items: list[int], attempt: Attempt[int]
    ) -> list[int]:
        """Nodes that only tell ONNX Runtime a shape, or only hide one, can go once it is declared the other way."""
        trials, usual = self._trials, self._trials.fixed_shapes
        items = method(items, attempt)
        if len(items) > SMALL:
            trials.fixed_shapes = not usual
            items = method(items, attempt)
        trials.fixed_shapes = self._best.trial.fixed_shapes if self._best else usual
        return items

    def _feeding_the_fault(self, items: list[int], attempt: Attempt[int]) -> list[int]:
        """Without the branches that do not lead to the tensor that differs."""
        if self._best is None or self._best.fault.tensor is None:
            return items
        inside = set(self._anatomy.writes(self._best.trial.nodes))
        feeding = self._anatomy.upstream([self._best.fault.tensor], lambda name: name not in inside)
        return attempt([place for place in items if place in feeding]) or items

    def _attempt(
        self, test: Test, start: Nodes, items: Sequence[int], whole: bool = False, with_weights: bool = True
    ) -> list[int] | None:
        anatomy, seams = self._anatomy, self._trials.seams
        limit = len(self._best.trial.nodes if self._best else start)
        asked = seams.with_weights(anatomy, frozenset(items)) if with_weights else frozenset(items)
        nodes = seams.with_weights(anatomy, seams.closed(asked)) if with_weights else seams.closed(asked)
        if len(nodes) >= limit and not whole:  # closing it brought back all that was taken away
            nodes = seams.trimmed(asked)
        if not nodes or (len(nodes) >= limit and not whole) or (nodes, self._trials.fixed_shapes) in self._passed:
            return None
        if self._whole.symptom == "signal":
            self._trials.candidate.runner.restart()  # or one cut's damage to the heap could kill the next
        if trial := self._trials.run(nodes):
            for repeat in range(self._repeats):
                trial = self._trials.again(trial) if repeat else trial
                if fault := test(trial):
                    if self._best:
                        self._best.trial.discard()
                    self._best = Place(trial, fault)
                    return sorted(nodes - anatomy.constant if with_weights else nodes)
            trial.discard()
        self._passed.add((nodes, self._trials.fixed_shapes))
        return None
