"""Asynchronous copies, and the mbarriers that wait for them.

The bytes arrive at once, which a kernel that waits for them as it must cannot tell. An mbarrier lives in 64 bits of
shared memory. Those bits are opaque, and not the same as a GPU's.
"""

from collections.abc import Callable

import numpy as np

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.instructions.atomics import Queues
from bitwatch.probes.replay.instructions.memory import operands_less_hints
from bitwatch.probes.replay.machine.controls import Poll
from bitwatch.probes.replay.machine.decoder import Builder, Decoder
from bitwatch.probes.replay.machine.faults import Fault
from bitwatch.probes.replay.machine.inexact import EXACT, either
from bitwatch.probes.replay.machine.lanes import Lanes, Reader, Step
from bitwatch.probes.replay.machine.memory import WINDOWS, Part
from bitwatch.probes.replay.ptx.syntax import Integer, Malformed, Operand
from bitwatch.probes.replay.ptx.types import B64, PRED, U32, Unsupported

_BYTE, _WORD = np.dtype(np.uint8), np.dtype(np.uint32)
_CHUNK, _CHUNKS_AT_ONCE = 16, 1 << 18

# From the lowest bit up: the arrivals still pending, those that a phase expects, bytes under way, and the phase.
_FIELD_BITS = 20
_LARGEST = (1 << _FIELD_BITS) - 1
_BYTE_BITS, _PHASE_SHIFT = 22, 62
_VALID = np.uint64(1 << 63)
_NONE = np.zeros(1, int)


def _copy(decoder: Decoder) -> Step:
    modifiers = decoder.modifiers
    modifiers.required("async")
    if modifiers.flag("mbarrier"):
        return _arrival_of_copies(decoder)
    is_bulk = modifiers.flag("bulk")
    if word := modifiers.optional("commit_group", "wait_group", "wait_all"):
        if is_bulk and word == "wait_group":
            modifiers.flag("read")
        for each in decoder.operands(int(word == "wait_group")):
            decoder.whole_number(each)
        return lambda _: None
    if is_bulk:
        return _bulk_copy(decoder)
    if not {"ca", "cg"} & set(modifiers.left) or decoder.space("shared") != "shared" or not modifiers.flag("global"):
        raise Unsupported("only the .ca and .cg copies from global to shared memory are supported")
    to, origin, size_operand, *rest = operands_less_hints(decoder, 3, 4)
    if (size := decoder.whole_number(size_operand)) not in (4, 8, 16):
        raise Malformed(f"cp.async copies 4, 8 or 16 bytes, not {size}")
    target, source, statement = decoder.address(to, "shared"), decoder.address(origin, "global"), decoder.statement
    if rest and (register := decoder.register(rest[0])) and register.type is PRED:
        ignored = decoder.reader(rest[0], PRED)
        wanted: Reader = lambda lanes: np.where(ignored(lanes), 0, size)  # noqa: E731
    else:
        wanted = decoder.reader(rest[0] if rest else size_operand, U32)

    def run(lanes: Lanes) -> None:
        words, flags = _padded_with_zeros(lanes, lanes.each(source(lanes)), lanes.each(wanted(lanes)), size)
        flags = either(flags, lanes.inexact if lanes.inexact is EXACT else lanes.inexact[:, None])
        lanes.memory.store("shared", lanes.threads, target(lanes), words, flags, "uint32", statement)

    return run


def _padded_with_zeros(lanes: Lanes, addresses: Array, wanted: Array, size: int) -> tuple[Array, Array]:
    """Bytes that are not wanted are not read, and may lie out of bounds."""
    memory, threads = lanes.memory, lanes.threads
    if (whole := wanted == size).all():
        return memory.load("global", threads, addresses, _WORD, size // 4)
    if (beyond := wanted > size).any():
        raise Fault(threads[beyond.argmax()], "out_of_bounds", f"asks for {wanted[beyond.argmax()]} of {size} bytes")
    if (astray := (wanted > 0) & (addresses % np.uint64(size) != 0)).any():
        row = astray.argmax()
        raise Fault(threads[row], "misaligned", f"reads {size} bytes at the misaligned address {addresses[row]:#x}")
    data, flags = np.zeros((lanes.count, size), _BYTE), np.zeros((lanes.count, size // 4), _BYTE)
    if whole.any():
        data.view(_WORD)[whole], flags[whole] = memory.load(
            "global", threads[whole], addresses[whole], _WORD, size // 4
        )
    for byte in range(int(wanted[~whole].max())):
        rows = ~whole & (wanted > byte)
        values, more = memory.load("global", threads[rows], addresses[rows] + np.uint64(byte), _BYTE)
        data[rows, byte] = values[:, 0]
        flags[rows, byte // 4] |= more.ravel()
    return data.view(_WORD), flags if flags.any() else EXACT


def _bulk_copy(decoder: Decoder) -> Step:
    modifiers, statement = decoder.modifiers, decoder.statement
    is_inward = modifiers.required("mbarrier::complete_tx::bytes", "bulk_group") != "bulk_group"
    to_space, from_space = ("shared", "global") if is_inward else ("global", "shared")
    spaces = decoder.space("shared", "global"), decoder.space("shared", "global")
    if spaces != (to_space, from_space) or {*modifiers.left} - {"L2::cache_hint"}:
        raise Unsupported("of bulk copies, only plain ones between global and shared memory are supported")
    to, origin, size_operand, *barrier = operands_less_hints(decoder, 3 + is_inward)
    target, source = decoder.address(to, to_space), decoder.address(origin, from_space)
    size, complete = decoder.reader(size_operand, U32), [_completion(decoder, each) for each in barrier]

    def run(lanes: Lanes) -> None:
        memory, sizes = lanes.memory, lanes.each(size(lanes)).astype(int)
        if (wrong := (sizes % _CHUNK != 0) | (sizes > memory.shared_bytes)).any():
            problem = f"copies {sizes[wrong.argmax()]:,} bytes, which is no multiple of 16 that fits in shared memory"
            raise Fault(lanes.threads[wrong.argmax()], "out_of_bounds", problem)
        targets, sources, ends = lanes.each(target(lanes)), lanes.each(source(lanes)), sizes.cumsum()
        for first in range(0, ends[-1], _CHUNK * _CHUNKS_AT_ONCE):
            places = np.arange(first, min(ends[-1], first + _CHUNK * _CHUNKS_AT_ONCE), _CHUNK)
            rows = np.searchsorted(ends, places, "right")
            threads, offsets = lanes.threads[rows], (places - (ends - sizes)[rows]).astype(np.uint64)
            words, flags = memory.load(from_space, threads, sources[rows] + offsets, _WORD, _CHUNK // 4)
            memory.store(to_space, threads, targets[rows] + offsets, words, flags, "uint32", statement)
        for each in complete:
            each(lanes, sizes)

    return run


def _fields(words: Array) -> tuple[Array, Array, Array, Array]:
    words = words.view(np.int64)
    under_way = words >> 2 * _FIELD_BITS & (1 << _BYTE_BITS) - 1
    return words & _LARGEST, words >> _FIELD_BITS & _LARGEST, under_way, words >> _PHASE_SHIFT & 1


def _packed(pending: Array, expected: Array, under_way: Array, phase: Array) -> Array:
    words: Array = pending | expected << _FIELD_BITS | under_way << 2 * _FIELD_BITS | phase << _PHASE_SHIFT
    return words.view(np.uint64) | _VALID


class _Mbarrier:
    """The barrier that each thread names."""

    def __init__(self, decoder: Decoder, operand: Operand, space: str) -> None:
        self._address, self._statement = decoder.address(operand, space), decoder.statement
        self._window = np.uint64(WINDOWS["shared"] if space == "generic" else 0)

    def _place(self, lanes: Lanes) -> Part:
        return lanes.memory.locate("shared", lanes.threads, self._address(lanes) - self._window, 8, "uses")[0]

    def read(self, lanes: Lanes) -> Array:
        place = self._place(lanes)
        words = place.region.read(place.offsets, B64.storage, 1)[0][:, 0]
        if (wrong := words < _VALID).any():
            raise Fault(lanes.threads[wrong.argmax()], "bad_barrier", "uses an mbarrier that is not initialised")
        return words

    def write(self, lanes: Lanes, words: Array) -> None:
        rows = lanes.each(words)[:, None]
        lanes.memory.write(self._place(lanes), lanes.threads, rows, EXACT, "uint64", self._statement)

    def update(self, lanes: Lanes, arrivals: Array, more_bytes: Array, drops: bool = False) -> Array:
        """Gives the state that each thread found. A pass serves each barrier up to the end of its phase."""
        queues = Queues.at(self._place(lanes).offsets)
        arrivals, more_bytes = (lanes.each(each).astype(int)[queues.order] for each in (arrivals, more_bytes))
        words, found = self.read(lanes)[queues.order[queues.starts]], np.empty(lanes.count, np.uint64)
        waiting, barriers = np.ones(lanes.count, bool), queues.numbers
        while waiting.any():
            pending, expected, under_way, phase = _fields(words)
            ahead = (arrivals * waiting).cumsum() - arrivals * waiting
            ahead -= ahead[queues.starts][barriers]
            served = waiting & ((ahead == 0) | (ahead < pending[barriers]))
            if (wrong := served & (ahead + arrivals > pending[barriers])).any():
                problem = "arrives more often than the phase of its mbarrier expects"
                raise Fault(lanes.threads[queues.order[wrong.argmax()]], "bad_barrier", problem)
            found[served] = (words[barriers] - ahead.view(np.uint64))[served]
            came, added, touched = (np.add.reduceat(each * served, queues.starts) for each in (arrivals, more_bytes, 1))
            pending, expected = pending - came, expected - came * drops
            under_way = (under_way + added) % (1 << _BYTE_BITS)
            ended = (pending == 0) & (under_way == 0) & (touched > 0)
            words = _packed(np.where(ended, expected, pending), expected, under_way, phase ^ ended)
            waiting &= ~served
        self.write(lanes, queues.unsorted(words[barriers]))
        return queues.unsorted(found)


def _initialise(decoder: Decoder, space: str) -> Step:
    place, count_operand = decoder.operands(2)
    barrier, count = _Mbarrier(decoder, place, space), decoder.reader(count_operand, U32)

    def run(lanes: Lanes) -> None:
        counts = count(lanes).astype(int)
        if (wrong := (counts < 1) | (counts > _LARGEST)).any():
            problem = f"makes an mbarrier for {counts[wrong.argmax()]:,} arrivals, not for 1 to {_LARGEST:,}"
            raise Fault(lanes.threads[wrong.argmax()], "bad_barrier", problem)
        barrier.write(lanes, _packed(counts, counts, _NONE, _NONE))

    return run


def _invalidate(decoder: Decoder, space: str) -> Step:
    barrier = _Mbarrier(decoder, decoder.operands(1)[0], space)
    return lambda lanes: barrier.write(lanes, np.zeros(1, np.uint64))


def _arrive(decoder: Decoder, space: str, drops: bool) -> Step:
    expects = decoder.modifiers.optional("expect_tx", "noComplete") == "expect_tx"
    target, place, *rest = decoder.operands(*((3,) if expects else (2, 3)))
    barrier, write = _Mbarrier(decoder, place, space), decoder.writer(target, B64)
    arrivals = decoder.reader(rest[0] if rest and not expects else Integer(1), U32)
    more_bytes = decoder.reader(rest[0] if expects else Integer(0), U32)
    return lambda lanes: write(lanes, barrier.update(lanes, arrivals(lanes), more_bytes(lanes), drops))


def _count_bytes(decoder: Decoder, space: str, sign: int) -> Step:
    place, count_operand = decoder.operands(2)
    barrier, count = _Mbarrier(decoder, place, space), decoder.reader(count_operand, U32)

    def run(lanes: Lanes) -> None:
        barrier.update(lanes, _NONE, sign * count(lanes).astype(int))

    return run


def _wait(decoder: Decoder, space: str, *operand_counts: int) -> Step:
    by_parity, decoder.polls = decoder.modifiers.flag("parity"), Poll.BLOCK
    target, place, awaited, *_ = decoder.operands(*operand_counts)  # a fourth only hints at how long to sleep
    barrier, write = _Mbarrier(decoder, place, space), decoder.writer(target, PRED)
    read = decoder.reader(awaited, U32 if by_parity else B64)
    phase: Reader = (lambda lanes: read(lanes) & 1) if by_parity else lambda lanes: _fields(read(lanes))[3]
    return lambda lanes: write(lanes, _fields(barrier.read(lanes))[3] != phase(lanes))


def _pending_count(decoder: Decoder) -> Step:
    target, state = decoder.operands(2)
    read, write = decoder.reader(state, B64), decoder.writer(target, U32)
    return lambda lanes: write(lanes, _fields(read(lanes))[0].astype(np.uint32))


def _arrival_of_copies(decoder: Decoder) -> Step:
    """Without .noinc it adds the arrival that it then makes, and so changes nothing."""
    decoder.modifiers.required("arrive")
    decoder.modifiers.required("b64")
    arrivals, space = _NONE + decoder.modifiers.flag("noinc"), decoder.space("shared")
    barrier = _Mbarrier(decoder, decoder.operands(1)[0], space)

    def run(lanes: Lanes) -> None:
        barrier.update(lanes, arrivals, _NONE)

    return run


def _completion(decoder: Decoder, operand: Operand) -> Callable[[Lanes, Array], object]:
    """Tells a barrier how many bytes a bulk copy has brought."""
    barrier = _Mbarrier(decoder, operand, "shared")
    return lambda lanes, sizes: barrier.update(lanes, _NONE, -sizes)


_OPERATIONS: dict[str, Callable[[Decoder, str], Step]] = {
    "init": _initialise,
    "inval": _invalidate,
    "arrive": lambda decoder, space: _arrive(decoder, space, drops=False),
    "arrive_drop": lambda decoder, space: _arrive(decoder, space, drops=True),
    "expect_tx": lambda decoder, space: _count_bytes(decoder, space, 1),
    "complete_tx": lambda decoder, space: _count_bytes(decoder, space, -1),
    "test_wait": lambda decoder, space: _wait(decoder, space, 3),
    "try_wait": lambda decoder, space: _wait(decoder, space, 3, 4),
}


def _mbarrier(decoder: Decoder) -> Step:
    decoder.modifiers.optional("relaxed", "acquire", "release")
    decoder.modifiers.optional("cta", "cluster")
    decoder.modifiers.required("b64")
    if decoder.modifiers.flag("pending_count"):
        return _pending_count(decoder)
    return _OPERATIONS[decoder.modifiers.required(*_OPERATIONS)](decoder, decoder.space("shared"))


ASYNC_COPIES: dict[str, Builder] = {
    "cp": _copy,
    "mbarrier": _mbarrier,
}
