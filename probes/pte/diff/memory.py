"""Where a method's tensors lie in planned memory, and for how long."""

import math
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass

from bitwatch.probes.pte.diff.changes import Change, Kind
from bitwatch.probes.pte.diff.dataflow import Dataflow, Operand
from bitwatch.probes.pte.diff.op_names import bare_name
from bitwatch.probes.pte.diff.operand_changes import TensorPair, placed_differently
from bitwatch.probes.pte.reader.program import Op, Partition, Value, byte_count


@dataclass
class Lifetime:
    tensor: Value
    first_user: Op | None
    first: float
    last: float

    @property
    def size(self) -> int:
        return byte_count(self.tensor.traits["dtype"], self.tensor.traits["shape"]) or 0

    def shares_memory(self, other: "Lifetime") -> bool:
        """A place is an arena and an offset, or one of Vulkan's shared objects."""
        ours, theirs = self.tensor.place, other.tensor.place
        if not (ours and theirs and self.size and other.size) or ours[0] != theirs[0]:
            return False
        return len(ours) == 1 or (ours[1] < theirs[1] + other.size and theirs[1] < ours[1] + self.size)


def memory_changes(old: Dataflow, new: Dataflow, tensors: Sequence[TensorPair], named: Set[Kind]) -> Iterator[Change]:
    """Tensors move about with other ops, sizes or lifetimes. No other change accounts for that."""
    methods, name = (old.method, new.method), new.method.name
    scratch = [[each for partition in method.partitions for each in partition.scratch] for method in methods]
    count = placed_differently(tensors)
    if old.method.arenas != new.method.arenas:
        before, now = (" + ".join(f"{size:,}" for size in method.arenas) or "0" for method in methods)
        yield Change("memory", name, f"planned memory changed: {before} -> {now} bytes.")
    elif count or scratch[0] != scratch[1]:
        if named & {"op", "delegation"} or (named and _demands(old) != _demands(new)):
            return
        what = f"{count:,} tensors lie elsewhere in it" if count else "a delegate's scratch buffers differ"
        places = repr([pair.new.root.place for pair in tensors] + [*scratch[1]])
        yield Change("memory", name, f"planned memory has the same size, but {what}.", places)


def overwritten(flow: Dataflow) -> Iterator[tuple[Lifetime, Lifetime]]:
    """Each tensor that lies where an earlier one is still needed, and that earlier one."""
    for lifetimes in _plans(flow):
        live: list[Lifetime] = []
        for each in sorted(lifetimes, key=lambda each: each.first):
            live = [other for other in live if other.last >= each.first]
            yield from ((each, other) for other in live if each.shares_memory(other))
            live.append(each)


def _demands(flow: Dataflow) -> object:
    """What the exporter's memory planner was given."""
    return [
        sorted((each.first, each.last, each.size, each.tensor.traits.get("storage", "")) for each in lifetimes)
        for lifetimes in _plans(flow)
    ], [size for partition in flow.method.partitions for size, *_ in partition.scratch]


def _plans(flow: Dataflow) -> list[list[Lifetime]]:
    """The method's own, and that of each delegate call whose plan is in the file."""
    planned = [each for each in flow.method.partitions if any(value.place for value in each.values)]
    return [_lifetimes(_uses_in_method(flow)), *(_lifetimes(_uses_in_delegate(each)) for each in planned)]


Use = tuple[Value, Op | None, float]


def _uses_in_method(flow: Dataflow) -> list[Use]:
    def read(operands: Iterable[Operand]) -> list[Value]:
        return [flow.written_at(each.source) for each in operands if each.source]  # a view keeps its base alive

    state = flow.state()
    uses: list[Use] = [(value, None, -1) for value in (*flow.method.inputs, *state)]
    for op, operands in flow.operands.items():
        uses += [(value.root, op, op.instruction) for value in (*read(operands.values()), *op.outputs)]
    uses += [(value.root, None, math.inf) for value in (*read(flow.results.values()), *state)]
    views = {value for op in flow.operands if bare_name(op.name) == "et_view" for value in op.outputs}
    # Only the method's own tensors have a dynamism.
    return [use for use in uses if "dynamism" in use[0].traits and use[0] not in views]


def _uses_in_delegate(partition: Partition) -> list[Use]:
    uses = [(value, op, at) for at, op in enumerate(partition.ops) for value in op.values()]
    return [use for use in uses if use[0].kind == "tensor"]


def _lifetimes(uses: Iterable[Use]) -> list[Lifetime]:
    found: dict[Value, Lifetime] = {}
    for tensor, op, time in uses:
        found.setdefault(tensor, Lifetime(tensor, op, time, time)).last = time
    return list(found.values())
