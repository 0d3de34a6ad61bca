"""The memory that a launch leaves, sorted a chunk at a time by the type as which its bytes are compared."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bitwatch.probes.numerics.formats import FORMATS, Array
from bitwatch.probes.replay.capture.files import bytes_of
from bitwatch.probes.replay.capture.launch import Allocation, Image
from bitwatch.probes.replay.executor.simulation import Run
from bitwatch.probes.replay.machine.inexact import TOLERATED, Inexact
from bitwatch.probes.replay.machine.memory import INEXACT_BITS, STORED_TYPES, TYPE_SHIFT

CHUNK = 1 << 20
BYTES = "uint8"
_WIDEST = 8
_OPAQUE = STORED_TYPES.index("tensor_map")
"""A tensor map that a kernel builds has the simulator's own layout, which is no GPU's."""


@dataclass(eq=False)
class Output:
    """An allocation or a surface."""

    label: str
    actual: Array
    """Its bytes after the replay."""
    marks: Array | None
    """Those of a Region. None where nothing was stored."""
    after: Path | None
    before: Path | None = None
    """None for a surface, which a capture holds only as it was afterwards."""
    dtype: str | None = None
    base: int = 0
    is_contended: bool = False

    @classmethod
    def of(cls, source: Allocation | Image, actual: Array, marks: Array | None, contended: bool = False) -> "Output":
        if isinstance(source, Image):
            return cls(source.label, actual, marks, source.file, dtype=source.dtype.name)
        return cls(source.label, actual, marks, source.after, source.before, source.dtype, source.base, contended)

    @property
    def stored(self) -> Array:
        """A flag for each byte that was stored and can be compared."""
        return np.zeros(len(self.actual), bool) if self.marks is None else _comparable(self.marks >> TYPE_SHIFT)

    @cached_property
    def expected(self) -> Array:
        assert self.after
        return bytes_of(self.after)


def _comparable(kinds: Array) -> Array:
    flags: Array = (kinds != 0) & (kinds != _OPAQUE)
    return flags


def outputs_of(run: Run) -> list[Output]:
    held = {region.allocation.index: region for region in run.state.memory.regions if region.allocation}
    outputs = []
    for each in run.launch.allocations:
        region = held[each.index]
        outputs.append(Output.of(each, region.data, region.marks, region.is_contended))
    # Two arguments may hold one surface, which then has the name of the first.
    images = {image.label: image for image in run.launch.images}
    for region in sorted(run.state.surfaces.values(), key=lambda each: images[each.label].offset):
        outputs.append(Output.of(images[region.label], region.data, region.marks))
    return outputs


class _Piece(NamedTuple):
    start: int
    end: int
    chosen: Array | None
    """A flag for each element between them, unless all count."""


@dataclass(eq=False)
class Elements:
    """Some of one output's elements, all of one type, in the order of their addresses."""

    output: Output
    type_name: str
    stored: bool = True
    """False for bytes that only the captured launch changed."""
    count: int = 0
    tolerated: int = 0
    flags: Inexact = Inexact(0)  # noqa: RUF009 - a flag is immutable
    _pieces: list[_Piece] = field(default_factory=list)

    @property
    def dtype(self) -> np.dtype[Any]:
        return FORMATS[self.type_name].dtype

    @property
    def word(self) -> np.dtype[Any]:
        return FORMATS[self.type_name].unsigned

    def add(self, start: int, chosen: Array, marks: Array | None = None) -> None:
        """`chosen` has a flag, and `marks` a word, for each element from the offset `start` on."""
        if not (count := int(np.count_nonzero(chosen))):
            return
        first, end, size = int(chosen.argmax()), len(chosen) - int(chosen[::-1].argmax()), self.word.itemsize
        piece = _Piece(start + first * size, start + end * size, None if count == end - first else chosen[first:end])
        if self._pieces and piece.chosen is self._pieces[-1].chosen and self._pieces[-1].end == piece.start:
            piece = piece._replace(start=self._pieces.pop().start)
        self._pieces.append(piece)
        self.count += count
        if marks is not None and (
            joined := int(np.bitwise_or.reduce(marks[chosen])) & self._in_each_byte(INEXACT_BITS)
        ):
            self.tolerated += int(np.count_nonzero(marks[chosen] & self._in_each_byte(TOLERATED)))
            for byte in joined.to_bytes(size):
                self.flags |= byte

    def _in_each_byte(self, bits: int) -> int:
        return int.from_bytes(bytes([bits]) * self.word.itemsize)

    def words_in(self, data: Array) -> Array:
        """Their bits in an image of the output. One unbroken run of them is not copied."""
        parts = ((data[start:end].view(self.word), chosen) for start, end, chosen in self._pieces)
        if len(self._pieces) == 1 and self._pieces[0].chosen is None:
            return next(parts)[0]
        words, filled = np.empty(self.count, self.word), 0
        for part, chosen in parts:
            some = part if chosen is None else part[chosen]
            words[filled : (filled := filled + len(some))] = some
        return words

    def are_inexact(self, kinds: Inexact) -> Array:
        """A flag for each."""
        if self.output.marks is None or not self.flags & kinds:
            return np.zeros(self.count, bool)
        flags: Array = self.words_in(self.output.marks) & self._in_each_byte(kinds) != 0
        return flags

    def offset_of(self, index: int) -> int:
        for piece, first, count in self._numbered():
            if index < first + count:
                place = index - first if piece.chosen is None else int(np.flatnonzero(piece.chosen)[index - first])
                return piece.start + place * self.word.itemsize
        raise IndexError(index)

    def offsets(self, flags: Array) -> Array:
        """Of the flagged elements."""
        found = []
        for (start, _, chosen), first, count in self._numbered():
            places = np.flatnonzero(flags[first : first + count])
            found.append(start + self.word.itemsize * (places if chosen is None else np.flatnonzero(chosen)[places]))
        return np.concatenate(found)

    def holds(self, label: str, offset: int) -> bool:
        return label == self.output.label and any(
            start <= offset < end and (chosen is None or chosen[(offset - start) // self.word.itemsize])
            for start, end, chosen in self._pieces
        )

    def paint(self, flags: Array, canvas: Array) -> None:
        """Set each byte of the flagged elements in `canvas`, which has a flag for each byte of the output."""
        for (start, end, chosen), first, count in self._numbered():
            if (some := flags[first : first + count]).any():
                rows = canvas[start:end].reshape(-1, self.word.itemsize)
                if chosen is None:
                    rows |= some[:, None]
                else:
                    rows[np.flatnonzero(chosen)[some]] = True

    def _numbered(self) -> Iterator[tuple[_Piece, int, int]]:
        first = 0
        for piece in self._pieces:
            span = (piece.end - piece.start) // self.word.itemsize
            count = span if piece.chosen is None else int(np.count_nonzero(piece.chosen))
            yield piece, first, count
            first += count


def stored_elements(output: Output) -> list[Elements]:
    """By the capture's type, or else by that of each byte's last store. What is left of an element counts as bytes."""
    if output.marks is None:
        return []
    groups: dict[str, Elements] = {}
    # A capture's type counts from the allocation's start, and a store is aligned by its address.
    phase = 0 if output.dtype else -output.base % _WIDEST
    for start, end in _chunks(len(output.actual), phase):
        if not output.marks[start:end].any():
            continue
        marks = np.ascontiguousarray(output.marks[start:end])
        kinds = marks >> TYPE_SHIFT
        left = _comparable(kinds)
        for name, belongs in _by_type(output, kinds, left.copy()):
            group = groups.setdefault(name, Elements(output, name))
            size = group.word.itemsize
            skipped = min((phase - start) % size, len(marks))
            inside = slice(skipped, skipped + (len(marks) - skipped) // size * size)
            whole = belongs[inside].view(group.word) == int.from_bytes(b"\1" * size)
            group.add(start + skipped, whole, marks[inside].view(group.word))
            left[inside].view(group.word)[whole] = 0
        groups.setdefault(BYTES, Elements(output, BYTES)).add(start, left, marks)
    return [group for group in groups.values() if group.count]


def _by_type(output: Output, kinds: Array, written: Array) -> Iterator[tuple[str, Array]]:
    if output.dtype:
        if output.dtype != BYTES:
            yield output.dtype, written
        return
    for kind in range(max(1, int(kinds.min())), min(_OPAQUE, int(kinds.max()) + 1)):
        if (name := STORED_TYPES[kind]) and name != BYTES and (belongs := kinds == kind).any():
            yield name, belongs


def changed_without_a_store(output: Output) -> Elements:
    """For a surface, the bytes that are not zero. The files are read, not mapped, so a large arena costs no memory."""
    assert output.after
    changed = Elements(output, BYTES, stored=False)
    for start, end in _chunks(len(output.actual), 0):
        before = read_bytes(output.before, start, end) if output.before else bytes(end - start)
        if (after := read_bytes(output.after, start, end)) != before:
            differs = np.frombuffer(before, np.uint8) != np.frombuffer(after, np.uint8)
            changed.add(start, differs if output.marks is None else differs & (output.marks[start:end] == 0))
    return changed


def changed_to_no_number(output: Output) -> bool:
    """Whether all that changed is NaN or infinite, in the output's type or, if it has none, in some float type."""

    def has_number(name: str) -> bool:
        dtype, word = FORMATS[name].dtype, FORMATS[name].unsigned
        for start, end in _chunks(len(output.actual) - len(output.actual) % word.itemsize, 0):
            before = np.frombuffer(read_bytes(output.before, start, end), word) if output.before else 0
            after = output.actual[start:end].view(word)
            if np.isfinite(after[after != before].view(dtype)).any():
                return True
        return False

    with np.errstate(invalid="ignore"):
        return not all(
            map(has_number, [output.dtype] if output.dtype else ["float16", "bfloat16", "float32", "float64"])
        )


def read_bytes(file: Path, start: int, end: int) -> bytes:
    with file.open("rb") as opened:
        opened.seek(start)
        return opened.read(end - start)


def _chunks(size: int, phase: int) -> Iterator[tuple[int, int]]:
    for start in range(phase - CHUNK if phase else 0, size, CHUNK):
        yield max(start, 0), min(start + CHUNK, size)
