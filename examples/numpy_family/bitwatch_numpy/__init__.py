"""A probe family: one function on two releases of NumPy."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from bitwatch.probes.cases.case import CaseKeys
from bitwatch.probes.errors import Failure
from bitwatch.probes.family import Context, Family, Job, ProbeSpec
from bitwatch.probes.files.location import fetcher
from bitwatch.probes.keys import readable_by
from bitwatch.probes.numerics.verdict import Outcome, ToleranceKeys, judge_cases
from bitwatch.probes.result import Result
from bitwatch.probes.runtimes.session import Session, one_build_by_accident
from bitwatch.probes.runtimes.sides import Package
from bitwatch.probes.runtimes.timing import TimingKeys, add_timings, time_sides

NUMPY = Package("numpy", usual="2.2.6")
CHILD = Path(__file__).with_name("child.py")


class NumpySpec(CaseKeys, ToleranceKeys, TimingKeys, ProbeSpec):
    script: str
    baseline: Annotated[str, readable_by(NUMPY.side)]
    candidate: Annotated[str, readable_by(NUMPY.side)]


class NumpyFamily(Family[NumpySpec]):
    spec = NumpySpec

    def jobs(self, spec: NumpySpec, folder: Path) -> list[Job[NumpySpec]]:
        return [Job(spec, "cpu", ("compute",), folder)]

    def run(self, job: Job[NumpySpec], context: Context) -> Iterator[Result]:
        spec, fetch = job.spec, fetcher(job, context)
        script, inputs = fetch(spec.script), spec.case(fetch).stored(context.scratch)
        sides = {"baseline": spec.baseline, "candidate": spec.candidate}
        runtimes = {role: NUMPY.runtime(NUMPY.side(side), job.folder) for role, side in sides.items()}
        builds = {}

        @contextlib.contextmanager
        def start(role: str) -> Iterator[Session]:
            with Session(CHILD, role, runtimes[role], spec.timeout, context.scratch) as session:
                builds[role] = session.build
                session.ask("loading the script", "load", path=str(script))
                session.feed(inputs)
                yield session

        def outputs(role: str) -> Outcome:
            try:
                with start(role) as session:
                    return session.run()
            except Failure as failure:
                return failure

        verdict = judge_cases([None], [outputs("baseline")], [outputs("candidate")], spec.tolerance_for)
        verdict.withhold_pass(one_build_by_accident(builds.get("baseline"), builds.get("candidate")))
        timed = spec.timing and not verdict.failure
        pairs = time_sides(lambda: start("baseline"), lambda: start("candidate"), spec, verdict) if timed else []
        versions = {f"{role}_version": build.version for role, build in builds.items() if build}
        result = job.judged(job.cells[0], verdict, facts=sides | versions)
        add_timings(result, pairs, spec.max_slowdown)
        yield result


FAMILY = NumpyFamily()
