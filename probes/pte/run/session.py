"""One side in a child process, as the parent sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from bitwatch.probes.cases.stored import StoredTensors
from bitwatch.probes.errors import Failure, Unavailable, one_line
from bitwatch.probes.pte.reader.program import PORTABLE, Method, Program
from bitwatch.probes.pte.spec import PteSpec
from bitwatch.probes.runtimes.environments import Runtime
from bitwatch.probes.runtimes.session import Message, Session

SCRIPT = Path(__file__).parent.parent / "child" / "serve_program.py"
# Threads that spin would take the cores from the other side, whose turn it then is.
_VARIABLES = {"OMP_WAIT_POLICY": "PASSIVE"}

Entries = Sequence[Message]


@dataclass(frozen=True)
class Eager:
    path: Path
    function: str | None
    """None for a .pt2."""
    folders: tuple[Path, ...] = ()


class PteSession(Session):
    def __init__(
        self,
        role: str,
        model: Program | Eager,
        runtime: Runtime | Unavailable,
        spec: PteSpec,
        scratch: Path,
        timed: tuple[str, Entries] | None = None,
    ) -> None:
        """`timed` is a method to load at once, and its inputs."""
        super().__init__(SCRIPT, role, runtime, spec.timeout, scratch, _VARIABLES)
        self.model, self._seed, self._timed = model, spec.seed, timed
        self.training, self.has_method = False, True
        self.examples: Entries | None = None

    def prepare(self) -> None:
        is_program = isinstance(self.model, Program)
        hello = self.hello("importing executorch" if is_program else "importing torch", executorch=is_program)
        self.facts = {f"{self.role}_version": hello["version"], f"{self.role}_torch": hello["torch"]}
        if is_program:
            self.check_release(hello["version"])
        if self._timed:
            self.load(self._timed[0])
            self.feed(self._timed[1])

    def load(self, method: str) -> None:
        model = self.model
        reply = self._load_program(model, method) if isinstance(model, Program) else self._load_eager(model, method)
        self.load_ms = reply["load_ms"]

    def _load_program(self, program: Program, method: str) -> Message:
        ops = program.methods[method].ops
        if program.missing or len(program.data_files) > 1:
            why = "its .ptd file was not given" if program.missing else "ExecuTorch's Python interface takes one .ptd"
            raise Failure(self.role, "unavailable", f"cannot run: {why}")
        return self.ask(
            "loading the program",
            "load_program",
            path=str(program.path),
            data=str(program.data_files[0]) if program.data_files else None,
            method=method,
            backends=sorted({each.backend for each in program.methods[method].partitions}),
            kernels=sorted({op.name for op in ops if op.backend == PORTABLE and not op.name.startswith("runtime::")}),
        )

    def _load_eager(self, model: Eager, method: str) -> Message:
        source = {"path": str(model.path), "function": model.function, "folders": list(map(str, model.folders))}
        folder = str(self.new_folder())
        reply = self.ask("loading the model", "load_eager", method=method, seed=self._seed, examples=folder, **source)
        self.training, self.has_method, self.examples = reply["training"], reply["has_method"], reply["examples"]
        return reply

    def call(self, method: Method, inputs: Entries) -> StoredTensors:
        """`method` is the candidate's. It may change its inputs, so each call is fed anew."""
        self.feed(inputs)
        changed = method.changed_inputs if isinstance(self.model, Eager) else []
        return self.run("running the method", changed_inputs=changed)

    def time_calls(self, count: int) -> list[float]:
        # Stored alerts know a crash by these words.
        return list(self.ask("running the method again", "time_calls", count=count)["ms"])

    def send(self, doing: str, message: Mapping[str, object]) -> Message:
        start = self.child.log_size()
        try:
            return super().send(doing, message)
        except Failure as failure:
            # ExecuTorch raises only an error's number, and logs its cause.
            lines = self.child.log_from(start).splitlines()
            logged = [line for line in lines if line.startswith("[") and "cpuinfo" not in line]
            if failure.kind == "raised" and logged:
                failure.message += f" It logged: {one_line(' '.join(logged[:2]), 400)}"
            raise
