"""Where a graph can be cut: at tensors that Python can carry, and that both sides' models have."""

from collections.abc import Collection, Sequence

import onnx

from bitwatch.probes.numerics.formats import FORMATS
from bitwatch.probes.ort.cause.model_graph import ModelGraph, Nodes, Shape, element_type
from bitwatch.probes.ort.cause.runner import Runner
from bitwatch.probes.ort.session import Variant

_CARRIED = {
    f"tensor({onnx.TensorProto.DataType.Name(element_type(name)).lower()})": name
    for name in ("string", *(name for name, number in FORMATS.items() if number.bits >= 8))
}
Types = dict[str, tuple[str, list[int | str | None]]]


class CutPoints:
    def __init__(
        self, baseline_runner: Runner, baseline: ModelGraph, candidate_runner: Runner, candidate: ModelGraph
    ) -> None:
        self._baseline, self._candidate = baseline, candidate
        self.one_model = baseline is candidate
        self._types = _inferred_types(baseline_runner, baseline)
        self._candidate_types = self._types if self.one_model else _inferred_types(candidate_runner, candidate)
        fed = [value.type.tensor_type for name, value in candidate.inputs.items() if not candidate.is_fixed(name)]
        self.inputs_are_static = all(
            tensor.HasField("shape") and all(dim.dim_value > 0 for dim in tensor.shape.dim) for tensor in fed
        )

    def carries(self, name: str) -> bool:
        """Where a model does not load, so that its types are unknown, the cut's own run will tell."""
        types = [known[name] for known in (self._types, self._candidate_types) if name in known]
        if not all(kind in _CARRIED for kind, _ in types):
            return False
        if self.one_model:
            return True
        for graph in (self._baseline, self._candidate):
            if name not in graph.producer or graph.producer[name] in graph.constant:
                return False
        kinds = {"float" if "float" in kind or "double" in kind else kind for kind, _ in types}
        # One name on tensors of different shapes is a coincidence of two exports.
        sizes = zip(*(shape for _, shape in types), strict=False)
        return len(kinds) <= 1 and all(len({size for size in axis if isinstance(size, int)}) <= 1 for axis in sizes)

    def candidate_type(self, name: str) -> str | None:
        return _CARRIED.get(self._candidate_types[name][0]) if name in self._candidate_types else None

    def open_shape(self, name: str, actual: Sequence[int]) -> Shape:
        inferred = self._types[name][1] if name in self._types else []
        if len(inferred) != len(actual):
            return [None] * len(actual)
        return [size if isinstance(dim, int) else dim for dim, size in zip(inferred, actual, strict=True)]

    def with_weights(self, graph: ModelGraph, nodes: Nodes, keep_out: Collection[str] = ()) -> Nodes:
        """With the nodes that prepare their weights, wherever in the graph those stand."""
        prepared = [name for name in graph.needs(nodes) if graph.producer.get(name) in graph.constant]
        return nodes | graph.upstream((name for name in prepared if name not in keep_out), keep_out.__contains__)

    def closed(self, nodes: Nodes) -> Nodes:
        """The least cut that holds these nodes and has nothing at its edge that cannot be carried."""
        graph = self._candidate
        while True:
            stuck = [name for name in graph.needs(nodes) if name in graph.producer and not self.carries(name)]
            unread = [name for name in graph.writes(nodes) if nodes.isdisjoint(graph.consumers[name])]
            readers = [graph.consumers[name] for name in unread if not self.carries(name)]
            grown = nodes.union(graph.upstream(stuck, self.carries), *readers)
            if grown == nodes:
                return nodes
            nodes = grown

    def trimmed(self, nodes: Nodes) -> Nodes:
        """The largest such cut within these nodes."""
        graph = self._candidate

        def is_stuck(place: int) -> bool:
            edge = [name for name in graph.reads[place] if graph.producer.get(name, place) not in nodes]
            edge += [
                name
                for name in graph.writes([place])
                if graph.consumers[name] and nodes.isdisjoint(graph.consumers[name])
            ]
            return not all(map(self.carries, edge))

        while stuck := frozenset(filter(is_stuck, nodes)):
            nodes -= stuck
        return nodes

    def outputs_of(self, nodes: Nodes) -> list[str]:
        """What the rest of the model takes from them. No other tensor is shown, since that would undo fusions."""
        graph = self._candidate
        written = graph.writes(nodes)
        taken = [
            name
            for name in written
            if name in graph.outputs or (self.carries(name) and not graph.consumers[name] <= nodes)
        ]
        shown = taken or [name for name in written if self.carries(name) and not graph.consumers[name]]
        return [name for name in shown if name in self._baseline.producer]

    def baseline_nodes(self, nodes: Nodes, outputs: Collection[str]) -> Nodes:
        """The part of the baseline's model that does the same work as these nodes of the candidate's."""
        if self.one_model:
            return nodes
        inside = set(self._candidate.writes(nodes))
        return self._baseline.upstream(outputs, lambda name: name not in inside and self.carries(name))


def _inferred_types(runner: Runner, graph: ModelGraph) -> Types:
    return runner.output_types(showing_every_tensor(graph))


def showing_every_tensor(graph: ModelGraph) -> Variant:
    """To learn their types. ONNX Runtime is asked, and not onnx, since only it knows its own ops."""
    model = onnx.ModelProto()
    model.CopyFrom(graph.model)
    inner = [name for name in graph.producer if name not in graph.outputs]
    model.graph.output.extend(graph.declared.get(name) or onnx.ValueInfoProto(name=name) for name in inner)
    path = graph.path.with_suffix(".typed.onnx")
    path.write_bytes(model.SerializeToString())
    return Variant(path, "off", only_to_inspect=True)
