"""The `weights` family: every tensor of two checkpoints, accounted for one to one."""

from collections.abc import Iterator
from pathlib import Path

from bitwatch.probes.errors import UserError
from bitwatch.probes.family import Check, Context, Family, Job
from bitwatch.probes.files.checkpoints.checkpoint import Checkpoint, local_files
from bitwatch.probes.files.location import Location
from bitwatch.probes.result import Result
from bitwatch.probes.weights.cell import compare_checkpoints
from bitwatch.probes.weights.spec import WeightsSpec


class WeightsFamily(Family[WeightsSpec]):
    spec = WeightsSpec

    def jobs(self, spec: WeightsSpec, folder: Path) -> list[Job[WeightsSpec]]:
        return [Job(spec, spec.pool, (spec.candidate,), folder)]

    def run(self, job: Job[WeightsSpec], context: Context) -> Iterator[Result]:
        written = {"baseline": job.spec.baseline, "candidate": job.spec.candidate}
        sides = {role: _open(job, path, context) for role, path in written.items()}
        yield compare_checkpoints(job, sides, always_hash=not context.strict)  # an alert says which file changed

    def files(self, spec: WeightsSpec, folder: Path) -> dict[str, list[Path]]:
        return local_files((spec.baseline, spec.candidate), folder)

    def examine(self, job: Job[WeightsSpec], context: Context) -> Iterator[Check]:
        for written in dict.fromkeys((job.spec.baseline, job.spec.candidate)):
            try:
                count = len(_open(job, written, context).tensors)
            except UserError as error:
                yield Check(written, False, str(error))
            else:
                yield Check(written, bool(count), f"Tensors in it: {count:,}.{' Name another file.' * (not count)}")


def _open(job: Job[WeightsSpec], written: str, context: Context) -> Checkpoint:
    return Checkpoint(Location.in_job(job, written), context)


FAMILY = WeightsFamily()
