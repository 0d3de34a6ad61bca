"""The threads of the blocks that run together, with their registers and special registers."""

import math
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.machine.faults import Site
from bitwatch.probes.replay.machine.inexact import EXACT
from bitwatch.probes.replay.machine.layout import Layout
from bitwatch.probes.replay.machine.memory import LaunchState, Stores, aligned
from bitwatch.probes.replay.machine.spaces import Memory
from bitwatch.probes.replay.ptx.syntax import Malformed, Statement
from bitwatch.probes.replay.ptx.types import Unsupported

Observer = Callable[["Batch", Stores], None]

_OF_THE_HARDWARE = re.compile(
    r"%(n?smid|n?warpid|gridid|clock\w*|globaltimer\w*|pm\d\w*|envreg\d+|\w*cluster\w*|\w+_smem_\w+|current_graph_exec)"
    r"(\.[xyzw])?"
)
VECTORS = ("%tid", "%ctaid", "%ntid", "%nctaid", "%clusterid", "%nclusterid", "%cluster_ctaid", "%cluster_nctaid")
CLOCKS = {"%clock": 0, "%clock_hi": 32, "%clock64": 0, "%globaltimer": 0, "%globaltimer_lo": 0, "%globaltimer_hi": 32}
"""Each with the bit of the count that it starts at."""


class Lanes(dict[int, Array]):
    """Registers by slot, and their inexact flags at `~slot`. Each has an element a thread, or one for all.

    Arrays are replaced and never changed, so they may be shared freely. A part of the threads fetches registers from
    the whole as it needs them, and hands its changes back once, so no instruction has to deal with a mask.
    """

    def __init__(
        self, batch: "Batch", depth: int, threads: Array, whole: "Lanes | None" = None, rows: Array | None = None
    ) -> None:
        self.batch, self.memory, self.depth = batch, batch.memory, depth
        self.threads = threads
        """Their places in the batch, ascending. Blocks are padded to whole warps, so `threads // 32` is the warp."""
        self.count = len(threads)
        self.inexact = EXACT
        """Before a step, the flags of all that it reads. After it, those of what it wrote: a step may add to
        them, or give them a row for each of its writers."""
        self._whole, self._rows = whole, rows
        self._fetched: dict[int, Array] = {}

    def __missing__(self, slot: int) -> Array:
        if self._whole is None or self._rows is None:
            return EXACT if slot < 0 else np.zeros(1, self.batch.slot_types[slot])
        value = self._whole[slot]
        self[slot] = self._fetched[slot] = value = value if len(value) == 1 else value.take(self._rows)
        return value

    def part(self, rows: Array) -> "Lanes":
        return self if len(rows) == self.count else Lanes(self.batch, self.depth, self.threads.take(rows), self, rows)

    def hand_back(self) -> None:
        if (whole := self._whole) is None:
            return
        for slot, value in self.items():
            if value is not self._fetched.get(slot) and value is not (old := whole[slot]):
                merged = old.repeat(whole.count) if len(old) == 1 else old.copy()
                merged[self._rows] = value
                whole[slot] = merged
        self._fetched = dict(self)

    def each(self, values: Array) -> Array:
        """With an element for every thread."""
        return values if len(values) == self.count else values.repeat(self.count)

    @cached_property
    def are_whole_warps(self) -> bool:
        firsts = self.threads[::32]
        return self.count % 32 == 0 and not (firsts & 31).any() and bool((self.threads[31::32] - firsts == 31).all())


Step = Callable[[Lanes], None]
Reader = Callable[[Lanes], Array]
Writer = Callable[[Lanes, Array], None]


class Batch:
    """The blocks that run together."""

    def __init__(
        self,
        layout: Layout,
        slot_types: Sequence[DTypeLike],
        blocks: Array,
        state: LaunchState,
        observer: Observer | None,
    ) -> None:
        self.layout, self.launch, self.slot_types, self.state = layout, layout.launch, slot_types, state
        self.blocks = blocks
        """Their places in the grid, with x running fastest. A cluster's are together, in the order of their ranks."""
        self.cluster_size = math.prod(layout.cluster)
        self.padded_threads: int = aligned(self.launch.block_threads, 32)
        self.threads: Array = np.arange(len(blocks) * self.padded_threads)
        self.alive = self.threads % self.padded_threads < self.launch.block_threads
        self.special: dict[str, Array] = {}
        watcher = (lambda stores: observer(self, stores)) if observer else None
        self.memory = Memory(state, len(blocks), self.padded_threads, layout.shared_bytes, self.cluster_size, watcher)
        self.cluster_phases = np.zeros(len(self.threads), np.int32)
        """How often each thread has arrived at its cluster's barrier."""
        self.callers: dict[int, Array] = {}
        """By depth, the segment whose call each thread is in."""
        self.extras: dict[str, Any] = {}
        """State that only some instructions have, by a name of their choosing. Each has a `finish()`."""
        self.frames: list[Lanes] = []
        """The registers of all threads, for each depth of calls."""

    def lanes(self, depth: int, threads: Array) -> Lanes:
        while depth >= len(self.frames):
            self.memory.grow_stack(self.layout.frame_end(len(self.frames)))
            self.frames.append(Lanes(self, len(self.frames), self.threads))
        return self.frames[depth].part(threads)

    def thread_coordinates(self, threads: Array) -> tuple[Array, ...]:
        return _coordinates(threads % self.padded_threads, self.launch.block)

    def block_coordinates(self, threads: Array) -> tuple[Array, ...]:
        return _coordinates(self.blocks[threads // self.padded_threads], self.launch.grid)

    def site(self, statement: Statement, thread: int) -> Site:
        block, within = divmod(int(thread), self.padded_threads)
        return site_at(self.layout, statement, int(self.blocks[block]), within)

    def ranks(self, threads: Array) -> Array:
        """Of their blocks, in the cluster."""
        ranks: Array = threads // self.padded_threads % self.cluster_size
        return ranks

    def close(self) -> None:
        """Its parts point back at it, and the collector may be slow to come for their arrays."""
        self.frames.clear()
        self.extras.clear()
        del self.memory.monitor, self.memory


def site_at(layout: Layout, statement: Statement, block: int, thread: int) -> Site:
    """`block` is a place in the grid, and `thread` one in that block."""
    module, launch = layout.module, layout.launch
    x, y, z = map(int, _coordinates(np.array(block), launch.grid))
    i, j, k = map(int, _coordinates(np.array(thread), launch.block))
    text, source = module.text_of(statement.line), module.source_in_words(statement.source)
    return Site(statement.line, text, source, (x, y, z), (i, j, k))


def _coordinates(places: Array, sizes: tuple[int, int, int]) -> tuple[Array, ...]:
    rest, x = np.divmod(places, sizes[0])
    z, y = np.divmod(rest, sizes[1])
    return x, y, z


def _lane_bit(batch: Batch) -> Array:
    bits: Array = 1 << (batch.threads & 31)
    return bits


def _by_axis(axis: int) -> dict[str, Callable[[Batch], Array | int]]:
    letter = "xyz"[axis]
    return {
        f"%tid.{letter}": lambda batch: batch.thread_coordinates(batch.threads)[axis],
        f"%ctaid.{letter}": lambda batch: batch.block_coordinates(batch.threads)[axis],
        f"%ntid.{letter}": lambda batch: batch.launch.block[axis],
        f"%nctaid.{letter}": lambda batch: batch.launch.grid[axis],
        f"%clusterid.{letter}": lambda batch: (
            batch.block_coordinates(batch.threads)[axis] // batch.layout.cluster[axis]
        ),
        f"%nclusterid.{letter}": lambda batch: batch.launch.grid[axis] // batch.layout.cluster[axis],
        f"%cluster_ctaid.{letter}": lambda batch: _coordinates(batch.ranks(batch.threads), batch.layout.cluster)[axis],
        f"%cluster_nctaid.{letter}": lambda batch: batch.layout.cluster[axis],
    }


_SPECIAL: dict[str, Callable[[Batch], Array | int]] = {
    **_by_axis(0),
    **_by_axis(1),
    **_by_axis(2),
    **{f"{name}.w": lambda _: 0 for name in VECTORS},
    "%laneid": lambda batch: batch.threads & 31,
    # A GPU may renumber warps, but code that reads this counts on its being the warp's place in the block.
    "%warpid": lambda batch: batch.threads % batch.padded_threads // 32,
    "%lanemask_eq": _lane_bit,
    "%lanemask_lt": lambda batch: _lane_bit(batch) - 1,
    "%lanemask_le": lambda batch: 2 * _lane_bit(batch) - 1,
    "%lanemask_gt": lambda batch: -2 * _lane_bit(batch),
    "%lanemask_ge": lambda batch: -_lane_bit(batch),
    "%dynamic_smem_size": lambda batch: batch.launch.shared_bytes,
    "%cluster_ctarank": lambda batch: batch.ranks(batch.threads),
    "%cluster_nctarank": lambda batch: batch.cluster_size,
}


def special_register(name: str) -> Reader:
    """Gives uint32."""
    if name not in _SPECIAL:
        if _OF_THE_HARDWARE.fullmatch(name) or f"{name}.x" in _SPECIAL:
            raise Unsupported(f"the value that {name} had on the GPU is not known")
        raise Malformed(f"{name} is not declared")

    def read(lanes: Lanes) -> Array:
        known = lanes.batch.special
        if name not in known:
            values = np.atleast_1d(_SPECIAL[name](lanes.batch)).astype(np.uint32)
            known[name] = values[:1] if (values == values[0]).all() else values
        values = known[name]
        return values if len(values) in (1, lanes.count) else values.take(lanes.threads)

    return read


def clock_register(name: str, line: int) -> Reader:
    """Gives uint64. Time runs ever faster, so that a loop which waits for a second to pass soon ends."""

    def read(lanes: Lanes) -> Array:
        state = lanes.batch.state
        state.clock_reads += 1
        state.unknowns.setdefault(name, line)
        return np.full(1, 64 * state.clock_reads**2 >> CLOCKS[name], np.uint64)

    return read


def mask_groups(threads: Array, members: Array) -> tuple[Array, Array]:
    """For each thread, its group's number and the mask of its lanes. A group is a warp's threads with one mask."""
    group = np.unique(threads >> 5 << 32 | members, return_inverse=True)[1]
    return group, lane_bits(group, threads)


def lane_bits(group: Array, threads: Array, chosen: Array | bool = True) -> Array:
    """For each thread, the mask of its group's chosen lanes. The bits are distinct, so their sum is exact."""
    masks: Array = np.bincount(group, (1 << (threads & 31)) * chosen).astype(np.uint32)[group]
    return masks
