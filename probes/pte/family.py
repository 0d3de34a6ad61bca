"""The `pte` family: compare a program with an earlier export or with eager PyTorch, and run both if asked."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from bitwatch.probes.cases.sets import sources_in_words
from bitwatch.probes.errors import Failure, one_line
from bitwatch.probes.family import MAX_NAME_LENGTH, Check, Context, Family, Job
from bitwatch.probes.files.accepted import nothing_accepted
from bitwatch.probes.files.local import sha256_of
from bitwatch.probes.numerics.verdict import Verdict
from bitwatch.probes.pte.details import PteCause, PteDetails
from bitwatch.probes.pte.diff.canonical import program_sha256
from bitwatch.probes.pte.diff.changes import Change
from bitwatch.probes.pte.diff.compare import compare_programs
from bitwatch.probes.pte.reader.program import Program
from bitwatch.probes.pte.run.session import Eager
from bitwatch.probes.pte.sides import Sides, local_files
from bitwatch.probes.pte.spec import PteSpec
from bitwatch.probes.pte.structure import judge_structure, missing_data, summarize
from bitwatch.probes.result import Finding, Result, Status, as_json
from bitwatch.probes.runtimes.sides import ACCEPTED

MOST_LISTED_CHANGES = 5000
MOST_MARKS = 500
MOST_CAUSES = 5


class PteFamily(Family[PteSpec]):
    spec = PteSpec
    details_type = PteDetails
    cause_type = PteCause

    def jobs(self, spec: PteSpec, folder: Path) -> list[Job[PteSpec]]:
        return [Job(spec, spec.pool, (one_line(spec.candidate, MAX_NAME_LENGTH),), folder)]

    def run(self, job: Job[PteSpec], context: Context) -> Iterator[Result]:
        sides = Sides(job, context)
        new, old = sides.candidate(), sides.baseline()
        result = _first_export(job, sides, new) if old is None else _compare(job, sides, old, new)
        if job.spec.baseline == ACCEPTED and result.status.fails:
            result.kept_files = sides.keep(new, result.findings)
        yield result

    def files(self, spec: PteSpec, folder: Path) -> dict[str, list[Path]]:
        return local_files(spec, folder)

    def examine(self, job: Job[PteSpec], context: Context) -> Iterator[Check]:
        sides = Sides(job, context)
        baseline = None if job.spec.baseline == ACCEPTED else sides.baseline()
        for role, model in (("baseline", baseline), ("candidate", sides.candidate())):
            if isinstance(model, Program) and model.missing:
                yield Check(role, False, missing_data(role, model))
            elif model and job.spec.runs:
                yield _check_it_loads(role, model, sides)
            elif model:
                yield Check(role, True, f"{model.path} can be read.")


def _check_it_loads(role: str, model: Program | Eager, sides: Sides) -> Check:
    try:
        with sides.starter(role, model)() as session:
            for method in model.methods if isinstance(model, Program) else ["forward"]:
                session.load(method)
    except Failure as failure:
        return Check(role, False, failure.sentence)
    runtime = "ExecuTorch" if isinstance(model, Program) else "PyTorch"
    return Check(role, True, f"{model.path} loads in {runtime} {session.facts[f'{role}_version']}.")


def _compare(job: Job[PteSpec], sides: Sides, old: Program | Eager, new: Program) -> Result:
    spec, details, facts = job.spec, PteDetails(), _facts(job.spec, old, new)
    written, execution, refused = None, None, list[Change]()
    if isinstance(old, Program):
        changes = compare_programs(old, new)
        written = judge_structure(old, new, changes, spec.allow)
        refused = [change for change in changes if not change.is_allowed(spec.allow)]
        details.summary = {"baseline": summarize(old, new), "candidate": summarize(new, old)}
        details.changes = [change.listed(spec.allow) for change in changes[:MOST_LISTED_CHANGES]]
    if spec.runs:
        from bitwatch.probes.pte.run.execution import Execution  # a plain diff does without it

        execution = Execution(sides, old, new, details)
    verdict = _combined(written, execution.run() if execution else None)
    result = job.judged(job.cells[0], verdict, facts=facts, details=details)
    result.measures |= (details.summary.get("candidate") or summarize(new, new)).measures
    result.only_allowed_changes = written is not None and written.status is Status.CLOSE
    if execution:
        execution.add_to(result)
    if verdict.status.fails:
        result.cause = as_json(_cause(result, refused, execution.departure if execution else PteCause()))
        # Against another accepted export the same words tell of another change.
        result.marks = _marks(refused, facts["baseline_program_sha256"][:16] if spec.baseline == ACCEPTED else "")
        # An accepted change must not excuse a part that later goes unchecked.
        if new.missing or (isinstance(old, Program) and old.missing):
            result.marks.append("data missing")
        result.marks += [f"{name} not run" for name in execution.not_run] if execution else []
    return result


def _combined(written: Verdict | None, ran: Verdict | None) -> Verdict:
    """A one-ULP change can leave the outputs as they were, and a new runtime can change them with no new program."""
    if not (written and ran):
        return next(filter(None, (written, ran)))
    if ran.status.severity > written.status.severity:
        status, reason = ran.status, f"{ran.reason} {written.reason}"
    else:
        status, reason = written.status, f"{written.reason} When run: {ran.reason}"
    return replace(ran, status=status, reason=reason, findings=written.findings + ran.findings, is_vacuous=False)


def _cause(result: Result, refused: list[Change], departure: PteCause) -> PteCause:
    cause = departure.model_copy()
    layout = [finding.message for finding in result.findings if finding.kind == "layout"]
    if summary := [*layout, *departure.summary, *(change.message for change in refused[:MOST_CAUSES])]:
        cause.summary = summary
    if refused:
        cause.kinds = list(dict.fromkeys(change.kind for change in refused))
    return cause


def _marks(refused: list[Change], prefix: str) -> list[str]:
    marks = [change.mark for change in refused]
    if len(marks) > MOST_MARKS:
        marks = [hashlib.sha256(repr(marks).encode()).hexdigest()]
    return [f"{prefix} {mark}".strip() for mark in marks]


def _first_export(job: Job[PteSpec], sides: Sides, new: Program) -> Result:
    findings: list[Finding] = []
    kept = sides.keep(new, findings)
    reason = missing_data("candidate", new) if new.missing else nothing_accepted("export", bool(kept))
    found = {"facts": _facts(job.spec, None, new), "measures": summarize(new, new).measures, "findings": findings}
    return job.result(job.cells[0], Status.UNVERIFIED, reason, kept_files=kept, **found)


def _facts(spec: PteSpec, old: Program | Eager | None, new: Program) -> dict[str, str]:
    facts = {"baseline": spec.baseline, "candidate": spec.candidate, "allow": ", ".join(spec.allow) or "none"}
    for role, side in (("baseline", old), ("candidate", new)):
        if isinstance(side, Program):
            facts[f"{role}_program_sha256"] = program_sha256(side)
        elif side:
            facts[f"{role}_sha256"] = sha256_of(side.path)
    if spec.runs:
        facts["inputs"] = sources_in_words(spec.inputs)
        facts |= {"seed": str(spec.seed), "tolerance": spec.tolerances_in_words}
    return facts | ({"max_slowdown": f"{spec.max_slowdown:g}"} if spec.max_slowdown else {})


FAMILY = PteFamily()
