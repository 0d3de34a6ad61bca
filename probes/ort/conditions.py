"""What it takes for a case to reach each branch of a model's Ifs, where a few cheap nodes decide that."""

import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from bitwatch.probes.files.onnx_graphs import subgraphs
from bitwatch.probes.numerics.formats import Array

MOST_NODES = 64
MOST_WEIGHT_ELEMENTS = 1 << 18
MOST_BRANCHES = 32
_TOO_SLOW = re.compile(r"^(Max|Average|Lp)Pool|LSTM|GRU|RNN|Scatter|Resize|Random")  # onnx runs these in Python loops


class Condition:
    """The nodes between the model's inputs and one If."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model

    @property
    def thresholds(self) -> list[float]:
        """The lone numbers among its constants, which is where a comparison turns."""
        graph = self._model.graph
        tensors = [
            *graph.initializer,
            *(each.t for node in graph.node for each in node.attribute if each.HasField("t")),
        ]
        arrays = [onnx.numpy_helper.to_array(each) for each in tensors if math.prod(each.dims) == 1]
        numbers = [float(array.item()) for array in arrays if array.dtype.kind in "iuf"]
        return [number for number in dict.fromkeys(numbers) if math.isfinite(number)]

    @property
    def reads_values(self) -> bool:
        """As opposed to shapes alone."""
        inputs = {value.name for value in self._model.graph.input}
        for node in self._model.graph.node:
            if node.op_type not in ("Shape", "Size") and not inputs.isdisjoint(node.input):
                inputs.update(node.output)
        return self._model.graph.output[0].name in inputs

    def value_for(self, tensors: Mapping[str, Array]) -> bool | None:
        try:
            with np.errstate(all="ignore"):
                inputs = {value.name: tensors[value.name] for value in self._model.graph.input}
                return bool(self._evaluator.run(None, inputs)[0].any())
        except Exception:  # the evaluator lacks some ops, and its errors share no base
            return None

    @functools.cached_property
    def _evaluator(self) -> Any:
        from onnx.reference import ReferenceEvaluator  # slow to import, and few models have an If

        return ReferenceEvaluator(self._model)


@dataclass(frozen=True)
class Branch:
    name: str
    """Such as `the then-branch of n04`."""
    conditions: tuple[tuple[Condition, bool], ...]
    """Those of the Ifs around it and then its own, each with the value that leads here."""

    def is_taken_by(self, tensors: Mapping[str, Array]) -> bool:
        return all(condition.value_for(tensors) is value for condition, value in self.conditions)


def find_branches(model: onnx.ModelProto) -> tuple[Branch, ...]:
    return tuple(_branches(model, [model.graph], ()))[:MOST_BRANCHES]


def _branches(
    model: onnx.ModelProto, scopes: Sequence[onnx.GraphProto], path: tuple[tuple[Condition, bool], ...]
) -> Iterator[Branch]:
    for node in scopes[-1].node:
        if node.op_type == "If" and node.input and (condition := _condition(model, scopes, node.input[0])):
            for attribute in node.attribute:
                word = attribute.name.removesuffix("_branch")
                own = (*path, (condition, word == "then"))
                yield Branch(f"the {word}-branch of {node.name or next(iter(node.output), 'an If')}", own)
                yield from _branches(model, [*scopes, attribute.g], own)


def _condition(model: onnx.ModelProto, scopes: Sequence[onnx.GraphProto], name: str) -> Condition | None:
    nodes = [node for scope in scopes for node in scope.node]
    producer = {made: place for place, node in enumerate(nodes) for made in node.output}
    places, reads, waiting = set[int](), {name}, [name]
    while waiting:
        if (place := producer.get(waiting.pop())) is not None and place not in places:
            places.add(place)
            if len(places) > MOST_NODES or any(subgraphs(nodes[place])) or _TOO_SLOW.search(nodes[place].op_type):
                return None
            waiting += filter(None, nodes[place].input)
            reads.update(nodes[place].input)
    weights = {tensor.name: tensor for scope in scopes for tensor in scope.initializer if tensor.name in reads}
    if any(each.external_data or math.prod(each.dims) > MOST_WEIGHT_ELEMENTS for each in weights.values()):
        return None
    graph = onnx.helper.make_graph(
        [nodes[place] for place in sorted(places)],
        "condition",
        [value for value in model.graph.input if value.name in reads and value.name not in weights],
        [onnx.ValueInfoProto(name=name)],
        list(weights.values()),
    )
    return Condition(onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import, graph=graph))
