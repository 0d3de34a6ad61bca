"""Making the cell's fault happen again, and seeing whether each side agrees with itself."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from bitwatch.probes.ort.cause.faults import Fault, Judge, behaves_alike, worst
from bitwatch.probes.ort.cause.model_graph import ModelGraph
from bitwatch.probes.ort.cause.runner import Outcome, Runner
from bitwatch.probes.ort.records import Role
from bitwatch.probes.ort.session import Variant
from bitwatch.probes.result import Comparison

FRESH_RUNS = 4
LEAST_HANG_SECONDS = 5
HANG_FACTOR = 30


@dataclass(frozen=True)
class Whole:
    """One side's whole model, and its outcome for each feed."""

    runner: Runner
    graph: ModelGraph
    outcomes: list[Outcome]

    @property
    def path(self) -> Path:
        return self.runner.setup.model.ort_file or self.graph.path


@dataclass(frozen=True)
class Recurrence:
    baseline: Whole
    candidate: Whole
    fault: Fault | None
    feed: int
    """The one on which the fault is worst."""
    unsteady: list[Role]

    @property
    def outcomes(self) -> list[Outcome]:
        return [side.outcomes[self.feed] for side in (self.baseline, self.candidate)]


def recur(
    runners: Sequence[Runner], reason: str, comparisons: Sequence[Comparison] | None, judge: Judge, scratch: Path
) -> Recurrence:
    """Where the new outputs measure just as the cell's `comparisons` did, that is already two processes that agree.

    With none, any fault will do.
    """
    runners[1].runs_twice = "running the model again" in reason
    found = _once(runners, reason, judge, scratch, move_weights=True)
    is_as_before = comparisons is None or _measures(_compared(found, judge)) == _measures(comparisons)
    if found.fault and (found.fault.is_crash or is_as_before):
        return found

    sides = [
        [_run(whole.runner, whole.runner.setup.model.shipped, scratch, fresh=True) for _ in range(count)]
        for whole, count in ((found.baseline, 2), (found.candidate, FRESH_RUNS))
    ]
    unsteady = [
        runner.setup.role
        for runner, runs in zip(runners, sides, strict=True)
        if not all(all(map(behaves_alike, runs[0], run)) for run in runs[1:])
    ]
    if not unsteady and found.candidate.graph.moved_weights:  # where the weights are kept may be what matters
        found = _once(runners, reason, judge, scratch, move_weights=False)
    for outcomes in (found.candidate.outcomes, *sides[1]):
        fault, feed = _worst_fault(found.baseline.outcomes, outcomes, judge)
        if fault:
            return Recurrence(found.baseline, replace(found.candidate, outcomes=outcomes), fault, feed, unsteady)
    return replace(found, unsteady=unsteady)


def _once(runners: Sequence[Runner], reason: str, judge: Judge, scratch: Path, move_weights: bool) -> Recurrence:
    left, right = (runner.setup.model for runner in runners)
    graph = ModelGraph(left, scratch, move_weights)
    start = time.monotonic()
    baseline = Whole(runners[0], graph, _run(runners[0], graph.path, scratch))
    if "hung: it timed out" in reason:  # each cut that hangs costs the whole wait
        setup = runners[1].setup
        patience = min(setup.timeout, max(LEAST_HANG_SECONDS, HANG_FACTOR * (time.monotonic() - start)))
        if "while loading" not in reason:
            runners[1].run_timeout = patience
        elif setup.side.provider == "cpu":  # others may compile for minutes
            runners[1].load_timeout = patience
    if right.sha256 != left.sha256:
        graph = ModelGraph(right, scratch, move_weights)
    candidate = Whole(runners[1], graph, _run(runners[1], graph.path, scratch))
    return Recurrence(baseline, candidate, *_worst_fault(baseline.outcomes, candidate.outcomes, judge), [])


def _run(runner: Runner, model: Path, scratch: Path, fresh: bool = False) -> list[Outcome]:
    if fresh:
        runner.restart()
    return runner.run(Variant(model), [case.files for case in runner.setup.cases], scratch)


def _worst_fault(baseline: list[Outcome], candidate: list[Outcome], judge: Judge) -> tuple[Fault | None, int]:
    by_feed = [judge.faults(*pair) for pair in zip(baseline, candidate, strict=True)]
    fault = worst([fault for faults in by_feed for fault in faults])
    return fault, next((feed for feed, faults in enumerate(by_feed) if fault in faults), 0)


def _compared(found: Recurrence, judge: Judge) -> list[Comparison]:
    pairs = zip(found.baseline.outcomes, found.candidate.outcomes, strict=True)
    return [comparison for pair in pairs for comparison in judge.compare(*pair)]


def _measures(comparisons: Sequence[Comparison]) -> list[object]:
    return [
        (each.name, each.differing, each.bits_flipped, each.max_ulp, each.candidate_mean_abs) for each in comparisons
    ]
