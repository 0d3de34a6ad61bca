"""Some nodes of a model, as a model of their own."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from bitwatch.probes.cases.stored import Stored
from bitwatch.probes.numerics.formats import FORMATS
from bitwatch.probes.ort.cause.anatomy import Anatomy, Nodes

Shape = Sequence[int | str | None] | None
_TAP = " (tapped)"


@dataclass(frozen=True)
class CutModel:
    proto: onnx.ModelProto
    feed: dict[str, Stored]
    outputs: dict[str, str]
    """For each output of the cut, the tensor of the whole model that it shows."""


def element_type(dtype: str) -> int:
    if dtype == "string":
        return int(onnx.TensorProto.STRING)
    return int(onnx.helper.np_dtype_to_tensor_dtype(FORMATS[dtype].dtype if dtype in FORMATS else np.dtype(dtype)))


def cut_model(
    anatomy: Anatomy,
    nodes: Nodes,
    outputs: Collection[str],
    values: Mapping[str, Stored],
    shapes: Mapping[str, Shape],
    frozen: Collection[str],
    declare_inside: bool = True,
) -> CutModel:
    """`values` has each tensor that comes in from outside, and `shapes` what to declare for it.

    Those in `frozen` become weights, and the others inputs.
    """
    whole = anatomy.model
    proto = onnx.ModelProto(ir_version=whole.ir_version, producer_name="bitwatch", opset_import=whole.opset_import)
    graph, feed = proto.graph, {}
    graph.name = "cut"
    for name in anatomy.needs(nodes):
        if anatomy.is_fixed(name):
            _add_fixed(anatomy, name, graph)
        elif name in frozen:
            graph.initializer.append(onnx.numpy_helper.from_array(values[name].read(), name))
            if whole.ir_version < 4:
                graph.input.append(_typed(name, values[name].dtype, values[name].shape))
            continue
        if name in shapes and not anatomy.is_fixed(name):
            graph.input.append(_typed(name, values[name].dtype, shapes[name]))
        elif name in anatomy.inputs:
            graph.input.append(anatomy.inputs[name])
        if name in values:
            feed[name] = values[name]
    graph.node.extend(anatomy.nodes[place] for place in sorted(nodes))

    shown = {}
    for name in outputs:
        output = name
        # An output stops more fusions than a second reader does, so a tensor that had such a reader gets one again.
        if name not in anatomy.outputs and not nodes.isdisjoint(anatomy.consumers[name]):
            output = name + _TAP
            graph.node.append(onnx.helper.make_node("Identity", [name], [output]))
        declared = anatomy.declared.get(output) if declare_inside else None
        graph.output.append(declared or onnx.ValueInfoProto(name=output))
        shown[output] = name
    inside = [name for name in anatomy.writes(nodes) if name in anatomy.declared and name not in shown]
    graph.value_info.extend(anatomy.declared[name] for name in inside if declare_inside)
    proto.functions.extend(whole.functions)
    return CutModel(proto, feed, shown)


def _add_fixed(anatomy: Anatomy, name: str, graph: onnx.GraphProto) -> None:
    if name in anatomy.weights:
        graph.initializer.append(anatomy.weights[name])
    elif name in anatomy.sparse_weights:
        graph.sparse_initializer.append(anatomy.sparse_weights[name])
    else:
        graph.node.append(anatomy.literals[name])


def _typed(name: str, dtype: str, shape: Shape) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name, element_type(dtype), shape)
