"""One baseline against one candidate: compare the programs, run them if asked, and write down the result."""

import hashlib
from typing import TYPE_CHECKING

from pydantic import JsonValue

from bitwatch.probes.family import Context, Job
from bitwatch.probes.files.local import sha256_of
from bitwatch.probes.numerics.verdict import Verdict
from bitwatch.probes.pte.diff.canonical import program_sha256
from bitwatch.probes.pte.diff.summary import summarize
from bitwatch.probes.pte.reader.program import Program
from bitwatch.probes.pte.run.session import Eager
from bitwatch.probes.pte.sides import Sides, files_to_keep
from bitwatch.probes.pte.spec import ACCEPTED, PteSpec
from bitwatch.probes.pte.structure import Structure, judge_structure, missing_data
from bitwatch.probes.result import Finding, Result, Status
from bitwatch.probes.runtimes.timing import add_timings

if TYPE_CHECKING:
    from bitwatch.probes.pte.run.execution import Executed

MOST_MARKS = 500
MOST_CAUSES = 5


def run_cell(job: Job[PteSpec], context: Context) -> Result:
    spec, sides = job.spec, Sides(job, context)
    new = sides.candidate()
    old = sides.baseline()
    facts = _facts(spec, old, new)
    if old is None:
        return _first_export(job, context, new, facts)
    structure = judge_structure(old, new, spec.allow) if isinstance(old, Program) else None
    executed = _execute(job, context, sides, old, new) if spec.runs else None
    verdict = _combined(structure, executed)
    result = job.result(
        job.cells[0],
        verdict.status,
        verdict.reason,
        comparisons=verdict.comparisons,
        findings=verdict.findings,
        facts=facts,
        measures=(structure.candidate if structure else summarize(new, new)).measures,
    )
    if structure:
        _add_structure(result, structure, spec)
    if executed:
        _add_execution(result, executed, spec)
    if verdict.status.fails:  # an accepted change must not excuse a part that later goes unchecked
        result.marks += ["data missing"] * bool(new.missing or (isinstance(old, Program) and old.missing))
        result.marks += [f"{name} not run" for name in executed.not_run] if executed else []
    if spec.baseline == ACCEPTED and verdict.status.fails and context.archive and not new.missing:
        result.kept_files = context.archive.keep(files_to_keep(new))
    return result


def _execute(job: Job[PteSpec], context: Context, sides: Sides, old: Program | Eager, new: Program) -> "Executed":
    from bitwatch.probes.pte.run.execution import Execution  # a plain diff does without it

    inputs = sides.fetch(job.spec.inputs) if job.spec.inputs else None
    execution = Execution(job.spec, (old, new), inputs, sides.etrecord(), context.scratch)
    return execution.run((sides.setup("baseline", old), sides.setup("candidate", new)))


def _combined(structure: Structure | None, executed: "Executed | None") -> Verdict:
    """A one-ULP change can leave the outputs as they were, and a new runtime can change them with no new program."""
    verdicts = [each.verdict for each in (structure, executed) if each]
    if len(verdicts) == 1:
        return verdicts[0]
    written, ran = verdicts
    first, second = (ran, written) if ran.status.severity > written.status.severity else (written, ran)
    reason = f"{first.reason} {'When run: ' * (second is ran)}{second.reason}"
    return Verdict(first.status, reason, ran.failure, ran.comparisons, written.findings + ran.findings)


def _add_structure(result: Result, structure: Structure, spec: PteSpec) -> None:
    result.details |= structure.details
    result.only_allowed_changes = structure.verdict.status is Status.CLOSE
    # Against another accepted export the same words tell of another change.
    against = result.facts["baseline_program_sha256"][:16] if spec.baseline == ACCEPTED else ""
    marks = [change.mark for change in structure.refused]
    marks = marks if len(marks) <= MOST_MARKS else [hashlib.sha256(repr(marks).encode()).hexdigest()]
    result.marks = [f"{against} {mark}".strip() for mark in marks]
    if refused := structure.refused:
        summary: list[JsonValue] = [change.message for change in refused[:MOST_CAUSES]]
        result.cause = {"summary": summary, "kinds": list(dict.fromkeys(change.kind for change in refused))}


def _add_execution(result: Result, executed: "Executed", spec: PteSpec) -> None:
    result.facts |= executed.facts
    result.details |= executed.details
    result.fingerprints, result.attachments = executed.fingerprints, executed.attachments
    if failure := executed.verdict.failure:
        result.details["failure"] = failure.details
    if executed.pairs:
        add_timings(result, executed.pairs, spec.max_slowdown)
    found = executed.cause.get("summary")
    departure = found if isinstance(found, list) else []
    result.findings += [Finding(kind="etrecord", message=" ".join(map(str, departure)))] * bool(departure)
    if result.status.fails:
        layout = [finding.message for finding in result.findings if finding.kind == "layout"]
        if summary := [*layout, *departure, *result.cause_in_words]:
            result.cause |= executed.cause | {"summary": list(summary)}


def _first_export(job: Job[PteSpec], context: Context, new: Program, facts: dict[str, str]) -> Result:
    assert context.archive
    kept = {} if new.missing else context.archive.keep(files_to_keep(new))
    then = "Later nights are compared with this one." if kept else "A night with alerts on records the first."
    reason = missing_data("candidate", new) if new.missing else f"No export has been accepted yet. {then}"
    measures = summarize(new, new).measures
    return job.result(job.cells[0], Status.UNVERIFIED, reason, facts=facts, kept_files=kept, measures=measures)


def _facts(spec: PteSpec, old: Program | Eager | None, new: Program) -> dict[str, str]:
    facts = {"baseline": spec.baseline, "candidate": spec.candidate, "allow": ", ".join(spec.allow) or "none"}
    for role, side in (("baseline", old), ("candidate", new)):
        if isinstance(side, Program):
            facts[f"{role}_program_sha256"] = program_sha256(side)
        elif side:
            facts[f"{role}_sha256"] = sha256_of(side.path)
    if spec.runs:
        facts |= {"inputs": spec.inputs or "generated", "seed": str(spec.seed), "tolerance": str(spec.tolerance)}
    return facts | ({"max_slowdown": f"{spec.max_slowdown:g}"} if spec.max_slowdown else {})
