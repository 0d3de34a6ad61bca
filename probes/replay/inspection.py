"""Running a captured launch to look inside it, with no comparison."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from bitwatch.probes.errors import Unavailable, UserError, listing
from bitwatch.probes.keys import parse
from bitwatch.probes.numerics.formats import FORMATS, Array
from bitwatch.probes.replay.capture.corpus import find_ptx
from bitwatch.probes.replay.capture.launch import Launch
from bitwatch.probes.replay.capture.reader import read_launch, select_launches
from bitwatch.probes.replay.executor.simulation import Run, load_module, simulate_launch
from bitwatch.probes.replay.machine.lanes import Batch
from bitwatch.probes.replay.machine.memory import Stores
from bitwatch.probes.replay.matrix.own_unit import Multiply, model_named
from bitwatch.probes.replay.records import Hazard, WatchRecord
from bitwatch.probes.replay.spec import ReplaySpec


@dataclass(frozen=True)
class Store:
    """What one run of one line wrote to one allocation or surface. Each array has a row for each storing thread."""

    line: int
    target: str
    blocks: Array
    threads: Array
    offsets: Array
    values: Array


@dataclass(frozen=True)
class Inspected:
    """What `replay_capture` needs in order to judge a run that is already made."""

    run: Run
    keys: dict[str, Any]


@dataclass(frozen=True)
class Simulation:
    registers: dict[str, Array]
    """The kernel's own, as they were left: a row for each block that finished, and a column for each thread."""
    stores: list[Store]
    memory: dict[int, Array]
    """By index. Typed where the manifest has a dtype, and otherwise bytes."""
    surfaces: dict[int, Array]
    """By the argument's offset, as height by width by channels."""
    watch: list[WatchRecord]
    statements: int
    instruction_mix: dict[str, int]
    seconds: float
    stopped: str | None
    """Why it did not finish, which only a `partial` one may."""
    hazards: list[Hazard] = field(default_factory=list)
    _inspected: Inspected | None = field(default=None, repr=False, compare=False, kw_only=True)


def simulate(
    capture: str | os.PathLike[str],
    kernel: str | None = None,
    frame: int | None = None,
    *,
    blocks: str | Sequence[Any] = (),
    mma: str | Multiply | None = None,
    fmad: bool | None = None,
    watch: str | Sequence[str] = (),
    watch_max: int | None = None,
    watch_hits: int | None = None,
    watch_threads: Sequence[int] = (),
    corpus: str | os.PathLike[str] | None = None,
    max_steps: int | None = None,
    partial: bool = False,
    hazards: str = "warn",
) -> Simulation:
    """Run one launch on the simulator. The arguments are a `replay` probe's keys.

    A crash raises UserError, and an unsupported instruction or the step limit raises Unavailable. With `partial`,
    the state at that point is returned instead. A hazard counts as a crash only with `hazards="fail"`.
    """
    keys = {"blocks": blocks, "mma": mma, "fmad": fmad, "max_steps": max_steps, "kernels": kernel, "frames": frame}
    keys |= {"watch": watch, "watch_max": watch_max, "watch_threads": watch_threads, "captures": os.fspath(capture)}
    keys |= {"hazards": hazards}
    keys |= {"watch_hits": watch_hits, "corpus": None if corpus is None else os.fspath(corpus)}
    given = {key: value for key, value in keys.items() if value is not None}
    spec = parse(ReplaySpec, {"name": "simulate", "family": "replay", **given})
    found = select_launches(Path(capture).expanduser(), kernel, spec.frames)
    if len(found) > 1 or len(spec.mma) > 1:
        choices = listing(f"{frame}: {folder.kernel}" for frame, folder in found)
        raise UserError(f"{capture}: simulate runs one launch with one model. Name a kernel or a frame of: {choices}.")
    launch, log = read_launch(found[0][1]), list[Store]()
    module = load_module(find_ptx(launch, None if corpus is None else Path(corpus).expanduser()))
    model = model_named(spec.mma[0], lambda file: Path(file).expanduser()) if spec.mma else None
    settings = replace(spec.settings(launch, model), keep_registers=True)
    run = simulate_launch(launch, module, settings, lambda batch, stores: log.append(_logged(batch, stores)))
    if run.stop and not partial:
        raise (UserError if run.stop.is_crash else Unavailable)(f"{module.path}: {run.stop}")
    if run.hazards and spec.hazards == "fail" and not partial:
        raise UserError(f"{module.path}: {run.hazards[0].message}")
    mix, stopped = run.instruction_mix, str(run.stop) if run.stop else None
    state = _registers(run), log, _memory(run, launch), _surfaces(run, launch), run.watcher.records
    run.settings = replace(run.settings, keep_registers=False)  # for the runs that look for a cause
    return Simulation(
        *state, sum(mix.values()), mix, run.seconds, stopped, run.hazards, _inspected=Inspected(run, given)
    )


def to_compare(simulation: Simulation, settings: dict[str, Any]) -> tuple[dict[str, Any], dict[Any, Any]]:
    """The keys of the probe that judges it, and what that probe's job finds prepared."""
    if not isinstance(simulation, Simulation) or not (inspected := simulation._inspected):
        raise UserError(f"a {type(simulation).__name__} is no capture. Give its folder, or what simulate returned.")
    if late := sorted(settings.keys() - {"tolerance", "by_block", "timing", "hazards"}):
        raise UserError(f"{listing(late)} cannot change a run that is already made. Give that to simulate.")
    if settings.get("hazards", "off") != "off" and not inspected.run.settings.hazards:
        raise UserError('that run was made with hazards="off", so it has none to report.')
    # There a hazard is only listed, so that the run can be looked into. In a verdict it counts.
    hazards = "fail" if inspected.run.settings.hazards else "off"
    return inspected.keys | {"hazards": hazards} | settings, {Run: inspected.run}


def _logged(batch: Batch, stores: Stores) -> Store:
    blocks, threads = batch.block_coordinates(stores.threads), batch.thread_coordinates(stores.threads)
    return Store(
        stores.statement.line,
        stores.region.label,
        np.stack(blocks, axis=1).astype(np.int32),
        np.stack(threads, axis=1).astype(np.int16),
        stores.offsets.copy(),
        stores.words.copy().view(FORMATS[stores.type_name].dtype),
    )


def _registers(run: Run) -> dict[str, Array]:
    registers = {}
    for name in list(run.registers):
        blocks, values = map(np.concatenate, zip(*run.registers.pop(name), strict=True))
        registers[name] = values[np.argsort(blocks)]
    return registers


def _memory(run: Run, launch: Launch) -> dict[int, Array]:
    memory = {}
    for each in launch.allocations:
        dtype = FORMATS[each.dtype or "uint8"].dtype
        memory[each.index] = run.memory_after(each.index)[: each.size - each.size % dtype.itemsize].view(dtype)
    return memory


def _surfaces(run: Run, launch: Launch) -> dict[int, Array]:
    return {
        each.offset: run.state.surfaces[each.handle].data.view(each.dtype).reshape(each.height, each.width, -1)
        for each in launch.images
        if each.kind == "surface"
    }
