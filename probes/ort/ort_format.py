"""A model in ORT format as an ONNX model, whose graph can be read, cut and pinned."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx

from bitwatch.probes.errors import UserError
from bitwatch.probes.files.flatbuffer import Damaged, Schema, Table, decode
from bitwatch.probes.files.local import read_head
from bitwatch.probes.files.onnx_graphs import in_running_order

ORT_SUFFIX = ".ort"
# As of format version 6. The fields that only ONNX Runtime needs are declared as bytes, or left off the end.
_SCHEMA = Schema(
    "Session",
    {
        "Session": "version:str model:Model",
        "Model": "ir_version:i64 opsets:[Opset] producer:str producer_version:str domain:str version:i64 doc:str "
        "graph:Graph",
        "Opset": "domain:str version:i64",
        "Graph": "initializers:[Tensor] values:[Value] nodes:[Node] most_nodes:u32 edges:bytes inputs:[str] "
        "outputs:[str] sparse_initializers:[SparseTensor]",
        "Node": "name:str doc:str domain:str since_version:i32 index:u32 op_type:str kind:i32 provider:str "
        "inputs:[str] outputs:[str] attributes:[Attribute]",
        "Attribute": "name:str doc:str type:i32 f:f32 i:i64 s:bytes t:Tensor g:Graph floats:[f32] ints:[i64] "
        "strings:[bytes] tensors:[Tensor] graphs:[Graph]",
        "Tensor": "name:str doc:str dims:[i64] data_type:i32 raw_data:bytes string_data:[bytes]",
        "SparseTensor": "values:Tensor indices:Tensor dims:[i64]",
        "Value": "name:str doc:str type:Type",
        "Type": "denotation:str value:Kind",
        "TensorType": "elem_type:i32 shape:Shape",
        "SequenceType": "elem_type:Type",
        "MapType": "key_type:i32 value_type:Type",
        "Shape": "dims:[Dimension]",
        "Dimension": "value:Size",
        "Size": "kind:i8 value:i64 symbol:str",
    },
    {"Kind": "TensorType SequenceType MapType"},
)
_FIXED_SIZE = 1
_A = onnx.AttributeProto


def is_ort_format(path: Path) -> bool:
    return read_head(path, 64)[4:8] == b"ORTM"


def read_ort_format(path: Path, shown: str) -> onnx.ModelProto:
    try:
        model = decode(memoryview(path.read_bytes()), _SCHEMA).root["model"]
        opsets = [onnx.helper.make_opsetid(each["domain"], each["version"]) for each in model["opsets"]]
        return onnx.ModelProto(
            ir_version=max(model["ir_version"], 4), opset_import=opsets, graph=_graph(model["graph"])
        )
    except (Damaged, RecursionError, TypeError, ValueError) as error:  # TypeError: a table that must be there is not
        why = error if isinstance(error, Damaged) else "its graph cannot be read"
        raise UserError(f"{shown} is cut short or damaged: {why}. Convert or download it again.") from None


def _graph(table: Table) -> onnx.GraphProto:
    types = {each["name"]: _type(each["type"]) for each in table["values"]}
    weights = [_tensor(each) for each in table["initializers"]]
    sparse = [
        onnx.helper.make_sparse_tensor(_tensor(each["values"]), _tensor(each["indices"]), each["dims"])
        for each in table["sparse_initializers"]
    ]
    inputs, outputs = (
        [onnx.ValueInfoProto(name=name, type=types.get(name)) for name in table[key]] for key in ("inputs", "outputs")
    )
    nodes = in_running_order([_node(each) for each in table["nodes"]])  # the file lists a fused node last
    return onnx.helper.make_graph(nodes, "graph", inputs, outputs, weights, None, None, sparse)


def _node(table: Table) -> onnx.NodeProto:
    fields = {key: table[key] for key in ("name", "domain", "op_type")}
    attributes = [_attribute(each) for each in table["attributes"]]
    return onnx.NodeProto(**fields, input=table["inputs"], output=table["outputs"], attribute=attributes)


def _attribute(table: Table) -> onnx.AttributeProto:
    readers: dict[int, tuple[str, Callable[[Any], Any]]] = {
        _A.FLOAT: ("f", float),
        _A.INT: ("i", int),
        _A.STRING: ("s", bytes),
        _A.TENSOR: ("t", _tensor),
        _A.GRAPH: ("g", _graph),
        _A.FLOATS: ("floats", float),
        _A.INTS: ("ints", int),
        _A.STRINGS: ("strings", bytes),
        _A.TENSORS: ("tensors", _tensor),
        _A.GRAPHS: ("graphs", _graph),
    }
    if table["type"] not in readers:
        raise Damaged(f'the attribute "{table["name"]}" is of an unknown type')
    field, read = readers[table["type"]]
    value: Any = read(table[field]) if len(field) == 1 else [read(each) for each in table[field]]
    return onnx.AttributeProto(name=table["name"], type=table["type"], **{field: value})


def _tensor(table: Table) -> onnx.TensorProto:
    tensor = onnx.TensorProto(name=table["name"], dims=table["dims"], data_type=table["data_type"])
    if table["data_type"] == onnx.TensorProto.STRING:
        tensor.string_data.extend(map(bytes, table["string_data"]))
    else:
        tensor.raw_data = bytes(table["raw_data"])
    return tensor


def _type(table: Table | None) -> onnx.TypeProto | None:
    if not (table and (kind := table["value"])):
        return None
    if kind.kind == "SequenceType":
        return onnx.TypeProto(sequence_type=onnx.TypeProto.Sequence(elem_type=_type(kind["elem_type"])))
    if kind.kind == "MapType":
        return onnx.TypeProto(
            map_type=onnx.TypeProto.Map(key_type=kind["key_type"], value_type=_type(kind["value_type"]))
        )
    sizes = kind["shape"] and [dim["value"] for dim in kind["shape"]["dims"]]
    shape = sizes and [
        size and (size["value"] if size["kind"] == _FIXED_SIZE else size["symbol"] or None) for size in sizes
    ]
    return onnx.helper.make_tensor_type_proto(kind["elem_type"], shape)
