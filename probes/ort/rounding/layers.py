"""Naming the nodes between two pins to the user."""

import hashlib
import re

import numpy as np
import onnx

from bitwatch.probes.errors import listing
from bitwatch.probes.ort.cause.model_graph import ModelGraph, Nodes

MOST_NAMED = 8
_NOTABLE = re.compile("MatMul|Gemm|Conv|Attention|Norm|Softmax|Pool|LSTM|GRU")


def layer_in_words(baseline: ModelGraph, candidate: ModelGraph, nodes: Nodes, own_nodes: Nodes) -> str:
    """The candidate's nodes that the baseline's file has otherwise, or else those that do the work, and the last."""
    places = sorted(changed_nodes(baseline, candidate, nodes))
    if not 0 < len(places) <= MOST_NAMED:
        notable = [place for place in own_nodes if _NOTABLE.search(candidate.nodes[place].op_type)]
        places = sorted({*(notable or own_nodes - candidate.from_shapes), max(nodes)})
    names = [f"{candidate.name(place)} ({candidate.nodes[place].op_type})" for place in places]
    return listing(names) if len(names) <= MOST_NAMED else f"the nodes from {names[0]} to {names[-1]}"


def changed_nodes(baseline: ModelGraph, candidate: ModelGraph, nodes: Nodes) -> Nodes:
    """In op, attributes or weights. A node that only prepares a weight is given as those that use it."""
    if baseline is candidate:
        return frozenset()
    changed = frozenset(place for place in nodes if _is_changed(baseline, candidate, place))
    while prepared := changed & candidate.constant:
        users = (candidate.consumers[name] & nodes for name in candidate.writes(prepared))
        changed = (changed - prepared).union(*users)
    return changed


def _is_changed(baseline: ModelGraph, candidate: ModelGraph, place: int) -> bool:
    node = candidate.nodes[place]
    if (twin := baseline.producer.get(next(filter(None, node.output), ""))) is None:
        return True
    return _essence(baseline, baseline.nodes[twin]) != _essence(candidate, node)


def _essence(graph: ModelGraph, node: onnx.NodeProto) -> list[object]:
    inputs = [name if (weight := graph.weight(name)) is None else _digest(graph, weight) for name in node.input]
    return [node.op_type, {each.name: each for each in node.attribute}, inputs]


def _digest(graph: ModelGraph, weight: onnx.TensorProto) -> bytes:
    if weight.data_location != onnx.TensorProto.EXTERNAL:
        return hashlib.sha256(onnx.numpy_helper.to_array(weight).tobytes()).digest()
    place = {entry.key: entry.value for entry in weight.external_data}
    data = np.memmap(graph.folder / place["location"], np.uint8, "r")[int(place.get("offset", 0)) :]
    return hashlib.sha256(data[: int(place.get("length", 0)) or None].data).digest()
