"""The inside of an If, a Loop, a Scan or a function, as a model that can be cut like any other."""

import copy
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner

from bitwatch.probes.cases.stored import Stored, store
from bitwatch.probes.errors import Failure
from bitwatch.probes.ort.cause.branches import with_branches
from bitwatch.probes.ort.cause.model_graph import ModelGraph, element_type
from bitwatch.probes.ort.cause.runner import Runner
from bitwatch.probes.ort.cause.trials import CONTAINERS, Subject
from bitwatch.probes.ort.session import Variant

MOST_ITERATIONS = 256
Feed = Mapping[str, Stored]


def holders(graph: ModelGraph) -> list[int]:
    """The nodes that hold others."""
    functions = {(each.domain, each.name) for each in graph.model.functions}
    return [
        place
        for place, node in enumerate(graph.nodes)
        if (node.domain, node.op_type) in functions or node.op_type in ("If", "Loop", "Scan")
    ]


def bodies(subject: Subject, baseline: Runner, scratch: Path) -> Iterator[Subject]:
    """A cut with its first such node opened: once, or for each turn of a loop. The baseline computes what it needs."""
    graph = subject.graph
    for place in holders(graph)[:1]:
        node, values = graph.nodes[place], _Values(graph, subject.feed, baseline, scratch)
        if node.op_type == "If":
            if (known := values.of(node.input)) and (
                opened := with_branches(graph, {place: bool(known[node.input[0]].read().any())})
            ) is not graph:
                yield Subject(subject.runner, opened, subject.feed)
        elif node.op_type in ("Loop", "Scan"):
            yield from (Subject(subject.runner, *turn) for turn in _turns(graph, node, values))
        else:
            yield Subject(subject.runner, graph.replaced_by(_without_functions(graph.model)), subject.feed)


def _without_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    inlined, own = onnx.inliner.inline_local_functions(model), {node.name for node in model.graph.node}
    for node in inlined.graph.node:
        # The inliner numbers each call's names. Only a name that is then there twice needs that.
        if node.name not in own and (name := re.sub(r"(__\d+)+$", "", node.name)) not in own:
            node.name = name
            own.add(name)
    return inlined


class _Values:
    def __init__(self, graph: ModelGraph, feed: Feed, runner: Runner, scratch: Path) -> None:
        self._graph, self.feed, self._runner, self.scratch = graph, feed, runner, scratch

    def of(self, names: Sequence[str]) -> dict[str, Stored] | None:
        wanted = [name for name in dict.fromkeys(names) if name]
        model = _up_to(self._graph, wanted, [], wanted)
        found = self.run(self._graph.replaced_by(model), self.feed, len(wanted)) if wanted else []
        return None if found is None else dict(zip(wanted, found, strict=True))

    def run(self, graph: ModelGraph, feed: Feed, count: int) -> list[Stored] | None:
        """None unless all its outputs are tensors."""
        [outcome] = self._runner.run(Variant(graph.path), [feed], self.scratch)
        if isinstance(outcome, Failure) or any(_result(at) not in outcome for at in range(count)):
            return None
        return [outcome.files[_result(at)] for at in range(count)]


def _up_to(
    graph: ModelGraph, needed: Sequence[str], nodes: Sequence[onnx.NodeProto], results: Sequence[str]
) -> onnx.ModelProto:
    """The graph as far as it computes the `needed` tensors, and then `nodes`. Its outputs are named by position."""
    model = copy.deepcopy(graph.model)
    for field in ("node", "output", "value_info"):
        model.graph.ClearField(field)
    model.graph.node.extend([*graph.literals.values(), *(graph.nodes[at] for at in sorted(graph.upstream(needed)))])
    model.graph.node.extend(nodes)
    for at, name in enumerate(results):
        model.graph.node.append(onnx.helper.make_node("Identity", [name], [_result(at)]))
        model.graph.output.add(name=_result(at))
    return model


def _result(position: int) -> str:
    return f"result {position}"


def _turns(graph: ModelGraph, node: onnx.NodeProto, values: _Values) -> Iterator[tuple[ModelGraph, Feed]]:
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    body, known = attributes["body"], values.of(node.input)
    if known is None or any(each.dtype in CONTAINERS for each in known.values()):
        return
    given = [known.get(name) for name in node.input]
    turn = _loop_inputs if node.op_type == "Loop" else _scan_inputs
    outer = [name for name in graph.reads[graph.nodes.index(node)] if name in graph.producer]
    results: list[Stored] | None = None
    for number in range(MOST_ITERATIONS):
        inputs = turn(number, given, results, attributes, values.scratch)
        if inputs is None or len(inputs) != len(body.input):
            return
        model = _up_to(graph, outer, body.node, [value.name for value in body.output])
        model.graph.initializer.extend(body.initializer)
        fed = dict(zip((value.name for value in body.input), inputs, strict=True))
        for name, each in fed.items():
            model.graph.input.append(onnx.helper.make_tensor_value_info(name, element_type(each.dtype), each.shape))
        opened, feed = graph.replaced_by(model), {**values.feed, **fed}
        yield opened, feed
        if (results := values.run(opened, feed, len(body.output))) is None:
            return


def _loop_inputs(
    number: int, given: Sequence[Stored | None], last: Sequence[Stored] | None, _: object, scratch: Path
) -> list[Stored] | None:
    trips, condition, *carried = itertools.chain(given, [None] * (2 - len(given)))
    goes_on = last[0] if last and condition else condition or store(np.array(True), scratch)
    if (trips and number >= trips.read().item()) or not goes_on.read().all():
        return None
    state = last[1 : 1 + len(carried)] if last else filter(None, carried)
    return [store(np.array(number, np.int64), scratch), goes_on, *state]


def _scan_inputs(
    number: int,
    given: Sequence[Stored | None],
    last: Sequence[Stored] | None,
    attributes: Mapping[str, object],
    scratch: Path,
) -> list[Stored] | None:
    count, inputs = int(str(attributes["num_scan_inputs"])), list(filter(None, given))
    states, scanned = inputs[:-count], inputs[-count:]
    axes, reversals = (
        each if isinstance(each := attributes.get(name), list) else [0] * count
        for name in ("scan_input_axes", "scan_input_directions")
    )
    if number >= scanned[0].shape[axes[0]]:
        return None
    slices = (
        np.take(each.read(), -1 - number if is_reversed else number, axis)
        for each, axis, is_reversed in zip(scanned, axes, reversals, strict=True)
    )
    return [*(last[: len(states)] if last else states), *(store(np.asarray(each), scratch) for each in slices)]
