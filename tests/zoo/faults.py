"""Faults to plant in a model. Each edits one layer, keeps every tensor's name, and returns the layer.

A layer is given as the start of its nodes' names, such as `/encoder/layer.3/`.
"""

import re
import shutil
from pathlib import Path

import numpy as np
import onnx
from onnx.numpy_helper import from_array, to_array

LAYER = re.compile(r".*?/((layers?|block|stages)\.\d+|embeddings)/")
PRODUCTS = ("MatMul", "Conv", "MatMulInteger", "ConvInteger", "MatMulNBits")
EPSILON = 1e-3
WINDOW = 16


class Graph:
    """A model's nodes and weights, with those of its subgraphs."""

    def __init__(self, model):
        self.model, self.nodes, self.weights = model, [], {}
        self._collect(model.graph)
        self.producers = {output: node for node in self.nodes for output in node.output}

    def _collect(self, graph):
        self.weights |= {tensor.name: tensor for tensor in graph.initializer}
        for node in graph.node:
            self.nodes.append(node)
            if node.op_type == "Constant":
                self.weights[node.output[0]] = node.attribute[0].t
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    self._collect(attribute.g)

    def edit(self, name, change):
        tensor = self.weights[name]
        values = to_array(tensor)
        tensor.CopyFrom(from_array(np.asarray(change(values), values.dtype).reshape(values.shape), tensor.name))

    def weight_of(self, node):
        """The name of a product's stored weight, or None if it multiplies two activations."""
        name = node.input[1]
        if name in self.producers and self.producers[name].op_type == "DequantizeLinear":
            name = self.producers[name].input[0]
        return name if name in self.weights else None

    def middle_products(self):
        return in_the_middle([node for node in self.nodes if node.op_type in PRODUCTS and self.weight_of(node)])


def layer_of(node):
    return LAYER.match(node.name)[0]


def in_the_middle(nodes):
    """Those of the middle layer, so that there is a choice of wrong layers to blame."""
    nodes = [node for node in nodes if LAYER.match(node.name)]
    layers = list(dict.fromkeys(map(layer_of, nodes)))
    return [node for node in nodes if layer_of(node) == layers[len(layers) // 2]]


def attribute_of(node, name):
    return next((attribute for attribute in node.attribute if attribute.name == name), None)


def wrong_scale(graph):
    """The layer's last projection is 10% too large."""
    node = graph.middle_products()[-1]
    weight = graph.weight_of(node)
    scale = node.input[2] if node.op_type == "MatMulNBits" else re.sub("_quantized$", "_scale", weight)
    graph.edit(scale, lambda values: values * 1.1)
    return layer_of(node)


def shifted_block_scales(graph):
    """Each block of a `MatMulNBits` has its neighbour's scale."""
    node = graph.middle_products()[-2]
    assert node.op_type == "MatMulNBits"
    graph.edit(node.input[2], lambda scales: np.roll(scales.ravel(), 1))
    return layer_of(node)


def wrong_zero_point(graph):
    """Off by one step. Not in the last projection: there it moves all channels alike, which a LayerNorm undoes."""
    node = graph.middle_products()[-2]
    if node.op_type == "MatMulNBits":
        graph.edit(node.input[3], lambda pairs: pairs ^ 0x11)
    else:
        graph.edit(graph.weight_of(node).removesuffix("_quantized") + "_zero_point", lambda points: points + 1)
    return layer_of(node)


def wrong_epsilon(graph):
    """In the first normalisation. Later ones see a variance so large that no epsilon matters."""
    node = next(node for node in graph.nodes if attribute_of(node, "epsilon") or node.op_type == "ReduceMean")
    if node.op_type == "ReduceMean":  # RMS normalisation, written out
        node = next(each for each in graph.nodes if node.output[0] in each.input)
        graph.edit(node.input[1], lambda _: EPSILON)
    else:
        attribute_of(node, "epsilon").f = EPSILON
    return layer_of(node)


def slightly_wrong_epsilon(graph):
    """ONNX's default in place of BERT's 1e-12, which moves the values by less than coarse rounding does."""
    node = next(node for node in graph.nodes if attribute_of(node, "epsilon"))
    node.attribute.remove(attribute_of(node, "epsilon"))
    return layer_of(node)


def wrong_gain(graph):
    """In a normalisation that also gives the residual stream, as onnxruntime-genai's do."""
    node = in_the_middle([node for node in graph.nodes if node.op_type.startswith("Skip")])[-1]
    graph.edit(node.input[2], lambda gains: gains * 1.1)
    return layer_of(node)


def ignored_mask(graph):
    """One layer attends to everything. In an encoder, only a padded input shows it."""
    softmax = in_the_middle([node for node in graph.nodes if node.op_type == "Softmax"])[0]
    node = graph.producers[softmax.input[0]]
    while node.op_type != "Add":
        node = graph.producers[node.input[0]]
    node.op_type = "Identity"
    del node.input[1]
    return layer_of(node)


def wrong_window(graph):
    """A sliding window is one token too short, or a layer that should have none has one."""
    [node] = in_the_middle([node for node in graph.nodes if node.op_type == "GroupQueryAttention"])
    window = attribute_of(node, "local_window_size")
    window.i = window.i - 1 if window.i > 0 else WINDOW
    return layer_of(node)


def plant(fault, model, folder="faulty"):
    """Copy a model of the zoo, with the fault in its last file. Returns the copy's `path`, and the layer."""
    source, target = model.folder / model.files[-1], Path(folder, model.files[-1])
    shutil.copytree(model.folder, folder, ignore=shutil.ignore_patterns(f"{source.name}*"))
    graph = Graph(onnx.load(source))
    layer = fault(graph)
    onnx.save(graph.model, target)
    return (target if len(model.files) == 1 else target.parent), layer
