"""Answering what a side's process tells of, and keeping it in the side's trace."""

import contextlib
import shutil
from pathlib import Path
from typing import Any

from bitwatch.probes.cases.stored import Stored, store
from bitwatch.probes.errors import Failure, Unavailable, UserError, listing, one_line, suggestion
from bitwatch.probes.numerics.formats import FORMATS
from bitwatch.probes.runtimes.child import Child
from bitwatch.probes.runtimes.environments import Runtime
from bitwatch.probes.runtimes.rpc import ask
from bitwatch.probes.runtimes.session import is_release
from bitwatch.probes.runtimes.tenstorrent.target import Target
from bitwatch.probes.stages.side_setup import Receiver, Setup
from bitwatch.probes.stages.sources import MOST_STAGES, Code, Dumps
from bitwatch.probes.stages.trace import Names, Stage, Trace
from bitwatch.probes.stages.ttnn_host import device_variables, host_variables, is_present

LEAST_FREE_BYTES = 1 << 27


class MovedInterpreter(Exception):
    """The side needs a library that the next interpreter will have."""


class Events:
    """`stack` holds the card's lock, once the side has imported ttnn."""

    _child: Child
    _runtime: Runtime

    def __init__(
        self, setup: Setup, trace: Trace, receive: Receiver, folder: Path, stack: contextlib.ExitStack
    ) -> None:
        self._setup, self._trace, self._receive, self._folder, self._stack = setup, trace, receive, folder, stack
        self._target = Target.of(setup.job.spec.plan)
        self._names = {"stage": Names(), "module_input": Names()}
        self._last_stage: str | None = None
        self._last_fed: Stored | None = None
        self.reading: str | None = None
        self.other_library: str | None = None
        self.mock_caches: list[Path] = []
        """Of processes that the side started with a mock of its own."""

    def follow(self, child: Child, runtime: Runtime, message: dict[str, Any]) -> None:
        """Sends the request, and answers each event until the side ends."""
        self._child, self._runtime, timeout = child, runtime, self._setup.job.spec.timeout
        while (event := ask(child, self._trace.role, self.doing, message, timeout))["event"] != "end":
            message = getattr(self, f"_on_{event['event']}")(event) or {}

    @property
    def doing(self) -> str:
        if self.reading:
            return "reading it"
        return f'running, after the stage "{self._last_stage}"' if self._last_stage else "running, before any stage"

    def _on_stage(self, event: dict[str, Any]) -> dict[str, Any] | None:
        trace, is_input = self._trace, event["event"] == "module_input"
        names = self._names[event["event"]]
        name = names.unique(event["name"])
        self._check_limits(name, len(names), event["dtype"])
        if not is_input:
            self._last_stage, trace.last_value = name, [*(trace.last_value if event["part"] else []), name]
        if not self._setup.wants(event["call"] if is_input else name):
            trace.left_out += [] if is_input else [name]
            Path(event["file"]).unlink()
            return None
        stage = Stage.told(name, event, self._setup.is_real and trace.computes is not False)
        if trace.is_dumps:
            stage.place, stage.can_be_fed = {"memory": "file"}, False
        (trace.module_inputs if is_input else trace.stages)[name] = stage
        trace.arrivals.append(stage)
        if self._last_fed:
            self._last_fed.file.unlink(missing_ok=True)
        if (array := self._receive(stage, is_input)) is None:
            return None
        stage.was_fed, self._last_fed = True, store(array, self._folder)
        return {"feed": self._last_fed.entry(name)}

    _on_module_input = _on_stage

    def _check_limits(self, name: str, count: int, dtype: str) -> None:
        if count > MOST_STAGES:
            raise self._refusal(f"gives over {MOST_STAGES:,} stages, which is the limit. Check that it ends")
        if dtype not in (*FORMATS, "complex64", "complex128"):
            raise self._refusal(f'gave the stage "{name}" as {dtype}. Give one of: {listing(FORMATS, 24)}')
        if shutil.disk_usage(self._folder).free < LEAST_FREE_BYTES:
            raise Unavailable(f"its stages have filled {self._setup.scratch.parent}. Set TMPDIR, or use --only.")

    def _on_not_fed(self, _: dict[str, Any]) -> None:
        next(each for each in reversed(self._trace.arrivals) if each.differs).was_fed = False

    def _on_inputs(self, event: dict[str, Any]) -> dict[str, Any]:
        self._trace.took_inputs = True
        return {"inputs": self._setup.inputs.answer(self._trace.role, event)}

    def _on_reading(self, event: dict[str, Any]) -> None:
        self.reading = event["path"]

    def _on_ttnn(self, _: dict[str, Any]) -> dict[str, Any]:
        if self._trace.is_dumps or not is_present(self._target):
            return {"variables": host_variables(self._folder)}
        if self._target.board:
            self._move_for("ttnn")  # the mock is known to suit the default release, whatever is installed
        self._stack.enter_context(self._target.turn())  # even a host tensor makes ttnn open the card's driver
        return {"variables": device_variables(self._target, self._runtime.command, self._folder)}

    def _on_wants_device(self, _: dict[str, Any]) -> None:
        self._trace.wants_device = True

    def _on_opening(self, event: dict[str, Any]) -> None:
        if event["own_mock"]:
            self._trace.computes = False
        else:
            self._target.check_present()

    def _on_mock_process(self, event: dict[str, Any]) -> None:
        self.mock_caches.append(Path(event["cache"]))

    def _on_device(self, event: dict[str, Any]) -> None:
        trace = self._trace
        trace.computes = event["computes"] and trace.computes is not False and not self._target.board
        trace.facts["target"] = self._target.kind if trace.computes else "mock"
        trace.facts["device"] = "{}, {}x{} cores".format(event["facts"]["architecture"], *event["facts"]["cores"])

    def _on_version(self, event: dict[str, Any]) -> None:
        self._trace.facts[event["library"]] = event["version"]
        wanted = self._runtime.release
        if event["library"] == "ttnn" and wanted and not is_release(event["version"], wanted):
            raise Unavailable(f"it has ttnn {event['version']}, not {wanted}. {self._runtime.remedy}")

    def _on_note(self, event: dict[str, Any]) -> None:
        self._trace.note(event["kind"], one_line(event["message"]))

    def _on_lacks(self, event: dict[str, Any]) -> None:
        self._move_for(event["module"])
        self._trace.note("fallback", f"asked for {event['module']}, which {self._runtime.command[0]} lacks")

    def _move_for(self, module: str) -> None:
        source = self._setup.source
        if isinstance(source, Dumps):
            self._setup.interpreter.leave_the_probes_python()
        if self._setup.interpreter.add(module, source.imports if isinstance(source, Code) else ()):
            raise MovedInterpreter

    def _on_raised(self, event: dict[str, Any]) -> None:
        role, where = self._trace.role, f" ({event['where']})" if event["where"] else ""
        if module := event["missing"]:
            self._move_for(module)
            self._trace.findings = [each for each in self._trace.findings if each.kind != "fallback"]
            raise Unavailable(
                f'it imports "{one_line(module, 80)}"{where}, which {self._runtime.command[0]} lacks. '
                "Name an interpreter that has it with --python, or a package to install with --requirement."
            )
        if event["bad_source"]:
            raise self._refusal(f"cannot be read. {one_line(event['message'])}. Correct it")
        self.other_library = event["other_library"]
        message = f"raised an error while {self.doing}: {one_line(event['message'], 600)}{where}"
        raise Failure(role, "raised", message, None, self._child.log_tail())

    def _on_unavailable(self, event: dict[str, Any]) -> None:
        raise Failure(self._trace.role, "unavailable", one_line(event["message"], 600), None, self._child.log_tail())

    def _on_not_found(self, event: dict[str, Any]) -> None:
        hint = suggestion(event["name"], event["choices"])
        raise UserError(f'{self._setup.side.source} has no "{event["name"]}". {hint}')

    def _on_refused(self, event: dict[str, Any]) -> None:
        raise self._refusal(one_line(event["message"], 600))

    def _refusal(self, message: str) -> UserError:
        return UserError(f"the {self._trace.role}, {one_line(self._setup.side.written, 200)}, {message}.")
