"""The state spaces, with a check of bounds and alignment on every access, and a mark for each stored byte."""

import bisect
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.capture.launch import Allocation
from bitwatch.probes.replay.machine.faults import Fault
from bitwatch.probes.replay.machine.inexact import EXACT, Inexact
from bitwatch.probes.replay.ptx.syntax import Statement
from bitwatch.probes.replay.ptx.types import PtxType

# A byte's mark holds its inexact flags in the low half, and in the high half the type of the last store to it.
INEXACT_BITS, TYPE_SHIFT = 0x0F, 4
STORED_TYPES = (None, *"uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64".split())
_HALVES = {"f16": "float16", "f16x2": "float16", "bf16": "bfloat16", "bf16x2": "bfloat16"}

# Where shared and local memory lie among generic addresses. Constants and parameters lie among the global ones.
WINDOW_SHIFT = 56
WINDOWS = {"shared": 1 << WINDOW_SHIFT, "local": 2 << WINDOW_SHIFT}
MAX_LOCAL_BYTES = 512 << 10
_WIDEST_ACCESS = 32
"""Each block's or thread's share starts on a multiple of it."""


def aligned(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment


def stored_type(kind: PtxType) -> str:
    return _HALVES.get(kind.name, "uint64" if kind.bits > 64 else kind.dtype.name)


def type_mark(name: str) -> int:
    return STORED_TYPES.index(name) << TYPE_SHIFT


@dataclass(eq=False)
class Region:
    label: str
    base: int
    data: Array
    """Its bytes."""
    writable: bool = True
    is_output: bool = False
    """Whether it outlasts the launch, so that every store is marked."""
    allocation: Allocation | None = None
    marks: Array | None = None
    has_inexact: bool = False
    starts_undefined: bool = False
    """Whether stores are marked in order to notice a load of what none has written."""
    is_contended: bool = False
    """Whether atomics have updated it, as blocks that did not run may have too."""

    def read(self, offsets: Array, word: np.dtype[Any], count: int) -> tuple[Array, Array]:
        """`count` words at each offset, as a row each, and their inexact flags."""
        rows = self._row_numbers(offsets, word.itemsize * count)
        values = self._rows(self.data, word, count).take(rows, axis=0)
        if not self.has_inexact or self.marks is None:
            return values, EXACT
        marks = self._rows(self.marks, word, count).take(rows, axis=0)
        shift = 4 * word.itemsize
        while shift >= 8:
            marks |= marks >> word.type(shift)
            shift //= 2
        flags = marks.astype(np.uint8) & np.uint8(INEXACT_BITS)
        return values, flags if flags.any() else EXACT

    def write(self, offsets: Array, values: Array, flags: Array, mark: int) -> None:
        word, count = values.dtype, values.shape[1]
        rows = self._row_numbers(offsets, word.itemsize * count)
        self._put(self.data, rows, values)
        self.has_inexact |= flags is not EXACT
        if self.is_output or self.has_inexact or self.starts_undefined:
            marks = (flags | np.uint8(mark)).astype(word) * word.type(int.from_bytes(b"\1" * word.itemsize))
            self._put(self.made_marks(), rows, np.broadcast_to(marks, values.shape))

    def has_unwritten(self, offsets: Array, word: np.dtype[Any], count: int) -> bool:
        rows = self._row_numbers(offsets, word.itemsize * count)
        return not self._rows(self.made_marks(), word, count).take(rows, axis=0).all()

    def made_marks(self) -> Array:
        if self.marks is None:
            self.marks = np.zeros(len(self.data), np.uint8)
        return self.marks

    def _put(self, target: Array, rows: Array, values: Array) -> None:
        # As one item a row, which numpy scatters several times faster than a row of words.
        width = values.itemsize * values.shape[1]
        item = np.dtype(f"u{width}" if width <= 8 else f"V{width}")
        self._rows(target, item, 1)[:, 0][rows] = np.ascontiguousarray(values).view(item)[:, 0]

    def _rows(self, data: Array, word: np.dtype[Any], count: int) -> Array:
        width = word.itemsize * count
        skipped = -self.base % width
        return data[skipped : len(data) - (len(data) - skipped) % width].view(word).reshape(-1, count)

    @staticmethod
    def _row_numbers(offsets: Array, width: int) -> Array:
        return offsets >> (width.bit_length() - 1)


@dataclass(frozen=True)
class Stores:
    """What one statement wrote to one region: a row of words for each thread."""

    statement: Statement
    region: Region
    threads: Array
    offsets: Array
    words: Array
    type_name: str


@dataclass
class GlobalMemory:
    """What all blocks share."""

    regions: Sequence[Region]
    """In the order of their addresses."""
    changes: int = 0
    """It stands still while threads only wait."""
    bases: list[int] = field(init=False)

    def __post_init__(self) -> None:
        self.bases = [region.base for region in self.regions]


@dataclass
class LaunchState:
    """What a launch has done so far."""

    memory: GlobalMemory
    surfaces: dict[int, Region]
    """By handle."""
    inexact_sources: dict[tuple[Inexact, str], int] = field(default_factory=dict)
    """The first line at which each instruction gave an inexact value."""
    notes: dict[str, str] = field(default_factory=dict)
    """What had to be assumed or left out, by kind."""
    passes: Counter[int] = field(default_factory=Counter)
    """How many threads went through each segment."""
    proven_steps: int = 0
    """The most steps that a block has taken, alone, to come to its end."""


StoreObserver = Callable[[Stores], None]


class Part(NamedTuple):
    """Those of an access's addresses that fall in one region. `rows` says which they are, unless it is all."""

    region: Region
    rows: Array | None
    offsets: Array


class Memory:
    """As one batch sees it. A space is `global`, `shared`, `local`, `const`, `param` or `generic`."""

    def __init__(
        self, state: LaunchState, blocks: int, padded_threads: int, shared_bytes: int, observer: StoreObserver | None
    ) -> None:
        """Looking for loads of unwritten shared memory takes time, so only the first batch does."""
        self.common, self.observer, self._notes = state.memory, observer, state.notes
        self._threads = blocks * padded_threads
        self.shared_bytes, self._shared_stride = shared_bytes, aligned(shared_bytes, _WIDEST_ACCESS)
        self._shared = Region("shared memory", 0, np.zeros(blocks * self._shared_stride, np.uint8))
        self._shared.starts_undefined = not state.passes
        self._shared_starts = np.arange(blocks).repeat(padded_threads) * self._shared_stride
        self._local_bytes = self._local_stride = 0
        self._local = Region("local memory", 0, np.zeros(0, np.uint8))

    def grow_stack(self, size: int) -> None:
        self._local_bytes = max(size, self._local_bytes)
        if size <= self._local_stride:
            return
        old = self._local_stride
        self._local_stride = aligned(max(size, min(2 * old, MAX_LOCAL_BYTES)), _WIDEST_ACCESS)

        def widened(data: Array) -> Array:
            wider = np.zeros((self._threads, self._local_stride), np.uint8)
            wider[:, :old] = data.reshape(self._threads, old)
            return wider.ravel()

        self._local.data = widened(self._local.data)
        self._local.marks = None if self._local.marks is None else widened(self._local.marks)

    def frame_bytes(self, threads: Array, start: int, size: int) -> tuple[Array, Array]:
        """The same local bytes of each thread, and their inexact flags."""
        place, marks = (threads, slice(start, start + size)), self._local.marks
        flags = EXACT if marks is None else self._by_thread(marks)[place] & np.uint8(INEXACT_BITS)
        return self._by_thread(self._local.data)[place], flags if flags.any() else EXACT

    def set_frame_bytes(self, threads: Array, start: int, data: Array, flags: Array) -> None:
        place = (threads, slice(start, start + data.shape[1]))
        self._by_thread(self._local.data)[place] = data
        self._local.has_inexact |= flags is not EXACT
        if self._local.has_inexact:
            self._by_thread(self._local.made_marks())[place] = flags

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
            return self.read(parts[0], word, count)
        values, flags = np.empty((len(threads), count), word), np.zeros((len(threads), count), np.uint8)
        for part in parts:
            values[part.rows], flags[part.rows] = self.read(part, word, count)
        return values, flags if flags.any() else EXACT

    def read(self, part: Part, word: np.dtype[Any], count: int) -> tuple[Array, Array]:
        region, _, offsets = part
        values, flags = region.read(offsets, word, count)
        if region.starts_undefined and not values.all() and region.has_unwritten(offsets, word, count):
            region.starts_undefined = False
            self._notes["unwritten"] = (
                "The kernel reads shared memory that it has not written. That is zero here, and anything on a GPU."
            )
        return values, flags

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
        region, offsets = part.region, np.broadcast_to(part.offsets, len(threads))
        if not region.writable:
            raise Fault(threads[0], "out_of_bounds", f"writes to {region.label}, which is read-only")
        region.write(offsets, words, flags, type_mark(type_name))
        if not region.is_output:
            return
        may_race = "race" not in self._notes and not (offsets[1:] > offsets[:-1]).all()
        if may_race and (region.read(offsets, words.dtype, words.shape[1])[0] != words).any():
            self._notes["race"] = (
                f"At PTX line {statement.line}, threads store different values to one place in {region.label}. "
                "The last thread's stays here, and any one's on a GPU."
            )
        if self.observer:
            self.observer(Stores(statement, region, threads, offsets, words, type_name))

    def locate(self, space: str, threads: Array, addresses: Array, width: int, verb: str) -> list[Part]:
        if int(np.bitwise_or.reduce(addresses)) & (width - 1):
            row = int(np.argmax(addresses & np.uint64(width - 1) != 0))
            problem = f"{verb} {width} bytes at the misaligned {space} address {int(addresses[row]):#x}"
            raise Fault(threads[row], "misaligned", problem)
        return self._parts(space, threads, addresses, width, verb)

    def _parts(self, space: str, threads: Array, addresses: Array, width: int, verb: str) -> list[Part]:
        highest = int(addresses.max())
        if space in WINDOWS:
            size = self.shared_bytes if space == "shared" else self._local_bytes
            if highest + width > size:
                row = int(np.argmax(addresses > np.uint64(size - width))) if size >= width else 0
                where = f"at {int(addresses[row]):#x}, out of bounds of the {size:,} bytes of {space} memory"
                raise Fault(threads[row], "out_of_bounds", f"{verb} {width} bytes {where}")
            starts = self._shared_starts.take(threads) if space == "shared" else threads * self._local_stride
            return [Part(self._shared if space == "shared" else self._local, None, starts + addresses.view(np.int64))]
        lowest = int(addresses.min())
        if space == "generic":
            if lowest >> WINDOW_SHIFT != highest >> WINDOW_SHIFT:
                return self._split(addresses >> np.uint64(WINDOW_SHIFT), space, threads, addresses, width, verb)
            for name, start in WINDOWS.items():
                if start >> WINDOW_SHIFT == lowest >> WINDOW_SHIFT:
                    return self._parts(name, threads, addresses - np.uint64(start), width, verb)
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

    def _split(self, keys: Array, space: str, threads: Array, addresses: Array, width: int, verb: str) -> list[Part]:
        parts = []
        for key in np.unique(keys):
            rows = np.flatnonzero(keys == key)
            for region, inner, offsets in self._parts(space, threads[rows], addresses[rows], width, verb):
                parts.append(Part(region, rows if inner is None else rows[inner], offsets))
        return parts
