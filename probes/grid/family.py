"""The `grid` family: one conv2d on each of several layouts, against ttnn's own."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from bitwatch.probes.errors import Unavailable, UserError
from bitwatch.probes.family import Check, Context, Family, Job
from bitwatch.probes.files.checkpoints.checkpoint import Checkpoint, local_files
from bitwatch.probes.files.location import Location
from bitwatch.probes.grid.conv import Conv, make_conv
from bitwatch.probes.grid.spec import GridSpec
from bitwatch.probes.grid.stored_conv import read_conv
from bitwatch.probes.grid.summary import summaries
from bitwatch.probes.grid.sweep import Sweep
from bitwatch.probes.result import Result, Summary
from bitwatch.probes.runtimes.environments import Runtime
from bitwatch.probes.runtimes.tenstorrent.runtime import TtnnChoice
from bitwatch.probes.runtimes.tenstorrent.target import Target

GridJob = Job[GridSpec]


class GridFamily(Family[GridSpec]):
    """A probe is one job, since all its cells need the same `base`. Until a device is open, `all` stands for many."""

    spec = GridSpec

    def jobs(self, spec: GridSpec, folder: Path) -> list[GridJob]:
        cells = tuple(spec.cell(name, side) for side in spec.sides for name in spec.candidates)
        return [Job(spec, spec.pool or ("cpu" if spec.plan else "tenstorrent"), cells, folder)]

    def run(self, job: GridJob, context: Context) -> Iterator[Result]:
        conv, target = conv_of(job, context), Target.of(job.spec.plan)
        first = _runtime(job, job.spec.sides[0], target)
        others: dict[str, Runtime | Unavailable | UserError] = {}
        for side in job.spec.ttnn[1:]:
            try:
                others[side] = _runtime(job, side, target)
            except (Unavailable, UserError) as error:
                if context.strict and isinstance(error, UserError):
                    raise
                others[side] = error
        with target.turn():
            yield from Sweep(job, conv, target, context.scratch).results(first, others)

    def summarize(self, results: Sequence[Result]) -> list[Summary]:
        return summaries(results)

    def files(self, spec: GridSpec, folder: Path) -> dict[str, list[Path]]:
        return local_files([spec.weights] if spec.weights else [], folder)

    def examine(self, job: GridJob, context: Context) -> Iterator[Check]:
        target = Target.of(job.spec.plan)
        try:
            yield Check("conv", True, f"Its output is {conv_of(job, context).geometry.output_shape}.")
        except UserError as error:
            yield Check("conv", False, str(error))
        for side in job.spec.sides:
            subject = f"ttnn {side or ''}".strip()
            try:
                target.check_present()
                yield Check(
                    subject, True, f"It runs on the {target.kind}, in {_runtime(job, side, target).command[0]}."
                )
            except (Unavailable, UserError) as error:
                yield Check(subject, False, str(error))


def conv_of(job: GridJob, context: Context) -> Conv:
    if job.spec.weights is None:
        return make_conv(job.spec, None)
    checkpoint = Checkpoint(Location.in_job(job, job.spec.weights), context)
    return make_conv(job.spec, read_conv(checkpoint, job.spec.conv))


def _runtime(job: GridJob, side: str | None, target: Target) -> Runtime:
    choice = TtnnChoice.of(side, for_mock=target.kind == "mock")
    if choice.is_release:
        target.check_present()
    return choice.resolve(job.folder)


FAMILY = GridFamily()
