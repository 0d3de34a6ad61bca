"""Decoded instructions, in basic blocks: the order in which to run those, and which registers are alive where."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.machine.controls import Control, Jump, Leave, Poll
from bitwatch.probes.replay.machine.decoder import Builder, Decoder, Linker
from bitwatch.probes.replay.machine.faults import Stop
from bitwatch.probes.replay.machine.inexact import EXACT, either
from bitwatch.probes.replay.machine.lanes import Lanes, Reader, Step
from bitwatch.probes.replay.ptx.syntax import Function, Malformed, Statement, bad_ptx
from bitwatch.probes.replay.ptx.types import PRED, Unsupported

_DEEPEST_LOOP = 48


@dataclass(eq=False)
class Instruction:
    statement: Statement
    action: Step | Control
    guard: Reader | None
    guard_slots: list[int]
    reads: list[int]
    writes: list[int | None]
    may_be_inexact: bool = False
    polls: Poll = Poll.NOBODY
    refusal: str | None = None
    """Why it cannot run."""
    counted: bool = True
    """False for one that is not the kernel's own."""
    dead: tuple[int, ...] = ()
    """The slots that nothing reads after it."""

    @property
    def ends_block(self) -> bool:
        return isinstance(self.action, Jump | Leave)

    def flags_in(self, lanes: Lanes) -> Array:
        inexact = EXACT
        for slot in self.reads:
            if (more := lanes[~slot]) is not EXACT:
                inexact = either(inexact, more)
        return inexact

    def set_flags(self, lanes: Lanes, inexact: Array) -> None:
        for row, slot in enumerate(self.writes):
            if slot is not None:
                lanes[~slot] = inexact if inexact.ndim == 1 else inexact[row]

    def tracked(self, step: Step) -> Step:
        def run(lanes: Lanes) -> None:
            lanes.inexact = self.flags_in(lanes)
            step(lanes)
            self.set_flags(lanes, lanes.inexact)

        return run

    def guarded(self, step: Step) -> Step:
        if (guard := self.guard) is None:
            return step

        def run(lanes: Lanes) -> None:
            chosen = guard(lanes)
            if (count := np.count_nonzero(chosen)) == len(chosen):
                step(lanes)
            elif count:
                part = lanes.part(np.flatnonzero(chosen))
                try:
                    step(part)
                except Unsupported as reason:
                    raise unsupported(part, self.statement, reason) from None
                part.hand_back()

        return run


def decode(linker: Linker, function: Function, statement: Statement, builder: Builder | None) -> Instruction:
    """What is not supported stops the launch only if a thread gets to it."""
    guards, decoder = Decoder(linker, function, statement), Decoder(linker, function, statement)
    guard = None
    try:
        guard = guards.reader(statement.guard, PRED) if statement.guard else None
        if builder is None:
            raise Unsupported("the simulator does not have this instruction")
        action = builder(decoder)
        decoder.modifiers.finish()
    except Malformed as problem:
        raise bad_ptx(linker.layout.module.path, statement.line, problem) from None
    except Unsupported as reason:
        return Instruction(
            statement, _refusal(statement, str(reason)), guard, guards.reads, [], [], refusal=str(reason)
        )
    return Instruction(
        statement, action, guard, guards.reads, decoder.reads, decoder.writes, decoder.may_be_inexact, decoder.polls
    )


def unsupported(lanes: Lanes, statement: Statement, reason: object) -> Stop:
    site = lanes.batch.site(statement, lanes.threads[0])
    return Stop("unsupported", f"{site.place}: {statement.instruction} cannot be simulated: {reason}.", site)


def _refusal(statement: Statement, reason: str) -> Step:
    def refuse(lanes: Lanes) -> None:
        raise unsupported(lanes, statement, reason)

    return refuse


@dataclass(eq=False)
class Block:
    instructions: list[Instruction]
    targets: list["Block"] = field(default_factory=list)
    following: "Block | None" = None
    loop: list["Block"] = field(default_factory=list)
    """For the empty block that ends a loop, the loop's blocks."""
    alive_after: int = 0
    """A bit for each slot."""

    @property
    def successors(self) -> list["Block"]:
        return [*self.targets, self.following] if self.following else self.targets


def basic_blocks(instructions: Sequence[Instruction]) -> list[Block]:
    """The last instruction must leave. Blocks come in an order in which parted threads meet again.

    The scheduler always runs the threads that are furthest behind. So a join comes after all that lead to it, what
    follows a loop comes after the whole loop, and every way back to a loop's head goes through one block at its end.
    """
    starts = {0, len(instructions)}
    for index, each in enumerate(instructions):
        if each.ends_block:
            starts.update([index + 1, *(each.action.targets if isinstance(each.action, Jump) else ())])
    ranges = list(itertools.pairwise(sorted(starts)))
    blocks = {start: Block(list(instructions[start:end])) for start, end in ranges}
    for start, end in ranges:
        last = instructions[end - 1]
        if isinstance(last.action, Jump):
            blocks[start].targets = [blocks[target] for target in last.action.targets]
        if last.guard or not last.ends_block:
            blocks[start].following = blocks[end]
    return _ordered(blocks[0], set(blocks.values()), 0)


def _ordered(head: Block, inside: set[Block], depth: int) -> list[Block]:
    order: list[Block] = []
    for component in _components(head, inside):
        first = component[0]
        if depth > _DEEPEST_LOOP or (len(component) == 1 and first not in first.successors):
            order += component
            continue
        end = Block([], following=first, loop=component)
        for block in component:
            block.targets = [end if target is first else target for target in block.targets]
            block.following = end if block.following is first else block.following
        order += [*_ordered(first, set(component), depth + 1), end]
    return order


def _components(head: Block, inside: set[Block]) -> Iterator[list[Block]]:
    """The strongly connected ones, in topological order, each starting with the block by which it was entered."""
    finished, sources = [], dict[Block, list[Block]]({head: []})
    path = [(head, iter(head.successors))]
    while path:
        block, remaining = path[-1]
        if (successor := next(remaining, None)) is None:
            finished.append(path.pop()[0])
        elif successor in inside:
            if successor not in sources:
                path.append((successor, iter(successor.successors)))
            sources.setdefault(successor, []).append(block)
    for root in reversed(finished):
        if root in sources:
            component, waiting = [root], sources.pop(root)
            while waiting:
                if (block := waiting.pop()) in sources:
                    component.append(block)
                    waiting += sources.pop(block)
            yield component


def find_alive(blocks: Sequence[Block], kept: int) -> None:
    """Set `alive_after` and each instruction's `dead`. The slots in `kept` are alive everywhere."""
    effects = {block: _effect(block) for block in blocks}
    before = dict.fromkeys(blocks, 0)
    changed = True
    while changed:
        changed = False
        for block in reversed(blocks):
            block.alive_after = kept
            for successor in block.successors:
                block.alive_after |= before[successor]
            needs, replaces = effects[block]
            if (alive := needs | block.alive_after & ~replaces) != before[block]:
                before[block], changed = alive, True
    for block in blocks:
        alive = block.alive_after
        for each in reversed(block.instructions):
            named = {*each.reads, *each.guard_slots, *each.writes}
            each.dead = tuple(slot for slot in named if slot is not None and not alive >> slot & 1)
            alive = alive & ~_replaced(each) | _bits(each.reads + each.guard_slots) | kept


def _effect(block: Block) -> tuple[int, int]:
    needs = replaces = 0
    for each in reversed(block.instructions):
        replaced = _replaced(each)
        needs, replaces = needs & ~replaced | _bits(each.reads + each.guard_slots), replaces | replaced
    return needs, replaces


def _replaced(instruction: Instruction) -> int:
    return 0 if instruction.guard else _bits(instruction.writes)


def _bits(slots: Sequence[int | None]) -> int:
    return sum(1 << slot for slot in set(slots) if slot is not None)
