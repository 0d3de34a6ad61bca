"""Aligned barriers, such as __syncthreads, that not all threads come to together."""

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


class Divergence:
    def __init__(self, program: Program, report: Report) -> None:
        self._segments, self._report = program.segments, report
        self._positions = {
            each.statement: position
            for position, segment in enumerate(program.segments)
            for each in segment.instructions
        }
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

    def check_passing(self, batch: Batch, waiting: Sequence[Party], working: Party) -> None:
        """Threads may exit while others wait. They may not go round the barrier and on with the work after it."""
        if (position := self._positions.get(working.statement)) is None:
            return
        for party in waiting:
            barrier = self._positions[party.statement]
            if position in self._reachable(barrier) and barrier not in self._reachable(position):
                what = "are on two sides of a barrier that the second went round"
                self._compare(batch, party, working, self._unit(batch, party.statement), what)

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
        if unit == 1 or ("barrier", statements) in self._report:
            return
        _, ours, theirs = np.intersect1d(first.threads // unit, second.threads // unit, return_indices=True)
        if len(ours):
            sites = [_site(batch, first, ours), _site(batch, second, theirs)]
            message = f"A divergent barrier: {named(sites[0])} and {named(sites[1])} {what}."
            self._report.add("barrier", statements, message, sites).confirm()


def _site(batch: Batch, party: Party, rows: Array) -> Site:
    return batch.site(party.statement, party.threads[rows[0]])
