"""Whether a candidate agrees with itself from call to call, and what it means for the cell if it does not."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from bitwatch.probes.errors import Failure
from bitwatch.probes.numerics.compare import overall
from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.numerics.verdict import Verdict
from bitwatch.probes.ort.later_calls import LaterCalls
from bitwatch.probes.ort.side_run import SideRun
from bitwatch.probes.result import UNNAMED_CASE, Comparison, Finding, Status

NONDETERMINISTIC, OVERWRITTEN = "nondeterministic", "overwritten"
Compare = Callable[[Mapping[str, Array], Mapping[str, Array]], list[Comparison]]


@dataclass(frozen=True)
class _Lapse:
    kind: str
    number: int
    """Of the case."""
    how_often: str
    comparisons: list[Comparison]
    """Of what it gave at first with what it gave, or held, later."""

    @property
    def fails(self) -> bool:
        return any(each.status.fails for each in self.comparisons)


def judge_later_calls(
    verdict: Verdict, baseline: SideRun, candidate: SideRun, names: Sequence[str | None], compare: Compare
) -> None:
    lapses = sorted(_lapses(candidate, candidate.later, compare), key=lambda each: not each.fails)
    for lapse in {each.kind: each for each in reversed(lapses)}.values():
        case = names[lapse.number]
        feed = f"{case or UNNAMED_CASE}, {'called again' if lapse.kind == NONDETERMINISTIC else 'after later calls'}"
        comparisons = [each.model_copy(update={"feed": feed}) for each in lapse.comparisons]
        message = f"{lapse.how_often} {overall(comparisons, 'output')[1]}"
        if lapse.fails and _has_too(baseline, lapse.kind, compare):
            message += " So does the baseline, so their agreement may be chance."
        elif lapse.fails:
            _fail(verdict, case or UNNAMED_CASE, message, [each for each in comparisons if each.status.fails])
        verdict.findings.append(Finding(kind=lapse.kind, message=message))


def _lapses(run: SideRun, later: LaterCalls | None, compare: Compare) -> Iterator[_Lapse]:
    if later is None:
        return
    for number, now in later.overwritten.items():
        if not isinstance(before := run.outcomes[number], Failure):
            words = "The candidate overwrites outputs that it has returned, in later calls."
            yield _Lapse(OVERWRITTEN, number, words, compare(before, now))
    for repeats in () if run.setup.model.graph.is_random else later.repeats:
        for other in repeats.others:
            words = f"The candidate disagrees with itself, in {repeats.differing} of {repeats.calls} further calls."
            yield _Lapse(NONDETERMINISTIC, repeats.number, words, compare(repeats.first, other))


def _has_too(baseline: SideRun, kind: str, compare: Compare) -> bool:
    return any(each.kind == kind and each.fails for each in _lapses(baseline, baseline.later_calls, compare))


def _fail(verdict: Verdict, case: str, reason: str, comparisons: Sequence[Comparison]) -> None:
    verdict.comparisons += comparisons
    if not verdict.status.fails:
        verdict.overrule(Status.MISMATCH, reason)
    row = next((row for row in verdict.cases if row.name == case), None)
    before = row.status if row else next(iter(verdict.case_counts))
    if not before.fails:
        verdict.case_counts.subtract([before])
        verdict.case_counts.update([Status.MISMATCH])
        verdict.case_counts = +verdict.case_counts
    if row and not before.fails:
        row.status, row.reason = Status.MISMATCH, reason
        verdict.cases.sort(key=lambda each: -each.status.severity)
