"""mbarriers. One lives in 64 bits of shared memory. Those bits are opaque, and not the same as a GPU's."""

from collections.abc import Callable

import numpy as np

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.instructions.atomics import Queues
from bitwatch.probes.replay.machine.controls import Poll
from bitwatch.probes.replay.machine.decoder import Builder, Decoder
from bitwatch.probes.replay.machine.faults import Fault
from bitwatch.probes.replay.machine.inexact import EXACT
from bitwatch.probes.replay.machine.lanes import Lanes, Reader, Step
from bitwatch.probes.replay.machine.memory import Part, in_block
from bitwatch.probes.replay.ptx.syntax import Integer, Operand
from bitwatch.probes.replay.ptx.types import B64, PRED, U32

# From the lowest bit up: the arrivals still pending, those that a phase expects, bytes under way, and the phase.
_FIELD_BITS = 20
_LARGEST = (1 << _FIELD_BITS) - 1
_BYTE_BITS, _PHASE_SHIFT = 22, 62
_VALID = np.uint64(1 << 63)
_NONE = np.zeros(1, int)


def _fields(words: Array) -> tuple[Array, Array, Array, Array]:
    words = words.view(np.int64)
    under_way = words >> 2 * _FIELD_BITS & (1 << _BYTE_BITS) - 1
    return words & _LARGEST, words >> _FIELD_BITS & _LARGEST, under_way, words >> _PHASE_SHIFT & 1


def _packed(pending: Array, expected: Array, under_way: Array, phase: Array) -> Array:
    words: Array = pending | expected << _FIELD_BITS | under_way << 2 * _FIELD_BITS | phase << _PHASE_SHIFT
    return words.view(np.uint64) | _VALID


class Mbarrier:
    """The barrier that each thread names."""

    def __init__(self, decoder: Decoder, operand: Operand, space: str) -> None:
        self._address, self._statement, self._space = decoder.address(operand, space), decoder.statement, space

    def place(self, lanes: Lanes, ranks: Array | int | None = None) -> Part:
        addresses = self._address(lanes) if ranks is None else in_block(self._address(lanes), ranks)
        parts = lanes.memory.locate(self._space, lanes.threads, addresses, 8, "uses")
        if len(parts) > 1 or parts[0].region is not lanes.memory.shared:
            raise Fault(lanes.threads[0], "out_of_bounds", "uses an mbarrier that is not in shared memory")
        return parts[0]

    @staticmethod
    def read(lanes: Lanes, place: Part) -> Array:
        words = place.region.read(place.offsets, B64.storage, 1)[0][:, 0]
        if (wrong := words < _VALID).any():
            raise Fault(lanes.threads[wrong.argmax()], "bad_barrier", "uses an mbarrier that is not initialised")
        return words

    def write(self, lanes: Lanes, words: Array) -> None:
        rows = lanes.each(words)[:, None]
        lanes.memory.write(self.place(lanes), lanes.threads, rows, EXACT, "uint64", self._statement)

    def update(
        self, lanes: Lanes, arrivals: Array, more_bytes: Array, drops: bool = False, ranks: Array | int | None = None
    ) -> Array:
        """Gives the state that each thread found. A pass serves each barrier up to the end of its phase.

        With `ranks`, it is the barrier at the same place in that block of the cluster.
        """
        place = self.place(lanes, ranks)
        queues = Queues.at(place.offsets)
        arrivals, more_bytes = (lanes.each(each).astype(int)[queues.order] for each in (arrivals, more_bytes))
        words, found = self.read(lanes, place)[queues.order[queues.starts]], np.empty(lanes.count, np.uint64)
        waiting, barriers, completed = np.ones(lanes.count, bool), queues.numbers, np.zeros(len(words), bool)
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
            completed |= ended
        rows = queues.unsorted(words[barriers])[:, None]
        lanes.memory.put(place, lanes.threads, rows, EXACT, "uint64", self._statement)
        lanes.memory.monitor.mbarrier_update(self._statement, place, lanes.threads, queues.offsets[completed])
        return queues.unsorted(found)


def _initialise(decoder: Decoder, space: str) -> Step:
    place, count_operand = decoder.operands(2)
    barrier, count = Mbarrier(decoder, place, space), decoder.reader(count_operand, U32)

    def run(lanes: Lanes) -> None:
        counts = count(lanes).astype(int)
        if (wrong := (counts < 1) | (counts > _LARGEST)).any():
            problem = f"makes an mbarrier for {counts[wrong.argmax()]:,} arrivals, not for 1 to {_LARGEST:,}"
            raise Fault(lanes.threads[wrong.argmax()], "bad_barrier", problem)
        barrier.write(lanes, _packed(counts, counts, _NONE, _NONE))

    return run


def _invalidate(decoder: Decoder, space: str) -> Step:
    barrier = Mbarrier(decoder, decoder.operands(1)[0], space)
    return lambda lanes: barrier.write(lanes, np.zeros(1, np.uint64))


def _arrive(decoder: Decoder, space: str, drops: bool) -> Step:
    expects = decoder.modifiers.optional("expect_tx", "noComplete") == "expect_tx"
    target, place, *rest = decoder.operands(*((3,) if expects else (2, 3)))
    barrier, write = Mbarrier(decoder, place, space), decoder.writer(target, B64)
    arrivals = decoder.reader(rest[0] if rest and not expects else Integer(1), U32)
    more_bytes = decoder.reader(rest[0] if expects else Integer(0), U32)
    return lambda lanes: write(lanes, barrier.update(lanes, arrivals(lanes), more_bytes(lanes), drops))


def _count_bytes(decoder: Decoder, space: str, sign: int) -> Step:
    place, count_operand = decoder.operands(2)
    barrier, count = Mbarrier(decoder, place, space), decoder.reader(count_operand, U32)

    def run(lanes: Lanes) -> None:
        barrier.update(lanes, _NONE, sign * count(lanes).astype(int))

    return run


def _wait(decoder: Decoder, space: str, *operand_counts: int) -> Step:
    by_parity, decoder.polls = decoder.modifiers.flag("parity"), Poll.BLOCK
    target, place, awaited, *_ = decoder.operands(*operand_counts)  # a fourth only hints at how long to sleep
    barrier, write = Mbarrier(decoder, place, space), decoder.writer(target, PRED)
    read = decoder.reader(awaited, U32 if by_parity else B64)
    phase: Reader = (lambda lanes: read(lanes) & 1) if by_parity else lambda lanes: _fields(read(lanes))[3]

    def run(lanes: Lanes) -> None:
        place = barrier.place(lanes)
        is_over = _fields(barrier.read(lanes, place))[3] != phase(lanes)
        lanes.memory.monitor.mbarrier_wait(decoder.statement, place, lanes.threads, is_over)
        write(lanes, is_over)

    return run


def _pending_count(decoder: Decoder) -> Step:
    target, state = decoder.operands(2)
    read, write = decoder.reader(state, B64), decoder.writer(target, U32)
    return lambda lanes: write(lanes, _fields(read(lanes))[0].astype(np.uint32))


def arrival_of_copies(decoder: Decoder) -> Step:
    """Without .noinc it adds the arrival that it then makes, and so changes nothing."""
    decoder.modifiers.required("arrive")
    decoder.modifiers.required("b64")
    arrivals, space = _NONE + decoder.modifiers.flag("noinc"), decoder.space("shared")
    barrier = Mbarrier(decoder, decoder.operands(1)[0], space)

    def run(lanes: Lanes) -> None:
        barrier.update(lanes, arrivals, _NONE)

    return run


def completion(decoder: Decoder, operand: Operand) -> Callable[[Lanes, Array], object]:
    """Tells a barrier how many bytes a bulk copy has brought."""
    barrier = Mbarrier(decoder, operand, "shared")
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


MBARRIERS: dict[str, Builder] = {"mbarrier": _mbarrier}
