"""From a probe's keys to its two sides: their files, and what runs them."""

import functools
from collections.abc import Callable
from pathlib import Path

from bitwatch.probes.cases.sets import EvaluationSet, files_of
from bitwatch.probes.errors import Unavailable, UserError
from bitwatch.probes.family import Context, Job
from bitwatch.probes.files.accepted import Series
from bitwatch.probes.files.local import link_or_copy, read_head
from bitwatch.probes.files.location import Location, local_path
from bitwatch.probes.pte.reader.methods import data_files, read_program
from bitwatch.probes.pte.reader.program import Program
from bitwatch.probes.pte.run.session import Eager, PteSession
from bitwatch.probes.pte.spec import EXECUTORCH, PteSpec
from bitwatch.probes.result import Finding
from bitwatch.probes.runtimes.environments import Runtime
from bitwatch.probes.runtimes.sides import ACCEPTED
from bitwatch.probes.runtimes.user_code import code_files, code_folder, interpreter_of

_PROGRAM = "program.pte"


class Sides:
    def __init__(self, job: Job[PteSpec], context: Context) -> None:
        self._job, self.spec, self.context = job, job.spec, context
        self._series = Series(job, job.cells[0], context.archive)

    def fetch(self, written: str) -> Path:
        return Location.in_job(self._job, written).fetch(self.context)

    def candidate(self) -> Program:
        return read_program(self.fetch(self.spec.candidate), [*map(self.fetch, self.spec.candidate_data)])

    def baseline(self) -> Program | Eager | None:
        """None where it is the last accepted export, and there is none yet."""
        spec = self.spec
        if spec.baseline == ACCEPTED:
            return self._accepted()
        if not spec.is_eager:
            return read_program(self.fetch(spec.baseline), [*map(self.fetch, spec.baseline_data)])
        written, function = spec.eager_function or (spec.baseline, None)
        head = read_head(path := self.fetch(written), 4)
        if function is None and not head.startswith(b"PK"):
            raise UserError(f"{path} is not a .pt2 archive. Write it with torch.export.save.")
        return Eager(path, function, (path.parent, code_folder(self._job)))

    def evaluation_set(self) -> EvaluationSet | None:
        return EvaluationSet({each: self.fetch(each) for each in self.spec.inputs}) if self.spec.inputs else None

    def etrecord(self) -> Path | None:
        if self.spec.etrecord is None:
            return None
        if not read_head(path := self.fetch(self.spec.etrecord), 4).startswith(b"PK"):
            raise UserError(f"{path} is not an ETRecord. Export with generate_etrecord=True, and save get_etrecord().")
        return path

    def starter(self, role: str, model: Program | Eager) -> Callable[..., PteSession]:
        """Finds or builds the side's runtime once, for all of its processes."""
        runtime: Runtime | Unavailable
        try:
            runtime = self._runtime(role, model)
        except Unavailable as error:
            runtime = error
        return functools.partial(PteSession, role, model, runtime, self.spec, self.context.scratch)

    def keep(self, program: Program, findings: list[Finding]) -> dict[str, str]:
        """Stores an export that may become the baseline."""
        data = {f"data-{number}.ptd": file for number, file in enumerate(program.data_files)}
        return {} if program.missing else self._series.keep({_PROGRAM: program.path, **data}, findings)

    def _runtime(self, role: str, model: Program | Eager) -> Runtime:
        spec, folder = self.spec, self._job.folder
        if isinstance(model, Program):
            return EXECUTORCH.runtime(spec.side_of(role), folder)
        # Beside the candidate's own torch, unless the probe says otherwise.
        beside = spec.side_of("candidate")
        own_torch = any(requirement.partition("=")[0].strip(" <>~!") == "torch" for requirement in spec.requirements)
        if spec.python or own_torch or (spec.requirements and not beside.is_published):
            return Runtime((interpreter_of(self._job),), None, "Install torch there, or list it in requirements.")
        return EXECUTORCH.runtime(beside, folder, sorted(spec.requirements))

    def _accepted(self) -> Program | None:
        files = self._series.last_accepted(f"For a file of that name, write ./{ACCEPTED}.")
        if files is None:
            return None
        folder = self.context.scratch / ACCEPTED
        for name, file in files.items():
            link_or_copy(file, folder / Path(name).name)
        return read_program(folder / _PROGRAM, [folder / Path(name).name for name in files if name != _PROGRAM])


def local_files(spec: PteSpec, folder: Path) -> dict[str, list[Path]]:
    baseline = spec.eager_function[0] if spec.eager_function else None if spec.baseline == ACCEPTED else spec.baseline
    files = code_files(spec, folder)
    code = [file for sent in files.values() for file in sent]
    for written in filter(None, (baseline, spec.candidate, spec.etrecord)):
        if path := local_path(written, folder):
            # The function's file travels with the code around it, which it may import or open.
            files[written] = list(dict.fromkeys([path, *(code if written == baseline else ())]))
    for written in (*spec.baseline_data, *spec.candidate_data):
        if path := local_path(written, folder):
            files[written] = data_files([path])
    for written in spec.inputs or ():
        if path := local_path(written, folder):
            files[written] = list(dict.fromkeys([*files.get(written, []), *files_of(path)]))
    return files
