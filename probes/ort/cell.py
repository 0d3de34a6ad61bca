"""Running one cell, and writing down its result."""

import functools
import shutil
from typing import Any

from bitwatch.probes.errors import Failure, Unavailable
from bitwatch.probes.family import Context, Job
from bitwatch.probes.numerics.verdict import Verdict
from bitwatch.probes.ort.advice import advice
from bitwatch.probes.ort.model import WHOLE
from bitwatch.probes.ort.plan import Cell, Plan
from bitwatch.probes.ort.session import timed_session
from bitwatch.probes.ort.side_run import SideRun, run_side
from bitwatch.probes.ort.slower_ops import growth_in_words, profile_both, slower_ops
from bitwatch.probes.ort.spec import OrtSpec
from bitwatch.probes.ort.verdict import judge_cell
from bitwatch.probes.result import Finding, Result, Status
from bitwatch.probes.runtimes import speed
from bitwatch.probes.runtimes.progress import progress
from bitwatch.probes.runtimes.time_limit import OutOfTime
from bitwatch.probes.runtimes.timing import add_timings, time_sides


class CellRunner:
    """Runs a job's cells. Those with the same model and inputs share one run of the baseline."""

    def __init__(self, job: Job[OrtSpec], context: Context) -> None:
        self._job, self._spec, self._context = job, job.spec, context
        self._baselines: dict[tuple[str, str], SideRun] = {}

    def unplanned(self, cell: Cell, reason: str) -> Result:
        return self._result(cell, Verdict(Status.UNVERIFIED, reason), {}, {})

    def run(self, cell: Cell, plan: Plan) -> Result:
        scratch, feeds = self._context.scratch, plan.feeds
        progress(f"{self._spec.name} / {cell.name}: comparing outputs")
        key = plan.baseline.model.sha256, plan.baseline.feeds.sha256
        if key not in self._baselines:
            self._baselines[key] = run_side(plan.baseline, len(feeds.names), scratch)
        runs = self._baselines[key], run_side(plan.candidate, len(feeds.names), scratch)
        verdict = judge_cell(*runs, feeds.names, self._spec)
        verdict.findings += feeds.findings
        verdict.findings += advice(plan.baseline.model.graph, plan.candidate.model.graph, verdict.comparisons)
        fingerprints: dict[str, str] = {run.setup.role: run.fingerprint for run in runs if run.fingerprint}
        for outputs in runs[1].folder.glob("outputs-*"):
            shutil.rmtree(outputs)

        comparable = verdict.status not in (Status.CRASH, Status.UNVERIFIED) and not verdict.failure
        pairs = self._time(cell, plan, verdict) if self._spec.timing and comparable else []
        result = self._result(cell, verdict, _facts(plan, runs), _details(plan, runs))
        result.attachments = {f"profile-{run.setup.role}.json": run.profile.path for run in runs if run.profile}
        result.fingerprints, result.fallbacks = fingerprints, _fallbacks(runs)
        if pairs:
            add_timings(result, pairs, self._spec.max_slowdown)
        if result.slower:
            self._add_slower_ops(result, plan)
        return result

    def _time(self, cell: Cell, plan: Plan, verdict: Verdict) -> list[speed.Pair]:
        spec = self._spec
        progress(f"{spec.name} / {cell.name}: timing")
        start = functools.partial(timed_session, feed=len(plan.feeds.names) - 1, scratch=self._context.scratch)
        return time_sides(lambda: start(plan.baseline), lambda: start(plan.candidate), spec, verdict)

    def _add_slower_ops(self, result: Result, plan: Plan) -> None:
        try:
            profiles = profile_both(plan, self._context.scratch, result.timings["latency_ms"])
        except (Failure, Unavailable, OutOfTime) as error:
            message = (
                f"The ops that got slower cannot be named: {error.sentence if isinstance(error, Failure) else error}"
            )
        else:
            ops = slower_ops(profiles[0], profiles[1], plan.candidate.model.graph.named_nodes)
            result.details["slower_ops"] = [each.model_dump() for each in ops]
            message = growth_in_words(ops) if ops else "No op's time grew in the profiles: it is spent between ops."
        result.findings.append(Finding(kind="slower_ops", message=message))

    def _result(self, cell: Cell, verdict: Verdict, facts: dict[str, str], details: dict[str, Any]) -> Result:
        spec = self._spec
        written = {"model": spec.model, "inputs": spec.inputs or "generated", "seed": str(spec.seed)}
        for role, side in (("baseline", spec.baseline), ("candidate", cell.candidate)):
            written |= {role: side.text, f"{role}_setup": side.setup}
        written["tolerance"] = _tolerances_in_words(spec)
        if spec.max_slowdown:
            written["max_slowdown"] = f"{spec.max_slowdown:g}"
        if cell.part != WHOLE:
            written["part"] = cell.part
            details |= {"part": cell.part, "candidate": cell.candidate.cell_name}
        if failure := verdict.failure:
            details["failure"] = failure.details
        return self._job.result(
            cell.name,
            verdict.status,
            verdict.reason,
            comparisons=verdict.comparisons,
            findings=verdict.findings,
            facts=written | facts,
            details=details,
        )


def _tolerances_in_words(spec: OrtSpec) -> str:
    return "; ".join([str(spec.tolerance), *(f"{name}: {own}" for name, own in spec.output_tolerance.items())])


def _fallbacks(runs: tuple[SideRun, SideRun]) -> list[str] | None:
    placements = {run.setup.role: placement for run in runs if (placement := run.placement)}
    if len(placements) < len(runs):
        return None
    return sorted(
        {f"{node.op} on the {role}" for role, placement in placements.items() for node in placement.fell_back}
    )


def _facts(plan: Plan, runs: tuple[SideRun, SideRun]) -> dict[str, str]:
    facts = {"model_sha256": plan.baseline.model.sha256, "inputs_sha256": plan.baseline.feeds.sha256}
    if plan.candidate.model is not plan.baseline.model:
        facts["candidate_model_sha256"] = plan.candidate.model.sha256
    return facts | {f"{run.setup.role}_{key}": value for run in runs for key, value in run.facts.items()}


def _details(plan: Plan, runs: tuple[SideRun, SideRun]) -> dict[str, Any]:
    graph, feeds = plan.candidate.model.graph, plan.feeds
    return {
        "feeds": [{"name": name, "shapes": shapes} for name, shapes in zip(feeds.names, feeds.shapes, strict=True)],
        "provider": plan.candidate.side.execution_provider.name,
        "op_types": sorted(graph.op_counts),
        "custom_op_types": sorted(graph.custom_ops),
        "placement": {run.setup.role: placement.op_counts() for run in runs if (placement := run.placement)},
        "op_time_ms": {run.setup.role: run.profile.time_by_op() for run in runs if run.profile},
    }
