"""The candidate's first statement whose value differs, among those that one stored element comes from.

The kernels may share no register name, order or loop, so it is values that are compared. The search goes back from the
store, and stops at each value that the baseline also has on its way to that element.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from bitwatch.probes.replay.ptx.types import TYPES
from bitwatch.probes.replay.trace.alignment import Alignment, column, varies
from bitwatch.probes.replay.trace.dataflow import Dataflow, Kind, Stored, Value
from bitwatch.probes.replay.trace.recording import Event


@dataclass(frozen=True)
class Origin:
    value: Value
    twin: Value | None = None
    """What the baseline has in its place, where the two kernels are alike enough to tell."""
    users: list[tuple[Event, int]] = field(default_factory=list)
    """For a constant, an address or a condition: the statement that it leads astray, with its thread."""


@dataclass
class _Ancestry:
    """All that the baseline's element is made of."""

    bits: set[bytes] = field(default_factory=set)
    signatures: set[object] = field(default_factory=set)


class Search:
    def __init__(self, baseline: Dataflow, candidate: Dataflow, same_threads: bool) -> None:
        """With `same_threads`, the launches have one shape, so a thread probably has the same work on both sides."""
        self.baseline, self.candidate, self._same_threads = baseline, candidate, same_threads
        self._alignment = Alignment(baseline.trace, candidate.trace)
        self._shared: dict[tuple[Event, int], bool] = {}

    def of_element(self, left: Sequence[Stored], right: Sequence[Stored]) -> Origin | None:
        """None where all that the candidate stores there is as in the baseline, so that the store itself differs."""
        found = self._first(
            [value for each in left for value in each.values], [v for each in right for v in each.values]
        )
        last = right[0]
        if found is None:
            found = self._steered(self.candidate.address(last.event, last.thread), last.event, last.thread)
        elif found.value.kind in (Kind.INPUT, Kind.MOVED):
            value = found.value
            found = self._steered(self.candidate.steering(value), value.event, value.thread) or found
        if found and self._alignment.is_edited(found.value.event.statement):
            return found
        # The baseline has this statement too, so it may only have been given the wrong operand, or have run too often.
        found = self._by_alignment(right) or found
        event, thread = (found.value.event, found.value.thread) if found else (last.event, last.thread)
        place = event.block_of(thread), thread % event.batch.padded_threads
        decision = self.of_decision(*place)
        return decision if decision and decision.value.event.number < event.number else found

    def _by_alignment(self, stores: Sequence[Stored]) -> Origin | None:
        events = list(dict.fromkeys(each.event for each in stores))
        if not (self._same_threads and (first := self._alignment.first_difference(events))):
            return None
        event, slot, user = first
        other, thread = self._alignment.counterpart(event), int(event.threads[0])
        if slot is None:
            return Origin(Value(event, thread, None, 0, b"", Kind.COMPUTED))
        twin, position = None, event.operation.instruction.writes.index(slot)
        if other and np.array_equal(other.threads, event.threads) and position < len(other.outputs):
            theirs = list(other.outputs)[position]
            pairs = ((at, _result(event, slot, at), _result(other, theirs, at)) for at in event.threads.tolist())
            thread, twin = next(((at, b) for at, a, b in pairs if a.bits != b.bits), (thread, None))
        users = [(user, int(user.threads[0]))] if event.statement.opcode in ("mov", "setp") else []
        return Origin(_result(event, slot, thread), twin, users)

    def of_decision(self, block: int, thread: int) -> Origin | None:
        """Behind the first branch or guard at which one thread goes another way, if the kernels branch alike."""
        if not (self._same_threads and self._branch_alike):
            return None
        paths = (list(_decisions(side, block, thread)) for side in (self.baseline, self.candidate))
        for (left, at_left, went), (right, at_right, goes) in zip(*paths, strict=False):
            if left.statement.instruction != right.statement.instruction:
                return None
            if went != goes:
                theirs, ours = (
                    [value for slot in event.inputs for value in side.register(event, at, slot)]
                    for side, event, at in ((self.baseline, left, at_left), (self.candidate, right, at_right))
                )
                found = self._first(theirs, ours, trusts_threads=False)
                return found and Origin(found.value, found.twin, [*found.users, (right, at_right)])
        return None

    def of_addresses(self, block: int, thread: int) -> Origin | None:
        """Behind the first of one thread's stores that goes to other places than any of the baseline's."""
        theirs, ours = (list(_stores(side, block, thread)) for side in (self.baseline, self.candidate))
        found = (self._steered(self.candidate.address(*each), *each) for each in ours)
        return next(filter(None, found), None) if len(theirs) == len(ours) else None

    def _first(self, left: list[Value], right: list[Value], trusts_threads: bool = True) -> Origin | None:
        ancestry, differing = self._ancestry(left), list[tuple[Value, Value | None]]()
        waiting, seen = [(value, twin, True) for value, twin in _paired(right, left)], set[Value]()
        while waiting:
            value, twin, is_sure = waiting.pop()
            if value in seen or (trusts_threads and self._is_shared(value)):
                continue
            seen.add(value)
            twin = _unmoved(self.baseline, twin)
            if (differs := self._differs(value, twin, ancestry, is_sure)) is False:
                continue
            if differs and not _only_widens(value):
                differing.append((value, twin))
            if value.kind is Kind.MOVED:
                twins = [twin] if twin else []
            else:
                twins = _operands(self.baseline, twin) if twin and _is_alike(value, twin) else []
            pairs = _paired(_operands(self.candidate, value), twins)
            waiting += [(*pair, bool(differs)) for pair in pairs if pair[0].kind is not Kind.CONSTANT]
        if not differing:
            return None
        value, twin = min(differing, key=lambda pair: pair[0].event.number)
        return self._changed_constant(value, twin, ancestry) or Origin(value, twin)

    def _differs(self, value: Value, twin: Value | None, ancestry: _Ancestry, is_sure: bool) -> bool | None:
        """None for bits that the baseline has too, but perhaps by chance."""
        if _is_distinctive(value.bits):
            return value.bits not in ancestry.bits
        if value.kind is not Kind.MOVED and _signature(self.candidate, value) in ancestry.signatures:
            return False
        return True if is_sure and (twin or value.bits not in ancestry.bits or value.kind is Kind.INPUT) else None

    def _changed_constant(self, value: Value, twin: Value | None, ancestry: _Ancestry) -> Origin | None:
        """A constant that an earlier statement set counts only once it has changed a result."""
        if twin and not _is_alike(value, twin):
            return None
        for source, other in _paired(_operands(self.candidate, value), _operands(self.baseline, twin) if twin else []):
            is_new = other is not None or (any(source.bits) and source.bits not in ancestry.bits)
            if source.kind is Kind.CONSTANT and source.event is not value.event and is_new:
                return Origin(source, other, [(value.event, value.thread)])
        return None

    def _ancestry(self, roots: list[Value]) -> _Ancestry:
        ancestry, waiting, seen = _Ancestry(), list(roots), set(roots)
        while waiting:
            value = waiting.pop()
            ancestry.bits.add(value.bits)
            if not _is_distinctive(value.bits):
                ancestry.signatures.add(_signature(self.baseline, value))
            waiting += (new := [each for each in self.baseline.sources(value) if each not in seen])
            seen.update(new)
        return ancestry

    def _steered(self, roots: list[Value], user: Event, thread: int) -> Origin | None:
        """The first step towards an address or a lane that gives the threads what no statement of the baseline does."""
        waiting, differing = list(roots) if self._same_threads else [], set[Value]()
        while waiting:
            value = waiting.pop()
            if value.slot is None or value in differing or column(value.event, value.slot) in self._alignment.columns:
                continue
            differing.add(value)
            waiting += self.candidate.sources(value)
        first = min(differing, key=lambda each: each.event.number, default=None)
        return Origin(first, None, [(user, thread)]) if first else None

    def _is_shared(self, value: Value) -> bool:
        """Whether some statement of the baseline gives all these threads the same, and not one value to all."""
        if not self._same_threads or value.slot is None:
            return False
        if (key := (value.event, value.slot)) not in self._shared:
            values = value.event.outputs[value.slot]
            self._shared[key] = varies(values) and column(*key) in self._alignment.columns
        return self._shared[key]

    @cached_property
    def _branch_alike(self) -> bool:
        """An unrolled loop takes other branches, and is none the worse for it."""
        traces = self.baseline.trace, self.candidate.trace
        left, right = ([each.opcode for each in trace.statements if each.guard] for trace in traces)
        return left == right


def _result(event: Event, slot: int, thread: int) -> Value:
    return Value(event, thread, slot, 0, event.bytes_in(event.outputs[slot], thread), Kind.COMPUTED)


def _paired(values: Sequence[Value], twins: Sequence[Value]) -> list[tuple[Value, Value | None]]:
    """Each value that is not among the twins, with the twin that is left in its place. Operands may have swapped."""
    unmatched, left = _lacking(values, twins), _lacking(twins, values)
    is_parallel = len(values) == len(twins)
    return [(value, left[at] if is_parallel else None) for at, value in enumerate(unmatched)]


def _lacking(values: Sequence[Value], others: Sequence[Value]) -> list[Value]:
    spare, lacking = Counter(map(_number, others)), []
    for value in values:
        spare[_number(value)] -= 1
        if spare[_number(value)] < 0:
            lacking.append(value)
    return lacking


def _number(value: Value) -> bytes:
    return value.bits.rstrip(b"\0")


def _unmoved(side: Dataflow, value: Value | None) -> Value | None:
    while value and value.kind is Kind.MOVED and len(sources := side.sources(value)) == 1:
        value = sources[0]
    return value


def _operands(side: Dataflow, value: Value) -> list[Value]:
    """A constant stays one, though it came through a call or through memory."""
    pairs = ((each, _unmoved(side, each)) for each in side.sources(value))
    return [first if first and first.kind is Kind.CONSTANT else each for each, first in pairs]


def _only_widens(value: Value) -> bool:
    """Its bits are new, but not its value."""
    statement = value.event.statement
    types = [TYPES[word] for word in statement.modifiers if word in TYPES]
    return (
        statement.opcode == "cvt"
        and len(types) == 2
        and types[0].kind == types[1].kind
        and types[0].bits > types[1].bits
    )


def _is_alike(value: Value, twin: Value) -> bool:
    return value.event.statement.opcode == twin.event.statement.opcode


def _is_distinctive(bits: bytes) -> bool:
    """Whether two computations are unlikely to come to it by chance, as they do to small integers and round floats."""
    return len(bits) >= 4 and any(bits[:2]) and bits[-1] not in (0, 0xFF)


def _signature(side: Dataflow, value: Value) -> object:
    if value.kind is Kind.INPUT:
        return value.place
    made_of = sorted(map(_number, side.sources(value)))
    return value.bits, value.kind is Kind.COMPUTED and value.event.statement.opcode, *made_of


def _decisions(side: Dataflow, block: int, thread: int) -> Iterator[tuple[Event, int, bool]]:
    """With the thread's place in its batch, and whether the guarded statement ran."""
    for event in side.trace.decisions:
        if (at := _place_in(event, block, thread)) is not None:
            holds = any(any(event.bytes_in(values, at)) for values in event.inputs.values())
            yield event, at, holds != bool(event.statement.guard and event.statement.guard.negated)


def _stores(side: Dataflow, block: int, thread: int) -> Iterator[tuple[Event, int]]:
    for event in side.trace.events:
        if any(each.region.is_output for each in event.writes) and (at := _place_in(event, block, thread)) is not None:
            yield event, at


def _place_in(event: Event, block: int, thread: int) -> int | None:
    """That of a block's thread in the batch, if it ran the event."""
    places = (np.flatnonzero(event.batch.blocks == block) * event.batch.padded_threads + thread).tolist()
    return next((at for at in places if event.row_of(at) is not None), None)
