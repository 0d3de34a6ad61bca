"""From a candidate's trials to its result."""

import hashlib
from dataclasses import asdict, dataclass, replace
from typing import Any

from pydantic import JsonValue

from bitwatch.probes.family import Job
from bitwatch.probes.grid import layouts
from bitwatch.probes.grid.candidates import Candidate
from bitwatch.probes.grid.config import config_source
from bitwatch.probes.grid.reference import ReferenceCheck
from bitwatch.probes.grid.spec import GridSpec
from bitwatch.probes.grid.trial import Trial
from bitwatch.probes.numerics.compare import compare_tensors
from bitwatch.probes.numerics.findings import tensor_findings
from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.numerics.tolerance import EXACT, Tolerance
from bitwatch.probes.numerics.verdict import Verdict
from bitwatch.probes.result import Finding, Result, Status
from bitwatch.probes.runtimes.tenstorrent.target import Target

_MISSING = {"timing": "It could not be timed", "l1": "Its L1 could not be measured"}


@dataclass(frozen=True)
class Measured:
    candidate: Candidate
    direct: Trial
    chain: Trial | None = None


@dataclass(frozen=True)
class Baseline:
    trial: Trial
    problem: str | None
    """A clause that says why nothing can be compared with it."""


def judge_base(base: Trial, again: Trial | None, check: ReferenceCheck | None) -> tuple[Verdict, str | None]:
    """Its verdict, and its `Baseline.problem`. `again` and `check` are None where there is no output."""
    for trial in filter(None, (base, again)):
        if trial.misfit or trial.failure:
            problem = f"does not fit: {trial.misfit}" if trial.misfit else trial.failure and trial.failure.message
            problem = f"base {problem}".rstrip(".")
            return Verdict(Status.UNVERIFIED, f"Nothing can be checked, since {problem}.", trial.failure), problem
    if base.output is None or again is None or again.output is None or check is None:
        return _planned(base), None
    repeat = compare_tensors(base.output, again.output, EXACT, name="output")
    if repeat.differing:
        reason = f"Two runs of base on one input disagree: {repeat.reason}."
        return Verdict(Status.MISMATCH, reason, comparisons=[repeat]), "base gives other bits each time"
    if not check.passes:
        error = "not finite" if check.relative_error is None else f"{check.relative_error:.1%} off"
        reason = f"base is {error} against a float reference, where {check.limit:.0%} is allowed."
        if check.relative_error is not None and check.relative_error <= check.limit:
            size = f"{check.gross_errors:,} elements, by up to {check.max_abs_error:.3g}"
            reason = f"base is far from a float reference in {size}."
        return Verdict(Status.MISMATCH, reason), "base disagrees with a float reference"
    reason = f"base gives the same bits twice, and is within {check.relative_error:.2%} of a float reference."
    return Verdict(Status.IDENTICAL, reason, comparisons=[repeat], findings=tensor_findings([repeat])), None


def judge_candidate(measured: Measured, baseline: Baseline, tolerance: Tolerance) -> Verdict:
    trial = measured.direct
    if trial.failure and (trial.failure.kind == "died" or not baseline.problem):
        verdict = Verdict(Status.CRASH, trial.failure.sentence, trial.failure)
        verdict.status = Status.UNVERIFIED if trial.failure.kind == "unavailable" else verdict.status
    elif baseline.problem:
        own = f"does not fit: {trial.misfit}" if trial.misfit else trial.failure.message if trial.failure else "fits"
        reason = f"It cannot be checked, since {baseline.problem}. The candidate {own.rstrip('.')}."
        return Verdict(Status.UNVERIFIED, reason, trial.failure)
    elif trial.misfit:
        return Verdict(Status.INFEASIBLE, f"It does not fit: {trial.misfit.rstrip('.')}.")
    else:
        verdict = _planned(trial)
    if trial.output is not None and baseline.trial.output is not None and not baseline.problem:
        comparison = compare_tensors(baseline.trial.output, trial.output, tolerance, name="output")
        verdict.comparisons, verdict.findings = [comparison], tensor_findings([comparison])
        if not trial.failure:
            said = (
                "It gives the same bits as base." if not comparison.differing else f"Against base, {comparison.reason}."
            )
            verdict.status, verdict.reason = comparison.status, said
    return verdict


def _planned(trial: Trial) -> Verdict:
    return Verdict(Status.PLANNED, f"It fits, {layouts.in_words(trial)}. The mock device computes nothing.")


def make_result(
    job: Job[GridSpec], cell: str, measured: Measured, verdict: Verdict, baseline: Baseline, target: Target
) -> Result:
    candidate, trial, chain = measured.candidate, measured.direct, measured.chain
    if chain and chain.failure and chain.failure.kind == "died":
        verdict = replace(verdict, findings=list(verdict.findings))
        if verdict.status is Status.PLANNED:
            verdict.status, verdict.reason, verdict.failure = Status.CRASH, chain.failure.sentence, chain.failure
        else:
            verdict.overrule(Status.CRASH, chain.failure.sentence, chain.failure)
    result = job.result(cell, verdict.status, verdict.reason, comparisons=verdict.comparisons)
    result.findings = [*verdict.findings, *layouts.findings(candidate, trial, target), *_gaps(trial, "")]
    result.fits = False if trial.misfit else True if trial.placement else None
    result.details = {
        "candidate": candidate.name,
        "target": target.kind,
        "requested_grid": list(candidate.grid) if candidate.grid else None,
        "transposed": candidate.transposed,
        **layouts.details(trial, is_sliced=candidate.slicing != "none"),
        "config": config_source(job.spec, candidate),
    }
    if trial.peak_l1_bytes is not None:
        result.measures["peak_l1_bytes"] = trial.peak_l1_bytes
    if chain:
        _add_chain(result, trial, chain)
    if verdict.failure:
        result.details["failure"] = verdict.failure.details
    if result.comparisons and not baseline.problem:
        result.fingerprints = {"baseline": _hash(baseline.trial.output), "candidate": _hash(trial.output)}
        if chain and chain.output is not None:
            result.fingerprints["chain"] = _hash(chain.output)
        _add_timings(result, measured, baseline.trial)
        if result.comparisons[0].differing:
            result.cause = layouts.cause_of_difference(trial, baseline.trial)
    return result


def add_reference(result: Result, check: ReferenceCheck) -> None:
    result.details["reference"] = {**asdict(check), "passes": check.passes}
    if check.relative_error is not None:
        result.measures["reference_error"] = check.relative_error
    result.marks += ["differs from the reference"] * (not check.passes)


def _gaps(trial: Trial, where: str) -> list[Finding]:
    return [Finding(kind=kind, message=f"{_MISSING[kind]}{where}: {why}") for kind, why in trial.gaps.items()]


def _add_chain(result: Result, direct: Trial, chain: Trial) -> None:
    found: dict[str, Any] = {"fits": False if chain.misfit else True if chain.placement else None}
    found |= layouts.details(chain, is_sliced=False)
    result.findings += _gaps(chain, " as a chain")
    if problem := chain.misfit or (chain.failure and chain.failure.message):
        found["reason"] = problem
        result.findings.append(Finding(kind="chain", message=f"It cannot run as an L1 chain: {problem}"))
    if direct.output is not None and chain.output is not None:
        comparison = compare_tensors(direct.output, chain.output, EXACT)
        found |= {"same_bits": not comparison.differing, "differing": comparison.differing}
        found["max_abs_error"] = comparison.max_abs_error
        result.measures["chain_differing"] = comparison.differing
        if comparison.differing:
            message = f"As an L1 chain it gives other bits than from DRAM: {comparison.reason}."
            result.findings.append(Finding(kind="chain", message=message))
    if chain.peak_l1_bytes is not None:
        result.measures["chain_peak_l1_bytes"] = chain.peak_l1_bytes
    result.details["chain"] = found


def _add_timings(result: Result, measured: Measured, base: Trial) -> None:
    direct, chain = measured.direct, measured.chain or Trial()
    figures = {"latency_ms": direct.latency_ms, "chain_latency_ms": chain.latency_ms}
    if direct.latency_ms and base.latency_ms:
        figures |= {"baseline_latency_ms": base.latency_ms, "latency_ratio": direct.latency_ms / base.latency_ms}
    result.timings = {name: value for name, value in figures.items() if value is not None}
    if result.timings:
        replays: dict[str, JsonValue] = {"dram": list(direct.replays_ms), "chain": list(chain.replays_ms)}
        result.details["replays_ms"] = replays


def _hash(output: Array | None) -> str:
    assert output is not None
    return hashlib.sha256(output.view("u1").data).hexdigest()
