"""Where a value came from: through registers, memory, shuffles and matrix products, back to the inputs.

Values are followed by the byte, since two kernels may pack the same halves into different words.
"""

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bitwatch.probes.replay.machine.memory import Region
from bitwatch.probes.replay.matrix.forms import BITS
from bitwatch.probes.replay.ptx.syntax import Integer, Operand, Real
from bitwatch.probes.replay.trace.recording import Access, Event, TooLong, Trace, earlier
from bitwatch.probes.runtimes.time_limit import check_time

MAX_VALUES = 200_000
"""That are followed on one side."""
_PAIRS = frozenset(("f16x2", "bf16x2", "f32x2"))


class Kind(enum.Enum):
    CONSTANT = enum.auto()
    INPUT = enum.auto()
    """Loaded from what the launch was given."""
    MOVED = enum.auto()
    """Handed over unchanged, through memory or between lanes."""
    COMPUTED = enum.auto()


@dataclass(frozen=True)
class Value:
    """Some bytes of one thread's result of one event, or a constant in its statement."""

    event: Event
    thread: int
    slot: int | None
    start: int
    bits: bytes
    kind: Kind
    place: tuple[str, int] | None = field(default=None, compare=False)
    """Of an input: its allocation and offset."""


@dataclass(frozen=True)
class Stored:
    """The statement that left some bytes in memory, and the values that it made them of."""

    event: Event
    thread: int
    values: list[Value]


class Dataflow:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.size = 0
        """How many values have been followed."""
        self._sources: dict[Value, list[Value]] = {}
        self._loads: dict[Value, Value] = {}
        self._stored: dict[tuple[Region, int, int, int], list[Stored]] = {}

    def _count(self, values: int) -> None:
        self.size += values
        check_time()
        if self.size > MAX_VALUES:
            raise TooLong(f"it comes from more than {MAX_VALUES:,} values")

    def sources(self, value: Value) -> list[Value]:
        """The data that it is made of. Addresses and lane numbers are its `steering`."""
        if value not in self._sources:
            self._count(1)
            is_leaf = value.kind in (Kind.CONSTANT, Kind.INPUT)
            self._sources[value] = [] if is_leaf else self._find_sources(value)
        return self._sources[value]

    def steering(self, value: Value) -> list[Value]:
        """The registers that chose which place or lane a load or a shuffle took it from."""
        event, thread = value.event, value.thread
        if event.statement.opcode == "shfl":
            return [found for [each] in event.operation.operands[2:4] for found in self.operand(event, thread, each)]
        stores = self._stores_behind(value) if value.kind is Kind.MOVED else []
        askers = [(event, thread), *((each.event, each.thread) for each in stores)]
        return [found for asker in askers for found in self.address(*asker)]

    def address(self, event: Event, thread: int) -> list[Value]:
        return [found for each in event.operation.address for found in self.operand(event, thread, each)]

    def operand(self, event: Event, thread: int, operand: Operand, start: int = 0, size: int = 0) -> list[Value]:
        """All of it, or `size` bytes from `start` on."""
        if isinstance(operand, Integer | Real):
            bits = _literal(operand)
            return [Value(event, thread, None, start, bits[start : start + size] if size else bits, Kind.CONSTANT)]
        slot = event.operation.slot(operand)
        return self.register(event, thread, slot, start, size) if slot is not None and slot in event.inputs else []

    def register(self, reader: Event, thread: int, slot: int, start: int = 0, size: int = 0) -> list[Value]:
        """Copies between registers are passed over. What they packed together comes back as several values."""
        while event := self.trace.writer_of(slot, reader, thread):
            whole, statement, operands = (
                event.bytes_in(event.outputs[slot], thread),
                event.statement,
                event.operation.operands,
            )
            size, position = size or len(whole), event.operation.instruction.writes.index(slot)
            bits = whole[start : start + size]
            if statement.opcode == "mul" and position:  # a factor that is kept for a fused addition
                return self.operand(event, thread, operands[position][0], start, size)
            if statement.opcode not in ("mov", "cvta"):
                return self._results(event, thread, slot, start, bits)
            targets, sources = operands
            if len(targets) == len(sources):
                sources = sources[position : position + 1]
            elif len(sources) == 1:
                start += position * len(whole)
            else:
                spans = _spans(start, size, len(whole) // len(sources))
                return [each for at, *span in spans for each in self.operand(event, thread, sources[at], *span)]
            if (source := event.operation.slot(sources[0])) is None:
                is_constant = isinstance(sources[0], Integer | Real)
                return [Value(event, thread, slot, start, bits, Kind.CONSTANT if is_constant else Kind.COMPUTED)]
            reader, slot = event, source
        return []

    def _results(self, event: Event, thread: int, slot: int, start: int, bits: bytes) -> list[Value]:
        opcode = event.statement.opcode
        if opcode == "shfl" and event.outputs[slot].itemsize > 1:
            return [Value(event, thread, slot, start, bits, Kind.MOVED)]
        if opcode not in ("ld", "ldu", "ldmatrix") and not (opcode == "wmma" and "load" in event.statement.modifiers):
            return [Value(event, thread, slot, start, bits, Kind.COMPUTED)]
        # The elements of a matrix in one register may come from places far apart.
        element = 2 if opcode == "ldmatrix" else _element_size(event) if opcode == "wmma" else 16
        pieces = ((element * at + first, size) for at, first, size in _spans(start, len(bits), element))
        return [
            self._loaded(Value(event, thread, slot, at, bits[at - start :][:size], Kind.MOVED)) for at, size in pieces
        ]

    def _loaded(self, value: Value) -> Value:
        """Remembered, since each element of a matrix is asked for by a whole row of results."""
        if value not in self._loads:
            self._loads[value] = self._with_its_kind(value)
        return self._loads[value]

    def _with_its_kind(self, value: Value) -> Value:
        if not (place := self._place(value)) or self._stores_behind(value) or place[0].label == "local memory":
            return value
        if "param" in value.event.statement.modifiers:
            return replace(value, kind=Kind.CONSTANT)
        return replace(value, kind=Kind.INPUT, place=(place[0].label, place[1]))

    def _find_sources(self, value: Value) -> list[Value]:
        event, thread, statement = value.event, value.thread, value.event.statement
        operands, span = event.operation.operands, (value.start, len(value.bits))
        if statement.opcode == "shfl" and value.kind is Kind.MOVED:
            return self._shuffled(value)
        if value.kind is Kind.MOVED:
            stores = self._stores_behind(value)
            return self._passed(value) if "param" in statement.modifiers else [v for s in stores for v in s.values]
        if statement.opcode in ("mma", "wmma", "wgmma"):
            return self._multiplied(value)
        if statement.opcode == "selp" and (slot := event.operation.slot(operands[3][0])) is not None:
            chosen = operands[1 if any(event.bytes_in(event.inputs[slot], thread)) else 2][0]
            return [*self.operand(event, thread, chosen, *span), *self.register(event, thread, slot)]
        if statement.opcode == "cvt" and len(operands) == 3 and value.slot is not None:
            # The first source goes to the upper half.
            halves = _spans(*span, event.outputs[value.slot].itemsize // 2)
            return [each for at, _, _ in halves for each in self.operand(event, thread, operands[2 - at][0])]
        if statement.opcode in ("cvt", "setp", "set") or _PAIRS.isdisjoint(statement.modifiers):
            span = (0, 0)
        is_of_warp = statement.opcode in ("redux", "vote", "match", "movmatrix")
        threads = _in_warp(event, thread) if is_of_warp else [thread]
        constants = [each for group in operands[1:] for each in group if isinstance(each, Integer | Real)]
        return [
            *(found for each in threads for slot in event.inputs for found in self.register(event, each, slot, *span)),
            *(found for each in constants for found in self.operand(event, thread, each, *span)),
        ]

    def _shuffled(self, value: Value) -> list[Value]:
        """From the nearest lane that gave these bits. If several did, any tells as much as another."""
        event, [source] = value.event, value.event.operation.operands[1]
        if (slot := event.operation.slot(source)) is None or value.slot is None:
            return self.operand(event, value.thread, source, value.start, len(value.bits))
        result = np.frombuffer(event.bytes_in(event.outputs[value.slot], value.thread), event.inputs[slot].dtype)
        givers = event.threads[(event.inputs[slot] == result[0]) & (event.threads >> 5 == value.thread >> 5)].tolist()
        giver = min(givers, key=lambda each: (each == value.thread, abs(each - value.thread)), default=None)
        return [] if giver is None else self.register(event, giver, slot, value.start, len(value.bits))

    def _passed(self, value: Value) -> list[Value]:
        """An argument or a result of a call, which the latest st.param of these bits gave."""
        for event in earlier(self.trace.events, value.event.number):
            is_giver = event.statement.opcode == "st" and "param" in event.statement.modifiers
            if is_giver and event.depth != value.event.depth and event.row_of(value.thread) is not None:
                for each in event.operation.operands[1]:
                    found = self.operand(event, value.thread, each, value.start, len(value.bits))
                    if b"".join(part.bits for part in found) == value.bits:
                        return found
        return []

    def _multiplied(self, value: Value) -> list[Value]:
        """A row of A lies in a quad of lanes, and so does a column of B. Matrices in shared memory are not followed."""
        event, thread, statement = value.event, value.thread, value.event.statement
        d, a, b, c = event.operation.operands[:4]
        position, warp, lane = event.operation.instruction.writes.index(value.slot), thread & ~31, thread & 31
        result, inputs = [word for word in statement.modifiers if word in BITS][:2]
        is_wmma = statement.opcode == "wmma"
        inputs = "f16" if is_wmma and inputs == "f32" else inputs  # a wmma of halves names only C's and D's types
        per_row = 1 if result == "f16" else 2
        row, columns = position // per_row % 2, (0, 1) if per_row == 1 else (position % 2,)
        size = min(4, max(1, BITS[inputs] // 8))

        def of_quad(registers: Sequence[Operand], quad: int) -> Iterator[Value]:
            for register in registers:
                for holder in range(warp + 4 * quad, warp + 4 * quad + 4):
                    for start in range(0, 4, size):
                        yield from self.operand(event, holder, register, start, size if inputs != "f64" else 0)

        is_wgmma = statement.opcode == "wgmma"
        addend = d if is_wgmma else c
        found = self.operand(event, thread, addend[position * len(addend) // len(d)])
        if len(a) > 1 or not is_wgmma:
            found += of_quad(a[row::2] if len(a) > 1 and not is_wmma else a, lane >> 2)
        for column in () if is_wgmma else columns:
            found += of_quad(b, 2 * (lane & 3) + column)
        return found

    def _place(self, value: Value) -> tuple[Region, int] | None:
        """Where a loaded value lay."""
        event, thread, start = value.event, value.thread, value.start
        writes = event.operation.instruction.writes
        position = writes.index(value.slot)
        if event.statement.opcode == "ldmatrix":
            quad, member = divmod(thread & 31, 4)
            if "trans" in event.statement.modifiers:
                row, start = 2 * member + start // 2, 2 * quad + start % 2
            else:
                row, start = quad, 4 * member + start
            thread, position = (thread & ~31) + 8 * position + row, 0
        for access in event.reads:
            if len(offsets := access.offsets[access.threads == thread]):
                # A thread of wmma makes several accesses, in the order of its registers, which may repeat.
                size = access.width // len(writes) if event.statement.opcode != "wmma" else _register_size(event)
                row, start = divmod(position * size + start, access.width)
                return access.region, int(offsets[row % len(offsets)]) + start
        return None

    def _stores_behind(self, value: Value) -> list[Stored]:
        if not (place := value.event.reads and self._place(value)):
            return []
        return self.stored(*place, min(len(value.bits), value.event.reads[0].width), value.event.number)

    def stored(self, region: Region, offset: int, size: int, before: int) -> list[Stored]:
        """What those bytes held just before an event. Atomics count with all that went before them."""
        if (key := (region, offset, size, before)) in self._stored:
            return self._stored[key]
        found, wanted = self._stored.setdefault(key, []), set(range(offset, offset + size))
        for event in earlier(self.trace.stores.get(region, []), before):
            for access in (each for each in event.writes if each.region is region):
                hits = np.flatnonzero((access.offsets < offset + size) & (access.offsets > offset - access.width))
                if event.statement.opcode in ("atom", "red"):
                    self._count(len(hits))
                for row in hits[::-1].tolist():
                    first = int(access.offsets[row])
                    if covered := wanted.intersection(range(first, first + access.width)):
                        thread = int(access.threads[row])
                        values = self._written(event, access, row, min(covered) - first, len(covered))
                        found.append(Stored(event, thread, values))
                        if event.statement.opcode not in ("atom", "red"):
                            wanted -= covered
            if not wanted:
                break
        return found

    def _written(self, event: Event, access: Access, row: int, start: int, size: int) -> list[Value]:
        """What some bytes of one row of a store were made of."""
        opcode, operands = event.statement.opcode, event.operation.operands
        thread, width = int(access.threads[row]), access.width
        if opcode == "wmma":
            start += width * int(np.count_nonzero(access.threads[:row] == thread))
            spans = _spans(start, size, _register_size(event))
            return [each for at, *span in spans for each in self.operand(event, thread, operands[1][at], *span)]
        if opcode in ("st", "atom", "red"):
            sources = operands[2 if opcode == "atom" else 1]
            spans = _spans(start, size, width // len(sources))
            return [each for at, *span in spans for each in self.operand(event, thread, sources[at], *span)]
        if opcode == "stmatrix" and "m8n8" in event.statement.modifiers:
            (matrix, line), values = divmod(thread & 31, 8), []
            for column, first, length in _spans(start, size, 2):
                quad, place = (column, line) if "trans" in event.statement.modifiers else (line, column)
                holder = (thread & ~31) + 4 * quad + place // 2
                values += self.operand(event, holder, operands[1][matrix], 2 * (place % 2) + first, length)
            return values
        return self._copied(event, access, row, start, size) if opcode == "cp" else []

    def _copied(self, event: Event, target: Access, row: int, start: int, size: int) -> list[Value]:
        """A bulk copy may rearrange its chunks, which are therefore found again by their bytes."""
        for source in (each for each in event.reads if each.width == target.width):
            if source.data is None or target.data is None:
                offsets = source.offsets[source.threads == target.threads[row]]
            else:
                offsets = source.offsets[(source.data == target.data[row]).all(axis=1)]
            if len(offsets):
                region, offset = source.region, int(offsets[0]) + start
                if stores := self.stored(region, offset, size, event.number):
                    return [value for each in stores for value in each.values]
                bits = region.data[offset : offset + size].tobytes()
                return [Value(event, int(target.threads[row]), None, start, bits, Kind.INPUT, (region.label, offset))]
        return []


def _element_size(event: Event) -> int:
    return max(1, next(BITS[word] for word in event.statement.modifiers if word in BITS) // 8)


def _register_size(event: Event) -> int:
    """Of a wmma fragment."""
    return max(4, _element_size(event))


def _in_warp(event: Event, thread: int) -> list[int]:
    threads: list[int] = event.threads[event.threads >> 5 == thread >> 5].tolist()
    return threads


def _spans(start: int, size: int, piece: int) -> Iterator[tuple[int, int, int]]:
    """Of pieces that lie end to end, those that the bytes touch: each one's number, and the start and size in it."""
    for number in range(start // piece, (start + size - 1) // piece + 1):
        first, end = max(start, number * piece), min(start + size, (number + 1) * piece)
        yield number, first - number * piece, end - first


def _literal(operand: Integer | Real) -> bytes:
    if isinstance(operand, Real):
        return operand.bits.to_bytes(operand.width // 8, "little")
    size = 4 if -(1 << 31) <= operand.value < 1 << 32 else 8
    return (operand.value % (1 << 8 * size)).to_bytes(size, "little")
