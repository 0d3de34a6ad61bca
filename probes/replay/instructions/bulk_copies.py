"""Bulk copies of plain bytes, and what they share with TMA: delivery to a cluster's blocks, and reductions.

The bytes arrive when a copy is issued, and its mbarrier is told in the same step.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.instructions.atomics import reduction
from bitwatch.probes.replay.instructions.mbarriers import Mbarrier
from bitwatch.probes.replay.instructions.memory import operands_less_hints
from bitwatch.probes.replay.machine.decoder import Decoder
from bitwatch.probes.replay.machine.faults import Fault
from bitwatch.probes.replay.machine.inexact import EXACT, Inexact, either
from bitwatch.probes.replay.machine.lanes import Lanes, Reader, Step
from bitwatch.probes.replay.machine.memory import RANK_SHIFT, WINDOWS, in_block
from bitwatch.probes.replay.ptx.syntax import Operand, Statement
from bitwatch.probes.replay.ptx.types import TYPES, U32, PtxType, Unsupported

CHUNK, CHUNKS_AT_ONCE = 16, 1 << 18
_WORD = np.dtype(np.uint32)


class _ClusterMbarrier(Mbarrier):
    """One that may lie in any block of the cluster, whichever space the statement names.

    Only the low half of its address counts. Triton gives tcgen05.commit a shared address where a generic one is due.
    """

    def __init__(self, decoder: Decoder, operand: Operand) -> None:
        super().__init__(decoder, operand, "generic")
        self.shared_address = decoder.address(operand, "shared")
        self._address = lambda lanes: self.shared_address(lanes) | np.uint64(WINDOWS["shared"])


def _everyone(lanes: Lanes) -> Array:
    return np.full(1, (1 << lanes.batch.cluster_size) - 1)


def _receivers(lanes: Lanes, mask: Reader) -> Iterator[tuple[int, Array]]:
    """Each rank, and whether each thread sends to it."""
    masks, size = lanes.each(mask(lanes)), lanes.batch.cluster_size
    if (wrong := masks.astype(int) >> size != 0).any():
        problem = f"multicasts with the mask {masks[wrong.argmax()]:#x} in a cluster of {size} blocks"
        raise Fault(lanes.threads[wrong.argmax()], "out_of_bounds", problem)
    for rank in range(size):
        if (sends := masks >> rank & 1 == 1).any():
            yield rank, sends


class Delivery:
    """Where an operation's bytes and its signal go: as the addresses say, or to each block of a multicast's mask."""

    def __init__(self, decoder: Decoder, barrier: Operand, mask: Sequence[Operand], to_all: bool = False) -> None:
        self._barrier = _ClusterMbarrier(decoder, barrier)
        self._mask: Reader | None = decoder.reader(mask[0], TYPES["b16"]) if mask else _everyone if to_all else None
        self._signals_pairs = decoder.modifiers.optional("cta_group::1", "cta_group::2") == "cta_group::2"

    def store(self, lanes: Lanes, rows: Array, addresses: Array, words: Array, flags: Array, by: Statement) -> None:
        """`rows` says which of the threads sends each row of words."""
        type_name = words.dtype.name
        if not self._mask:
            lanes.memory.store("shared", lanes.threads[rows], addresses, words, flags, type_name, by)
            return
        for rank, sends in _receivers(lanes, self._mask):
            if (sent := sends[rows]).any():
                there = in_block(addresses[sent], rank) | np.uint64(WINDOWS["shared"])
                some = flags if flags is EXACT else flags[sent]
                lanes.memory.store("generic", lanes.threads[rows[sent]], there, words[sent], some, type_name, by)

    def signal(self, lanes: Lanes, arrivals: int, more_bytes: Array) -> None:
        if not self._mask:
            self._barrier.update(lanes, np.full(1, arrivals), more_bytes)
            return
        for rank, sends in _receivers(lanes, self._mask):
            senders = lanes.part(np.flatnonzero(sends))
            ranks = np.full(senders.count, rank)
            if self._signals_pairs:  # the receiver's pair is told, in the block whose parity the address has
                ranks = ranks & ~1 | self._barrier.shared_address(senders).astype(int) >> RANK_SHIFT & 1
            self._barrier.update(senders, np.full(1, arrivals), lanes.each(more_bytes)[sends], ranks=ranks)


class Reduction:
    """The operation of cp.reduce.async.bulk. A tensor map's type is not known until a thread names the map."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._operation = decoder.modifiers.required("add", "min", "max", "inc", "dec", "and", "or", "xor")
        decoder.inexact_source(Inexact.FLOAT_ATOMIC)

    def __call__(
        self, lanes: Lanes, kind: PtxType, space: str, threads: Array, addresses: Array, words: Array, flags: Array
    ) -> None:
        """A row of words for each address. The halves of a 64-bit element may be two rows."""
        if self._operation in ("and", "or", "xor") and kind.kind != "float":
            kind = TYPES[f"b{kind.bits}"]
        offsets = np.arange(words.shape[1], dtype=np.uint64) * words.itemsize
        each = slice(None, None, max(1, kind.size // words.itemsize))
        values = words.ravel().view(kind.dtype)
        places = (addresses[:, None] + offsets).ravel()[each]
        if flags is not EXACT:
            flags = np.bitwise_or.reduce(np.broadcast_to(flags, words.shape).reshape(len(values), -1), axis=1)
        update = reduction(self._decoder, self._operation, kind)
        update(lanes, space, threads.repeat(words.shape[1])[each], places, values, flags)


def bulk_copy(decoder: Decoder, spaces: tuple[str, str], reduce: Reduction | None) -> Step:
    modifiers, statement, (to_space, from_space) = decoder.modifiers, decoder.statement, spaces
    if spaces == ("global", "global") or (reduce and from_space != "shared") or modifiers.flag("cp_mask"):
        raise Unsupported("a bulk copy between these spaces, or with a mask of bytes, is not supported")
    kind = modifiers.type(*"f16 bf16 b32 u32 s32 b64 u64 s64 f32 f64".split()) if reduce else U32
    if kind.bits == 16:
        modifiers.flag("noftz")
    is_inward, multicasts = to_space == "shared", from_space == "global" and modifiers.flag("multicast::cluster")
    to, origin, size_operand, *rest = operands_less_hints(decoder, 3 + is_inward + multicasts)
    target, source = decoder.address(to, to_space), decoder.address(origin, from_space)
    size, delivery = decoder.reader(size_operand, U32), Delivery(decoder, rest[0], rest[1:]) if is_inward else None
    word = kind.storage if kind.bits == 16 else _WORD

    def run(lanes: Lanes) -> None:
        memory, sizes = lanes.memory, lanes.each(size(lanes)).astype(int)
        if (wrong := (sizes % CHUNK != 0) | (sizes > memory.shared_bytes)).any():
            problem = f"copies {sizes[wrong.argmax()]:,} bytes, which is no multiple of 16 that fits in shared memory"
            raise Fault(lanes.threads[wrong.argmax()], "out_of_bounds", problem)
        targets, sources, ends = lanes.each(target(lanes)), lanes.each(source(lanes)), sizes.cumsum()
        for first in range(0, ends[-1], CHUNK * CHUNKS_AT_ONCE):
            places = np.arange(first, min(ends[-1], first + CHUNK * CHUNKS_AT_ONCE), CHUNK)
            rows = np.searchsorted(ends, places, "right")
            threads, offsets = lanes.threads[rows], (places - (ends - sizes)[rows]).astype(np.uint64)
            words, flags = memory.load(from_space, threads, sources[rows] + offsets, word, CHUNK // word.itemsize)
            flags = either(flags, EXACT if lanes.inexact is EXACT else lanes.each(lanes.inexact)[rows, None])
            if reduce:
                reduce(lanes, kind, to_space, threads, targets[rows] + offsets, words, flags)
            elif delivery:
                delivery.store(lanes, rows, targets[rows] + offsets, words, flags, statement)
            else:
                memory.store(to_space, threads, targets[rows] + offsets, words, flags, "uint32", statement)
        if delivery:
            delivery.signal(lanes, 0, -sizes)

    return run
