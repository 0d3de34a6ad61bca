"""A cell's status while it is being worked out, and what a side's failure does to it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from bitwatch.probes.result import Comparison, Finding, Status
from bitwatch.probes.runtimes.rpc import Failure


@dataclass
class Verdict:
    status: Status
    reason: str
    failure: Failure | None = None
    comparisons: list[Comparison] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    def overrule(self, status: Status, reason: str, failure: Failure | None = None) -> None:
        """Replace the status. The earlier one stays as a finding unless it was a pass."""
        if not self.status.agrees:
            self.findings.append(Finding(kind=self.status, message=self.reason))
        self.status, self.reason, self.failure = status, reason, failure or self.failure


def worst(verdicts: Sequence[Verdict]) -> Verdict:
    """The first of the worst, with the others as its findings unless they pass."""
    verdict = max(verdicts, key=lambda each: each.status.severity)
    others = {each.reason: each.status for each in verdicts if each.reason != verdict.reason and not each.status.agrees}
    verdict.findings += [Finding(kind=status, message=reason) for reason, status in others.items()]
    return verdict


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
