"""TMA: cp.async.bulk.tensor and its reduction move a box of a tensor between global and shared memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.arithmetic.formats import FORMATS, narrow
from bitwatch.probes.replay.capture.tensor_maps import ELEMENT_BITS, TensorMap
from bitwatch.probes.replay.instructions.bulk_copies import CHUNK, CHUNKS_AT_ONCE, Delivery, Reduction
from bitwatch.probes.replay.instructions.memory import operands_less_hints
from bitwatch.probes.replay.instructions.tensor_maps import named_maps
from bitwatch.probes.replay.machine.decoder import Decoder
from bitwatch.probes.replay.machine.faults import Fault
from bitwatch.probes.replay.machine.inexact import EXACT, either
from bitwatch.probes.replay.machine.lanes import Lanes, Step
from bitwatch.probes.replay.machine.memory import stored_type
from bitwatch.probes.replay.ptx.syntax import Brackets, Malformed, Operand
from bitwatch.probes.replay.ptx.types import S32, TYPES, Unsupported

_RANKS = ("1d", "2d", "3d", "4d", "5d")
_SHARED_ALIGNMENT = 128
_NAN_FILL = np.full(CHUNK // 2, 0x7FF7, np.uint16)
"""As others have measured it on two GPUs. NVIDIA says only that it is a NaN."""
_SWIZZLES = {
    (0, "16"): (0, 0),
    (32, "16"): (1, 4),
    (64, "16"): (3, 4),
    (128, "16"): (7, 4),
    (128, "32"): (3, 5),
    (128, "64"): (1, 6),
}
"""Which bits of an address, from bit 7 up, flip the bits from which place up."""


@dataclass(frozen=True)
class _Box:
    """What one copy moves: rows of chunks. A chunk has 16 bytes in shared memory, and as many words in global."""

    tensor: TensorMap
    rows: Array
    """Each one's coordinates from the box's corner, less the innermost."""
    chunks: int
    word: np.dtype[np.unsignedinteger]
    words: int

    @property
    def bytes(self) -> int:
        """Those that an mbarrier is told of, which leave out the padding of narrow elements."""
        return len(self.rows) * self.chunks * self.words * self.word.itemsize

    def in_shared(self, threads: Array, starts: Array) -> Array:
        """By thread and chunk. The swizzle goes by the address, and not by the place in the box."""
        if (astray := starts % _SHARED_ALIGNMENT != 0).any():
            problem = f"has its box at the shared address {starts[astray.argmax()]:#x}, which is no multiple of 128"
            raise Fault(threads[astray.argmax()], "misaligned", problem)
        mask, shift = _SWIZZLES[self.tensor.swizzle, self.tensor.atom]
        addresses = starts[:, None] + np.arange(len(self.rows) * self.chunks, dtype=np.uint64) * CHUNK
        return (addresses ^ (addresses >> 7 & mask) << shift).ravel()

    def in_global(self, threads: Array, corners: Array) -> tuple[Array, Array]:
        """By thread and chunk, the address, and how many of its words lie inside the tensor."""
        tensor, bits, size = self.tensor, ELEMENT_BITS[self.tensor.type], self.words * self.word.itemsize
        if (astray := corners[:, 0] * bits % (8 * CHUNK) != 0).any():
            problem = f"starts its box at element {corners[astray.argmax(), 0]} of a row, at no multiple of 16 bytes"
            raise Fault(threads[astray.argmax()], "misaligned", problem)
        picks_rows = corners.shape[1] > len(tensor.sizes)
        rows = corners[:, 1:, None] if picks_rows else corners[:, None, 1:] + self.rows
        along = (corners[:, :1] * bits // 8 + np.arange(self.chunks) * size)[:, None]
        inside = ((tensor.sizes[0] * bits // 8 - along) // self.word.itemsize).clip(0, self.words) * (along >= 0)
        inside = inside * ((rows >= 0) & (rows < np.array(tensor.sizes[1:]))).all(axis=2, keepdims=True)
        offsets = (rows * np.array(tensor.strides, np.int64)).sum(axis=2, keepdims=True) + along
        return offsets.ravel().view(np.uint64) + np.uint64(tensor.address), inside.ravel()


@lru_cache(256)
def _box(tensor: TensorMap, rank: int, picks_rows: bool) -> _Box:
    if len(tensor.sizes) != rank or (picks_rows and tensor.box[1] != 1):
        raise Unsupported(f"its tensor map has a box of {tensor.box}, which does not suit this instruction")
    if tensor.interleave or (tensor.swizzle, tensor.atom) not in _SWIZZLES:
        raise Unsupported("interleaved tensors, and the swizzle with a flip, are not supported")
    if tensor.swizzle > tensor.row_bytes:
        raise Unsupported("a box whose rows are shorter than its swizzle is not supported")
    steps, bits = np.array(tensor.element_steps[:0:-1], np.int64), ELEMENT_BITS[tensor.type]
    counts = (4,) if picks_rows else tuple(-(-np.array(tensor.box[:0:-1], np.int64) // steps))
    if (size := int(np.prod(counts)) * tensor.row_bytes) > CHUNK * CHUNKS_AT_ONCE:
        raise Unsupported(f"its box of {size:,} bytes fits in no shared memory")
    rows = (np.indices(counts).reshape(len(counts), size // tensor.row_bytes).T * steps)[:, ::-1]
    # 64-bit elements move as halves. Packed ones with padding move a word at a time, as 12 bytes cannot be one access.
    is_padded = "_p" in tensor.type
    word = np.dtype(np.uint32 if is_padded else f"u{min(max(bits // 8, 1), 4)}")
    return _Box(tensor, rows, tensor.row_bytes // CHUNK, word, bits // 2 if is_padded else CHUNK // word.itemsize)


class _Tensor:
    """The operand `[map, {coordinates}]`."""

    def __init__(self, decoder: Decoder, operand: Operand, rank: int, picks_rows: bool) -> None:
        if not isinstance(operand, Brackets) or len(operand.items) != 2:
            raise Malformed(f"{decoder.statement.instruction} needs a tensor map and coordinates in [brackets]")
        self._rank, self._picks_rows = rank, picks_rows
        self._map = decoder.address(Brackets(operand.items[:1]), "generic")
        coordinates = decoder.elements(operand.items[1], 5 if picks_rows else rank)
        self._coordinates = [decoder.reader(each, S32) for each in coordinates]

    def boxes(self, lanes: Lanes) -> Iterator[tuple[_Box, Array, Array, Array]]:
        """Each with the rows of some threads that move it, their corners, and a column of flags for their chunks."""
        corners = np.stack([lanes.each(read(lanes)) for read in self._coordinates], axis=1, dtype=np.int64)
        for tensor, rows, of_map in named_maps(lanes, self._map(lanes)):
            box = _box(tensor, self._rank, self._picks_rows)
            flags = either(of_map, lanes.inexact if lanes.inexact is EXACT else lanes.each(lanes.inexact)[rows])
            count = CHUNKS_AT_ONCE // (chunks := len(box.rows) * box.chunks)
            for start in range(0, len(rows), count):
                some = rows[start : start + count]
                column = flags if flags is EXACT else flags[start : start + count].repeat(chunks)[:, None]
                yield box, some, corners[some], column


def _claim_mode(decoder: Decoder, row_picking: str | None) -> tuple[int, bool]:
    modifiers = decoder.modifiers
    if any(word.startswith("im2col") for word in modifiers.left):
        raise Unsupported("the im2col modes are not supported")
    rank, mode = int(modifiers.required(*_RANKS)[0]), modifiers.optional("tile", row_picking or "tile")
    if (picks_rows := mode not in (None, "tile")) and rank != 2:
        raise Malformed(f".{mode} needs a tensor of two dimensions")
    return rank, picks_rows


def _by_word(addresses: Array, inside: Array, box: _Box, chunks: Array) -> tuple[Array, Array, Array]:
    """The words of those chunks that lie inside the tensor: for each its chunk, its place there and its address."""
    which, places = np.nonzero(np.arange(box.words) < inside[chunks, None])
    return chunks[which], places, addresses[chunks[which]] + (places * box.word.itemsize).astype(np.uint64)


def _fetch(lanes: Lanes, box: _Box, threads: Array, addresses: Array, inside: Array) -> tuple[Array, Array]:
    """A row of words for each chunk, filled where it lies outside the tensor."""
    memory, count = lanes.memory, CHUNK // box.word.itemsize
    if (whole := inside == count).all():
        return memory.load("global", threads, addresses, box.word, count)
    words, flags = np.zeros((len(threads), count), box.word), np.zeros((len(threads), count), np.uint8)
    if box.tensor.fill == "nan":
        words[:] = _NAN_FILL.view(box.word)
    if whole.any():
        words[whole], flags[whole] = memory.load("global", threads[whole], addresses[whole], box.word, count)
    chunks, places, singles = _by_word(addresses, inside, box, np.flatnonzero(~whole & (inside > 0)))
    if len(chunks):
        values, found = memory.load("global", threads[chunks], singles, box.word)
        words[chunks, places], flags[chunks, places] = values[:, 0], found.ravel()
    return words, flags if flags.any() else EXACT


def tensor_load(decoder: Decoder) -> Step:
    mode, statement = _claim_mode(decoder, "tile::gather4"), decoder.statement
    multicasts = decoder.modifiers.flag("multicast::cluster")
    to, origin, barrier, *mask = operands_less_hints(decoder, 3 + multicasts)
    target, tensor = decoder.address(to, "shared"), _Tensor(decoder, origin, *mode)
    delivery = Delivery(decoder, barrier, mask)

    def run(lanes: Lanes) -> None:
        sizes, starts = np.zeros(lanes.count, int), lanes.each(target(lanes))
        for box, some, corners, flags in tensor.boxes(lanes):
            threads, sizes[some] = lanes.threads[some], box.bytes
            addresses, inside = box.in_global(threads, corners)
            rows = some.repeat(len(addresses) // len(some))
            words, found = _fetch(lanes, box, lanes.threads[rows], addresses, inside)
            if box.tensor.type.startswith("tf32"):
                words = _rounded_to_tf32(words)
            if box.tensor.type.endswith(".ftz") and ((words & 0x7F80_0000 == 0) & (words << 1 != 0)).any():
                raise Unsupported("what a load of an .ftz type does with subnormal numbers is not known")
            delivery.store(lanes, rows, box.in_shared(threads, starts[some]), words, either(found, flags), statement)
        delivery.signal(lanes, 0, -sizes)

    return run


def _rounded_to_tf32(words: Array) -> Array:
    values = words.view(np.float32)
    return np.where(np.isfinite(values), narrow(values, FORMATS["tf32"]), words)


def tensor_store(decoder: Decoder, reduction: Reduction | None) -> Step:
    mode, statement = _claim_mode(decoder, None if reduction else "tile::scatter4"), decoder.statement
    to, origin = operands_less_hints(decoder, 2)
    tensor, source = _Tensor(decoder, to, *mode), decoder.address(origin, "shared")

    def run(lanes: Lanes) -> None:
        memory, starts = lanes.memory, lanes.each(source(lanes))
        for box, some, corners, flags in tensor.boxes(lanes):
            name, threads = box.tensor.type, lanes.threads[some]
            if "_p" in name or name.startswith("tf32") or name.endswith(".ftz"):
                raise Unsupported(f"a store through a tensor map of .{name} is not supported")
            if (negative := (corners < 0).any(axis=1)).any():
                problem = f"stores a box at the negative coordinates {corners[negative.argmax()].tolist()}"
                raise Fault(threads[negative.argmax()], "out_of_bounds", problem)
            (addresses, inside), shared = box.in_global(threads, corners), box.in_shared(threads, starts[some])
            threads, kind = threads.repeat(len(addresses) // len(some)), TYPES.get(name, TYPES["u8"])
            whole = inside == box.words
            chunks, places, singles = _by_word(addresses, inside, box, np.flatnonzero(~whole & (inside > 0)))
            in_part = shared[chunks] + (places * box.word.itemsize).astype(np.uint64)
            # What lies outside the tensor is not read either: a kernel need not have written it.
            for rows, sources, targets, count in (
                (np.flatnonzero(whole), shared[whole], addresses[whole], box.words),
                (chunks, in_part, singles, 1),
            ):
                if not len(rows):
                    continue
                words, found = memory.load("shared", threads[rows], sources, box.word, count)
                found = either(found, flags if flags is EXACT else flags[rows])
                if reduction:
                    reduction(lanes, kind, "global", threads[rows], targets, words, found)
                else:
                    memory.store("global", threads[rows], targets, words, found, stored_type(kind), statement)

    return run


def tensor_prefetch(decoder: Decoder) -> Step:
    mode = _claim_mode(decoder, "tile::gather4")
    _Tensor(decoder, operands_less_hints(decoder, 1)[0], *mode)
    return lambda _: None
