"""Which of a batch's threads run next: always those that are deepest in calls, and then furthest behind."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.executor.barriers import Barriers, Clusters, Group, Warps
from bitwatch.probes.replay.executor.program import REGROUPING_STEPS, Program, Segment
from bitwatch.probes.replay.machine.controls import Barrier, Call, ClusterWait, Jump, Leave, Place, Poll
from bitwatch.probes.replay.machine.faults import Fault, Stop
from bitwatch.probes.replay.machine.flow import Instruction, unsupported
from bitwatch.probes.replay.machine.lanes import Batch, Lanes
from bitwatch.probes.replay.machine.memory import MAX_LOCAL_BYTES
from bitwatch.probes.replay.ptx.syntax import Function
from bitwatch.probes.replay.ptx.types import Unsupported
from bitwatch.probes.runtimes.time_limit import check_time

PATIENCE = 16
"""How many rounds of a loop it takes to tell that it is waiting."""
_STEPS_BETWEEN_CHECKS = 10_000

MAX_CALL_DEPTH = 1024
MAX_RECURSION_BYTES = 256 << 20


@dataclass
class _LeadBlock:
    """A block or cluster that goes ahead alone. If a loop never ends, that reaches the step limit much sooner."""

    block: int
    steps_before: int
    held: list[tuple[int, int, Array]] = field(default_factory=list)
    """The depth, position and threads of the others."""


class Scheduler:
    def __init__(self, program: Program, batch: Batch, max_steps: int) -> None:
        self.program, self.batch, self.max_steps = program, batch, max_steps
        self._barriers, self._warps = Barriers(batch), Warps(batch, program.tracks_inexact)
        self._clusters, self._stack = Clusters(batch), Stack(program, batch)
        self._lead_threads = batch.padded_threads * batch.cluster_size
        self._ready: dict[tuple[int, int], list[Array]] = {(0, 0): [np.flatnonzero(batch.alive)]}
        """By minus the depth, and position."""
        self._yielded: list[Group] = []
        self._kept_waiting: Counter[int] = Counter()
        """By the end of each loop that may be waiting: for how many rounds it has held up other threads."""
        self._steps = self._next_check = 0
        self._lead: _LeadBlock | None = None
        self._next_lead = max(max_steps // 16, 2 * batch.state.proven_steps)
        self._limit = int(min(max_steps, batch.state.step_cap))

    def run(self, patience: float = math.inf) -> bool:
        """Whether the batch is done. It pauses once its loops have polled `patience` times with nothing changing."""
        memory, idle = self.batch.state.memory, 0
        while idle <= patience or self._lead:
            changes = memory.changes
            while self._ready:
                self._run_group(min(self._ready))
            going = [*self._release_warps(), *self._barriers.release(), *self._clusters.release(), *self._yielded]
            if not going and not self._lead:
                self._refuse_deadlock()
                for each in (self.batch.memory.monitor, *self.batch.extras.values()):
                    each.finish()
                self.batch.state.most_steps = max(self.batch.state.most_steps, self._steps)
                return True
            polled = any(group.segment.polls is Poll.GRID for group in self._yielded)
            idle, self._yielded = idle + polled if memory.changes == changes else 0, []
            for group in going:
                self._push(group.depth, group.segment.following, group.threads)
            if self._lead and (not going or idle > PATIENCE):
                self._recall(self._lead, has_ended=not going)
        return False

    def _send_ahead(self, lanes: Lanes, position: int) -> None:
        self._lead = _LeadBlock(lanes.threads[0] // self._lead_threads, self._steps)
        lanes.hand_back()
        ready, self._ready = self._ready, {}
        self._push(lanes.depth, position, lanes.threads)
        for (height, place), parts in ready.items():
            for threads in parts:
                self._push(-height, place, threads)

    def _recall(self, lead: _LeadBlock, has_ended: bool) -> None:
        self._lead, self._next_lead = None, 2 * self._steps
        if has_ended:
            state = self.batch.state
            state.proven_steps = max(state.proven_steps, self._steps)
            self._steps = self._next_check = lead.steps_before
        for each in lead.held:
            self._push(*each)

    def _push(self, depth: int, position: int, threads: Array) -> None:
        if self._lead and not (own := threads // self._lead_threads == self._lead.block).all():
            self._lead.held.append((depth, position, threads[~own]))
            if not len(threads := threads[own]):
                return
        self._ready.setdefault((-depth, position), []).append(threads)

    def _run_group(self, key: tuple[int, int]) -> None:
        parts, (height, position) = self._ready.pop(key), key
        threads = parts[0] if len(parts) == 1 else np.sort(np.concatenate(parts), kind="stable")
        lanes, passes = self.batch.lanes(-height, threads), self.batch.state.passes
        self._steps += REGROUPING_STEPS
        while True:
            segment = self.program.segments[position]
            self._steps += segment.cost
            if self._steps > self._next_check and segment.instructions:
                self._check_limits(segment, lanes)
                if self._steps > self._next_lead and not self._lead and len(self.batch.threads) > self._lead_threads:
                    self._send_ahead(lanes, position)
                    return
            passes[position] += lanes.count
            if waiting := self._barriers.waiting:
                lanes.memory.monitor.barrier_waiting([each.party for each in waiting], position, lanes.threads)
            if self._warps.waiting:
                lanes.memory.monitor.warp_waiting(position, lanes.threads)
            self._run_steps(segment, lanes)
            if (onward := self._go_on(position, segment, lanes)) is None:
                return
            lanes, position = onward
            if self._ready and (height, position) >= min(self._ready):
                lanes.hand_back()
                self._push(lanes.depth, position, lanes.threads)
                return

    def _run_steps(self, segment: Segment, lanes: Lanes) -> None:
        drop, memory = lanes.pop, lanes.memory
        for step, dead, instruction in segment.steps:
            memory.statement = instruction.statement
            try:
                step(lanes)
            except (Fault, Unsupported) as error:
                raise self._stop(error, instruction, lanes) from None
            for slot in dead:
                drop(slot, None)

    def _go_on(self, position: int, segment: Segment, lanes: Lanes) -> tuple[Lanes, int] | None:
        """Where they run next, unless they have all been put somewhere."""
        if segment.control is None:
            if not (segment.polls and self._gives_way(position)):
                return lanes, segment.following
            return self._park(self._yielded, segment, lanes)
        if guard := segment.last.guard:
            chosen = guard(lanes)
            if not (count := np.count_nonzero(chosen)):
                return lanes, segment.following
            if count < len(chosen):
                lanes.hand_back()
                self._push(lanes.depth, segment.following, lanes.threads[~chosen])
                lanes = self.batch.lanes(lanes.depth, lanes.threads[chosen])
        try:
            return self._obey(position, segment, lanes)
        except (Fault, Unsupported) as error:
            raise self._stop(error, segment.last, lanes) from None

    def _gives_way(self, position: int) -> bool:
        """Threads that have left a loop wait a while for the rest, since warps mostly meet again after a loop."""
        rounds = self._kept_waiting
        if rounds[position] <= PATIENCE:
            rounds[position] = rounds[position] + 1 if self._ready else 0
        return not 0 < rounds[position] <= PATIENCE

    def _obey(self, position: int, segment: Segment, lanes: Lanes) -> tuple[Lanes, int] | None:
        control = segment.control
        if isinstance(control, Jump):
            if control.choice:
                return self._branch(control.choice(lanes), segment, lanes)
            return lanes, segment.targets[0]
        if isinstance(control, Leave) and control.whole_thread:
            if self.program.keeps_registers:
                lanes.hand_back()
            self.batch.alive[lanes.threads] = False
            return None
        if isinstance(control, Call | Leave):
            lanes.hand_back()
            move = self._stack.enter if isinstance(control, Call) else self._stack.leave
            for part, to in move(position, lanes):
                part.hand_back()
                self._push(part.depth, to, part.threads)
            return None
        if isinstance(control, ClusterWait):
            return self._park(self._clusters.waiting, segment, lanes)
        meeting = self._barriers if isinstance(control, Barrier) else self._warps
        if not meeting.arrive(segment, lanes):
            return self._park(meeting.waiting, segment, lanes)
        for slot in self.program.dropped_after(segment.last):
            lanes.pop(slot, None)
        return lanes, segment.following

    def _branch(self, choice: Array, segment: Segment, lanes: Lanes) -> tuple[Lanes, int] | None:
        if (wrong := choice >= len(segment.targets)).any():
            problem = f"branches to entry {choice[wrong.argmax()]} of a table of {len(segment.targets)}"
            raise Fault(lanes.threads[wrong.argmax()], "out_of_bounds", problem)
        lanes.hand_back()
        for index in np.unique(choice).tolist():
            self._push(lanes.depth, segment.targets[index], lanes.threads[lanes.each(choice) == index])
        return None

    @staticmethod
    def _park(groups: list[Group], segment: Segment, lanes: Lanes) -> tuple[Lanes, int] | None:
        lanes.hand_back()
        groups.append(Group(segment, lanes.depth, lanes.threads))
        return None

    def _release_warps(self) -> list[Group]:
        try:
            return self._warps.release() if (waiting := self._warps.waiting) else []
        except (Fault, Unsupported) as error:
            group = next((each for each in waiting if getattr(error, "thread", -1) in each.threads), waiting[0])
            raise self._stop(error, group.segment.last, self.batch.lanes(group.depth, group.threads)) from None

    def _stop(self, error: Fault | Unsupported, instruction: Instruction, lanes: Lanes) -> Stop:
        if isinstance(error, Unsupported):
            return unsupported(lanes, instruction.statement, error)
        statement = instruction.statement
        return self.batch.site(statement, error.thread).stop(error.kind, f"{statement.instruction} {error}.")

    def _check_limits(self, segment: Segment, lanes: Lanes) -> None:
        check_time()
        self._next_check = min(self._steps + _STEPS_BETWEEN_CHECKS, self._limit)
        if self._steps > self._limit:
            remedy = "If the loop does end, raise --max-steps (max_steps in a suite)."
            site = self.batch.site(segment.last.statement, lanes.threads[0])
            raise site.stop("step_limit", f"still running at the step limit of {self.max_steps:,}. {remedy}")

    def _refuse_deadlock(self) -> None:
        if not (stuck := [*self._warps.waiting, *self._barriers.waiting, *self._clusters.waiting]):
            return
        first = min(stuck, key=lambda group: group.threads[0])
        statement, padded = first.segment.last.statement, self.batch.padded_threads
        block, site = first.threads[0] // padded, self.batch.site(statement, first.threads[0])
        lines = {group.segment.last.statement.line for group in stuck if block in group.threads // padded}
        others = ", ".join(map(str, sorted(lines - {statement.line})))
        unit = "warp" if first in self._warps.waiting else "cluster" if first in self._clusters.waiting else "block"
        where = f"others of its block wait at line {others}" if others else f"its {unit} never sends enough threads"
        raise site.stop("deadlock", f"deadlock, as {statement.instruction} waits for ever: {where}.")


class Stack:
    """Entering and leaving device functions. Both methods yield the threads that go on together, and where."""

    def __init__(self, program: Program, batch: Batch) -> None:
        self.program, self.batch = program, batch

    def enter(self, position: int, lanes: Lanes) -> Iterator[tuple[Lanes, int]]:
        call, depth = cast(Call, self.program.segments[position].control), lanes.depth + 1
        if depth > MAX_CALL_DEPTH or self.program.layout.frame_end(depth) > MAX_LOCAL_BYTES:
            limits = f"{MAX_CALL_DEPTH:,} calls or {MAX_LOCAL_BYTES >> 10} KiB"
            raise Fault(lanes.threads[0], "stack_overflow", f"overflows its stack, whose limit is {limits}")
        recurses = depth >= len(self.program.signatures)
        if recurses and self.program.layout.frame_end(depth) * len(self.batch.threads) > MAX_RECURSION_BYTES:
            raise Unsupported(f"the stacks of its recursion are over the limit of {MAX_RECURSION_BYTES >> 20} MiB")
        if depth not in self.batch.callers:
            self.batch.callers[depth] = np.zeros(len(self.batch.threads), np.int32)
        self.batch.callers[depth][lanes.threads] = position
        for function, caller in self._callees(call, lanes):
            signature, callee = self.program.signatures[function], self.batch.lanes(depth, caller.threads)
            for actual, formal in ((call.arguments, signature.parameters), (call.results, signature.results)):
                if [place.size for place in actual] != [place.size for place in formal]:
                    raise Unsupported(f"its arguments or results are not those of {function.name}")
            layout = self.program.layout
            self.batch.memory.forget_frame(callee.threads, layout.frame_start(depth), layout.frame_end(depth))
            _pass(call.arguments, caller, signature.parameters, callee)
            yield callee, signature.start

    def _callees(self, call: Call, lanes: Lanes) -> Iterator[tuple[Function, Lanes]]:
        if isinstance(call.callee, Function):
            yield call.callee, lanes
            return
        addresses = lanes.each(call.callee(lanes))
        for address in np.unique(addresses).tolist():
            function = self.program.layout.function_addresses.get(address)
            if function not in self.program.signatures or function is None or function.is_entry:
                raise Unsupported(f"it calls {address:#x}, which is no device function that this PTX defines")
            yield function, lanes.part(np.flatnonzero(addresses == address))

    def leave(self, position: int, lanes: Lanes) -> Iterator[tuple[Lanes, int]]:
        function, sites = self.program.segments[position].function, self.batch.callers[lanes.depth][lanes.threads]
        for site in np.unique(sites).tolist():
            segment, callee = self.program.segments[site], lanes.part(np.flatnonzero(sites == site))
            caller = self.batch.lanes(lanes.depth - 1, callee.threads)
            _pass(self.program.signatures[function].results, callee, cast(Call, segment.control).results, caller)
            yield caller, segment.following


def _pass(sources: Sequence[Place], giver: Lanes, targets: Sequence[Place], taker: Lanes) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.put(taker, *source.get(giver))
