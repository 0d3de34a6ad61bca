"""An ONNX Runtime session in a child process, as the parent sees it."""

import contextlib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import onnx
from packaging.version import Version

from bitwatch.probes.cases.stored import StoredTensors
from bitwatch.probes.errors import Failure, Unavailable, listing, one_line
from bitwatch.probes.ort.feeds import FeedFiles
from bitwatch.probes.ort.graph import Graph
from bitwatch.probes.ort.model import Model
from bitwatch.probes.ort.side import CPU, Side
from bitwatch.probes.runtimes.child import Child
from bitwatch.probes.runtimes.environments import Runtime
from bitwatch.probes.runtimes.rpc import ask, start_child, starting
from bitwatch.probes.runtimes.session import is_release

SCRIPT = Path(__file__).parent / "child" / "serve_session.py"
NO_SPINNING = {"session.intra_op.allow_spinning": "0", "session.inter_op.allow_spinning": "0"}

# The first release to load each IR version and opset.
_FIRST_RELEASES = (
    ("1.15", 9, 19),
    ("1.17", 9, 20),
    ("1.18", 10, 21),
    ("1.21", 10, 22),
    ("1.23", 11, 23),
    ("1.24", 13, 25),
    ("1.25", 13, 26),
    ("1.32", 14, 28),
)
_TOO_NEW = re.compile(r"Unsupported model IR version|official released onnx opset versions")


@dataclass(frozen=True)
class Setup:
    """All that it takes to start one side of one cell."""

    role: Literal["baseline", "candidate"]
    side: Side
    runtime: Runtime | Unavailable
    model: Model
    feeds: FeedFiles
    seed: int
    timeout: float


@dataclass(frozen=True)
class Variant:
    """A model to load in a side's process, and what to change about the side's optimiser for it."""

    model: Path
    opt: str | None = None
    disabled: tuple[str, ...] = ()
    log_passes: bool = False
    only_to_inspect: bool = False
    """It will not be run, so it is loaded in the cheapest way: on the CPU, with its weights left unpacked."""


@contextlib.contextmanager
def start_session(setup: Setup, scratch: Path) -> Iterator["Session"]:
    runtime, child = start_child(SCRIPT, setup.role, setup.runtime, {"OPENBLAS_NUM_THREADS": "1"})
    with child:
        yield Session(setup, runtime, child, scratch)


@contextlib.contextmanager
def timed_session(setup: Setup, feed: int, scratch: Path) -> Iterator["Session"]:
    with start_session(setup, scratch) as session:
        session.load(profile=None)
        session.feed(feed)
        yield session


class Session:
    """Every method raises Failure."""

    def __init__(self, setup: Setup, runtime: Runtime, child: Child, scratch: Path) -> None:
        self._setup, self._runtime, self._child, self._scratch = setup, runtime, child, scratch
        self._provider = setup.side.execution_provider
        self.load_ms, self.timeout = math.nan, setup.timeout
        self._log_start = 0
        with starting(runtime.command[0], runtime.remedy):
            hello = self._ask("importing onnxruntime", "hello", cuda=self._provider.pool == "cuda")
        self.version: str = hello["version"]
        self.location: str = hello["location"]
        self.build_info: str = hello["build_info"]
        self.available_providers: list[str] = hello["available_providers"]

    def load(self, profile: Path | None) -> None:
        """Load the model: with a profile for checking, or without one and without spinning threads for timing."""
        self._check_runtime()
        try:
            self.load_ms = self.open(Variant(self._setup.model.path), profile)
        except Failure as failure:
            if failure.kind != "raised":
                raise
            if _TOO_NEW.search(failure.message):
                raise self._unavailable(_too_old(self.version, self._setup.model.graph)) from None
            self._check_provider_starts()
            raise

    def check_provider(self) -> None:
        """Raises unless the build is the one asked for, and its provider starts."""
        self._check_runtime()
        self._check_provider_starts()

    def feed(self, number: int, index: Path | None = None) -> None:
        self._ask("reading its inputs", "feed", index=str(index or self._setup.feeds.index), number=number)

    def run(self, folder: Path) -> StoredTensors:
        folder.mkdir()
        return StoredTensors.listed(self._ask("running the model", "run", folder=str(folder))["outputs"], folder)

    def output_types(self) -> dict[str, tuple[str, list[int | str | None]]]:
        """As ONNX Runtime infers them, such as `("tensor(float)", ["batch", 4])`. An unknown rank reads as none."""
        return {name: (kind, shape) for name, kind, shape in self._ask("listing its outputs", "outputs")["outputs"]}

    def log_since_load(self) -> str:
        return self._child.log_from(self._log_start)

    def time_calls(self, count: int) -> list[float]:
        return list(self._ask("running the model again", "time_calls", count=count)["ms"])

    def peak_memory_mb(self) -> float:
        return float(self._ask("reporting its memory", "peak_memory")["mb"])

    def end_profile(self) -> Path:
        return Path(self._ask("writing its profile", "end_profile")["path"])

    def release(self) -> None:
        self._ask("releasing its session", "release")

    def _check_runtime(self) -> None:
        if (wanted := self._runtime.release) and not is_release(self.version, wanted):
            raise self._unavailable(
                f"should be release {wanted}, but {self._runtime.command[0]} holds {self.version}. "
                + self._runtime.remedy
            )
        if self._provider.name not in self.available_providers:
            raise self._unavailable(
                f"cannot use {self._provider.name}: this build has only {listing(self.available_providers)}. "
                "Name a build that has it with python=PATH."
            )

    def open(self, variant: Variant, profile: Path | None = None) -> float:
        """Load any model, without `load`'s search for the reason of a failure. Returns the milliseconds it took."""
        side, self._log_start = self._setup.side, self._child.log_size()
        settings = side.session_settings | ({} if profile else NO_SPINNING)
        if variant.only_to_inspect:
            settings["session.disable_prepacking"] = "1"
        reply = self._ask(
            "loading the model",
            "load",
            model=str(variant.model),
            providers=[(CPU, {})] if variant.only_to_inspect else side.providers,
            opt=variant.opt or side.opt,
            settings=settings | ({"log_severity_level": 1} if variant.log_passes else {}),
            disabled=variant.disabled,
            seed=self._setup.seed,
            profile=profile and str(profile),
        )
        if self._provider.name not in reply["providers"] and not variant.only_to_inspect:
            said = one_line(self._child.log_tail()[-500:], 500)
            raise self._unavailable(
                f"cannot use {self._provider.name}: ONNX Runtime fell back to {listing(reply['providers'])}. "
                f"Check the device and its libraries. It said: {said or 'nothing'}"
            )
        return float(reply["load_ms"])

    def _check_provider_starts(self) -> None:
        """Tell a provider that cannot start at all from one that fails on this model, by giving it a trivial one."""
        x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 4]) for name in "xy")
        graph = onnx.helper.make_graph([onnx.helper.make_node("Relu", ["x"], ["y"])], "trivial", [x], [y])
        path = self._scratch / "trivial.onnx"
        onnx.save(onnx.helper.make_model(graph, ir_version=7, opset_imports=[onnx.helper.make_opsetid("", 13)]), path)
        try:
            self.open(Variant(path))
        except Failure as failure:
            if failure.kind == "raised":
                raise self._unavailable(
                    f"cannot use {self._provider.name}, which fails on any model. Check the device, its libraries "
                    f"and the side's settings. It {failure.message}"
                ) from None
            if failure.kind == "unavailable":
                raise

    def _ask(self, doing: str, action: str, **arguments: object) -> dict[str, Any]:
        return ask(self._child, self._setup.role, doing, {"action": action, **arguments}, self.timeout)

    def _unavailable(self, message: str) -> Failure:
        return Failure(self._setup.role, "unavailable", message, None, self._child.log_tail())


def _too_old(version: str, graph: Graph) -> str:
    able = (name for name, ir, opset in _FIRST_RELEASES if graph.ir_version <= ir and (graph.opset or 0) <= opset)
    first = next(able, None)
    newer = (
        f"release {first} or later" if first and Version(first) > Version(version) else "a later release, if one is out"
    )
    return (
        f"is ONNX Runtime {version}, which is too old for this model's opset {graph.opset} and IR version "
        f"{graph.ir_version}. Use {newer}, or export the model with a lower opset and IR version."
    )
