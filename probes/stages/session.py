"""Running one side in a process of its own."""

import contextlib
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from bitwatch.probes.errors import Failure, Unavailable, UserError, listing, one_line
from bitwatch.probes.runtimes.child import Child, ChildDied
from bitwatch.probes.runtimes.rpc import CHILD_LOOP, ask, starting
from bitwatch.probes.runtimes.settings import cache_folder
from bitwatch.probes.runtimes.user_code import code_folder
from bitwatch.probes.stages.events import Events, MovedInterpreter
from bitwatch.probes.stages.side_setup import Receiver, Setup
from bitwatch.probes.stages.sources import Code, Dumps
from bitwatch.probes.stages.trace import Stage, Trace
from bitwatch.probes.stages.ttnn_host import mock_was_opened

SCRIPT = Path(__file__).parent / "child" / "serve_side.py"
_EXIT_SECONDS = 30


def run_side(setup: Setup, receive: Receiver) -> Trace:
    """Starts it again where it lacked a library, or may have wanted its input from another."""
    first: Trace | None = None
    library = None
    while True:
        session = _Session(setup, receive, library)
        try:
            trace = session.run()
        except MovedInterpreter:
            shutil.rmtree(session.folder)
            continue
        if first is not None:
            return first if trace.failure and len(trace.stages) <= len(first.stages) else trace
        if not session.events.other_library:
            return trace
        first, library = trace, session.events.other_library


def load_side(setup: Setup) -> Trace:
    """Imports its code and calls nothing."""
    return run_side(replace(setup, only_load=True), lambda *_: None)


class _Session:
    def __init__(self, setup: Setup, receive: Receiver, library: str | None) -> None:
        self._setup, self._spec, self._receive, self._library = setup, setup.job.spec, receive, library
        self.folder = Path(tempfile.mkdtemp(dir=setup.scratch))
        self._trace = Trace(setup.role, is_dumps=isinstance(setup.source, Dumps))
        self._stack = contextlib.ExitStack()
        self.events = Events(setup, self._trace, receive, self.folder, self._stack)

    def run(self) -> Trace:
        trace, source = self._trace, self._setup.source
        try:
            if isinstance(source, Code) or self._tensorbins():
                self._run_child()
        except Unavailable as error:
            trace.failure = Failure(trace.role, "unavailable", f"could not run: {error}")
        except Failure as failure:
            if self.events.reading and failure.kind != "unavailable":
                raise UserError(
                    f"{self.events.reading} cannot be read: ttnn {one_line(failure.message, 300)}. "
                    "Check that ttnn.dump_tensor wrote it, and that it is whole."
                ) from None
            trace.failure = failure
        if isinstance(source, Dumps):
            self._add_dumps(source)
        elif trace.computes is None and mock_was_opened(self.folder, self.events.mock_caches):
            trace.computes, trace.facts["target"] = False, "mock"
            for stage in trace.arrivals:  # there is no telling which of them came from it
                stage.is_real, stage.comparison = False, None
        return trace

    def _tensorbins(self) -> list[tuple[str, str]]:
        assert isinstance(self._setup.source, Dumps)
        tensors = self._setup.source.tensors.items()
        return [(name, str(file)) for name, file in tensors if isinstance(file, Path) and self._setup.wants(name)]

    def _add_dumps(self, dumps: Dumps) -> None:
        trace = self._trace
        for name, read in dumps.tensors.items():
            if not self._setup.wants(name):
                trace.left_out.append(name)
            elif not isinstance(read, Path):
                trace.stages[name] = Stage.dumped(name, read)
                self._receive(trace.stages[name], False)
        trace.stages = {name: trace.stages[name] for name in dumps.tensors if name in trace.stages}
        trace.is_folder = dumps.path.is_dir()
        trace.last_value = list(trace.stages)[-1:]
        if dumps.passed_over:
            trace.note("skipped", f"has files that are no dumps, and were not read: {listing(dumps.passed_over, 6)}")

    def _run_child(self) -> None:
        setup, trace = self._setup, self._trace
        runtime = setup.interpreter.resolve()
        command = [*runtime.command, str(CHILD_LOOP), str(SCRIPT)]
        variables: dict[str, str | None] = {"PYTHONHASHSEED": "0"}
        if Path(command[0]).is_relative_to(cache_folder()):  # uv has compiled nothing there
            variables["PYTHONDONTWRITEBYTECODE"] = None
        # The card's lock is taken into the outer stack, and so outlasts the process.
        with self._stack, Child(command, code_folder(setup.job), variables) as child:
            with starting(command[0], runtime.remedy):
                trace.facts |= ask(child, trace.role, "starting", {"action": "hello"}, self._spec.timeout)
            try:
                self.events.follow(child, runtime, self._request())
            finally:
                if trace.computes:  # so that a device which the side opened itself is closed in good order
                    with contextlib.suppress(ChildDied):
                        child.finish(_EXIT_SECONDS)

    def _request(self) -> dict[str, Any]:
        setup, spec, source = self._setup, self._spec, self._setup.source
        side: dict[str, Any]
        if isinstance(source, Code):
            side = {"file": source.file and str(source.file), "module": source.module, "name": source.name}
            folders = [*([source.file.parent] if source.file else []), code_folder(setup.job)]
        else:
            side, folders = {"dumps": self._tensorbins()}, []
        return {
            "action": "run",
            "side": side,
            "folders": [str(each) for each in folders],
            "scratch": str(self.folder),
            "seed": spec.seed or 0,
            "seed_was_given": spec.seed is not None,
            "has_inputs": bool(setup.inputs),
            "library": self._library,
            "module_inputs": setup.module_inputs,
            "only_load": setup.only_load,
            "device": {"device_id": spec.device_id, "l1_small_size": spec.l1_small_size},
        }
