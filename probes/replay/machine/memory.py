"""Regions of memory, with a mark for each stored byte, and what a launch has done to them."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.capture.launch import Allocation
from bitwatch.probes.replay.machine.inexact import EXACT, Inexact
from bitwatch.probes.replay.ptx.syntax import Statement
from bitwatch.probes.replay.ptx.types import PtxType

# A byte's mark holds its inexact flags in the low half, and in the high half the type of the last store to it.
INEXACT_BITS, TYPE_SHIFT = 0x0F, 4
STORED_TYPES = (
    None,
    *"uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64".split(),
    "tensor_map",
)
_HALVES = {"f16": "float16", "f16x2": "float16", "bf16": "bfloat16", "bf16x2": "bfloat16"}

# Where shared and local memory lie among generic addresses. Constants and parameters lie among the global ones.
WINDOW_SHIFT = 56
WINDOWS = {"shared": 1 << WINDOW_SHIFT, "local": 2 << WINDOW_SHIFT}
MAX_LOCAL_BYTES = 512 << 10
WIDEST_ACCESS = 32
"""Each block's or thread's share starts on a multiple of it."""
RANK_SHIFT = 24
"""As on a GPU, a shared address has its block's rank in the cluster from this bit up."""


def aligned(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment


def in_block(addresses: Array, ranks: Array | int) -> Array:
    """The same shared addresses in the cluster's block of that rank. Generic ones stay generic."""
    moved: Array = addresses & ~np.uint64(0xFF << RANK_SHIFT) | np.asarray(ranks, np.uint64) << np.uint64(RANK_SHIFT)
    return moved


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

    def marks_at(self, offsets: Array, width: int) -> Array:
        """A row of marks for each offset. Zero is a byte that nothing has stored."""
        return self._rows(self.made_marks(), np.dtype(np.uint8), width).take(self._row_numbers(offsets, width), axis=0)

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
    most_steps: int = 0
    """The most that any batch has taken."""
    step_cap: float = math.inf
    """A lower limit than the user's, which unlike that one has no say in how blocks take turns."""
    is_whole_grid: bool = True
    clock_reads: int = 0
    unknowns: dict[str, int] = field(default_factory=dict)
    """What the kernel read although the capture cannot tell its value, and the first line that did."""


StoreObserver = Callable[[Stores], None]


class Part(NamedTuple):
    """Those of an access's addresses that fall in one region. `rows` says which they are, unless it is all."""

    region: Region
    rows: Array | None
    offsets: Array
