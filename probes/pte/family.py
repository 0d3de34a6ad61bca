"""The `pte` family: an ExecuTorch program against an earlier export, or against eager PyTorch."""

from collections.abc import Iterator
from pathlib import Path

from bitwatch.probes.errors import Failure, one_line
from bitwatch.probes.family import MAX_NAME_LENGTH, Check, Context, Family, Job
from bitwatch.probes.pte.cell import run_cell
from bitwatch.probes.pte.reader.program import Program
from bitwatch.probes.pte.run.session import Eager, start_session
from bitwatch.probes.pte.sides import Sides, local_files
from bitwatch.probes.pte.spec import ACCEPTED, PteSpec
from bitwatch.probes.pte.structure import missing_data
from bitwatch.probes.result import Result


class PteFamily(Family[PteSpec]):
    spec = PteSpec

    def jobs(self, spec: PteSpec, folder: Path) -> list[Job[PteSpec]]:
        return [Job(spec, spec.pool, (one_line(spec.candidate, MAX_NAME_LENGTH),), folder)]

    def run(self, job: Job[PteSpec], context: Context) -> Iterator[Result]:
        yield run_cell(job, context)

    def files(self, spec: PteSpec, folder: Path) -> dict[str, list[Path]]:
        return local_files(spec, folder)

    def examine(self, job: Job[PteSpec], context: Context) -> Iterator[Check]:
        sides = Sides(job, context)
        models = {
            "baseline": None if job.spec.baseline == ACCEPTED else sides.baseline(),
            "candidate": sides.candidate(),
        }
        for role, model in models.items():
            if isinstance(model, Program) and model.missing:
                yield Check(role, False, missing_data(role, model))
            elif model and job.spec.runs:
                yield _check_it_loads(role, model, sides, context)
            elif model:
                yield Check(role, True, f"{model.path} can be read.")


def _check_it_loads(role: str, model: Program | Eager, sides: Sides, context: Context) -> Check:
    try:
        with start_session(sides.setup(role, model), context.scratch) as session:
            for method in model.methods if isinstance(model, Program) else ["forward"]:
                session.load(method)
    except Failure as failure:
        return Check(role, False, failure.sentence)
    runtime = "ExecuTorch" if isinstance(model, Program) else "PyTorch"
    return Check(role, True, f"{model.path} loads in {runtime} {session.facts[f'{role}_version']}.")


FAMILY = PteFamily()
