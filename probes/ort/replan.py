"""The plan of a cell that has already run, for a search that starts later."""

from dataclasses import replace

from bitwatch.probes.errors import Unavailable, UserError
from bitwatch.probes.family import Context, Job
from bitwatch.probes.ort.plan import Plan, Planner
from bitwatch.probes.ort.side import Side
from bitwatch.probes.ort.spec import OrtSpec
from bitwatch.probes.ort.sweep import with_ranges_listed
from bitwatch.probes.result import Result


def plan_again(job: Job[OrtSpec], result: Result, context: Context) -> Plan:
    """With the very releases, model and inputs of the result: another's cause would be no explanation of it."""
    job, facts = with_ranges_listed(job), result.facts
    name = str(result.details.get("candidate", result.cell))
    pinned = {
        "baseline": _pinned(job.spec.baseline, facts.get("baseline_version")),
        # The others stay, since a probe's settings may name an input that only their model has.
        "candidates": [
            _pinned(side, facts.get("candidate_version")) if side.cell_name == name else side
            for side in job.spec.candidates
        ],
    }
    planned = Planner(replace(job, spec=job.spec.model_copy(update=pinned), cells=(name,)), context).plan()
    plan = next((plan for cell, plan in planned if cell.name == result.cell), None)
    if isinstance(plan, UserError):
        raise plan
    then = facts["model_sha256"], facts.get("candidate_model_sha256", facts["model_sha256"]), facts["inputs_sha256"]
    if plan is None or then != (plan.baseline.model.sha256, plan.candidate.model.sha256, plan.baseline.feeds.sha256):
        raise Unavailable("the model, its inputs or the published releases have changed since the cell ran.")
    return plan


def _pinned(side: Side, version: str | None) -> Side:
    if side.version != "latest" or version is None:
        return side
    return side.model_copy(update={"version": version, "name": side.cell_name})
