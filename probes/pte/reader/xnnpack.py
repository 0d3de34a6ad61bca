"""The graph inside an XNNPACK delegate."""

from collections.abc import Mapping, Sequence
from typing import Any

from bitwatch.probes.pte.reader.delegate_blob import DelegateBlob
from bitwatch.probes.pte.reader.flatbuffer import Damaged, Table, item
from bitwatch.probes.pte.reader.program import DATA, Blob, Constant, Op, Partition, Value, byte_count, literal_value
from bitwatch.probes.pte.reader.schemas import XNNPACK
from bitwatch.probes.pte.reader.storage import Storage
from bitwatch.probes.pte.reader.values import checked_shape, named

BACKEND = "XnnpackBackend"
MARKS = (b"XH00", b"XN00", b"XN01")

_NAMES = "invalid float32 float16 qint8 quint8 qint32 qcint8 qcint32 qcint4 qdint8 qbint4 qpint8 int32 pfp32 bfloat16"
_TYPES = dict(enumerate(_NAMES.split()))
_NO_VALUE = 2**32 - 1
_QUANTIZATION_NUMBERS = ("scale", "zero_point", "channel_dim", "group_size", "nonbatch_dims")
_EXTERNAL = {0: None, 1: "input", 2: "output", 3: "input and output"}


def read_xnnpack(data: memoryview, arguments: Sequence[Value], storage: Storage) -> Partition:
    blob = DelegateBlob(data, MARKS[0], XNNPACK, BACKEND, storage)
    values: dict[int, Value] = {}
    externals = []
    for entry in blob.graph["values"]:
        if (table := entry["value"]) is None:
            raise Damaged(f"a value of {BACKEND} has no type")
        if not table:  # of a newer kind, which is compared by its hash
            continue
        if (tensor := table.get("tensor", table)) is None:
            raise Damaged(f"a quantised value of {BACKEND} has no tensor")
        values[tensor["id"]] = value = _tensor(tensor, table.get("quantization"), blob)
        if tensor["flags"] & 3:
            externals.append((tensor["external_id"], value))
    # The call's arguments are the external values in the order of their ids, which may have gaps.
    order = sorted({number for number, _ in externals})
    for number, value in externals:
        value.outer = item(arguments, number if order[-1] < len(arguments) else order.index(number), "argument")
    whole = len(values) == len(blob.graph["values"])
    ops = [_op(node, values, whole) for node in blob.graph["nodes"]]
    return Partition(BACKEND, ops, list(values.values()), {"version": blob.graph["version"]}, blob.opaque(values, ops))


def _op(entry: Table, values: Mapping[int, Value], whole: bool) -> Op:
    if (node := entry["node"]) is None:
        raise Damaged(f"a node of {BACKEND} has no type")
    op, settings = Op(node.kind, {}, []), {}
    count = int(node.kind[-1]) if node.kind.startswith("XNNConcatenate") else 5
    for name, field in node.items():
        if not name.endswith("_id"):
            settings[name] = literal_value(field)
        elif name not in (f"input{unused}_id" for unused in range(count + 1, 6)):
            if field not in values and field != _NO_VALUE and whole:
                raise Damaged(f"a node of {BACKEND} refers to value {field:,}, which it lacks")
            value = values.get(field) or Value("none")
            if name.startswith("output"):
                op.outputs.append(value)
            else:
                op.inputs[name.removesuffix("_id")] = value
    clamp = entry["clamp"]
    settings["clamp"] = literal_value(clamp and (clamp["output_min"], clamp["output_max"]))
    op.inputs |= settings
    return op


def _tensor(table: Table, quantization: Table | None, blob: DelegateBlob) -> Value:
    dtype, shape = named(_TYPES, table["datatype"]), checked_shape(table["dims"])
    if table["rank"] != len(shape):
        raise Damaged(f"a tensor of {BACKEND} has {len(shape)} sizes for {table['rank']:,} dimensions")
    traits: dict[str, Any] = {"dtype": dtype, "shape": shape, "external": _EXTERNAL[table["flags"] & 3]}
    traits |= {"flags": table["flags"] & ~3, "dq_dtype": table["dq_datatype"] and named(_TYPES, table["dq_datatype"])}
    value = Value("tensor", traits={name: trait for name, trait in traits.items() if trait or name == "shape"})
    if table["constant"]:
        value.constants[DATA] = Constant(dtype, shape, _data(table["constant"], byte_count(dtype, shape), blob))
    if quantization is not None:
        numbers = {name: field for name, field in quantization.items() if name in _QUANTIZATION_NUMBERS}
        value.traits["quantization"] = ", ".join([quantization.kind, *(f"{k} {v}" for k, v in numbers.items())])
        if scales := _scales(quantization, blob):
            value.constants["scales"] = scales
    return value


def _scales(quantization: Table, blob: DelegateBlob) -> Constant | None:
    if index := quantization.get("scale_buffer"):
        dtype, shape = "bfloat16" if "group_size" in quantization else "float32", (quantization["scale_count"],)
        return Constant(dtype, shape, _data(index, byte_count(dtype, shape), blob))
    if inline := quantization.get("scales"):
        return Constant("float32", (len(inline) // 4,), Blob(inline, "delegate"))
    if halves := quantization.get("scales_bf16"):
        data = b"".join(half.to_bytes(2, "little") for half in halves)
        return Constant("bfloat16", (len(halves),), Blob(memoryview(data), "delegate"))
    return None


def _data(index: int, least: int | None, blob: DelegateBlob) -> Blob:
    if blob.graph["constants"]:
        return blob.constant(item(blob.graph["constants"], index, "constant"), least)
    return Blob(memoryview(item(blob.graph["constant_buffer"], index, "constant")["data"]), "delegate")
