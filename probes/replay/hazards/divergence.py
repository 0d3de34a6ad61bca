"""Barriers, such as __syncthreads, and warp-wide instructions that not all threads come to together."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.executor.program import Program
from bitwatch.probes.replay.hazards.report import Report, named
from bitwatch.probes.replay.machine.controls import Barrier
from bitwatch.probes.replay.machine.faults import Site
from bitwatch.probes.replay.machine.lanes import Batch
from bitwatch.probes.replay.machine.monitor import Party
from bitwatch.probes.replay.ptx.syntax import Statement
from bitwatch.probes.replay.records import HazardKind


class Divergence:
    def __init__(self, program: Program, report: Report) -> None:
        self._segments, self._report = program.segments, report
        self._positions = {
            each.statement: position
            for position, segment in enumerate(program.segments)
            for each in segment.instructions
        }
        statements = [[each.statement for each in segment.instructions] for segment in self._segments]
        self.accesses = [next(filter(_touches_memory, some), None) for some in statements]
        """The first of each segment."""
        self._work = [next((each for each in some if each.guard or _touches_memory(each)), None) for some in statements]
        """The way out of a kernel has no condition and no access to memory."""
        self._reachable = functools.cache(self._search)

    def _unit(self, batch: Batch, statement: Statement) -> int:
        """How many threads must run this very statement together. With a count, warps may each have their own."""
        if statement.opcode != "bar" and "aligned" not in statement.modifiers:
            return 1
        barrier = self._segments[self._positions[statement]].control
        return 32 if isinstance(barrier, Barrier) and barrier.thread_count else batch.padded_threads

    def check_meeting(self, batch: Batch, parties: Sequence[Party]) -> None:
        """Of threads that one round of barriers lets go."""
        for first, second in itertools.combinations(parties, 2):
            if first.statement is not second.statement:
                units = sorted(self._unit(batch, each.statement) for each in (first, second))
                unit = max(units[0], min(32, units[1]))
                self._compare(batch, first, second, unit, "meet at different barriers, which must be one statement")

    def check_passing(self, batch: Batch, waiting: Sequence[Party], position: int, threads: Array) -> None:
        """Threads may exit while others wait. They may not go round the barrier and on with the work after it."""
        if (work := self._work[position]) is None:
            return
        working = Party(work, threads)
        for party in waiting:
            if self._is_past(batch, position, party):
                what = "are on two sides of a barrier that the second went round"
                self._compare(batch, party, working, self._unit(batch, party.statement), what)

    def check_absent(self, batch: Batch, party: Party, members: Array, last_access: Array) -> None:
        """The same for the lanes of a mask. They may meet at another statement, so only their exit settles it."""
        lanes = np.arange(32)
        warps = np.unique(party.threads >> 5 << 32 | members)
        named_threads = (32 * (warps >> 32)[:, None] + lanes)[warps[:, None] >> lanes & 1 == 1]
        gone = named_threads[~batch.alive[named_threads] & (last_access[named_threads] >= 0)]
        for position in np.unique(last_access[gone]).tolist():
            if (access := self.accesses[position]) and self._is_past(batch, position, party):
                working = Party(access, gone[last_access[gone] == position])
                what = "are in one mask, but the second never comes to the first's statement"
                self._compare(batch, party, working, 32, what)

    def _is_past(self, batch: Batch, position: int, party: Party) -> bool:
        """Threads that wait in a device function stand, in the kernel, at the call that led there."""
        places, own = [self._positions[party.statement]], self._segments[position].function
        if self._segments[places[0]].function is not own and own is batch.layout.entry:
            places = np.unique(batch.callers[1][party.threads]).tolist()
        return all(position in self._reachable(each) and each not in self._reachable(position) for each in places)

    def _search(self, start: int) -> frozenset[int]:
        found, waiting = set[int](), [start]
        while waiting:
            segment = self._segments[waiting.pop()]
            new = {segment.following, *segment.targets} - found - {-1}
            found |= new
            waiting += new
        return frozenset(found)

    def _compare(self, batch: Batch, first: Party, second: Party, unit: int, what: str) -> None:
        statements = frozenset([first.statement, second.statement])
        kind: HazardKind = "barrier" if first.statement.opcode in ("bar", "barrier") else "shuffle"
        if unit == 1 or (kind, statements) in self._report:
            return
        _, ours, theirs = np.intersect1d(first.threads // unit, second.threads // unit, return_indices=True)
        if len(ours):
            sites = [_site(batch, first, ours), _site(batch, second, theirs)]
            title = "A divergent barrier" if kind == "barrier" else "A divergent warp"
            message = f"{title}: {named(sites[0])} and {named(sites[1])} {what}."
            self._report.add(kind, statements, message, sites).confirm()


def _touches_memory(statement: Statement) -> bool:
    return statement.opcode in ("ld", "st", "atom", "red") and "param" not in statement.modifiers


def _site(batch: Batch, party: Party, rows: Array) -> Site:
    return batch.site(party.statement, party.threads[rows[0]])
