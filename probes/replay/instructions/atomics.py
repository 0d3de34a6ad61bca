"""atom and red. Threads that meet at one address take their turns in the order of their numbers."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.arithmetic.table import FORMULAS
from bitwatch.probes.replay.instructions.memory import SCOPES, operands_less_hints
from bitwatch.probes.replay.machine.controls import Poll
from bitwatch.probes.replay.machine.decoder import Builder, Decoder
from bitwatch.probes.replay.machine.faults import Fault
from bitwatch.probes.replay.machine.inexact import Inexact
from bitwatch.probes.replay.machine.lanes import Lanes, Step
from bitwatch.probes.replay.machine.memory import Part, stored_type
from bitwatch.probes.replay.ptx.syntax import SINK, Statement
from bitwatch.probes.replay.ptx.types import Modifiers, PtxType, Unsupported

_HALVES, _INTEGERS = ("f16", "f16x2", "bf16", "bf16x2"), ("u32", "u64", "s32", "s64")


@dataclass(frozen=True)
class Queues:
    """Threads sorted by address, in a queue for each."""

    order: Array
    offsets: Array
    starts: Array
    ends: Array
    """Where each queue's last thread is."""
    numbers: Array
    """Each thread's queue."""

    @classmethod
    def at(cls, offsets: Array) -> "Queues":
        order = np.argsort(offsets, kind="stable")
        is_first = np.diff(offsets[order], prepend=-1) != 0
        starts = np.flatnonzero(is_first)
        return cls(order, offsets[order[starts]], starts, np.append(starts[1:], len(order)) - 1, is_first.cumsum() - 1)

    @property
    def lengths(self) -> Array:
        lengths: Array = self.ends - self.starts + 1
        return lengths

    @property
    def places(self) -> Array:
        """Each thread's place in its queue."""
        places: Array = np.arange(len(self.order)) - self.starts[self.numbers]
        return places

    def unsorted(self, values: Array) -> Array:
        result = np.empty_like(values)
        result[self.order] = values
        return result


Turns = Callable[..., tuple[Array, Array]]
"""From each word's value, the queues and the threads' operands: what each thread found, and what each word is left."""
Combine = Callable[[Array, Array], Array]


def _scanned(combine: Combine) -> Turns:
    """For an associative update, in a number of passes that grows with the logarithm of the longest queue."""

    def turns(before: Array, queues: Queues, operands: Array) -> tuple[Array, Array]:
        after, places, distance = operands.copy(), queues.places, 1
        after[queues.starts] = combine(before, operands[queues.starts])
        while distance < queues.lengths.max():
            joined = combine(after[:-distance], after[distance:])
            after[distance:] = np.where(places[distance:] >= distance, joined, after[distance:])
            distance *= 2
        found = np.roll(after, 1)
        found[queues.starts] = before
        return found, after[queues.ends]

    return turns


def _in_turn(combine: Combine) -> Turns:
    def turns(before: Array, queues: Queues, operands: Array) -> tuple[Array, Array]:
        words, found, lengths = before.copy(), np.empty_like(operands), queues.lengths
        busy = np.arange(len(words))
        for place in range(lengths.max()):
            busy = busy[lengths[busy] > place]
            threads = queues.starts[busy] + place
            found[threads] = words[busy]
            words[busy] = combine(words[busy], operands[threads]).view(words.dtype)
        return found, words

    return turns


def _summed_floats(add: Combine) -> Turns:
    """A few long queues are summed by numpy, in the same order. That is right unless `add` then says otherwise."""

    def turns(before: Array, queues: Queues, operands: Array) -> tuple[Array, Array]:
        if len(before) < queues.lengths.max():
            by_word = zip(before, np.split(operands, queues.starts[1:]), strict=True)
            after = np.concatenate([np.add.accumulate(np.append(word, some))[1:] for word, some in by_word])
            found = np.roll(after, 1)
            found[queues.starts] = before
            if add(found, operands).tobytes() == after.tobytes():
                return found, after[queues.ends]
        return _in_turn(add)(before, queues, operands)

    return turns


def _swapped(before: Array, queues: Queues, expected: Array, new: Array) -> tuple[Array, Array]:
    """Compare and swap. A pass serves each queue up to its next thread that changes the word."""
    words, found, pending = before.copy(), np.empty_like(expected), np.arange(len(expected))
    while len(pending):
        numbers = queues.numbers[pending]
        found[pending] = current = words[numbers]
        changers = pending[(current == expected[pending]) & (current != new[pending])]
        changed, first = np.unique(queues.numbers[changers], return_index=True)
        words[changed] = new[changers[first]]
        served_to = np.full(len(words), len(expected))
        served_to[changed] = changers[first]
        pending = pending[pending > served_to[numbers]]
    return found, words


_ON_INTEGERS: dict[str, tuple[Turns, tuple[str, ...]]] = {
    "add": (_scanned(np.add), _INTEGERS),
    "min": (_scanned(np.minimum), _INTEGERS),
    "max": (_scanned(np.maximum), _INTEGERS),
    "and": (_scanned(np.bitwise_and), ("b32", "b64")),
    "or": (_scanned(np.bitwise_or), ("b32", "b64")),
    "xor": (_scanned(np.bitwise_xor), ("b32", "b64")),
    "exch": (_scanned(lambda _, new: new), ("b32", "b64")),
    "cas": (_swapped, ("b16", "b32", "b64")),
    "inc": (_in_turn(lambda old, top: np.where(old >= top, np.uint32(0), old + np.uint32(1))), ("u32",)),
    "dec": (_in_turn(lambda old, top: np.where((old == 0) | (old > top), top, old - np.uint32(1))), ("u32",)),
}
_ON_FLOATS = {"add": (*_HALVES, "f32", "f64"), "min": _HALVES, "max": _HALVES}


@dataclass(frozen=True)
class _Update:
    statement: Statement
    kind: PtxType
    in_global: Turns
    in_shared: Turns

    def apply(
        self, lanes: Lanes, part: Part, threads: Array, operands: list[Array], inexact: Array
    ) -> tuple[Array, Array]:
        """The value that each thread found, and its inexact flags."""
        rows, kind = slice(None) if part.rows is None else part.rows, self.kind
        threads, part.region.is_contended = threads[rows], True
        part, monitor = part._replace(offsets=np.broadcast_to(part.offsets, len(threads))), lanes.memory.monitor
        monitor.before_atomic(self.statement, part, threads, kind.size)
        queues = Queues.at(part.offsets)
        words_at = Part(part.region, None, queues.offsets)
        words, flags = lanes.memory.read(words_at, kind.storage, 1)
        turns = self.in_global if part.region.is_output else self.in_shared
        before = words[:, 0].view(kind.dtype)
        found, left = turns(before, queues, *(each[rows][queues.order] for each in operands))
        flags = flags.ravel() | np.bitwise_or.reduceat(inexact[rows][queues.order], queues.starts)
        after = left.view(kind.storage)[:, None]
        lanes.memory.common.changes += part.region.is_output and bool((after != words).any())
        last = threads[queues.order[queues.ends]]
        lanes.memory.put(words_at, last, after, flags[:, None], stored_type(kind), self.statement)
        found = queues.unsorted(found)
        monitor.after_atomic(self.statement, part, threads, found, operands[0][rows])
        return found, queues.unsorted(flags[queues.numbers])


def _on_floats(operation: str, kind: PtxType, flushes: bool) -> Turns:
    combine = FORMULAS[operation](Modifiers([kind.name, "ftz"] if flushes else [kind.name]), 2).compute
    return _summed_floats(combine) if kind.name in ("f32", "f64") else _in_turn(combine)


def _update(statement: Statement, operation: str, kind: PtxType) -> _Update:
    turns, integers = _ON_INTEGERS[operation]
    if kind.name in integers:
        return _Update(statement, kind, turns, turns)
    if kind.name not in _ON_FLOATS.get(operation, ()):
        raise Unsupported(f"there is no atomic {operation} of .{kind.name}")
    # Only in global memory does add.f32 flush subnormals.
    return _Update(statement, kind, *(_on_floats(operation, kind, flush) for flush in (kind.name == "f32", False)))


def reduction(
    decoder: Decoder, operation: str, kind: PtxType
) -> Callable[[Lanes, str, Array, Array, Array, Array], None]:
    """For bulk copies. It takes a space, and for each element a thread, an address, a value and inexact flags."""
    update, rounds = _update(decoder.statement, operation, kind), kind.kind == "float" and operation == "add"
    flag = decoder.inexact_source(Inexact.FLOAT_ATOMIC)

    def run(lanes: Lanes, space: str, threads: Array, addresses: Array, values: Array, flags: Array) -> None:
        inexact = np.broadcast_to(flags | flag(lanes) if rounds else flags, len(threads))
        for part in lanes.memory.locate(space, threads, addresses, kind.size, "updates"):
            update.apply(lanes, part, threads, [values.view(kind.dtype)], inexact)

    return run


def _atomic(decoder: Decoder) -> Step:
    modifiers, returns = decoder.modifiers, decoder.statement.opcode == "atom"
    modifiers.optional("relaxed", "acquire", "release", "acq_rel")
    modifiers.optional(*SCOPES)
    space, operation = decoder.space("global", "shared"), modifiers.required(*_ON_INTEGERS)
    integers = _ON_INTEGERS[operation][1]
    kind, count = modifiers.type(*integers, *_ON_FLOATS.get(operation, ())), modifiers.vector("v2", "v4", "v8")
    is_float = kind.name not in integers
    if (kind.name in _HALVES and not modifiers.flag("noftz")) or (count > 1 and not is_float):
        raise Unsupported("halves need .noftz, and vectors a floating-point type")
    if count * kind.size > 16:
        raise Unsupported("an update of more than 16 bytes is not supported")
    update = _update(decoder.statement, operation, kind)
    operands = operands_less_hints(decoder, 2 + returns + (operation == "cas"))
    target, place, *sources = operands if returns else (SINK, *operands)
    address = decoder.address(place, space)
    readers = [[decoder.reader(each, kind) for each in decoder.elements(source, count)] for source in sources]
    targets = [SINK] * count if target == SINK else decoder.elements(target, count)
    writers = [decoder.writer(each, kind) for each in targets]
    rounds = is_float and operation == "add"
    flag, decoder.polls = decoder.inexact_source(Inexact.FLOAT_ATOMIC if rounds else Inexact.ORDER), Poll.of(space)
    # The other updates leave the same total in any order, though each thread finds another value.
    in_memory = Inexact.FLOAT_ATOMIC if rounds else Inexact.ORDER if operation in ("exch", "cas") else 0

    def run(lanes: Lanes) -> None:
        addresses, inexact = lanes.each(address(lanes)), lanes.each(lanes.inexact | np.uint8(in_memory))
        given = [[lanes.each(read(lanes)) for read in row] for row in readers]
        found, flags = np.empty((count, lanes.count), kind.dtype), np.empty((count, lanes.count), np.uint8)
        for part in lanes.memory.locate(space, lanes.threads, addresses, kind.size * count, "updates"):
            if part.region.label == "local memory":
                raise Fault(lanes.threads[0], "out_of_bounds", "updates local memory, which has no atomics")
            rows = slice(None) if part.rows is None else part.rows
            for index in range(count):
                element = part._replace(offsets=part.offsets + index * kind.size)
                values = [row[index] for row in given]
                found[index, rows], flags[index, rows] = update.apply(lanes, element, lanes.threads, values, inexact)
        for write, values in zip(writers, found, strict=True):
            write(lanes, values)
        lanes.inexact = flags | flag(lanes)

    return run


ATOMICS: dict[str, Builder] = {"atom": _atomic, "red": _atomic}
