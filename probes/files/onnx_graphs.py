"""Walking an ONNX model's graphs."""

import graphlib
import heapq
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


def reads_of(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and whatever the bodies of an If, Loop or Scan take from around them."""
    names = list(node.input)
    for graph in subgraphs(node):
        own = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
        own |= {sparse.values.name for sparse in graph.sparse_initializer}
        own |= {name for inner in graph.node for name in inner.output}
        used = [*(name for inner in graph.node for name in reads_of(inner)), *(value.name for value in graph.output)]
        names += [name for name in used if name not in own]
    return [name for name in dict.fromkeys(names) if name]


def in_running_order(nodes: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """The file's order as far as it is a valid one: exporters write the nodes of one pattern together."""
    producer = {name: place for place, node in enumerate(nodes) for name in node.output}
    sorter = graphlib.TopologicalSorter(
        {place: [producer[name] for name in reads_of(node) if name in producer] for place, node in enumerate(nodes)}
    )
    try:
        sorter.prepare()
    except graphlib.CycleError:
        return nodes
    ordered, ready = [], list[int]()
    while sorter.is_active():
        for place in sorter.get_ready():
            heapq.heappush(ready, place)
        sorter.done(place := heapq.heappop(ready))
        ordered.append(nodes[place])
    return ordered
