"""The tensors of an ONNX model: initializers, and those that nodes hold, in every subgraph and function."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from bitwatch.probes.files.checkpoints.contents import Contents, StoredTensor, bytes_of
from bitwatch.probes.files.onnx_graphs import MAX_MODEL_BYTES, subgraphs, with_subgraphs
from bitwatch.probes.numerics.formats import Array

_PLAIN_CONSTANTS = {"value_float": "float32", "value_floats": "float32", "value_int": "int64", "value_ints": "int64"}
_MADE_UP = re.compile(r"(onnx::MatMul_|val_)\d+(_merged_\d+)?")
_TRACED_NODE = re.compile(r"/(.+)/(MatMul|Gemm)(_\d+)?")

Beside = Callable[[str], Array]


def read_onnx(path: Path, fetch_beside: Callable[[str], Path]) -> Contents:
    if path.stat().st_size > MAX_MODEL_BYTES:
        raise ValueError("it is over ONNX's limit of 2 GiB; name the .onnx file, not its external data")
    beside = functools.cache(lambda name: bytes_of(fetch_beside(name)))
    try:
        model = onnx.ModelProto.FromString(bytes_of(path).data)  # type: ignore[arg-type]
        # A file that is cut between two fields still parses, and the opsets come after the graph.
        if not (model.HasField("graph") and model.opset_import):
            raise DecodeError("it has no graph or no opset")
        return _contents(model, beside)
    except (DecodeError, KeyError, TypeError) as error:
        raise ValueError(f"it is cut short, damaged or not an ONNX model ({error})") from None


def _contents(model: onnx.ModelProto, beside: Beside) -> Contents:
    bodies = [model.graph.node, *(function.node for function in model.functions)]
    nodes = [node for body in bodies for node in with_subgraphs(body)]
    contents, initializers, used_as = Contents(is_graph=True), {}, _names_by_use(nodes)
    for graph in (model.graph, *(graph for node in nodes for graph in subgraphs(node))):
        found = [(each.name, _array(each, beside)) for each in graph.initializer]
        found += [part for each in graph.sparse_initializer for part in _sparse(each.values.name, each, beside)]
        for name, array in found:
            initializers[name] = contents.add(
                StoredTensor(_text(name), array, memory=object(), used_as=used_as.get(name))
            )
    for node in nodes:
        for name, array in _held_by(node, beside):
            contents.add(StoredTensor(name, array, in_node=True))
        # Exporters store equal initializers once, and give each its name back with an Identity.
        if node.op_type == "Identity" and node.input and node.output and (kept := initializers.get(node.input[0])):
            name = _text(node.output[0])
            contents.add(StoredTensor(name, kept.array, kept.memory, used_as=used_as.get(name)))
    return contents


def _text(name: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return name.decode() if isinstance(name, bytes) else name


def _held_by(node: onnx.NodeProto, beside: Beside) -> Iterator[tuple[str, Array]]:
    output = _text(node.output[0] if node.output else node.name)
    for attribute in node.attribute:
        name = output if node.op_type == "Constant" else f"{output}.{_text(attribute.name)}"
        if attribute.HasField("t"):
            yield name, _array(attribute.t, beside)
        elif attribute.HasField("sparse_tensor"):
            yield from _sparse(name, attribute.sparse_tensor, beside)
        elif node.op_type == "Constant" and attribute.name in _PLAIN_CONSTANTS and not attribute.ref_attr_name:
            yield name, np.array(onnx.helper.get_attribute_value(attribute), _PLAIN_CONSTANTS[attribute.name])
        elif attribute.floats:  # the coefficients and leaves of classical models
            yield name, np.array(attribute.floats, np.float32)
        yield from ((f"{name}.{number}", _array(each, beside)) for number, each in enumerate(attribute.tensors))


def _sparse(name: str, sparse: onnx.SparseTensorProto, beside: Beside) -> Iterator[tuple[str, Array]]:
    yield f"{name}.indices", _array(sparse.indices, beside)
    yield f"{name}.values", _array(sparse.values, beside)
    yield f"{name}.shape", np.array(sparse.dims, np.int64)


def _array(tensor: onnx.TensorProto, beside: Beside) -> Array:
    shape, dtype = tuple(tensor.dims), onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    if min(shape, default=0) < 0:
        raise ValueError(f'it is damaged: "{tensor.name}" has the shape {list(shape)}')
    if tensor.data_type == onnx.TensorProto.STRING:
        return np.array(list(tensor.string_data), "S").reshape(shape)
    packed, size = dtype.name.startswith(("int4", "uint4", "int2", "uint2", "float4", "float6")), math.prod(shape)
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        data = _external(tensor, None if packed else size * dtype.itemsize, beside)
        if not packed:
            return data.view(dtype).reshape(shape)
        tensor = onnx.TensorProto(name=tensor.name, dims=shape, data_type=tensor.data_type, raw_data=data.tobytes())
    if packed and size > 4 * (len(tensor.raw_data) + len(tensor.int32_data)):
        raise ValueError(f'it is damaged: "{tensor.name}" has too little data for the shape {list(shape)}')
    return onnx.numpy_helper.to_array(tensor)


def _external(tensor: onnx.TensorProto, size: int | None, beside: Beside) -> Array:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    data, start = beside(_text(entries["location"])), int(entries.get("offset", 0))
    length = int(entries.get("length", data.size - start if size is None else size))
    if min(start, length) < 0 or start + length > data.size:
        raise ValueError(f'its external data {entries["location"]} is cut short, before the end of "{tensor.name}"')
    return data[start : start + length]


def _names_by_use(nodes: Iterable[onnx.NodeProto]) -> dict[str, str]:
    """A linear layer's weight loses its name when it is transposed, but the node that reads it keeps the layer's."""
    modules: dict[str, set[str | None]] = defaultdict(set)
    for node in nodes:
        if node.op_type in ("MatMul", "Gemm") and len(node.input) > 1 and _MADE_UP.fullmatch(str(node.input[1])):
            modules[node.input[1]].add(_module_of(node))
    return {name: f"{module}.weight" for name, (module, *others) in modules.items() if module and not others}


def _module_of(node: onnx.NodeProto) -> str | None:
    if traced := _TRACED_NODE.fullmatch(str(node.name)):
        # Tracing repeats a container's name in its items', as in /layer1/layer1.0/fc.
        scopes = traced[1].split("/")
        pairs = zip(scopes, [*scopes[1:], ""], strict=True)
        return ".".join(scope for scope, inner in pairs if not inner.startswith(f"{scope}."))
    written = next((each.value for each in node.metadata_props if each.key == "pkg.torch.onnx.name_scopes"), "")
    scopes = re.findall(r"'([^']*)'", str(written))
    return scopes[-2] if len(scopes) > 1 else None
