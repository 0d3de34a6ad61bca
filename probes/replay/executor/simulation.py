"""Running one captured launch on the simulator, a batch of blocks at a time."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from bitwatch.probes.errors import UserError
from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.capture.corpus import read_ptx
from bitwatch.probes.replay.capture.launch import MAX_SHARED_BYTES, Launch
from bitwatch.probes.replay.executor.program import MAX_STEPS, Program
from bitwatch.probes.replay.executor.scheduler import PATIENCE, Scheduler
from bitwatch.probes.replay.executor.watch import Watcher
from bitwatch.probes.replay.hazards.masking import Monitors
from bitwatch.probes.replay.hazards.search import Outcome, find_hazards
from bitwatch.probes.replay.instructions.images import blank_surfaces
from bitwatch.probes.replay.machine.decoder import Linker
from bitwatch.probes.replay.machine.faults import Stop
from bitwatch.probes.replay.machine.lanes import Batch, Observer
from bitwatch.probes.replay.machine.layout import Layout
from bitwatch.probes.replay.machine.memory import MAX_LOCAL_BYTES, GlobalMemory, LaunchState, aligned
from bitwatch.probes.replay.matrix.units import model_for
from bitwatch.probes.replay.ptx.parser import parse_module
from bitwatch.probes.replay.ptx.syntax import Function, Module
from bitwatch.probes.replay.records import Hazard

MAX_WATCH_RECORDS = 64

# Enough threads that numpy's cost a call is small, and few enough that the registers in use stay in the cache.
BATCH_THREADS = 16_384
# Threads that retry a swap on one word take a time that grows with the square of their number.
CONTENDING_THREADS = 1024
# Each depth of calls has its own registers and frames, and a recursion may go deep.
NESTING_THREADS = 4096
BATCH_BYTES = 32 << 20
# More than any GPU runs at once, so that whatever waits for another block there finds it here.
RESIDENT_THREADS = 1 << 19


Instrument = Callable[[Program], None]
"""Wraps the steps of a decoded program, in order to see or to change what they compute."""


@dataclass(frozen=True)
class Settings:
    blocks: tuple[int, ...] | None = None
    """Their places in the grid, with x running fastest. None for all."""
    mma: str | None = None
    fmad: bool | None = None
    """For both, None is what the capture records."""
    max_steps: int = MAX_STEPS
    watch: tuple[str, ...] = ()
    watch_max: int = MAX_WATCH_RECORDS
    watch_threads: tuple[int, ...] = ()
    keep_registers: bool = False
    watch_hits: int | None = None
    instruments: tuple[Instrument, ...] = ()
    hazards: bool = False
    ends_first: bool = False
    """Whether the last block and the first start before the rest, each alone."""


@dataclass
class Run:
    program: Program
    state: LaunchState
    settings: Settings
    blocks: Sequence[int]
    fmad: bool
    watcher: Watcher
    stop: Stop | None = None
    seconds: float = 0
    registers: dict[str, list[tuple[Array, Array]]] = field(default_factory=dict)
    """For each of the kernel's own: the blocks of each batch, and a row of values for each of them."""
    hazards: list[Hazard] = field(default_factory=list)
    """The likeliest cause of the others first."""

    @property
    def launch(self) -> Launch:
        return self.program.layout.launch

    @property
    def is_whole_grid(self) -> bool:
        return self.state.is_whole_grid

    @property
    def instruction_mix(self) -> dict[str, int]:
        return self.program.instruction_mix(self.state.passes)

    def memory_after(self, index: int) -> Array:
        """The bytes of an allocation."""
        regions = self.state.memory.regions
        return next(each.data for each in regions if each.allocation and each.allocation.index == index)

    def keep_registers(self, batch: Batch) -> None:
        layout, frame, names = self.program.layout, batch.frames[0], set()
        scopes = {scope for each in layout.entry.statements or () for scope in each.scope.outwards()}
        own = {each for scope in scopes for each in scope.variables.values()}
        own |= {each for scope in scopes for _, each in scope.numbered.values()}
        for register in sorted(self.program.linker.registers.values(), key=lambda each: each.declaration.line):
            if register.declaration in own:
                # An inner scope may declare a name again.
                name = f"{register.name}@{register.declaration.line}" if register.name in names else register.name
                names.add(name)
                dtype = np.float16 if register.type.name == "f16" else register.type.dtype
                values = frame.each(frame[register.slot]).view(dtype).reshape(len(batch.blocks), -1)
                self.registers.setdefault(name, []).append((batch.blocks, values[:, : self.launch.block_threads]))


def load_module(path: Path) -> Module:
    return parse_module(read_ptx(path), path)


def simulate_launch(launch: Launch, module: Module, settings: Settings, observer: Observer | None = None) -> Run:
    """A crash, an unsupported instruction or the step limit is the run's `stop`. Bad PTX raises UserError."""
    started = time.perf_counter()
    model = settings.mma or model_for(launch.capability)
    linker = Linker(Layout(module, launch, _entry(launch, module)), model or "exact", model is not None)
    fmad = bool(launch.fmad if settings.fmad is None else settings.fmad)
    watcher = Watcher(settings.watch_max, settings.watch_threads, settings.watch_hits)
    watchpoints = watcher.watchpoints(settings.watch)
    program = Program(linker, fmad, watchpoints, settings.keep_registers)
    for instrument in settings.instruments:
        instrument(program)
    if idle := sorted(watchpoints.keys() - program.watched_lines):
        raise UserError(f"{module.path}, line {idle[0]}: no instruction of {launch.kernel} starts there to be watched.")
    blocks = range(launch.block_count) if settings.blocks is None else _whole_clusters(program.layout, settings.blocks)
    run = Run(program, _fresh_state(program, blocks), settings, blocks, fmad, watcher)
    if settings.hazards:
        _run_checked(run, observer)
    else:
        _run(run, observer, None)
    run.seconds = time.perf_counter() - started
    return run


def _fresh_state(program: Program, blocks: Sequence[int]) -> LaunchState:
    launch = program.layout.launch
    memory = GlobalMemory(program.layout.regions())
    return LaunchState(memory, blank_surfaces(launch), is_whole_grid=len(blocks) == launch.block_count)


def _run(run: Run, observer: Observer | None, monitors: Monitors | None) -> None:
    try:
        _run_grid(run, observer, monitors)
    except Stop as stop:
        run.stop = stop.with_traceback(None)


def _run_checked(run: Run, observer: Observer | None) -> None:
    def first(monitors: Monitors) -> Outcome:
        _run(run, observer, monitors)
        return run.state, run.stop

    def again(monitors: Monitors, step_cap: float, ends_first: bool) -> Outcome:
        watcher, kept, left_out = run.watcher, len(run.watcher.records), run.watcher.left_out
        state = replace(_fresh_state(run.program, run.blocks), step_cap=step_cap)
        other = replace(
            run, state=state, stop=None, settings=replace(run.settings, keep_registers=False, ends_first=ends_first)
        )
        _run(other, None, monitors)
        watcher.records, watcher.left_out = watcher.records[:kept], left_out  # the program has its watchpoints still
        return state, other.stop

    run.hazards, run.stop = find_hazards(run.program, first, again)


def _entry(launch: Launch, module: Module) -> Function:
    entry = module.functions.get(launch.kernel)
    if entry is None or not entry.is_entry or entry.statements is None:
        raise UserError(f"{module.path}, line {entry.line if entry else 1}: {launch.kernel} has no body here.")
    required, most = entry.directives.get("reqntid"), entry.directives.get("maxntid")
    if (required and (*required, 1, 1)[:3] != launch.block) or (most and launch.block_threads > math.prod(most)):
        word, sizes = ("reqntid", required) if required else ("maxntid", most)
        raise UserError(
            f"{launch.manifest}, line 2: a block of {launch.block} breaks the .{word} {sizes} at line {entry.line} of "
            f"{module.path}. Check that this is the PTX that was launched."
        )
    return entry


def _run_grid(run: Run, observer: Observer | None, monitors: Monitors | None) -> None:
    """A batch that only waits stands aside for later ones, since it may be waiting for them."""
    program, state, paused = run.program, run.state, list[Scheduler]()

    def advance(scheduler: Scheduler, patience: float) -> bool:
        if done := scheduler.run(patience):
            if run.settings.keep_registers:
                run.keep_registers(scheduler.batch)
            scheduler.batch.close()
        return done

    def resume() -> None:
        before = (state.memory.changes, len(paused))
        paused[:] = [each for each in paused if not advance(each, PATIENCE)]
        if before == (state.memory.changes, len(paused)):
            advance(paused.pop(0), math.inf)

    with np.errstate(all="ignore"):
        for some in _batches(program, run.blocks, run.settings.ends_first):
            batch = Batch(program.layout, program.slot_types, some, state, observer)
            if monitors:
                batch.memory.monitor = monitors(batch)
            scheduler = Scheduler(program, batch, run.settings.max_steps)
            if not advance(scheduler, PATIENCE):
                paused.append(scheduler)
            while sum(len(each.batch.threads) for each in paused) > RESIDENT_THREADS:
                resume()
        while paused:
            resume()


def _batches(program: Program, blocks: Sequence[int], ends_first: bool) -> Iterator[Array]:
    layout = program.layout
    for what, size, limit in (
        ("shared memory a block", layout.shared_bytes, MAX_SHARED_BYTES),
        ("local memory a thread", layout.kernel_frame, MAX_LOCAL_BYTES),
    ):
        if size > limit:
            place = f"{layout.module.path}, line {layout.entry.line}"
            raise UserError(f"{place}: {size:,} bytes of {what} are over the limit of {limit:,}. No GPU has that much.")
    threads = aligned(layout.launch.block_threads, 32)
    contends = any({"cas", "exch"} & set(each.statement.modifiers) for each in program.instructions)
    most = CONTENDING_THREADS if contends else NESTING_THREADS if program.calls_nest else BATCH_THREADS
    block_bytes = 1 + layout.shared_bytes + threads * layout.frame_end(len(layout.functions) - 1)
    size = math.prod(layout.cluster)
    count = size * max(1, min(most // threads, BATCH_BYTES // block_bytes) // size)
    if size > 1:
        blocks = np.array(blocks)[np.argsort(_cluster_of(layout, np.array(blocks)), kind="stable")].tolist()
    if ends_first and len(blocks) > size:
        yield from (np.array(each, np.int64) for each in (blocks[-size:], blocks[:size]))
        blocks = blocks[size:-size]
    for start in range(0, len(blocks), count):
        yield np.array(blocks[start : start + count], np.int64)


def _cluster_of(layout: Layout, blocks: Array) -> Array:
    """The place in the grid of the first block of each one's cluster."""
    shape = layout.launch.grid[::-1]
    firsts = [
        each - each % size for each, size in zip(np.unravel_index(blocks, shape), layout.cluster[::-1], strict=True)
    ]
    return np.asarray(np.ravel_multi_index(firsts, shape))


def _whole_clusters(layout: Layout, blocks: Sequence[int]) -> Sequence[int]:
    if layout.cluster == (1, 1, 1):
        return blocks
    within = np.ravel_multi_index(tuple(np.indices(layout.cluster[::-1])), layout.launch.grid[::-1]).ravel()
    return np.unique(_cluster_of(layout, np.array(blocks))[:, None] + within).tolist()  # type: ignore[no-any-return]
