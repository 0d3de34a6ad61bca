"""The cause of a failure against a side whose intermediate values cannot be seen.

A graph can be cut down only between two sides that run it. So one stands in for that side: the accepted release,
or the same release with its optimiser off. Where the stand-in agrees, that much is ruled out.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from packaging.version import InvalidVersion, Version

from bitwatch.probes.errors import UserError
from bitwatch.probes.family import Context, Inquiry, Job
from bitwatch.probes.ort.cause.investigation import Investigation
from bitwatch.probes.ort.cell import CellRunner
from bitwatch.probes.ort.plan import Plan, Planner, with_ranges_listed
from bitwatch.probes.ort.records import OrtCause, OrtDetails
from bitwatch.probes.ort.side import Runtimes, Side
from bitwatch.probes.ort.spec import OrtSpec
from bitwatch.probes.result import Result, Status
from bitwatch.probes.runtimes.sides import LATEST
from bitwatch.probes.runtimes.time_limit import OutOfTime, seconds_left, time_limit


def explain_other_side(job: Job[OrtSpec], result: Result, context: Context, inquiry: Inquiry) -> OrtCause | None:
    """None for a cell whose sides can both be cut down."""
    if all(side.is_onnx_runtime for side in (job.spec.baseline, *job.spec.candidates)):
        return None
    job, name = with_ranges_listed(job), OrtDetails.read(result.details).candidate or result.cell
    if (candidate := next((side for side in job.spec.candidates if side.cell_name == name), None)) is None:
        return None
    sides = {"baseline": job.spec.baseline, "candidate": candidate}
    own = [role for role, side in sides.items() if side.is_onnx_runtime]
    if len(own) == len(sides) or (job.spec.baseline.is_reference and own):
        return None
    other = next(side for side in sides.values() if not side.is_onnx_runtime)
    if not result.status.fails:
        return OrtCause(summary=["To find the nodes behind an edge case, both sides must run the model."]).completed()
    if not own or (result.status is Status.CRASH and own == ["baseline"]):
        return OrtCause(summary=["No nodes can be named: the side that fails does not run ONNX Runtime."]).completed()
    side, version = sides[own[0]], result.facts.get(f"{own[0]}_version")
    side = side.model_copy(update={"name": name} | ({"version": version} if version and side.version == LATEST else {}))
    notes = _what_changed(result) if other.is_accepted else []
    try:
        with time_limit(inquiry.seconds):
            for stand_in, words in _stand_ins(side, other, result):
                spec = _between(job.spec, stand_in, side)
                plan, again = _run(replace(job, spec=spec, cells=(name,)), result.cell, context)
                if again.status.fails:
                    search = Investigation(plan, spec, again, Runtimes(job.folder), context.scratch)
                    cause = search.run(replace(inquiry, seconds=seconds_left()))
                    lead = f"It also fails against {words}, which is the baseline in what follows."
                    return cause.model_copy(update={"summary": [*notes, lead, *cause.summary]})
                agrees = f"It agrees with {words}, so that is not the cause."
                notes.append(agrees if again.status.agrees else f"It cannot be set against {words}: {again.reason}")
    except OutOfTime:
        return OrtCause(summary=[*notes, "The time for the search ran out."], unfinished=["nodes"]).completed()
    return OrtCause(summary=[*notes, *_what_is_left(other, result)]).completed()


def _stand_ins(side: Side, other: Side, result: Result) -> Iterator[tuple[Side, str]]:
    then = result.facts.get("baseline_version")
    if other.is_accepted and then and then != result.facts.get("candidate_version"):
        with contextlib.suppress(InvalidVersion):
            yield side.at_release(Version(Version(then).public)), f"the accepted release, {then}, on tonight's model"
    if other.is_reference:
        yield other, "the reference"
    elif side.opt != "off":
        yield side.model_copy(update={"opt": "off"}), "the same ONNX Runtime with its optimiser off"


def _between(spec: OrtSpec, baseline: Side, candidate: Side) -> OrtSpec:
    """The other candidates stay, since a probe's settings may name an input that only their model has."""
    candidates = [candidate if each.cell_name == candidate.cell_name else each for each in spec.candidates]
    keys = {"baseline": baseline, "candidates": candidates, "timing": False, "max_slowdown": None}
    return spec.model_copy(update=keys)


def _run(job: Job[OrtSpec], name: str, context: Context) -> tuple[Plan, Result]:
    for cell, plan in Planner(job, context).plan():
        if cell.name == name:
            if isinstance(plan, UserError):
                raise plan
            return plan, CellRunner(job, context).run(cell, plan)
    raise UserError("the model's parts have changed since the cell ran.")


def _what_changed(result: Result) -> list[str]:
    facts, changes = result.facts, []
    models = facts.get("baseline_model_sha256"), facts.get("candidate_model_sha256", facts.get("model_sha256"))
    versions = facts.get("baseline_version"), facts.get("candidate_version")
    if not all((*models, *versions)):
        return []
    if models[0] != models[1]:
        changes.append(f"the model's file has changed ({str(models[0])[:12]} to {str(models[1])[:12]})")
    if versions[0] != versions[1]:
        changes.append(f"ONNX Runtime has gone from {versions[0]} to {versions[1]}")
    same = "the model and the release are the same, so suspect the side's settings, its build or the machine"
    return [f"Since the outputs were accepted, {' and '.join(changes) or same}."]


def _what_is_left(other: Side, result: Result) -> list[str]:
    if result.status is Status.CRASH:
        return ["No nodes can be named without a run of ONNX Runtime that works. Try another release as the baseline."]
    if other.is_accepted:
        is_new = result.facts.get("baseline_model_sha256") != result.facts.get("model_sha256")
        advice = "With the earlier file at hand, a baseline with model=FILE finds them." if is_new else ""
    elif other.torch:
        advice = "Suspect the export, or a kernel: `bitwatch weights` checks the exported weights."
    else:
        advice = "Suspect the model, a kernel, or how those outputs were made."
    return [f'No nodes can be named, since only the outputs of "{other.text}" are known. {advice}'.strip()]
