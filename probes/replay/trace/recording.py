"""A record of each statement that a run executes: who ran it, what it read and wrote, and where in memory.

The executor replaces arrays and never changes them, so a record only has to keep them alive.
"""

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.executor.program import Program, Segment
from bitwatch.probes.replay.machine.controls import Exchange, Jump, Leave, WholeWarp
from bitwatch.probes.replay.machine.decoder import Decoder
from bitwatch.probes.replay.machine.faults import Site
from bitwatch.probes.replay.machine.flow import Instruction
from bitwatch.probes.replay.machine.lanes import Batch, Lanes, Reader, Step, Writer
from bitwatch.probes.replay.machine.memory import Part, Region
from bitwatch.probes.replay.ptx.syntax import Brackets, Operand, Pair, Statement, Vector

MAX_TRACE_BYTES = 512 << 20
_EVENT_BYTES = 1 << 10


class TooLong(Exception):
    """Following the values would take more memory or time than a cause is worth."""


class Access(NamedTuple):
    region: Region
    threads: Array
    offsets: Array
    width: int
    data: Array | None = None
    """A row of bytes for each offset. Only a bulk copy keeps them, since no register does."""


@dataclass(eq=False)
class Operation:
    """A decoded statement, with the means to tell which register each operand is."""

    instruction: Instruction
    decoder: Decoder
    _slots: dict[Operand, int | None] = field(default_factory=dict)

    def slot(self, operand: Operand) -> int | None:
        if operand not in self._slots:
            register = self.decoder.register(operand)
            self._slots[operand] = register.slot if register else None
        return self._slots[operand]

    @cached_property
    def operands(self) -> list[tuple[Operand, ...]]:
        """Each with its elements, of which an address has one."""

        def elements(operand: Operand) -> tuple[Operand, ...]:
            if isinstance(operand, Pair):
                return operand.first, operand.second
            return operand.items if isinstance(operand, Brackets | Vector) else self.decoder.elements(operand)

        return [elements(each) for each in self.instruction.statement.operands]

    @cached_property
    def address(self) -> list[Operand]:
        return [each.items[0] for each in self.instruction.statement.operands if isinstance(each, Brackets)]


@dataclass(eq=False)
class Event:
    """One run of one statement, by the threads whose guard let them."""

    number: int
    operation: Operation
    batch: Batch
    depth: int
    threads: Array
    inputs: dict[int, Array]
    """By slot. Like `outputs`, each has an element a thread, or one for all."""
    outputs: dict[int, Array] = field(default_factory=dict)
    reads: list[Access] = field(default_factory=list)
    writes: list[Access] = field(default_factory=list)

    @property
    def statement(self) -> Statement:
        return self.operation.instruction.statement

    def row_of(self, thread: int) -> int | None:
        row = int(self.threads.searchsorted(thread))
        return row if row < len(self.threads) and self.threads[row] == thread else None

    def bytes_in(self, values: Array, thread: int) -> bytes:
        row = 0 if len(values) == 1 else int(self.threads.searchsorted(thread))
        return values[row : row + 1].tobytes()

    def site(self, thread: int) -> Site:
        return self.batch.site(self.statement, thread)

    def block_of(self, thread: int) -> int:
        return int(self.batch.blocks[thread // self.batch.padded_threads])


class Trace:
    """Give `attach` to `simulate_launch`. A run that outgrows MAX_TRACE_BYTES raises TooLong."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.decisions: list[Event] = []
        """Each test of a guard, whose predicate is its one input."""
        self.statements: list[Statement] = []
        """The program's, in the order of its text."""
        self.stores: dict[Region, list[Event]] = defaultdict(list)
        self._writers: dict[tuple[Batch, int, int], list[Event]] = defaultdict(list)
        self._current: Event | None = None
        self._watched: set[Batch] = set()
        self._bytes = 0

    def writer_of(self, slot: int, reader: Event, thread: int) -> Event | None:
        candidates = self._writers.get((reader.batch, reader.depth, slot), [])
        return next((each for each in earlier(candidates, reader.number) if each.row_of(thread) is not None), None)

    def writers_of(self, slot: int, reader: Event) -> Iterator[Event]:
        """For all of the reader's threads."""
        left = reader.threads
        for event in earlier(self._writers.get((reader.batch, reader.depth, slot), []), reader.number):
            rest = (
                left[:0] if event.threads is reader.threads else np.setdiff1d(left, event.threads, assume_unique=True)
            )
            if len(rest) < len(left):
                yield event
            if not len(left := rest):
                return

    def attach(self, program: Program) -> None:
        self.statements = sorted((each.statement for each in program.instructions), key=lambda each: each.line)
        for segment in program.segments:
            operations = {
                each: Operation(each, Decoder(program.linker, segment.function, each.statement))
                for each in segment.instructions
            }
            segment.steps = [
                (self._step(operations[instruction], step, instruction.guard), dead, instruction)
                for step, dead, instruction in segment.steps
            ]
            if segment.control:
                self._attach_to_control(segment, operations[segment.last])

    def _attach_to_control(self, segment: Segment, operation: Operation) -> None:
        control, guard = segment.control, segment.last.guard
        if isinstance(control, WholeWarp):
            segment.control = replace(control, step=self._step(operation, control.step, None))
        elif isinstance(control, Exchange) and control.outputs:
            segment.control = replace(control, outputs=self._exchanged(operation, control.outputs))
        elif isinstance(control, Jump | Leave) and guard:
            segment.last.guard = lambda lanes: self._decide(operation, guard, lanes)

    def _decide(self, operation: Operation, guard: Reader, lanes: Lanes) -> Array:
        inputs = {slot: lanes[slot] for slot in operation.instruction.guard_slots}
        self.decisions.append(Event(len(self.events), operation, lanes.batch, lanes.depth, lanes.threads, inputs))
        self._count(self.decisions[-1])
        return guard(lanes)

    def _step(self, operation: Operation, step: Step, guard: Reader | None) -> Step:
        def run(lanes: Lanes) -> None:
            rows = None
            if guard and not (chosen := self._decide(operation, guard, lanes)).all():
                rows = np.flatnonzero(chosen)
            if rows is not None and not len(rows):
                step(lanes)
                return
            self._current = event = self._begin(operation, lanes, rows)
            step(lanes)
            self._current = None
            self._end(event, lanes, rows)

        return run

    def _exchanged(self, operation: Operation, writers: tuple[Writer, ...]) -> tuple[Writer, ...]:
        """The inputs are still in their registers at the first writer, and the results are there after the last."""

        def recorded(position: int) -> Writer:
            def write(lanes: Lanes, values: Array) -> None:
                if position == 0:
                    self._begin(operation, lanes, None)
                writers[position](lanes, values)
                if position == len(writers) - 1:
                    self._end(self.events[-1], lanes, None)

            return write

        return tuple(map(recorded, range(len(writers))))

    def _begin(self, operation: Operation, lanes: Lanes, rows: Array | None) -> Event:
        if lanes.batch not in self._watched:
            self._watched.add(lanes.batch)
            lanes.memory.locate = self._locating(lanes.memory.locate)  # type: ignore[method-assign]
        inputs = {slot: _some(lanes[slot], rows) for slot in operation.instruction.reads}
        threads = lanes.threads if rows is None else lanes.threads[rows]
        self.events.append(Event(len(self.events), operation, lanes.batch, lanes.depth, threads, inputs))
        return self.events[-1]

    def _end(self, event: Event, lanes: Lanes, rows: Array | None) -> None:
        for slot in event.operation.instruction.writes:
            if slot is not None and slot not in event.outputs:
                event.outputs[slot] = _some(lanes[slot], rows)
                self._writers[event.batch, event.depth, slot].append(event)
        if "bulk" in event.statement.modifiers:
            event.reads, event.writes = ([_with_data(each) for each in side] for side in (event.reads, event.writes))
        for region in {access.region for access in event.writes}:
            self.stores[region].append(event)
        self._count(event)

    def _locating(self, locate: Callable[..., list[Part]]) -> Callable[..., list[Part]]:
        def located(
            space: str, threads: Array, addresses: Array, width: int, verb: str, *more: Any, **named: Any
        ) -> Any:
            parts = locate(space, threads, addresses, width, verb, *more, **named)
            if event := self._current:
                for part in parts:
                    askers = threads if part.rows is None else threads[part.rows]
                    access = Access(part.region, askers, np.broadcast_to(part.offsets, len(askers)), width)
                    (event.reads if verb == "reads" else event.writes).append(access)
            return parts

        return located

    def _count(self, event: Event) -> None:
        arrays = [*event.outputs.values(), *(access.offsets for access in (*event.reads, *event.writes))]
        self._bytes += _EVENT_BYTES + sum(each.nbytes for each in arrays)
        if self._bytes > MAX_TRACE_BYTES:
            raise TooLong(f"the record of its statements is over the limit of {MAX_TRACE_BYTES >> 20} MiB")


def earlier(events: list[Event], number: int) -> Iterator[Event]:
    """Those before that number, the latest first."""
    end = bisect.bisect_left(events, number, key=lambda each: each.number)
    return (events[at] for at in range(end - 1, -1, -1))


def _with_data(access: Access) -> Access:
    return access._replace(data=access.region.data[access.offsets[:, None] + np.arange(access.width)])


def _some(values: Array, rows: Array | None) -> Array:
    return values if rows is None or len(values) == 1 else values[rows]
