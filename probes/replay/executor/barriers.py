"""Where threads wait for each other: a block's barriers, a cluster's, and the instructions that need a warp."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.executor.program import Segment
from bitwatch.probes.replay.machine.controls import Barrier, Exchange, WholeWarp
from bitwatch.probes.replay.machine.faults import Fault
from bitwatch.probes.replay.machine.inexact import EXACT
from bitwatch.probes.replay.machine.lanes import Batch, Lanes, mask_groups
from bitwatch.probes.replay.machine.monitor import Party

BARRIERS = 16
_NONE = -1

ALL_LANES = np.full(1, 0xFFFF_FFFF, np.uint32)


@dataclass(frozen=True, eq=False)
class Group:
    segment: Segment
    depth: int
    threads: Array

    @property
    def party(self) -> Party:
        return Party(self.segment.last.statement, self.threads)


def split(groups: list[Group], free: Array) -> tuple[list[Group], list[Group]]:
    """Those that go on and those that stay. `free` has a flag for each of the batch's threads."""
    going, staying = list[Group](), list[Group]()
    for group in groups:
        chosen = free[group.threads]
        for side, threads in ((going, group.threads[chosen]), (staying, group.threads[~chosen])):
            if len(threads):
                side.append(replace(group, threads=threads))
    return going, staying


class Barriers:
    """As on a GPU, a barrier counts warps, and a warp has come once all of its threads that still run have."""

    def __init__(self, batch: Batch) -> None:
        self.batch, size = batch, len(batch.threads)
        self.waiting: list[Group] = []
        self._number = np.full(size, _NONE, np.int8)
        """The barrier of each thread whose warp is not yet counted."""
        self._awaited = np.zeros(size, np.uint32)
        self._waits, self._vote = np.zeros(size, bool), np.zeros(size, bool)
        self._arrivals: dict[tuple[int, int], list[tuple[int, int, bool]]] = defaultdict(list)
        """By block and barrier: each warp, how many threads it awaits (0 for all), and whether it waits."""

    def arrive(self, segment: Segment, lanes: Lanes) -> bool:
        """Whether they may go straight on."""
        barrier, padded = cast(Barrier, segment.control), self.batch.padded_threads
        number, threads = barrier.number(lanes), lanes.threads
        count = barrier.thread_count(lanes) if barrier.thread_count else None
        if (wrong := number >= BARRIERS).any():
            raise Fault(threads[wrong.argmax()], "bad_barrier", f"names barrier {number.max()}, of only {BARRIERS}")
        if count is not None and (wrong := count % 32 != 0).any():
            problem = f"awaits {count[wrong.argmax()]} threads at a barrier, which is no multiple of 32"
            raise Fault(threads[wrong.argmax()], "bad_barrier", problem)
        if len(number) == 1 and barrier.waits and not self._arrivals and self._are_everyone(lanes, count):
            if barrier.vote:
                blocks = threads // padded
                votes = np.bincount(blocks, lanes.each(barrier.vote(lanes)))[blocks]
                self._give_result(segment, lanes, votes, np.bincount(blocks)[blocks])
            lanes.memory.monitor.sync_blocks(threads)
            return True
        self._number[threads], self._waits[threads] = number, barrier.waits
        self._awaited[threads] = 0 if count is None else count
        self._vote[threads] = barrier.vote(lanes) if barrier.vote else False
        return False

    def _are_everyone(self, lanes: Lanes, count: Array | None) -> bool:
        padded = self.batch.padded_threads
        if count is not None and (count != padded).any():
            return False
        if lanes.count == len(self.batch.threads):
            return True
        here = np.bincount(lanes.threads // padded, minlength=len(self.batch.blocks))
        needed = np.count_nonzero(self.batch.alive.reshape(-1, padded), axis=1) if count is None else padded
        return bool(((here == 0) | (here == needed)).all())

    def release(self) -> list[Group]:
        if not self.waiting:
            return []
        alive, warps_a_block = self.batch.alive.reshape(-1, 32), self.batch.padded_threads // 32
        free = np.zeros(len(alive), bool)
        self._count_warps(alive, warps_a_block, free)
        running = alive.any(axis=1).reshape(-1, warps_a_block).sum(axis=1)
        ayes, present = (self._vote.reshape(-1, 32) & alive).sum(axis=1), alive.sum(axis=1)
        votes, voters = np.zeros(len(alive), int), np.zeros(len(alive), int)
        monitor, whole_blocks = self.batch.memory.monitor, []
        for (block, number), arrivals in list(self._arrivals.items()):
            while arrivals and len(arrivals) >= (needed := arrivals[0][1] // 32 or max(1, running[block])):
                met = [warp for warp, _, waits in arrivals[:needed] if waits]
                if len(met) == running[block]:
                    whole_blocks.append(32 * met[0])
                else:
                    monitor.barrier_complete(number, met, [warp for warp, _, waits in arrivals[:needed] if not waits])
                del arrivals[:needed]
                free[met], votes[met], voters[met] = True, ayes[met].sum(), present[met].sum()
            if not arrivals:
                del self._arrivals[block, number]
        released, self.waiting = split(self.waiting, free.repeat(32))
        if whole_blocks:
            monitor.sync_blocks(np.array(whole_blocks))
        monitor.barrier_leave([each.party for each in released])
        for group in released:
            if cast(Barrier, group.segment.control).vote:
                lanes, warps = self.batch.lanes(group.depth, group.threads), group.threads >> 5
                self._give_result(group.segment, lanes, votes[warps], voters[warps])
                lanes.hand_back()
        return released

    def _count_warps(self, alive: Array, warps_a_block: int, free: Array) -> None:
        numbers, first = self._number.reshape(-1, 32), alive.argmax(axis=1)
        leading = numbers[np.arange(len(alive)), first]
        warps = np.flatnonzero(((numbers == leading[:, None]) | ~alive).all(axis=1) & (leading != _NONE))
        if len(warps):
            self.batch.memory.monitor.barrier_arrive(leading[warps], warps, self._waits[32 * warps + first[warps]])
        for warp in warps.tolist():
            thread = 32 * warp + first[warp]
            arrival = (warp, int(self._awaited[thread]), bool(self._waits[thread]))
            self._arrivals[warp // warps_a_block, int(leading[warp])].append(arrival)
            numbers[warp], free[warp] = _NONE, not self._waits[thread]

    @staticmethod
    def _give_result(segment: Segment, lanes: Lanes, votes: Array, voters: Array) -> None:
        barrier = cast(Barrier, segment.control)
        results = {"popc": votes.astype(np.uint32), "and": votes == voters, "or": votes > 0}
        if barrier.result and barrier.reduction:
            barrier.result(lanes, results[barrier.reduction])
            segment.last.set_flags(lanes, EXACT)


class Clusters:
    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.waiting: list[Group] = []

    def release(self) -> list[Group]:
        if not self.waiting:
            return []
        batch, size = self.batch, self.batch.padded_threads * self.batch.cluster_size
        phases = batch.cluster_phases
        slowest = np.where(batch.alive, phases, phases.max()).reshape(-1, size).min(axis=1).repeat(size)
        released, self.waiting = split(self.waiting, (phases <= slowest) & (phases > 0))
        for group in released:
            batch.memory.monitor.cluster_wait(group.threads, phases[group.threads])
        return released


class Warps:
    def __init__(self, batch: Batch, tracks_inexact: bool) -> None:
        self.batch, self._tracks_inexact = batch, tracks_inexact
        self.waiting: list[Group] = []

    def arrive(self, segment: Segment, lanes: Lanes) -> bool:
        """Run it, unless someone is missing."""
        if not (lanes.are_whole_warps or self._complete(segment, lanes.threads, self._members(segment, lanes)).all()):
            return False
        self._run([(segment, lanes)])
        return True

    def release(self) -> list[Group]:
        meetings: dict[object, list[Group]] = defaultdict(list)
        for group in self.waiting:
            control = group.segment.control
            meetings[control.kind if isinstance(control, Exchange) else (group.segment, group.depth)].append(group)
        self.waiting, released = [], []
        for groups in meetings.values():
            threads = np.concatenate([group.threads for group in groups])
            members = [self._members(each.segment, self.batch.lanes(each.depth, each.threads)) for each in groups]
            free = np.zeros_like(self.batch.alive)
            free[threads] = self._complete(groups[0].segment, threads, np.concatenate(members))
            going, staying = split(groups, free)
            self.waiting += staying
            if going := _joined(going):
                parties = [(each.segment, self.batch.lanes(each.depth, each.threads)) for each in going]
                for each, (segment, lanes) in zip(going, parties, strict=True):
                    lanes.memory.monitor.warp_leave(each.party, self._members(segment, lanes))
                self._run(parties)
                for _, lanes in parties:
                    lanes.hand_back()
                released += going
        return released

    @staticmethod
    def _members(segment: Segment, lanes: Lanes) -> Array:
        return lanes.each(segment.control.members(lanes) if isinstance(segment.control, Exchange) else ALL_LANES)

    def _complete(self, segment: Segment, threads: Array, members: Array) -> Array:
        awaited = members
        if isinstance(segment.control, Exchange):  # which does not wait for threads that have exited
            awaited = members & np.packbits(self.batch.alive, bitorder="little").view(np.uint32)[threads >> 5]
        complete: Array = awaited & ~mask_groups(threads, members)[1] == 0
        return complete

    def _run(self, parties: Sequence[tuple[Segment, Lanes]]) -> None:
        segment, lanes = parties[0]
        if isinstance(segment.control, WholeWarp):
            lanes.memory.statement = segment.last.statement
            segment.control.step(lanes)
            return
        columns = []
        for segment, lanes in parties:
            control = cast(Exchange, segment.control)
            inexact = segment.last.flags_in(lanes) if self._tracks_inexact else EXACT
            inputs = [lanes.each(read(lanes)) for read in control.inputs]
            columns.append([lanes.threads, control.members(lanes), inexact, *inputs])
        if len(parties) == 1:
            outcomes = [self._exchange(segment, *columns[0])]
        else:
            order = np.argsort(np.concatenate([lanes.threads for _, lanes in parties]))
            filled = [[lanes.each(each) for each in row] for (_, lanes), row in zip(parties, columns, strict=True)]
            results = self._exchange(segment, *(np.concatenate(column)[order] for column in zip(*filled, strict=True)))
            shares = np.split(np.argsort(order), np.cumsum([lanes.count for _, lanes in parties])[:-1])
            outcomes = [[each if len(each) == 1 else each[share] for each in results] for share in shares]
        for (segment, lanes), (inexact, *outputs) in zip(parties, outcomes, strict=True):
            for write, values in zip(cast(Exchange, segment.control).outputs, outputs, strict=True):
                write(lanes, values)
            if self._tracks_inexact:
                segment.last.set_flags(lanes, inexact)

    def _exchange(self, segment: Segment, threads: Array, members: Array, *inputs: Array) -> Sequence[Array]:
        control, statement = cast(Exchange, segment.control), segment.last.statement
        monitor, results = self.batch.memory.monitor, control.compute(threads, members, *inputs)
        is_full = bool((members == ALL_LANES).all())
        if not is_full and (left_out := members >> (threads & 31) & 1 == 0).any():
            row = int(left_out.argmax())
            monitor.outside_mask(statement, int(threads[row]), int(members[row % len(members)]))
        if control.kind == "bar.warp":
            monitor.sync_warp(threads, members)
        if not control.shuffles:
            return results
        inexact, values, inside, sources = results
        if not (is_full and len(threads) == 32 * (1 + np.count_nonzero(np.diff(threads >> 5)))):
            present = np.zeros_like(self.batch.alive)
            present[threads] = True
            undefined = ~present[sources] | (members >> (sources & 31) & 1 == 0)
            values = monitor.shuffle(statement, threads, sources, undefined, values)
        return inexact, values, inside


def _joined(groups: Sequence[Group]) -> list[Group]:
    places: dict[tuple[Segment, int], list[Array]] = defaultdict(list)
    for group in groups:
        places[group.segment, group.depth].append(group.threads)
    return [Group(*place, np.sort(np.concatenate(parts))) for place, parts in places.items()]
