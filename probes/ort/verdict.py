"""From two sides' runs to a cell's status."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bitwatch.probes.numerics.compare import compare_named, overall
from bitwatch.probes.numerics.findings import tensor_findings
from bitwatch.probes.ort.session import Failure
from bitwatch.probes.ort.side_run import Outputs, SideRun
from bitwatch.probes.ort.spec import OrtSpec
from bitwatch.probes.ort.tf32 import uses_tf32
from bitwatch.probes.result import Comparison, Finding, Status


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


def judge_cell(baseline: SideRun, candidate: SideRun, feed_names: Sequence[str | None], spec: OrtSpec) -> Verdict:
    findings, unmet, tf32 = [], [], False
    for run in (baseline, candidate):
        role, placement = run.setup.role, run.placement
        if placement is None:
            continue
        if placement.fell_back:
            findings.append(Finding(kind="fallback", message=f"On the {role}, {placement.fallback_in_words()}."))
        unmet += [f"on the {role}, {phrase}" for phrase in placement.unmet(spec.require_on_provider)]
        if uses_tf32(run.setup.side, placement):
            tf32 = True
            message = f"The {role} computes float32 in TF32, so float32 outputs get float16's default tolerance."
            findings.append(
                Finding(kind="tf32", message=f"{message} CUDA's provider option use_tf32 = 0 turns it off.")
            )

    comparisons: list[Comparison] = []
    verdicts = []
    for name, left, right in zip(feed_names, baseline.outcomes, candidate.outcomes, strict=True):
        if isinstance(left, Failure) or isinstance(right, Failure):
            verdicts.append(_judge_failure(left, right, name if _varies(baseline, candidate) else None))
        else:
            found = compare_named(left, right, spec.tolerance_for, tf32)
            comparisons += [comparison.model_copy(update={"feed": name}) for comparison in found]
    if comparisons or not verdicts:
        verdicts.append(Verdict(*overall(comparisons, "output")))

    verdict = max(verdicts, key=lambda each: each.status.severity)
    others = {each.reason: each.status for each in verdicts if each.reason != verdict.reason and not each.status.agrees}
    verdict.comparisons = comparisons
    verdict.findings += [Finding(kind=status, message=reason) for reason, status in others.items()]
    verdict.findings += findings + tensor_findings(comparisons)
    if unmet and comparisons and verdict.status is not Status.CRASH:
        verdict.overrule(Status.UNVERIFIED, f"require_on_provider is not met: {'; '.join(unmet)}.")
    if verdict.status.agrees and _one_build_by_accident(baseline, candidate):
        verdict.overrule(
            Status.UNVERIFIED,
            f"PYTHONPATH made both sides' interpreters load the same build, {baseline.location}. "
            "Unset it, or set it in a script that only one side names with python=.",
        )
    return verdict


def _one_build_by_accident(baseline: SideRun, candidate: SideRun) -> bool:
    if baseline.location is None or baseline.location != candidate.location:
        return False
    inherited = {Path(entry).resolve() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry}
    return baseline.setup.side.python != candidate.setup.side.python and baseline.location.parent.resolve() in inherited


def _varies(*runs: SideRun) -> bool:
    """Whether the feeds fared differently, so that naming one says something."""
    return any(len({each.message if isinstance(each, Failure) else None for each in run.outcomes}) > 1 for run in runs)


def _judge_failure(baseline: Outputs | Failure, candidate: Outputs | Failure, feed: str | None) -> Verdict:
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
        verdict.reason += " So did the candidate: check the inputs, or set dims, shapes or ranges for generated ones."
    if feed:
        verdict.reason = f"With the {feed}: {verdict.reason}"
    return verdict
