"""Differences that no kind names. They are looked for beside every named change, since a probe may allow that one."""

import itertools
from collections.abc import Collection, Iterator

from bitwatch.probes.errors import one_line
from bitwatch.probes.pte.diff.changes import Kind
from bitwatch.probes.pte.diff.dataflow import Dataflow
from bitwatch.probes.pte.diff.memory import overwritten
from bitwatch.probes.pte.reader.program import Method, byte_count

# These change which values a delegate is given, and in what order.
_REARRANGING = {"op", "delegation", "wiring", "order", "operand_order", "method"}


def unnamed_differences(old: Dataflow, new: Dataflow, named: Collection[Kind]) -> Iterator[str]:
    known = dict(_oddities(old))
    yield from (text for sort, text in dict(_oddities(new)).items() if sort not in known)
    if "delegation" not in named and _idle_calls(old.method) != _idle_calls(new.method):
        yield "it has other instructions in which no op runs."
    if _REARRANGING.isdisjoint(named) and _delegate_edges(old.method) != _delegate_edges(new.method):
        yield "a delegate is called with other arguments, or takes them in another way."


def _oddities(flow: Dataflow) -> Iterator[tuple[object, str]]:
    """What a sound program seldom has, by its sort. Some kernels work in place, so the baseline's sorts are no news."""
    method = flow.method
    for later, earlier in overwritten(flow):
        op = later.first_user
        what = f"{later.tensor} of {op}" if op else f"the input or state {later.tensor}"
        yield ("overlap", op and op.name), f"{what} lies in memory over {earlier.tensor}, which is still needed."
    for value in method.values:
        if value.place and "dynamism" in value.traits:
            arena, offset = value.place
            end = offset + (byte_count(value.traits["dtype"], value.traits["shape"]) or 0)
            if not 0 < arena <= len(method.arenas) or end > method.arenas[arena - 1]:
                yield "outside", f"{value} lies outside the planned memory."
    for partition in method.partitions:
        backend, written = one_line(partition.backend, 80), {value for op in partition.ops for value in op.outputs}
        for value in partition.values:
            use = "output" if value in written else "input"
            if (flag := value.traits.get("external", use)) != use:
                yield (backend, flag, use), f"{backend} takes its {use} {value} for its {flag}."
        if partition.readable and not set(partition.arguments) <= {value.outer for value in partition.values}:
            yield (backend, "argument"), f"{backend} is called with an argument that its graph lacks."


def _idle_calls(method: Method) -> tuple[int, int]:
    steps = itertools.pairwise([-1, *(op.instruction for op in method.ops)])
    return sum(max(0, later - earlier - 1) for earlier, later in steps), sum(not each.ops for each in method.partitions)


def _delegate_edges(method: Method) -> list[object]:
    edges: list[object] = []
    for partition in method.partitions:
        positions = {value: at for at, value in enumerate(partition.arguments)}
        used = [value for op in partition.ops for value in op.values() if value.outer]
        edges.append((len(partition.arguments), [(positions[each.root], each.traits.get("external")) for each in used]))
    return edges
