"""The first difference between two kernels that are nearly the same text, and whose threads have the same work.

A statement is then judged by what it gives all threads. That sees what one element's values cannot show: a maximum, a
lane or a small index that is wrong for this element, and right for another.
"""

import difflib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.ptx.syntax import Brackets, Integer, Name, Real, Statement
from bitwatch.probes.replay.trace.recording import Access, Event, Trace, earlier
from bitwatch.probes.runtimes.time_limit import check_time

_LEAST_SHARE = 0.75
"""Of the statements, that must have a counterpart."""
_LONGEST_DIFF = 4000
_FEW_EDITS = 4


def spelling(statement: Statement) -> object:
    """All but the names of its registers, and whether plain bits are called unsigned or floats."""
    words = statement.modifiers[:-1] if statement.opcode in ("mov", "ld", "st") else statement.modifiers
    inner = [each.items[0] if isinstance(each, Brackets) else each for each in statement.operands]
    numbers = (
        each.offset if isinstance(each, Name) else each for each in inner if isinstance(each, Integer | Real | Name)
    )
    return statement.opcode, words, *numbers


def varies(values: Array) -> bool:
    return bool((values != values[0]).any())


def column(event: Event, slot: int) -> int:
    """A hash of a result, and of which thread has which. One that all threads share hashes alike whoever they are."""
    values = event.outputs[slot]
    if not varies(values):
        return hash(values[:1].tobytes().rstrip(b"\0"))
    widened = values.astype(np.uint64) if values.itemsize < 8 else values
    return hash((event.threads.tobytes(), widened.tobytes()))


class Alignment:
    def __init__(self, baseline: Trace, candidate: Trace) -> None:
        self._baseline, self._candidate = baseline, candidate
        self._differs: dict[tuple[Event, int | None], bool] = {}

    @cached_property
    def columns(self) -> set[int]:
        """Of all the baseline's results."""
        return {column(event, slot) for event in self._baseline.events for slot in event.outputs}

    @cached_property
    def _added(self) -> Counter[object]:
        return Counter(map(spelling, self._candidate.statements)) - Counter(map(spelling, self._baseline.statements))

    def is_edited(self, statement: Statement) -> bool:
        """Whether the candidate has more statements that are spelt so than the baseline has."""
        return spelling(statement) in self._added

    @cached_property
    def _counterparts(self) -> dict[Event, Event]:
        """The baseline's same run of the same statement. Empty if the kernels are too unlike."""
        theirs, ours = self._baseline.statements, self._candidate.statements
        pairs = list(_aligned(theirs, ours))
        if sum(spelling(a) == spelling(b) for a, b in pairs) < _LEAST_SHARE * max(len(theirs), len(ours)):
            return {}
        runs = defaultdict(list)
        for side, trace in enumerate((self._baseline, self._candidate)):
            for event in trace.events:
                runs[side, event.statement.line, event.statement.operands].append(event)
        return {
            right: left
            for a, b in pairs
            for left, right in zip(runs[0, a.line, a.operands], runs[1, b.line, b.operands], strict=False)
        }

    @cached_property
    def _is_in_step(self) -> bool:
        """Whether all statements pair up in order, with registers of the same names."""
        theirs, ours = self._baseline.statements, self._candidate.statements
        changed = sum(a.operands != b.operands for a, b in zip(theirs, ours, strict=False))
        return len(theirs) == len(ours) and changed <= _FEW_EDITS

    def counterpart(self, event: Event) -> Event | None:
        return self._counterparts.get(event)

    def first_difference(self, stores: Sequence[Event]) -> tuple[Event, int | None, Event] | None:
        """The earliest that reaches those stores by way of others that differ: its slot, and the event that uses it."""
        if not self._counterparts:
            return None
        found: dict[tuple[Event, int | None], Event] = {}
        waiting, seen = list(stores), set(stores)
        while waiting:
            check_time()
            user = waiting.pop()
            for event, slot in self._givers(user):
                found.setdefault((event, slot), user)
                if event not in seen:
                    seen.add(event)
                    waiting.append(event)
        # A store that only hands on a difference comes after it, so one that comes first is itself at fault.
        first = min(found, key=lambda pair: pair[0].number, default=None)
        return (*first, found[first]) if first else None

    def _givers(self, user: Event) -> Iterator[tuple[Event, int | None]]:
        """Those whose results or stores it takes, and that differ."""
        for slot in (*user.inputs, *user.operation.instruction.guard_slots):
            yield from (
                (each, slot) for each in self._candidate.writers_of(slot, user) if self._result_differs(each, slot)
            )
        for access in user.reads:
            for store in earlier(self._candidate.stores.get(access.region, []), user.number):
                if self._store_differs(store) and any(_overlap(access, each) for each in store.writes):
                    yield store, None

    def _result_differs(self, event: Event, slot: int) -> bool:
        if (event, slot) not in self._differs:
            ours, other = column(event, slot), self.counterpart(event)
            # What the baseline has at another statement may merely have moved, or may be right only there.
            is_trusted = other and (self._is_in_step or self.is_edited(event.statement))
            theirs = {column(other, each) for each in other.outputs} if other and is_trusted else self.columns
            self._differs[event, slot] = ours not in theirs
        return self._differs[event, slot]

    def _store_differs(self, event: Event) -> bool:
        if (event, None) not in self._differs:
            other = self.counterpart(event)
            self._differs[event, None] = False  # an atomic may come back to itself
            self._differs[event, None] = not other or _places(other) != _places(event) or any(self._givers(event))
        return self._differs[event, None]


def _places(event: Event) -> list[bytes]:
    return [each.offsets.tobytes() for each in (*event.reads, *event.writes)]


def _overlap(read: Access, write: Access) -> bool:
    if read.region is not write.region:
        return False
    starts = np.sort(write.offsets)
    return bool(
        (
            starts.searchsorted(read.offsets - write.width, "right") < starts.searchsorted(read.offsets + read.width)
        ).any()
    )


def _aligned(theirs: Sequence[Statement], ours: Sequence[Statement]) -> Iterator[tuple[Statement, Statement]]:
    """Statements that are spelt alike, or that stand in each other's place."""
    numbers: dict[object, int] = {}
    left, right = ([numbers.setdefault(spelling(each), len(numbers)) for each in side] for side in (theirs, ours))
    head = _common_start(left, right)
    tail = _common_start(left[head:][::-1], right[head:][::-1])
    yield from zip(theirs[:head], ours[:head], strict=True)
    yield from zip(theirs[len(left) - tail :], ours[len(right) - tail :], strict=True)
    left, right = left[head : len(left) - tail], right[head : len(right) - tail]
    if max(len(left), len(right)) <= _LONGEST_DIFF:
        for _, a, a_end, b, b_end in difflib.SequenceMatcher(None, left, right, autojunk=False).get_opcodes():
            if a_end - a == b_end - b:
                yield from zip(theirs[head + a : head + a_end], ours[head + b : head + b_end], strict=True)


def _common_start(left: Sequence[int], right: Sequence[int]) -> int:
    shorter = min(len(left), len(right))
    return next((at for at in range(shorter) if left[at] != right[at]), shorter)
