"""A cut as a file that can leave this machine: with its own weights, and no others."""

from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import Message

from bitwatch.probes.files.onnx_graphs import subgraphs, with_subgraphs
from bitwatch.probes.ort.cause.anatomy import append_data
from bitwatch.probes.ort.cause.trials import Piece

MOST_INLINE_BYTES = 64 << 20


def save_standalone(piece: Piece, path: Path, model: onnx.ModelProto | None = None) -> None:
    """`model` is a changed copy of the piece's. Beyond MOST_INLINE_BYTES, its weights go into a file beside it."""
    model = model or copy_of(piece)
    _drop_unused_functions(model)
    _clear_notes(model)
    external = [tensor for tensor in _tensors(model) if tensor.data_location == onnx.TensorProto.EXTERNAL]
    inline, data_file = MOST_INLINE_BYTES, path.with_suffix(".data")
    for tensor in external:
        place = {entry.key: entry.value for entry in tensor.external_data}
        with (piece.path.parent / place["location"]).open("rb") as source:
            source.seek(int(place.get("offset", 0)))
            data = source.read(int(place.get("length", 0)) or -1)
        if len(data) <= inline:
            inline -= len(data)
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
            tensor.raw_data = data
        else:
            with data_file.open("ab") as file:
                append_data(tensor, data, file, data_file.name)
    path.write_bytes(model.SerializeToString())


def copy_of(piece: Piece) -> onnx.ModelProto:
    return onnx.load_model(piece.path, load_external_data=False)


def _clear_notes(message: Message) -> None:
    """Exporters keep stack traces there, with the paths of the user's source."""
    for field in message.DESCRIPTOR.fields:
        if field.name in ("doc_string", "metadata_props"):
            message.ClearField(field.name)
        elif field.message_type is None:
            continue
        elif not isinstance(value := getattr(message, field.name), Message):
            for item in value:
                _clear_notes(item)
        elif message.HasField(field.name):
            _clear_notes(value)


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from model.graph.initializer
    for body in (model.graph.node, *(function.node for function in model.functions)):
        for node in with_subgraphs(body):
            yield from (tensor for attribute in node.attribute for tensor in (attribute.t, *attribute.tensors))
            yield from (tensor for graph in subgraphs(node) for tensor in graph.initializer)


def _drop_unused_functions(model: onnx.ModelProto) -> None:
    used: set[tuple[str, str]] = set()
    bodies = [model.graph.node]
    while bodies:
        called = {(node.domain, node.op_type) for node in with_subgraphs(bodies.pop())} - used
        used |= called
        bodies += [function.node for function in model.functions if (function.domain, function.name) in called]
    for function in [function for function in model.functions if (function.domain, function.name) not in used]:
        model.functions.remove(function)
