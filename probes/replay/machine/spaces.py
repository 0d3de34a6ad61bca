"""The state spaces, with a check of bounds and alignment on every access."""

import bisect
from typing import Any

import numpy as np

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.machine.faults import Fault
from bitwatch.probes.replay.machine.inexact import EXACT
from bitwatch.probes.replay.machine.memory import (
    INEXACT_BITS,
    MAX_LOCAL_BYTES,
    RANK_SHIFT,
    WIDEST_ACCESS,
    WINDOW_SHIFT,
    WINDOWS,
    LaunchState,
    Part,
    Region,
    StoreObserver,
    Stores,
    aligned,
    type_mark,
)
from bitwatch.probes.replay.machine.monitor import Monitor
from bitwatch.probes.replay.ptx.syntax import Statement


class Memory:
    """As one batch sees it. A space is `global`, `shared`, `local`, `const`, `param` or `generic`."""

    statement: Statement
    """The one that is running."""
    shared_addresses: Array
    """Of the last access to shared memory, each from the start of its block's."""

    def __init__(
        self,
        state: LaunchState,
        blocks: int,
        padded_threads: int,
        shared_bytes: int,
        cluster_size: int,
        observer: StoreObserver | None,
    ) -> None:
        self.common, self.observer, self._unknowns = state.memory, observer, state.unknowns
        self.monitor, self._cluster_size = Monitor(), cluster_size
        self._threads = blocks * padded_threads
        self.shared_bytes, self.shared_stride = shared_bytes, aligned(shared_bytes, WIDEST_ACCESS)
        self.shared = Region("shared memory", 0, np.zeros(blocks * self.shared_stride, np.uint8))
        self._shared_starts = np.arange(blocks).repeat(padded_threads) * self.shared_stride
        self._local_bytes = self._local_stride = 0
        self.local = Region("local memory", 0, np.zeros(0, np.uint8))

    def grow_stack(self, size: int) -> None:
        self._local_bytes = max(size, self._local_bytes)
        if size <= self._local_stride:
            return
        old = self._local_stride
        self._local_stride = aligned(max(size, min(2 * old, MAX_LOCAL_BYTES)), WIDEST_ACCESS)

        def widened(data: Array) -> Array:
            wider = np.zeros((self._threads, self._local_stride), np.uint8)
            wider[:, :old] = data.reshape(self._threads, old)
            return wider.ravel()

        self.local.data = widened(self.local.data)
        self.local.marks = None if self.local.marks is None else widened(self.local.marks)

    def frame_bytes(self, threads: Array, start: int, size: int) -> tuple[Array, Array]:
        """The same local bytes of each thread, and their inexact flags."""
        place, marks = (threads, slice(start, start + size)), self.local.marks
        flags = EXACT if marks is None else self._by_thread(marks)[place] & np.uint8(INEXACT_BITS)
        return self._by_thread(self.local.data)[place], flags if flags.any() else EXACT

    def set_frame_bytes(self, threads: Array, start: int, data: Array, flags: Array) -> None:
        place = (threads, slice(start, start + data.shape[1]))
        self._by_thread(self.local.data)[place] = data
        self.local.has_inexact |= flags is not EXACT
        if self.local.has_inexact or self.local.starts_undefined:
            self._by_thread(self.local.made_marks())[place] = flags | np.uint8(type_mark("uint8"))

    def forget_frame(self, threads: Array, start: int, end: int) -> None:
        """What an earlier call left there is not the new one's to read."""
        if self.local.marks is not None:
            self._by_thread(self.local.marks)[threads, start:end] = 0

    def _by_thread(self, data: Array) -> Array:
        return data.reshape(self._threads, self._local_stride)

    def load(
        self, space: str, threads: Array, addresses: Array, word: np.dtype[Any], count: int = 1
    ) -> tuple[Array, Array]:
        """A row of `count` unsigned words for each address, and their inexact flags: as many, or EXACT.

        `threads` says who asks for each of the uint64 `addresses`, which may also be one for all.
        """
        parts = self.locate(space, threads, addresses, word.itemsize * count, "reads")
        if parts[0].rows is None:
            return self._loaded(parts[0], threads, word, count)
        values, flags = np.empty((len(threads), count), word), np.zeros((len(threads), count), np.uint8)
        for part in parts:
            values[part.rows], flags[part.rows] = self._loaded(part, threads[part.rows], word, count)
        return values, flags if flags.any() else EXACT

    def _loaded(self, part: Part, threads: Array, word: np.dtype[Any], count: int) -> tuple[Array, Array]:
        values, flags = self.read(part, word, count)
        return self.monitor.load(self.statement, part, threads, values), flags

    def read(self, part: Part, word: np.dtype[Any], count: int) -> tuple[Array, Array]:
        region, _, offsets = part
        is_unrecorded = region.starts_undefined and region is not self.local and region.label not in self._unknowns
        if is_unrecorded and not region.marks_at(offsets, word.itemsize * count).all():
            self._unknowns[region.label] = self.statement.line
        return region.read(offsets, word, count)

    def store(
        self, space: str, threads: Array, addresses: Array, words: Array, flags: Array, type_name: str, by: Statement
    ) -> None:
        """`words` has a row for each of `threads`, and `flags` broadcasts to it."""
        for part in self.locate(space, threads, addresses, words.itemsize * words.shape[1], "writes"):
            self.common.changes += part.region.is_output
            if part.rows is None:
                self.write(part, threads, words, flags, type_name, by)
            else:
                some = flags if flags is EXACT else np.broadcast_to(flags, words.shape)[part.rows]
                self.write(part, threads[part.rows], words[part.rows], some, type_name, by)

    def write(
        self, part: Part, threads: Array, words: Array, flags: Array, type_name: str, statement: Statement
    ) -> None:
        part = part._replace(offsets=np.broadcast_to(part.offsets, len(threads)))
        self.monitor.store(statement, part, threads, words)
        self.put(part, threads, words, flags, type_name, statement)

    def put(self, part: Part, threads: Array, words: Array, flags: Array, type_name: str, statement: Statement) -> None:
        """For atomics and mbarriers, which tell the monitor more than a store does."""
        region, offsets = part.region, np.broadcast_to(part.offsets, len(threads))
        if not region.writable:
            raise Fault(threads[0], "out_of_bounds", f"writes to {region.label}, which is read-only")
        region.write(offsets, words, flags, type_mark(type_name))
        if region.is_output and self.observer:
            self.observer(Stores(statement, region, threads, offsets, words, type_name))

    def locate(self, space: str, threads: Array, addresses: Array, width: int, verb: str) -> list[Part]:
        if int(np.bitwise_or.reduce(addresses)) & (width - 1):
            row = int(np.argmax(addresses & np.uint64(width - 1) != 0))
            problem = f"{verb} {width} bytes at the misaligned {space} address {int(addresses[row]):#x}"
            raise Fault(threads[row], "misaligned", problem)
        return self._parts(space, threads, addresses, width, verb)

    def _parts(self, space: str, threads: Array, addresses: Array, width: int, verb: str) -> list[Part]:
        if space in WINDOWS:
            return [
                self._own_part(space, threads, addresses, width, verb, "shared::cluster" in self.statement.modifiers)
            ]
        highest = int(addresses.max())
        lowest = int(addresses.min())
        if space == "generic":
            if lowest >> WINDOW_SHIFT != highest >> WINDOW_SHIFT:
                return self._split(addresses >> np.uint64(WINDOW_SHIFT), space, threads, addresses, width, verb)
            for name, start in WINDOWS.items():
                if start >> WINDOW_SHIFT == lowest >> WINDOW_SHIFT:
                    return [self._own_part(name, threads, addresses - np.uint64(start), width, verb, True)]
        index = bisect.bisect_right(self.common.bases, lowest) - 1
        region = self.common.regions[index] if index >= 0 else None
        if region and highest + width <= region.base + len(region.data):
            return [Part(region, None, (addresses - np.uint64(region.base)).view(np.int64))]
        if bisect.bisect_right(self.common.bases, highest) - 1 != index:
            keys = np.searchsorted(np.array(self.common.bases, np.uint64), addresses, "right")
            return self._split(keys, space, threads, addresses, width, verb)
        end = region.base + len(region.data) if region else 0
        row = int(np.argmax(addresses > np.uint64(end - width))) if end >= width else 0
        address = int(addresses[row])
        near = region and address - end < 1 << 20
        where = f"at offset {address - region.base:,} of the {len(region.data):,} of {region.label}" if region else ""
        problem = f"{verb} {width} bytes at {address:#x}, out of bounds: {where if near else 'in no allocation'}"
        raise Fault(threads[row], "out_of_bounds", problem)

    def _own_part(self, space: str, threads: Array, addresses: Array, width: int, verb: str, reaches: bool) -> Part:
        """In shared or local memory. `reaches` says whether the address may be in another block of the cluster."""
        if space == "local":
            region, size, starts = self.local, self._local_bytes, threads * self._local_stride
        else:
            region, size, starts = self.shared, self.shared_bytes, self._shared_starts.take(threads)
        if space == "shared" and self._cluster_size > 1:
            ranks = np.minimum(addresses >> np.uint64(RANK_SHIFT), self._cluster_size - 1)
            addresses = addresses - (ranks << np.uint64(RANK_SHIFT))
            if reaches and size:
                starts = starts - starts % (self._cluster_size * self.shared_stride)
                starts = starts + ranks.view(np.int64) * self.shared_stride
        if int(addresses.max()) + width > size:
            row = int(np.argmax(addresses > np.uint64(size - width))) if size >= width else 0
            where = f"at {int(addresses[row]):#x}, out of bounds of the {size:,} bytes of {space} memory"
            raise Fault(threads[row], "out_of_bounds", f"{verb} {width} bytes {where}")
        if space == "shared":
            self.shared_addresses = addresses.view(np.int64)
        return Part(region, None, starts + addresses.view(np.int64))

    def _split(self, keys: Array, space: str, threads: Array, addresses: Array, width: int, verb: str) -> list[Part]:
        parts = []
        for key in np.unique(keys):
            rows = np.flatnonzero(keys == key)
            for region, inner, offsets in self._parts(space, threads[rows], addresses[rows], width, verb):
                parts.append(Part(region, rows if inner is None else rows[inner], offsets))
        return parts
