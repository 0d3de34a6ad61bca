"""A ttnn with the conv on its device, in a child process that is replaced whenever it cannot be trusted."""

import contextlib
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from bitwatch.probes.errors import Failure, Unavailable, one_line
from bitwatch.probes.grid.conv import Conv
from bitwatch.probes.grid.spec import GridSpec
from bitwatch.probes.runtimes.child import Child, ChildDied
from bitwatch.probes.runtimes.environments import Runtime
from bitwatch.probes.runtimes.rpc import CHILD_LOOP, ask, starting
from bitwatch.probes.runtimes.session import is_release
from bitwatch.probes.runtimes.tenstorrent.target import NO_CARD, Target
from bitwatch.probes.runtimes.time_limit import no_time_limit

SCRIPT = Path(__file__).parent / "child" / "serve_conv.py"
TRACE_BYTES = 64 << 20
SECONDS, SIMULATOR_SECONDS, CLOSING_SECONDS = 600, 7200, 30
LEAST_OPENING_SECONDS = 120


@dataclass
class Refusal(Failure):
    """ttnn raised an error."""

    reason: str = ""
    check: str = ""
    """The place in ttnn's source, if it is an assertion that failed."""


@dataclass(frozen=True)
class Device:
    version: str
    name: str
    cores: tuple[int, int]


class Session:
    """Every method raises Failure."""

    def __init__(self, spec: GridSpec, conv: Conv, runtime: Runtime, target: Target, scratch: Path) -> None:
        self.spec, self.target, self._conv, self._runtime = spec, target, conv, runtime
        self.folder = Path(tempfile.mkdtemp(dir=scratch))
        self._timeout = spec.timeout or (SIMULATOR_SECONDS if target.kind == "simulator" else SECONDS)
        self.version = "unknown"
        self._child: Child | None = None
        self._opened: Device | Failure | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """At the end of its input the child releases its tensors and the device."""
        child, self._child = self._child, None
        if child:
            with child, no_time_limit(), contextlib.suppress(ChildDied):
                child.finish(CLOSING_SECONDS)

    def open(self) -> Device:
        """A device that would not open is not waited for again."""
        if self._child is None and not isinstance(self._opened, Failure):
            try:
                self._opened = self._start()
            except Failure as failure:
                self.close()
                if self._opened:  # an earlier candidate did this, and it says nothing about the later ones
                    remedy = ". After a hang, a card may need tt-smi -r" * (self.target.kind == "card")
                    failure.kind = "unavailable"
                    failure.message = f"could not run, since the next process {failure.message.rstrip('.')}{remedy}"
                self._opened = failure
        if isinstance(self._opened, Failure):
            raise self._opened
        assert self._opened
        return self._opened

    def _start(self) -> Device:
        runtime, spec, patience = self._runtime, self.spec, max(self._timeout, LEAST_OPENING_SECONDS)
        try:
            variables = self.target.variables(runtime.command, self.folder)
            self._child = Child([*runtime.command, str(CHILD_LOOP), str(SCRIPT)], self.folder, variables)
        except Unavailable as error:
            raise Failure("candidate", "unavailable", f"cannot run: {error}") from None
        with starting(runtime.command[0], runtime.remedy):
            self.version = version = self.ask("importing ttnn", "hello", patience)["version"]
        if runtime.release and not is_release(version, runtime.release):
            message = f"should be release {runtime.release}, but is {version}. {runtime.remedy}"
            raise Failure("candidate", "unavailable", message)
        room = TRACE_BYTES if spec.timing and self.target.gives_times else 0
        sizes = {"device_id": spec.device_id, "l1_small_size": spec.l1_small_size, "trace_region_size": room}
        try:
            found = self.ask("opening the device", "open", patience, **sizes)
        except Refusal as refusal:
            why = NO_CARD if "No chips detected" in refusal.reason else refusal.reason
            raise Failure("candidate", "unavailable", f"has no device: {why}", None, refusal.stderr_tail) from None
        if self.target.kind != "mock" and not found["keeps_data"]:
            message = (
                "has a device that does not read back what was written, as ttnn's mock does not. Use --plan for that"
            )
            raise Failure("candidate", "unavailable", message)
        self._load(patience)
        x, y = found["cores"]
        return Device(version, f"{found['model']}, {x}x{y} cores, {self.target.kind}", (x, y))

    def _load(self, patience: float) -> None:
        conv, geometry, files = self._conv, self._conv.geometry, {}
        for name, array in (("input", conv.input), ("weight", conv.weight), ("bias", conv.bias)):
            if array is not None:
                files[name] = str(self.folder / f"{name}.npy")
                np.save(files[name], array)
        top, bottom, left, right = geometry.padding
        arguments = {
            **dict(zip(("batch_size", "input_height", "input_width", "in_channels"), geometry.shape, strict=True)),
            "out_channels": geometry.out_channels,
            "kernel_size": geometry.kernel,
            "stride": geometry.stride,
            "padding": [top, left] if (top, left) == (bottom, right) else geometry.padding,
            "dilation": geometry.dilation,
            "groups": geometry.groups,
        }
        types = {"dtype": self.spec.dtype, "weights_dtype": self.spec.weights_dtype or self.spec.dtype}
        shape = geometry.output_shape
        self.ask("uploading the input", "load", patience, files=files, output_shape=shape, arguments=arguments, **types)

    def ask(self, doing: str, action: str, timeout: float | None = None, /, **arguments: object) -> dict[str, Any]:
        assert self._child
        reply = ask(self._child, "candidate", doing, {"action": action, **arguments}, timeout or self._timeout)
        if "refused" in reply:
            reason = one_line(reply["refused"], 700)
            message = f"raised an error while {doing}: {reason}"
            raise Refusal("candidate", "raised", message, None, self._child.log_tail(), reason, reply["check"])
        return reply
