"""ONNX Runtime in a child process, and one run of a side for its outputs and its profile."""

import contextlib
import dataclasses
import functools
import hashlib
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import onnx
from packaging.version import Version

from bitwatch.probes.cases.stored import Spool, StoredTensors
from bitwatch.probes.errors import Failure, Unavailable, listing, one_line
from bitwatch.probes.ort.graph import Graph
from bitwatch.probes.ort.model import Model
from bitwatch.probes.ort.profile import Placement, Profile, read_profile
from bitwatch.probes.ort.side import CPU, Side
from bitwatch.probes.runtimes.environments import Runtime
from bitwatch.probes.runtimes.session import Build, Session

SCRIPT = Path(__file__).parent / "child" / "serve_session.py"
ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1"}  # for numpy, whose idle threads would spin
NO_SPINNING = {"session.intra_op.allow_spinning": "0", "session.inter_op.allow_spinning": "0"}
PROFILED_CASES = 3
PROFILED_CASES_WITH_BRANCHES = 100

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
    cases: Sequence[StoredTensors]
    seed: int
    timeout: float
    timed_case: int = -1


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
def timed_session(setup: Setup, scratch: Path) -> Iterator["OrtSession"]:
    with OrtSession(setup, scratch) as session:
        session.load(profile=None)
        session.feed(setup.cases[setup.timed_case])
        yield session


class OrtSession(Session):
    script = SCRIPT

    def __init__(self, setup: Setup, scratch: Path) -> None:
        super().__init__(self.script, setup.role, setup.runtime, setup.timeout, scratch, ONE_THREAD)
        self._setup, self._provider, self._log_start = setup, setup.side.execution_provider, 0
        self.facts: dict[str, str] = {}

    def prepare(self) -> None:
        hello = self.hello("importing onnxruntime", cuda=self._provider.pool == "cuda")
        version, providers = hello["version"], hello["available_providers"]
        self.facts = {
            "version": version,
            "build_info": hello["build_info"],
            "available_providers": ", ".join(providers),
        }
        self.check_release(version)
        if self._provider.name not in providers:
            raise self.unavailable(
                f"cannot use {self._provider.name}: this build has only {listing(providers)}. "
                "Name a build that has it with python=PATH."
            )

    def load(self, profile: Path | None) -> None:
        """Load the model: with a profile for checking, or without one and without spinning threads for timing."""
        try:
            self.load_ms = self.open(Variant(self._setup.model.path), profile)
        except Failure as failure:
            if failure.kind != "raised":
                raise
            if _TOO_NEW.search(failure.message):
                raise self.unavailable(_too_old(self.facts["version"], self._setup.model.graph)) from None
            self.check_provider()
            raise

    def output_types(self) -> dict[str, tuple[str, list[int | str | None]]]:
        """As ONNX Runtime infers them, such as `("tensor(float)", ["batch", 4])`. An unknown rank reads as none."""
        return {name: (kind, shape) for name, kind, shape in self.ask("listing its outputs", "outputs")["outputs"]}

    def log_since_load(self) -> str:
        return self.child.log_from(self._log_start)

    def end_profile(self) -> Path:
        return Path(self.ask("writing its profile", "end_profile")["path"])

    def release(self) -> None:
        self.ask("releasing its session", "release")

    def open(self, variant: Variant, profile: Path | None = None) -> float:
        """Load any model, without `load`'s search for the reason of a failure. Returns the milliseconds it took."""
        side, self._log_start = self._setup.side, self.child.log_size()
        settings = side.session_settings | ({} if profile else NO_SPINNING)
        if variant.only_to_inspect:
            settings["session.disable_prepacking"] = "1"
        reply = self.ask(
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
            said = one_line(self.child.log_tail()[-500:], 500)
            raise self.unavailable(
                f"cannot use {self._provider.name}: ONNX Runtime fell back to {listing(reply['providers'])}. "
                f"Check the device and its libraries. It said: {said or 'nothing'}"
            )
        return float(reply["load_ms"])

    def check_provider(self) -> None:
        """Tell a provider that cannot start at all from one that fails on this model, by giving it a trivial one."""
        x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 4]) for name in "xy")
        graph = onnx.helper.make_graph([onnx.helper.make_node("Relu", ["x"], ["y"])], "trivial", [x], [y])
        path = self.scratch / "trivial.onnx"
        onnx.save(onnx.helper.make_model(graph, ir_version=7, opset_imports=[onnx.helper.make_opsetid("", 13)]), path)
        try:
            self.open(Variant(path))
        except Failure as failure:
            if failure.kind == "raised":
                raise self.unavailable(
                    f"cannot use {self._provider.name}, which fails on any model. Check the device, its libraries "
                    f"and the side's settings. It {failure.message}"
                ) from None
            if failure.kind == "unavailable":
                raise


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


@dataclass
class SideRun:
    setup: Setup
    folder: Path
    outcomes: Sequence[StoredTensors | Failure] = ()
    """One for each case."""
    facts: dict[str, str] = field(default_factory=dict)
    profile: Profile | None = None
    build: Build | None = None

    @functools.cached_property
    def fingerprint(self) -> str | None:
        hashes = [outcome.sha256() for outcome in self.outcomes if not isinstance(outcome, Failure)]
        return hashlib.sha256("".join(hashes).encode()).hexdigest() if hashes else None

    def discard_outputs(self) -> None:
        for outcome in self.outcomes:
            for stored in () if isinstance(outcome, Failure) else outcome.files.values():
                stored.file.unlink()

    @property
    def placement(self) -> Placement | None:
        provider = self.setup.side.execution_provider.name
        return Placement(provider, self.profile.nodes, self.setup.model.graph) if self.profile else None

    @property
    def idle_provider(self) -> Failure | None:
        """If the provider that was asked for computed nothing, so that the outputs say nothing of it."""
        placement = self.placement
        if placement is None or placement.provider == CPU or placement.ran_a_node:
            return None
        instead = f": {placement.fallback_in_words()}" if placement.fell_back else ""
        return Failure(self.setup.role, "unavailable", f"ran no node on {placement.provider}{instead}")


def run_side(setup: Setup, scratch: Path) -> SideRun:
    """Once, in a fresh process."""
    run = SideRun(setup, Path(tempfile.mkdtemp(dir=scratch)))
    session = OrtSession(setup, run.folder)
    try:
        with session:
            session.load(profile=run.folder / "profile")
            _run_cases(session, run)
            session.release()
    except Failure as failure:
        # Outputs from a process that then failed are not trusted, and have no profile to say who computed them.
        run.outcomes = [failure] * len(setup.cases)
    run.facts, run.build = session.facts, session.build
    if idle := run.idle_provider:
        run.outcomes = [outcome if isinstance(outcome, Failure) else idle for outcome in run.outcomes]
    return run


def _run_cases(session: OrtSession, run: SideRun) -> None:
    """The profile ends early, since it grows with each call. In a branch, a later case may still fall back."""
    setup, outcomes = run.setup, Spool[StoredTensors | Failure](run.folder)
    may_fall_back_later = setup.side.execution_provider.name != CPU and "If" in setup.model.graph.op_counts
    profiled = PROFILED_CASES_WITH_BRANCHES if may_fall_back_later else PROFILED_CASES
    for number, case in enumerate(setup.cases):
        try:
            outcomes.append(outcome := session.outputs_for(case))
        except Failure as death:
            raise dataclasses.replace(death, case=number if len(setup.cases) > 1 else None) from None
        has_run = not isinstance(outcome, Failure)
        if run.profile is None and (number + 1 == len(setup.cases) or (has_run and number + 1 >= profiled)):
            if has_run:
                session.time_calls(1)  # a warm call, for the time by op
            run.profile = read_profile(session.end_profile())
    run.outcomes = outcomes
