"""Ops that were added, removed, replaced, reordered, or moved on or off a delegate."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from bitwatch.probes.errors import listing, one_line
from bitwatch.probes.pte.diff.alignment import Pairs
from bitwatch.probes.pte.diff.changes import Change
from bitwatch.probes.pte.diff.dataflow import Dataflow
from bitwatch.probes.pte.diff.op_names import family, has_fused_activation
from bitwatch.probes.pte.reader.program import PORTABLE, Method, Op


def op_changes(old: Dataflow, new: Dataflow, pairs: Pairs) -> list[Change]:
    name, back = new.method.name, {right: left for left, right in pairs.items()}
    removed = _unpaired_runs(old.method.ops, pairs)
    added = _unpaired_runs(new.method.ops, {op: op for op in back})
    changes = [
        _run_change(removed.get(after, []), added.get(after, []), after, back, old, new)
        for after in sorted({*removed, *added}, key=lambda op: op.index if op else -1)
    ]
    changes += _renamed(name, pairs | _crossed_over(removed, added))
    in_order = [pairs[op] for op in old.method.ops if op in pairs]
    early = [later for earlier, later in itertools.pairwise(in_order) if later.index < earlier.index]
    says_delegation = any("delegation" in (change.kind, *change.also) for change in changes)
    regrouped = not changes and _regrouped(old.method, new.method, {} if early else pairs)
    if regrouped or (not says_delegation and _neighbours_regrouped(old.method, pairs)):
        calls = f"{len(old.method.partitions)} -> {len(new.method.partitions)}"
        changes.append(
            Change("delegation", name, f"the same ops are split differently among delegate calls ({calls}).")
        )
    if early:
        changes.append(Change("order", name, f"ops run in another order: {listing(early, 4)} moved earlier."))
    return changes


def _unpaired_runs(ops: Sequence[Op], partners: Pairs) -> dict[Op | None, list[Op]]:
    """By the candidate's op that they follow."""
    runs: dict[Op | None, list[Op]] = defaultdict(list)
    after = None
    for op in ops:
        if op in partners:
            after = partners[op]
        else:
            runs[after].append(op)
    return runs


def _crossed_over(removed: dict[Op | None, list[Op]], added: dict[Op | None, list[Op]]) -> Pairs:
    """An op that changes backend may pass the transpose at the delegate's edge, and so find no partner in order."""
    waiting: dict[str, list[Op]] = defaultdict(list)
    for op in itertools.chain(*added.values()):
        waiting[family(op)].append(op)
    return {
        op: others.pop(0)
        for op in itertools.chain(*removed.values())
        if (others := waiting[family(op)]) and others[0].backend != op.backend
    }


def _run_change(
    removed: list[Op], added: list[Op], after: Op | None, back: Pairs, old: Dataflow, new: Dataflow
) -> Change:
    name, place = new.method.name, f"after {after}" if after else "at the start"
    operands = [old.operands[op] for op in removed] + [new.operands[op] for op in added]
    content = repr([[each.content for each in of_op.values()] for of_op in operands])
    if removed and added:
        text = f"the baseline's {listing(removed, 6)} {_were(removed)} replaced by {listing(added, 6)}."
    elif added:
        text = f"{listing(added, 6)} {_were(added)} added {place}."
    else:
        text = f"the baseline's {listing(removed, 6)} {_were(removed)} removed {place}."
    delegates = listing(dict.fromkeys(one_line(each.backend, 80) for each in old.method.partitions))
    kernels = [op for op in added if op.backend == PORTABLE]
    if not kernels or not old.method.partitions:
        return Change("op", name, text, content)
    if after and has_fused_activation(back[after]) and [family(op) for op in kernels] == ["clamp"] and not removed:
        text = f"{kernels[0]} fell off the delegate {after.backend}, where it was fused into the op before it."
        return Change("delegation", name, f"{text} It now runs as a portable kernel.", content, also=("op",))
    subject = "It is" if len(added) == 1 else f"Of these, {listing(kernels, 6)} {_were(kernels, 'is', 'are')}"
    return Change("op", name, f"{text} {subject} not delegated to {delegates}.", content, also=("delegation",))


def _were(ops: Sequence[Op], one: str = "was", many: str = "were") -> str:
    return one if len(ops) == 1 else many


def _renamed(name: str, pairs: Pairs) -> Iterator[Change]:
    """Pairs with the same story share a finding, since a delegate that is dropped takes hundreds of ops with it."""
    stories: dict[tuple[str, ...], list[tuple[Op, Op]]] = defaultdict(list)
    for left, right in pairs.items():
        if left.backend != right.backend:
            stories[left.backend, right.backend].append((left, right))
        elif left.name != right.name:
            stories[left.backend, right.backend, left.name, right.name].append((left, right))
    for (before, now, *names), moved in stories.items():
        ops = [right for _, right in moved]
        subject, before, now = listing(ops, 6), one_line(before, 80), one_line(now, 80)
        if names:
            fused = [has_fused_activation(op) for op in moved[0]]
            note = {(True, False): ", with a fused activation", (False, True): ", with no fused activation"}
            text = f"{subject} {_were(ops)} {one_line(names[0], 100)}{note.get((fused[0], fused[1]), '')}."
            yield Change("op", name, text)
        elif now == PORTABLE:
            kernels = _were(ops, "a portable kernel", "portable kernels")
            yield Change("delegation", name, f"{subject} fell off the delegate {before}, to {kernels}.")
        else:
            source = "portable kernels" if before == PORTABLE else before
            were = listing(dict.fromkeys(one_line(left.name, 100) for left, _ in moved), 6)
            yield Change("delegation", name, f"{subject} moved from {source} ({were}) to the delegate {now}.")


def _regrouped(old: Method, new: Method, pairs: Pairs) -> bool:
    links = {(left.instruction, right.instruction) for left, right in pairs.items()}
    one_to_one = len(links) == len({left for left, _ in links}) == len({right for _, right in links})
    counts = [Counter(each.backend for each in method.partitions) for method in (old, new)]
    return not one_to_one or counts[0] != counts[1]


def _neighbours_regrouped(old: Method, pairs: Pairs) -> bool:
    """An op that comes or goes accounts only for a delegate call that is split or joined at its own place."""
    return any(
        (first.instruction == second.instruction) != (pairs[first].instruction == pairs[second].instruction)
        for first, second in itertools.pairwise(old.ops)
        if first in pairs and second in pairs and pairs[second].index == pairs[first].index + 1
    )
