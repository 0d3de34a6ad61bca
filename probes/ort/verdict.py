"""From two sides' runs to a cell's status."""

from collections.abc import Sequence

from bitwatch.probes.errors import Failure
from bitwatch.probes.numerics.compare import compare_named, overall
from bitwatch.probes.numerics.findings import tensor_findings
from bitwatch.probes.numerics.verdict import Verdict, judge_failure, worst
from bitwatch.probes.ort.side_run import SideRun
from bitwatch.probes.ort.spec import OrtSpec
from bitwatch.probes.ort.tf32 import uses_tf32
from bitwatch.probes.result import Comparison, Finding, Status
from bitwatch.probes.runtimes.interpreters import comes_from_pythonpath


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
            verdict = judge_failure(left, right, _remedy(baseline, feed_names))
            if name and _varies(baseline, candidate):
                verdict.reason = f"With the {name}: {verdict.reason}"
            verdicts.append(verdict)
        else:
            found = compare_named(left, right, spec.tolerance_for, tf32)
            comparisons += [comparison.model_copy(update={"feed": name}) for comparison in found]
    if comparisons or not verdicts:
        verdicts.append(Verdict(*overall(comparisons, "output")))

    verdict = worst(verdicts)
    verdict.comparisons = comparisons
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


def _remedy(baseline: SideRun, feed_names: Sequence[str | None]) -> str:
    """For inputs that both sides refuse."""
    for name, outcome in zip(feed_names, baseline.outcomes, strict=True):
        if name and not isinstance(outcome, Failure):
            return f'if the model runs only with the {name}, set kv_cache (--kv-cache) to "{name.split()[0]}".'
    return "check the inputs, or set dims, shapes or ranges for generated ones."


def _one_build_by_accident(baseline: SideRun, candidate: SideRun) -> bool:
    if baseline.location is None or baseline.location != candidate.location:
        return False
    return baseline.setup.side.python != candidate.setup.side.python and comes_from_pythonpath(baseline.location)


def _varies(*runs: SideRun) -> bool:
    """Whether the feeds fared differently, so that naming one says something."""
    return any(len({each.message if isinstance(each, Failure) else None for each in run.outcomes}) > 1 for run in runs)
