"""The one judge: comparisons and failures in, a verdict out."""

import fnmatch
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from bitwatch.probes.errors import Failure, listing
from bitwatch.probes.keys import Strict
from bitwatch.probes.numerics.compare import compare_named, overall, tensor_findings
from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.numerics.tolerance import Tolerance
from bitwatch.probes.result import Comparison, Finding, Status

Outcome = Mapping[str, Array] | Failure
"""What one side made of one case."""
_BOOKKEEPING = ("[length]", ".keys")  # what a sequence or a map sends beside its values


def matches(name: str, pattern: str) -> bool:
    """A name with brackets in it, such as blocks[0], matches itself."""
    return name == pattern or fnmatch.fnmatchcase(name, pattern.replace("[", "[[]"))


class ToleranceKeys(Strict):
    tolerance: Tolerance = Tolerance()
    output_tolerance: dict[str, Tolerance] = {}

    def tolerance_for(self, name: str) -> Tolerance:
        """By its name, or a pattern. An element of a sequence, such as `scores[0]`, may take that of the whole."""
        own = self.output_tolerance
        keys = [name, *(pattern for pattern in own if matches(name, pattern)), name.rpartition("[")[0]]
        return next((own[key] for key in keys if key in own), self.tolerance)

    @property
    def tolerances_in_words(self) -> str:
        return "; ".join([str(self.tolerance), *(f"{name}: {own}" for name, own in self.output_tolerance.items())])


@dataclass
class Verdict:
    status: Status
    reason: str
    failure: Failure | None = None
    comparisons: list[Comparison] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    is_vacuous: bool = False
    """The sides agree, and it is unverified only because that proves nothing."""

    def overrule(self, status: Status, reason: str, failure: Failure | None = None) -> None:
        """Replace the status. The earlier one stays as a finding unless it was a pass."""
        if not self.status.agrees:
            self.findings.append(Finding(kind=self.status, message=self.reason))
        self.status, self.reason, self.failure = status, reason, failure or self.failure
        self.is_vacuous = False

    def withhold_pass(self, reason: str | None) -> None:
        """Given a reason why agreement would prove nothing, a pass becomes unverified. A failure stands."""
        if reason and self.status.agrees:
            self.overrule(Status.UNVERIFIED, reason)


def worst(verdicts: Sequence[Verdict]) -> Verdict:
    """The first of the worst, with the others as its findings unless they pass."""
    verdict = max(verdicts, key=lambda each: each.status.severity)
    others = {each.reason: each.status for each in verdicts if each.reason != verdict.reason and not each.status.agrees}
    verdict.findings += [Finding(kind=status, message=reason) for reason, status in others.items()]
    return verdict


def judge(
    comparisons: Sequence[Comparison], noun: str, main: Collection[Comparison] = (), obstacles: Sequence[Verdict] = ()
) -> Verdict:
    """`noun` is what the tensors are to the user. `obstacles` say why something else was not compared."""
    verdicts = list(obstacles)
    if comparisons or not obstacles:
        verdicts.append(values := Verdict(*overall(comparisons, noun)))
        if values.status.agrees and (reason := proves_nothing(comparisons, noun, main)):
            values.status, values.reason, values.is_vacuous = Status.UNVERIFIED, reason, True
    verdict = worst(verdicts)
    verdict.comparisons = list(comparisons)
    verdict.findings += tensor_findings(comparisons)
    return verdict


def proves_nothing(
    comparisons: Sequence[Comparison], noun: str, main: Collection[Comparison] = (), on_device: bool = False
) -> str | None:
    """Why these tensors' agreement is no evidence, if it is none.

    That is so when none of them holds a number, or when one of the `main` ones, which the others only lead up to, is
    NaN or infinite throughout. A device that computes nothing gives zeros, so `on_device` those count as no number,
    and it is enough that most tensors have none.
    """
    values = [each for each in comparisons if not _is_bookkeeping(each)]
    blank = [
        each.label
        for each in values
        if _holds_no_number(each) or (on_device and each.baseline_all_zero and each.candidate_all_zero)
    ]
    remedy = "Agreement on that proves nothing: check the model and its inputs."
    if lost := [each.label for each in main if each.elements and _holds_no_number(each)]:
        return f"{listing(lost, 6)}: all NaN or infinite on both sides. {remedy}"
    if on_device and 2 * len(blank) > len(values):
        return (
            f"{len(blank)} of {len(values)} {noun}s are empty, all zeros or not finite on both sides, as they are from "
            f"a device that computes nothing, so their agreement proves nothing: {listing(blank, 6)}."
        )
    if comparisons and len(blank) == len(values):
        names = listing(blank or [each.label for each in comparisons], 6)
        return f"Every {noun} is empty, or all NaN or infinite, on both sides: {names}. {remedy}"
    return None


def _is_bookkeeping(each: Comparison) -> bool:
    """An attention layer's `.keys` are floats, and a map's never are."""
    return each.name.endswith(_BOOKKEEPING) and "float" not in (each.dtype or "")


def _holds_no_number(each: Comparison) -> bool:
    return min(each.baseline_nonfinite, each.candidate_nonfinite) >= each.elements


def judge_cases(
    names: Sequence[str | None],
    baseline: Sequence[Outcome],
    candidate: Sequence[Outcome],
    tolerance_for: Callable[[str], Tolerance],
    remedy: str = "check the inputs.",
    tf32: bool = False,
    look_again: Callable[[int, list[Comparison]], list[Comparison]] | None = None,
) -> Verdict:
    """Each side has an outcome for each named case. A side's first output of floats is taken for its main one.

    `look_again` gets the number and the comparisons of each case that mismatches, and returns those that stand.
    """
    comparisons, main, obstacles = list[Comparison](), list[Comparison](), list[Verdict]()
    # Naming a case says something only if the cases fared differently.
    varies = any(len({getattr(each, "message", None) for each in side}) > 1 for side in (baseline, candidate))
    for number, (name, left, right) in enumerate(zip(names, baseline, candidate, strict=True)):
        if isinstance(left, Failure) or isinstance(right, Failure):
            obstacles.append(verdict := judge_failure(left, right, remedy))
            if name and varies:
                verdict.reason = f"With the {name}: {verdict.reason}"
            continue
        found = [each.model_copy(update={"feed": name}) for each in compare_named(left, right, tolerance_for, tf32)]
        if look_again and any(each.status is Status.MISMATCH for each in found):
            found = look_again(number, found)
        comparisons += found
        main += [each for each in found if "float" in str(each.dtype) and each.elements][:1]
    return judge(comparisons, "output", main, obstacles)


def judge_failure(baseline: object, candidate: object, remedy: str) -> Verdict:
    """At least one side is a Failure. `remedy` is for when both refuse their inputs."""
    failures = [outcome for outcome in (candidate, baseline) if isinstance(outcome, Failure)]
    first, alone = failures[0], len(failures) == 1
    if first is candidate and (first.kind == "died" or (first.kind == "raised" and alone)):
        verdict = Verdict(Status.CRASH, first.sentence, first)
    elif alone or first.kind == "unavailable":
        verdict = Verdict(Status.UNVERIFIED, first.sentence, first)
    else:  # the baseline's failure is what leaves nothing to check against
        verdict = Verdict(Status.UNVERIFIED, failures[1].sentence, failures[1])
    verdict.findings = [
        Finding(kind=f"{other.role}_failed", message=other.sentence)
        for other in failures
        if other is not verdict.failure
    ]
    if not alone and all(failure.kind == "raised" for failure in failures):
        verdict.reason += f" So did the candidate: {remedy}"
    return verdict
