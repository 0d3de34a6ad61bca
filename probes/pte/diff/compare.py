"""Every change between two programs, those that no kind names among them."""

import itertools
import typing
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from bitwatch.probes.errors import listing, one_line
from bitwatch.probes.pte.diff.alignment import Pairs, align, same_histories
from bitwatch.probes.pte.diff.canonical import method_sha256
from bitwatch.probes.pte.diff.changes import Change, Kind
from bitwatch.probes.pte.diff.constant_changes import constant_changes
from bitwatch.probes.pte.diff.dataflow import Dataflow
from bitwatch.probes.pte.diff.memory import memory_changes, overwritten
from bitwatch.probes.pte.diff.op_changes import op_changes
from bitwatch.probes.pte.diff.operand_changes import OperandComparison, TensorPair, tensor_changes
from bitwatch.probes.pte.reader.program import Method, Opaque, Program, byte_count

# These change which values a delegate is given, and in what order.
_REARRANGING = {"op", "delegation", "wiring", "order", "operand_order", "method"}


_SETTING_KINDS: dict[str, Kind] = {"fp16": "precision", "storage": "storage", "layout": "storage"}
_Found = tuple[list[Change], list[TensorPair], Pairs]


def compare_programs(old: Program, new: Program) -> list[Change]:
    changes = [
        Change("method", None, f'The method "{one_line(name, 80)}" was {what}.', method_sha256(method))
        for what, ours, others in (("removed", old, new), ("added", new, old))
        for name, method in ours.methods.items()
        if name not in others.methods
    ]
    if old.version != new.version:
        changes.append(Change("setting", None, f"The schema version changed: {old.version} -> {new.version}."))
    changes += _opaque_changes(None, old.opaque, new.opaque)
    differing = [
        name
        for name, method in old.methods.items()
        if name in new.methods and method_sha256(method) != method_sha256(new.methods[name])
    ]
    tensors: list[TensorPair] = []
    unnamed_graphs = set()
    for name in differing:
        found, pairs = _compare_methods(old.methods[name], new.methods[name])
        changes += found
        tensors += pairs
        if not found and _more_than_contents_differ(old.methods[name], new.methods[name], pairs):
            unnamed_graphs.add(name)
    changes += constant_changes(tensors, {name for name, method in new.methods.items() if method.is_constant})
    # The hash covers everything that was read, so a kind of change that nothing above names still cannot pass.
    if not (old.missing or new.missing):
        explained = {change.method for change in changes} | {pair.method for pair in tensors if _content_differs(pair)}
        explained -= unnamed_graphs
        text = "it differs in how its values are shared among its ops or delegates. Compare `pte ops --json` of both."
        changes += [
            Change("other", name, text, method_sha256(new.methods[name])) for name in differing if name not in explained
        ]
    return sorted(changes, key=lambda change: typing.get_args(Kind).index(change.kind))


def _more_than_contents_differ(old: Method, new: Method, tensors: Sequence[TensorPair]) -> bool:
    """New weights, which a probe may allow, account for no change of the graph."""
    if any(bool(pair.old.held) != bool(pair.new.held) for pair in tensors):
        return False
    return method_sha256(old, with_constants=False) != method_sha256(new, with_constants=False)


def _content_differs(pair: TensorPair) -> bool:
    old, new = pair.old.held, pair.new.held
    return any(old[role].blob.digest != new[role].blob.digest for role in old.keys() & new.keys())


def _compare_methods(old: Method, new: Method) -> tuple[list[Change], list[TensorPair]]:
    name = new.name
    flows = Dataflow(old), Dataflow(new)
    changes, tensors, pairs = _graph_changes(*flows)
    # Words cannot tell all that a new op computes, and accepting one graph must not accept the next.
    graph = method_sha256(new, with_constants=False)
    changes = [each if each.kind == "argument" else replace(each, content=each.content + graph) for each in changes]
    if old.is_constant and new.is_constant:
        if listing(old.outputs) != listing(new.outputs):
            text = f"the constant method's value changed: {listing(old.outputs)} -> {listing(new.outputs)}."
            return [Change("constant_method", name, text, method_sha256(new))], []
        changes = [Change("constant_method", name, change.text, change.content) for change in changes]
    ends = []
    for which, before, now in (("input", old.inputs, new.inputs), ("output", old.outputs, new.outputs)):
        if len(before) != len(now):
            changes.append(Change("method", name, f"the {which}s changed: ({listing(before)}) -> ({listing(now)})."))
        elif which == "input" or not any(change.kind == "operand_order" for change in changes):
            ends += [TensorPair(name, f"{which} {at}", *pair) for at, pair in enumerate(zip(before, now, strict=True))]
    tensors = ends + tensors
    changes += tensor_changes(name, tensors)
    changes += _setting_changes(old, new, pairs, bool(changes))
    changes += _opaque_changes(name, *([each for part in m.partitions for each in part.opaque] for m in (old, new)))
    unused = old.unused_constants, new.unused_constants
    odd = [each for key, each in (unused[0] | unused[1]).items() if (key in unused[0]) != (key in unused[1])]
    if odd and all(each.blob.data is not None for each in odd):
        text = f"constants that no known op uses differ: {listing(odd, 4)}."
        changes.append(Change("constant", name, text, repr(sorted(unused[1]))))
    named = {kind for change in changes for kind in (change.kind, *change.also)}
    changes += memory_changes(*flows, tensors, named)
    if graph != method_sha256(old, with_constants=False):
        changes += [Change("other", name, text, graph) for text in unnamed_differences(*flows, named)]
    return changes, tensors


def _graph_changes(old: Dataflow, new: Dataflow) -> _Found:
    """Ops that merely changed places look rewired to an alignment in order, so then one by dataflow is tried too."""

    def with_pairs(pairs: Pairs) -> _Found:
        operands = OperandComparison(old, new, pairs)
        return op_changes(old, new, pairs) + operands.changes, operands.tensors, pairs

    def cost(found: _Found) -> tuple[int, int]:
        rewired = sum(change.kind in ("wiring", "operand_order") for change in found[0])
        return rewired, len(found[0]) + sum(map(_content_differs, found[1]))

    in_order = with_pairs(pairs := align(old, new))
    if not cost(in_order)[0] and len(pairs) == min(len(old.method.ops), len(new.method.ops)):
        return in_order
    by_history = with_pairs(align(old, new, same_histories(old, new)))
    return min(in_order, by_history, key=cost)


def _setting_changes(old: Method, new: Method, pairs: Pairs, explained: bool) -> Iterator[Change]:
    counts_differ = (len(old.inputs), len(old.outputs)) != (len(new.inputs), len(new.outputs))
    for key, before in old.settings.items():
        now = new.settings[key]
        if before != now and not key.startswith("nesting"):
            yield Change("setting", new.name, f"the {key} changed: {before} -> {now}.", repr(now))
        elif before != now and not counts_differ:
            yield Change("method", new.name, f"the {key} changed.", repr(now))
    options = {op: each.settings for each in (*old.partitions, *new.partitions) for op in each.ops}
    for backend in dict.fromkeys(each.backend for each in new.partitions):
        stayed = [
            (options[left], options[right]) for left, right in pairs.items() if left.backend == right.backend == backend
        ]
        sides = [[each.settings for each in m.partitions if each.backend == backend] for m in (old, new)]
        for key in dict.fromkeys(key for side in sides for settings in side for key in settings) if sides[0] else ():
            values = [[settings.get(key, "unset") for settings in side] for side in sides]
            for_an_op = any(left.get(key) != right.get(key) for left, right in stayed)
            if for_an_op or set(values[0]) != set(values[1]) or (values[0] != values[1] and not explained):
                kind: Kind = next((kind for word, kind in _SETTING_KINDS.items() if word in key), "setting")
                before, now = (listing(one_line(value, 80) for value in dict.fromkeys(side)) for side in values)
                text = f"{one_line(backend, 80)}'s option {one_line(key, 80)} changed: {before} -> {now}."
                yield Change(kind, new.name, text, repr(values[1]))


def _opaque_changes(method: str | None, old: Sequence[Opaque], new: Sequence[Opaque]) -> Iterator[Change]:
    for what in dict.fromkeys(each.what for each in (*old, *new)):
        before, now = ([each.digest for each in side if each.what == what] for side in (old, new))
        if before != now:
            how = "only the candidate has" if not before else "only the baseline has" if not now else "another hash for"
            same = (Counter(before) & Counter(now)).total()
            share = f" ({same} of {len(now)} are unchanged)" if before and len(now) > 1 else ""
            text = f"{how} {what}{share}. It is opaque, so bitwatch cannot say what changed inside."
            yield Change("opaque", method, text if method is not None else text[0].upper() + text[1:], repr(now))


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
