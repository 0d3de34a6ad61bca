"""What a graph's nodes demand of its inputs, beyond their declared types and shapes."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import onnx

_MAX_CONSTANT_ELEMENTS = 4096

# Ops whose output holds values of their first input.
_CARRIERS = frozenset(
    "Cast Clip Concat Expand Flatten Gather Identity Pad Reshape Slice Split Squeeze Tile Transpose Unsqueeze".split()
)
_SELECTORS = frozenset({"Concat", "Max", "Min", "Where"})  # or of any other input
_SAME_SHAPE = frozenset({"Cast", "DequantizeLinear", "DynamicQuantizeLinear", "Identity", "QuantizeLinear"})
# The op type and position of an index, and the position of the table that it indexes.
_LOOKUPS = {
    ("Gather", 1): 0,
    ("GatherElements", 1): 0,
    ("GatherBlockQuantized", 1): 0,
    ("EmbedLayerNormalization", 0): 2,
    ("EmbedLayerNormalization", 1): 4,
    ("QEmbedLayerNormalization", 0): 2,
    ("QEmbedLayerNormalization", 1): 4,
}
_CACHE_POSITIONS = {"GroupQueryAttention": (3, 4), "MultiHeadAttention": (6, 7), "Attention": (4,)}


@dataclass
class Usage:
    index_limit: int | None = None
    """The input indexes a table, and must stay below this."""
    sizes: dict[int, int] = field(default_factory=dict)
    """Sizes that weights fix, by axis. -1 is the last."""
    is_cache: bool = False
    keys: tuple[str | int, ...] = ()
    """Those that the graph looks for in a map."""


def find_usage(
    graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto], initializers: Mapping[str, onnx.TensorProto]
) -> dict[str, Usage]:
    tracer = _Tracer(graph, nodes, initializers)
    return {value.name: tracer.usage(value.name) for value in graph.input}


class _Tracer:
    def __init__(
        self, graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto], initializers: Mapping[str, onnx.TensorProto]
    ) -> None:
        self.constants = dict(initializers)
        self.shapes = {value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in graph.input}
        self.shapes |= {name: list(tensor.dims) for name, tensor in initializers.items()}
        self.readers: dict[str, list[tuple[onnx.NodeProto, int]]] = defaultdict(list)
        for node in nodes:
            for position, name in enumerate(node.input):
                self.readers[name].append((node, position))
            if not node.output:
                continue
            source, made = node.input[0] if node.input else "", node.output[0]
            if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("t"):
                self.constants[made], self.shapes[made] = node.attribute[0].t, list(node.attribute[0].t.dims)
            if node.op_type in _SAME_SHAPE and source in self.shapes:
                self.shapes[made] = self.shapes[source]
            if node.op_type in _CARRIERS - _SELECTORS and source in self.constants:
                self.constants[made] = self.constants[source]

    def usage(self, name: str) -> Usage:
        usage = Usage(index_limit=self._index_limit(name))
        aliases = [name, *(node.output[0] for node, at in self.readers[name] if node.op_type in _SAME_SHAPE and not at)]
        for node, position in (reader for alias in aliases for reader in self.readers[alias]):
            weights = self.shapes.get(node.input[1], []) if len(node.input) > 1 else []
            if position in _CACHE_POSITIONS.get(node.op_type, ()):
                usage.is_cache = True
                usage.sizes[1] = _attribute(node, "kv_num_heads", 0)
                # The projection that follows attention takes all the heads side by side.
                if heads := _attribute(node, "num_heads", 0):
                    usage.sizes[-1] = self.usage(node.output[0]).sizes.get(-1, 0) // heads
            elif position == 0 and node.op_type in ("Conv", "ConvInteger") and len(weights) > 2:
                usage.sizes[1] = weights[1] * _attribute(node, "group", 1)
            elif position == 0 and node.op_type in ("MatMul", "MatMulInteger") and len(weights) > 1:
                usage.sizes[-1] = weights[-2]
            elif position == 0 and node.op_type == "Gemm" and len(weights) == 2 and not _attribute(node, "transA", 0):
                usage.sizes[-1] = weights[1 if _attribute(node, "transB", 0) else 0]
            elif position == 0 and node.op_type == "MatMulNBits":
                usage.sizes[-1] = _attribute(node, "K", 0)
            elif node.op_type == "DictVectorizer":
                texts = [key.decode(errors="replace") for each in node.attribute for key in each.strings]
                usage.keys = (*texts, *(key for each in node.attribute for key in each.ints))
        usage.sizes = {axis: size for axis, size in usage.sizes.items() if size > 0}
        return usage

    def _index_limit(self, name: str) -> int | None:
        """Follow the input's values to each table that they index, noting any constant added on the way."""
        limits, seen, waiting = [], {name}, [(name, 0)]
        while waiting:
            value, offset = waiting.pop()
            for node, position in self.readers[value]:
                added: int | None = None
                if (node.op_type, position) in _LOOKUPS:
                    table = _LOOKUPS[node.op_type, position]
                    shape = self.shapes.get(node.input[table], []) if table < len(node.input) else []
                    axis = _attribute(node, "gather_axis", _attribute(node, "axis", 0))
                    limits.append(shape[axis] - offset if -len(shape) <= axis < len(shape) else 0)
                elif node.op_type == "OneHot" and position == 0 and len(node.input) > 1:
                    limits.append((self._largest(node.input[1]) or 0) - offset)
                elif node.op_type == "Add" and len(node.input) == 2:
                    added = self._largest(node.input[1 - position])
                elif node.op_type in _SELECTORS or (node.op_type in _CARRIERS and position == 0):
                    added = 0
                if added is not None:
                    waiting += [(made, offset + added) for made in node.output if made not in seen]
                    seen.update(node.output)
        return min((limit for limit in limits if limit > 0), default=None)

    def _largest(self, name: str) -> int | None:
        tensor = self.constants.get(name)
        if tensor is None or tensor.external_data or not 0 < math.prod(tensor.dims) <= _MAX_CONSTANT_ELEMENTS:
            return None
        try:
            return int(onnx.numpy_helper.to_array(tensor).max())
        except (ValueError, TypeError, KeyError, OverflowError):  # ONNX Runtime reports a damaged constant better
            return None


def _attribute(node: onnx.NodeProto, name: str, default: int) -> int:
    return next((int(attribute.i) for attribute in node.attribute if attribute.name == name), default)
