"""Why two kernels differ: the candidate's first statement whose value differs, as data and as sentences."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bitwatch.probes.errors import one_line
from bitwatch.probes.numerics.formats import FORMATS, Array
from bitwatch.probes.replay.capture.launch import type_named
from bitwatch.probes.replay.executor.simulation import Run
from bitwatch.probes.replay.judge.cause import ORDER_OF_ATOMICS, cause_at, describe_element
from bitwatch.probes.replay.judge.elements import Elements
from bitwatch.probes.replay.judge.verdict import Judgement
from bitwatch.probes.replay.machine.faults import Site
from bitwatch.probes.replay.machine.inexact import Inexact
from bitwatch.probes.replay.machine.lanes import Batch
from bitwatch.probes.replay.machine.memory import Stores
from bitwatch.probes.replay.pair.outputs import Round
from bitwatch.probes.replay.pair.version import Version
from bitwatch.probes.replay.ptx.syntax import Statement
from bitwatch.probes.replay.records import ReplayCause
from bitwatch.probes.replay.trace.dataflow import Dataflow, Kind, Stored, Value
from bitwatch.probes.replay.trace.origin import Origin, Search
from bitwatch.probes.replay.trace.recording import TooLong, Trace
from bitwatch.probes.runtimes.progress import progress
from bitwatch.probes.runtimes.time_limit import OutOfTime

_SAMPLE, _WITNESSES = 256, 8
"""In one element, the first statement that differs may by chance round to the same bits. So several are followed."""
_VALUES_FOR_WITNESSES = 20_000


class _Store(NamedTuple):
    site: Site
    block: int
    thread: int
    """Their places in the grid and in the block."""


def _last_stores(version: Version, label: str, offsets: Array) -> dict[int, _Store]:
    """Of those of the ascending `offsets` that are stored to."""
    last: dict[int, tuple[Batch, Statement, int]] = {}

    def observe(batch: Batch, stores: Stores) -> None:
        if stores.region.label == label:
            firsts = offsets.searchsorted(stores.offsets)
            ends = offsets.searchsorted(stores.offsets + stores.words[0].nbytes)
            for row in np.flatnonzero(ends > firsts).tolist():
                who = batch, stores.statement, int(stores.threads[row])
                last.update(dict.fromkeys(offsets[firsts[row] : ends[row]].tolist(), who))

    version.changed(hazards=False, watch=()).run(observe)
    stores = {}
    for offset, (batch, statement, thread) in last.items():
        position, place = divmod(thread, batch.padded_threads)
        stores[offset] = _Store(batch.site(statement, thread), int(batch.blocks[position]), place)
    return stores


@dataclass
class _Traced:
    flow: Dataflow
    run: Run

    @classmethod
    def of(cls, version: Version, whole: Run, block: int) -> "_Traced":
        """Only that block, unless blocks may depend on each other."""
        trace, launch = Trace(), version.launch
        is_alone = not any(each.is_contended for each in whole.state.memory.regions)
        is_alone &= not (launch.cluster or launch.cooperative or "reqnctapercluster" in version.entry.directives)
        blocks = (block,) if is_alone else None
        run = version.changed(hazards=False, watch=(), blocks=blocks).with_instrument(trace.attach).run()
        return cls(Dataflow(trace), run)

    def stored(self, label: str, offset: int, size: int) -> list[Stored]:
        regions = (each for each in self.run.state.memory.regions if each.label == label)
        return [
            found for each in regions for found in self.flow.stored(each, offset, size, len(self.flow.trace.events))
        ]


def cause_of_pair(both: Round, judgement: Judgement, values_are_real: bool = True) -> ReplayCause:
    """Where the round is a trial with made-up errors, its values would mislead, and only the statement is given."""
    progress(f"{one_line(both.candidate.launch.kernel, 120)}: looking for the cause")
    part = judgement.to_blame[0]
    assert part.blamed is not None
    elements, offsets = part.elements, part.elements.offsets(part.blamed)[:_SAMPLE]
    try:
        left, right = (_last_stores(each, elements.output.label, offsets) for each in (both.baseline, both.candidate))
    except OutOfTime as error:
        return ReplayCause(summary=[f"The search for the cause stopped: {error}"])
    offset = int(offsets[0])
    ours, theirs = right.get(offset), left.get(offset)
    origin, obstacle = None, []
    try:
        if ours and theirs:
            alike = [
                at for at in right if at in left and (left[at].block, right[at].block) == (theirs.block, ours.block)
            ]
            origin, offset = _earliest(both, elements, sorted(alike), theirs.block, ours.block)
            ours, theirs = right[offset], left[offset]
        elif store := ours or theirs:
            origin = _why_only_one(both, store)
    except (TooLong, OutOfTime) as error:
        obstacle = [f"The value was not followed back from the store: {str(error).rstrip('.')}."]
    place = f"byte {offset:,} of {elements.output.label}"
    cause = _described(both.right, origin, ours, theirs, place, values_are_real)
    if values_are_real:
        describe_element(cause, elements, offset)
        values = f"{cause.expected} ({cause.expected_bits}), and the candidate {cause.actual} ({cause.actual_bits})"
        cause.summary.append(f"There the baseline leaves {values}.")
    if elements.output.marks is not None and elements.output.marks[offset] & Inexact.ORDER:
        cause.summary.append(ORDER_OF_ATOMICS)
    cause.summary += obstacle
    return cause


def _search(both: Round, left: _Traced, right: _Traced) -> Search:
    shapes = {(each.launch.grid, each.launch.block) for each in (both.baseline, both.candidate)}
    return Search(left.flow, right.flow, len(shapes) == 1)


def _earliest(
    both: Round, elements: Elements, offsets: Sequence[int], left_block: int, right_block: int
) -> tuple[Origin | None, int]:
    left, right = _Traced.of(both.baseline, both.left, left_block), _Traced.of(both.candidate, both.right, right_block)
    search, found = _search(both, left, right), []
    for offset in offsets[:: -(-len(offsets) // _WITNESSES)]:
        theirs, ours = (each.stored(elements.output.label, offset, elements.dtype.itemsize) for each in (left, right))
        if theirs and ours and (origin := search.of_element(theirs, ours)):
            found.append((origin, offset))
        if left.flow.size + right.flow.size > _VALUES_FOR_WITNESSES:
            break
    return min(found, key=lambda pair: pair[0].value.event.number, default=(None, offsets[0]))


def _why_only_one(both: Round, store: _Store) -> Origin | None:
    """The thread that stores it on one side went another way on the other, or stores to another place."""
    if (both.baseline.launch.grid, both.baseline.launch.block) != (
        both.candidate.launch.grid,
        both.candidate.launch.block,
    ):
        return None
    left, right = _Traced.of(both.baseline, both.left, store.block), _Traced.of(both.candidate, both.right, store.block)
    search = _search(both, left, right)
    return search.of_decision(store.block, store.thread) or search.of_addresses(store.block, store.thread)


def _described(
    run: Run, origin: Origin | None, ours: _Store | None, theirs: _Store | None, place: str, with_values: bool
) -> ReplayCause:
    if ours:
        ending = f"The candidate stores {place} at {ours.site.place}, by {ours.site.who}"
        ending += "." if theirs else ", and the baseline does not store there."
    else:
        where = f", as the baseline does at its {theirs.site.place}, by {theirs.site.who}" if theirs else ""
        ending = f"No thread of the candidate stores {place}{where}."
    if origin:
        cause = _at_origin(run, origin, with_values)
        cause.kind = "value" if ours else "not_stored"
    elif ours:
        cause = cause_at(run, ours.site, "store", [f"The first difference found is in a store: {_text(ours.site)}"])
        cause.ptx_lines = [ours.site.line]
    else:
        cause = ReplayCause(kind="not_stored", summary=[])
        ending += " Check its bounds, and whether its grid and block cover the output."
    cause.summary.append(ending)
    if ours:
        cause.store_line = ours.site.line
    return cause


def _at_origin(run: Run, origin: Origin, with_values: bool) -> ReplayCause:
    value, twin = origin.value, origin.twin
    site = value.event.site(value.thread)
    cause = cause_at(
        run, site, "value", [f"The first value that differs is at the candidate's {site.place}: {_text(site)}"]
    )
    users = [event.site(thread) for event, thread in origin.users]
    cause.ptx_lines = list(dict.fromkeys(each.line for each in (site, *users)))
    said = f"In {site.who} it gives {_in_words(value)}" if with_values and value.bits else ""
    if twin:
        other = twin.event.site(twin.thread)
        cause.baseline_ptx_line = other.line
        said = f"{said}, where the baseline has {_in_words(twin)}," if said else "The baseline's counterpart is"
        said += f" at its {other.place}: {_text(other)}"
    elif said:
        said += ", which the baseline does not use for that element."
    if said:
        cause.summary.append(said)
    cause.summary += [f"It is used at {each.place}: {_text(each)}" for each in users if each.line != site.line]
    return cause


def _text(site: Site) -> str:
    return one_line(site.ptx, 200)


def _in_words(value: Value) -> str:
    words, bits = value.event.statement.modifiers, f"0x{value.bits[::-1].hex()}"
    if value.slot is not None and value.event.outputs[value.slot].dtype == bool:
        return str(any(value.bits)).lower()
    types = (FORMATS[name].dtype for word in words if word[0] != "b" or word[1] == "f" if (name := type_named(word)))
    dtype = next((each for each in types if each.itemsize == len(value.bits)), None)
    number = bits if dtype is None else f"{np.frombuffer(value.bits, dtype)[0]!s} ({bits})"
    return (
        f"{number}, from byte {value.place[1]:,} of {value.place[0]}"
        if value.kind is Kind.INPUT and value.place
        else number
    )
