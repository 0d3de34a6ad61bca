"""One side in a child process, as the parent sees it."""

import contextlib
import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bitwatch.probes.cases.stored import StoredTensors
from bitwatch.probes.errors import Failure, Unavailable, one_line
from bitwatch.probes.pte.reader.program import PORTABLE, Method, Program
from bitwatch.probes.runtimes.child import Child
from bitwatch.probes.runtimes.environments import Runtime
from bitwatch.probes.runtimes.rpc import ask, start_child, starting
from bitwatch.probes.runtimes.session import is_release

SCRIPT = Path(__file__).parent.parent / "child" / "serve_program.py"
# Threads that spin would take the cores from the other side, whose turn it then is.
_VARIABLES = {"OMP_WAIT_POLICY": "PASSIVE"}
MOST_PROFILED_CALLS = 30

Entries = Sequence[dict[str, Any]]


@dataclass(frozen=True)
class Eager:
    path: Path
    function: str | None
    """None for a .pt2."""
    folders: tuple[Path, ...] = ()


@dataclass(frozen=True)
class Setup:
    role: str
    model: Program | Eager
    runtime: Runtime | Unavailable
    seed: int
    timeout: float


@contextlib.contextmanager
def start_session(setup: Setup, scratch: Path) -> Iterator["Session"]:
    runtime, child = start_child(SCRIPT, setup.role, setup.runtime, _VARIABLES)
    with child:
        yield Session(setup, runtime, child, scratch)


@contextlib.contextmanager
def timed_session(setup: Setup, method: str, inputs: Entries, scratch: Path) -> Iterator["Session"]:
    with start_session(setup, scratch) as session:
        session.load(method)
        session.feed(inputs)
        yield session


class Session:
    """Every method raises Failure."""

    def __init__(self, setup: Setup, runtime: Runtime, child: Child, scratch: Path) -> None:
        self.setup, self._child, self._scratch = setup, child, scratch
        self.load_ms, self.training, self.has_method = math.nan, False, True
        self.examples: list[dict[str, Any]] | None = None
        is_program = isinstance(setup.model, Program)
        with starting(runtime.command[0], runtime.remedy):
            hello = self._ask(f"importing {'executorch' if is_program else 'torch'}", "hello", executorch=is_program)
        self.facts = {f"{setup.role}_version": hello["version"], f"{setup.role}_torch": hello["torch"]}
        self.location = Path(hello["location"]).parent
        if is_program and runtime.release and not is_release(hello["version"], runtime.release):
            message = f"should be release {runtime.release}, but is {hello['version']}. {runtime.remedy}"
            raise Failure(setup.role, "unavailable", message)

    def load(self, method: str) -> None:
        model = self.setup.model
        self.load_ms = (
            self._load_program(model, method) if isinstance(model, Program) else self._load_eager(model, method)
        )

    def _load_program(self, program: Program, method: str) -> float:
        ops = program.methods[method].ops
        if program.missing or len(program.data_files) > 1:
            why = "its .ptd file was not given" if program.missing else "ExecuTorch's Python interface takes one .ptd"
            raise Failure(self.setup.role, "unavailable", f"cannot run: {why}")
        reply = self._ask(
            "loading the program",
            "load_program",
            path=str(program.path),
            data=str(program.data_files[0]) if program.data_files else None,
            method=method,
            backends=sorted({each.backend for each in program.methods[method].partitions}),
            kernels=sorted({op.name for op in ops if op.backend == PORTABLE and not op.name.startswith("runtime::")}),
        )
        return float(reply["load_ms"])

    def _load_eager(self, model: Eager, method: str) -> float:
        folder = self.new_folder()
        reply = self._ask(
            "loading the model",
            "load_eager",
            path=str(model.path),
            function=model.function,
            folders=list(map(str, model.folders)),
            method=method,
            seed=self.setup.seed,
            examples=str(folder),
        )
        self.training, self.has_method = reply["training"], reply["has_method"]
        self.examples = reply["examples"] and [each | {"file": folder / each["file"]} for each in reply["examples"]]
        return float(reply["load_ms"])

    def feed(self, inputs: Entries) -> None:
        self._ask("reading its inputs", "feed", inputs=list(inputs))

    def run(self, method: Method) -> StoredTensors:
        """`method` is the candidate's."""
        folder = self.new_folder()
        changed = method.changed_inputs if isinstance(self.setup.model, Eager) else []
        reply = self._ask("running the method", "run", folder=str(folder), changed_inputs=changed)
        return StoredTensors.listed(reply["outputs"], folder)

    def profile(self) -> Path:
        path = self.new_folder() / "etdump.etdp"
        self._ask("profiling the method", "profile", path=str(path), most_calls=MOST_PROFILED_CALLS)
        return path

    def intermediates(self, etrecord: Path, debug_bytes: int) -> tuple[Entries, Path]:
        folder = self.new_folder()
        arguments = {"etrecord": str(etrecord), "folder": str(folder), "debug_bytes": debug_bytes}
        return self._ask("following its etrecord", "intermediates", **arguments)["steps"], folder

    def time_calls(self, count: int) -> list[float]:
        return list(self._ask("running the method again", "time_calls", count=count)["ms"])

    def peak_memory_mb(self) -> float:
        return float(self._ask("reporting its memory", "peak_memory")["mb"])

    def release(self) -> None:
        self._ask("releasing the program", "release")

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._scratch))

    def _ask(self, doing: str, action: str, **arguments: object) -> dict[str, Any]:
        start = self._child.log_size()
        try:
            return ask(self._child, self.setup.role, doing, {"action": action, **arguments}, self.setup.timeout)
        except Failure as failure:
            # ExecuTorch raises only an error's number, and logs its cause.
            logged = [
                line for line in self._child.log_from(start).splitlines() if line[:1] == "[" and "cpuinfo" not in line
            ]
            if failure.kind == "raised" and logged:
                failure.message += f" It logged: {one_line(' '.join(logged[:2]), 400)}"
            raise
