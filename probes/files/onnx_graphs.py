"""Walking an ONNX model's graphs."""

from collections.abc import Iterable, Iterator

import onnx

MAX_MODEL_BYTES = 2**31  # protobuf's limit; larger models keep their weights in external data


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def with_subgraphs(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from with_subgraphs(graph.node)
