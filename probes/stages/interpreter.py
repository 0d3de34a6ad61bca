"""Which Python runs a side.

Unless the probe names one, a side starts in bitwatch's own, and moves to a cached environment when it turns out to
import something that is not there.
"""

from collections.abc import Iterable

from bitwatch.probes.family import Job
from bitwatch.probes.runtimes.environments import Runtime, named_interpreter
from bitwatch.probes.runtimes.tenstorrent.target import TTNN, ttnn_side
from bitwatch.probes.runtimes.user_code import Libraries
from bitwatch.probes.stages.spec import Side, StagesSpec


class Interpreter:
    def __init__(self, side: Side, job: Job[StagesSpec]) -> None:
        spec, self._job, self._side = job.spec, job, side
        self._python = side.python or (None if side.runtime else spec.python)
        written = None if side.python else side.runtime or spec.runtime
        self._ttnn = ttnn_side(written) if written else None
        self._libraries = Libraries()

    @property
    def is_named(self) -> bool:
        return bool(self._python or (self._ttnn and not self._ttnn.is_published))

    def leave_the_probes_python(self) -> None:
        """For dumps, where it is meant for the other side and has no ttnn to read them."""
        self._python = self._side.python

    def add(self, lacking: str, others: Iterable[str] = ()) -> bool:
        """Whether the next `resolve` will have that module. `others` are added with it, to save building twice."""
        if self.is_named or not self._add(lacking.partition(".")[0]):
            return False
        for module in others:
            self._add(module)
        return True

    def _add(self, module: str) -> bool:
        if module == "ttnn":
            had, self._ttnn = self._ttnn, self._ttnn or ttnn_side(TTNN.usual)
            return had is None
        return self._libraries.add(module)

    def resolve(self) -> Runtime:
        spec, folder = self._job.spec, self._job.folder
        if self._python:
            return Runtime((named_interpreter(self._python, folder),), None, "A side's Python needs numpy.")
        if self._ttnn:
            return TTNN.runtime(self._ttnn, folder, self._libraries.beside(spec.requirements))
        return self._libraries.runtime(self._job)
