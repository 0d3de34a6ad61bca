"""The nodes between two pins: which of them the two files have otherwise, and how they are named to the user."""

import hashlib
import math
import re

import numpy as np
import onnx

from bitwatch.probes.errors import listing
from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.ort.cause.model_graph import ModelGraph, Nodes

MOST_NAMED = 8
_LAST_BITS: dict[int, float] = {
    onnx.TensorProto.FLOAT: 1e-5,
    onnx.TensorProto.FLOAT16: 2**-10,
    onnx.TensorProto.BFLOAT16: 2**-7,
}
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


def has_other_numbers(baseline: ModelGraph, candidate: ModelGraph, place: int) -> bool:
    """Whether both files have a node, and a weight or a setting such as epsilon differs by more than rounding."""
    node = candidate.nodes[place]
    twin = _twin(baseline, node)
    if twin is None or twin.op_type != node.op_type:
        return False
    before, after = _float_attributes(twin), _float_attributes(node)
    if not all(math.isclose(before[name], after[name], rel_tol=1e-5) for name in before.keys() & after.keys()):
        return True
    for old, new in zip(map(baseline.weight, twin.input), map(candidate.weight, node.input), strict=False):
        if old is None or new is None or (old.data_type, old.dims) != (new.data_type, new.dims):
            continue
        if old.data_type != onnx.TensorProto.INT64 and _differ(
            old.data_type, _bytes(baseline, old), _bytes(candidate, new)
        ):
            return True
    return False


def _float_attributes(node: onnx.NodeProto) -> dict[str, float]:
    """With the defaults, which one exporter writes and another leaves out."""
    known = onnx.defs.get_schema(node.op_type).attributes.values() if onnx.defs.has(node.op_type) else ()
    attributes = [*(each.default_value for each in known), *node.attribute]
    return {each.name: each.f for each in attributes if each.type == onnx.AttributeProto.FLOAT}


def _differ(code: int, old: Array, new: Array) -> bool:
    if np.array_equal(old, new):
        return False
    if code not in _LAST_BITS:
        return True
    left, right = (each.view(onnx.helper.tensor_dtype_to_np_dtype(code)).astype(np.float32) for each in (old, new))
    share = _LAST_BITS[code]
    return not np.allclose(left, right, share, share * float(np.median(np.abs(left))), equal_nan=True)


def _twin(baseline: ModelGraph, node: onnx.NodeProto) -> onnx.NodeProto | None:
    place = baseline.producer.get(next(filter(None, node.output), ""))
    return None if place is None else baseline.nodes[place]


def _is_changed(baseline: ModelGraph, candidate: ModelGraph, place: int) -> bool:
    node = candidate.nodes[place]
    twin = _twin(baseline, node)
    return twin is None or _essence(baseline, twin) != _essence(candidate, node)


def _essence(graph: ModelGraph, node: onnx.NodeProto) -> list[object]:
    inputs = [name if (weight := graph.weight(name)) is None else _digest(graph, weight) for name in node.input]
    return [node.op_type, {each.name: each for each in node.attribute}, inputs]


def _digest(graph: ModelGraph, weight: onnx.TensorProto) -> bytes:
    return hashlib.sha256(_bytes(graph, weight).data).digest()


def _bytes(graph: ModelGraph, weight: onnx.TensorProto) -> Array:
    if weight.data_type == onnx.TensorProto.STRING:
        return np.frombuffer(b"\0".join(weight.string_data), np.uint8)
    if weight.data_location != onnx.TensorProto.EXTERNAL:
        return np.frombuffer(onnx.numpy_helper.to_array(weight).tobytes(), np.uint8)
    place = {entry.key: entry.value for entry in weight.external_data}
    data = np.memmap(graph.folder / place["location"], np.uint8, "r")[int(place.get("offset", 0)) :]
    return np.asarray(data[: int(place.get("length", 0)) or None])
