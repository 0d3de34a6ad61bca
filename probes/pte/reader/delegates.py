"""The graphs inside Vulkan and XNNPACK delegates."""

import struct
from collections.abc import Mapping, Sequence
from typing import Any

from bitwatch.probes.files.flatbuffer import Damaged, Schema, Table, decode, item, part
from bitwatch.probes.pte.reader import schemas
from bitwatch.probes.pte.reader.program import (
    DATA,
    Blob,
    Constant,
    Op,
    Opaque,
    Partition,
    Value,
    byte_count,
    literal_value,
)
from bitwatch.probes.pte.reader.storage import Storage, longer_header, unknown_fields
from bitwatch.probes.pte.reader.values import checked_shape, named, numbered, numbering, read_values

VULKAN = "VulkanBackend"
_VULKAN_TYPES = dict(enumerate("bool uint8 int8 int32 float16 float32 float64 int64".split()))
_UNSET = 127
_STORAGE = {0: "buffer", 1: "texture_3d", 2: "texture_2d", 255: "default"}
_LAYOUTS = {
    **dict(enumerate(("width_packed", "height_packed", "channels_packed"))),
    3: "int8_4w4c",
    4: "int8_4h4w",
    5: "int8_4w",
    6: "int8_4c",
    8: "int8_4c1w",
    9: "int8_conv2d",
    255: "default",
}
VULKAN_OPTIONS = {"storage_type_override": _STORAGE, "memory_layout_override": _LAYOUTS}

XNNPACK = "XnnpackBackend"
_NAMES = "invalid float32 float16 qint8 quint8 qint32 qcint8 qcint32 qcint4 qdint8 qbint4 qpint8 int32 pfp32 bfloat16"
_XNNPACK_TYPES = dict(enumerate(_NAMES.split()))
_NO_VALUE = 2**32 - 1
_QUANTIZATION_NUMBERS = ("scale", "zero_point", "channel_dim", "group_size", "nonbatch_dims")
_EXTERNAL = {0: None, 1: "input", 2: "output", 3: "input and output"}

_HEADER = struct.Struct("<8xHIIIQ")


class DelegateBlob:
    """The wrapping that both share: a header, a flatbuffer, and then the constants."""

    def __init__(self, data: memoryview, magic: bytes, schema: Schema, backend: str, storage: Storage) -> None:
        self._storage, self._backend = storage, backend
        graph, self._constants, rest = data, data[:0], data[:0]
        if data[4:8] == magic:  # early releases wrote the bare flatbuffer
            length, start, size, constants_start, constants_size = _HEADER.unpack(part(data, 0, _HEADER.size, backend))
            graph, rest = part(data, start, size, f"{backend}'s graph"), data[_HEADER.size : length]
            self._constants = part(data, constants_start, constants_size, f"{backend}'s constants")
        self._decoded, self._header_rest = decode(graph, schema), rest
        self.graph = self._decoded.root

    def constant(self, entry: Table, least: int | None) -> Blob:
        if entry["size"] < (least or 0):
            raise Damaged(f"a constant of {self._backend} has {entry['size']:,} bytes, and its shape needs {least:,}")
        if entry["key"]:
            return self._storage.by_key(entry["key"], entry["size"])
        return self._storage.slice(self._constants, entry["offset"], entry["size"], "delegate")

    def opaque(self, values: Mapping[int, Value], ops: Sequence[Op]) -> list[Opaque]:
        found = longer_header(self._header_rest, self._backend)
        if self._decoded.unknown:
            found += unknown_fields(self._decoded, self._backend, self._constants, numbering(values, ops))
        return found


def read_delegate(backend: str, data: memoryview, arguments: Sequence[Value], storage: Storage) -> Partition | None:
    """None for one that is opaque."""
    if backend == VULKAN and bytes(data[4:8]) in (b"VH00", b"VK00"):
        return _read_vulkan(data, arguments, storage)
    if backend == XNNPACK and bytes(data[4:8]) in (b"XH00", b"XN00", b"XN01"):
        return _read_xnnpack(data, arguments, storage)
    return None


def _read_vulkan(data: memoryview, arguments: Sequence[Value], storage: Storage) -> Partition:
    blob = DelegateBlob(data, b"VH00", schemas.VULKAN, VULKAN, storage)
    graph = blob.graph
    values = read_values(graph["values"], lambda table: _vulkan_tensor(table, blob))
    ends = [[item(values, index, "value") for index in graph[which]] for which in ("inputs", "outputs")]
    if max(map(len, ends)) > len(arguments):
        raise Damaged(f"{VULKAN} has more inputs or outputs than its call has arguments")
    # Outputs are the last arguments. An input that the graph changes may also be listed among them.
    passed_through = []
    for inner, outer in (*zip(ends[0], arguments, strict=False), *zip(ends[1][::-1], arguments[::-1], strict=False)):
        if inner.outer in (None, outer):
            inner.outer = outer
        else:
            passed_through.append(Op("vulkan::pass_through", {"0": inner}, [outer]))
    ops = [*(_vulkan_op(call, values) for call in graph["calls"]), *passed_through]
    settings = {
        "version": graph["version"],
        "storage override": named(_STORAGE, graph["storage_type_override"]),
        "layout override": named(_LAYOUTS, graph["memory_layout_override"]),
    }
    shaders = [Opaque(f"a shader of {VULKAN}", blob.constant(entry, None).digest) for entry in graph["shaders"]]
    return Partition(VULKAN, ops, values, settings, [*shaders, *blob.opaque(dict(enumerate(values)), ops)])


def _vulkan_op(call: Table, values: Sequence[Value]) -> Op:
    arguments: list[Value] = [item(values, index, "value") for index in call["args"]]
    return Op(call["name"], numbered(arguments[:-1]), list(arguments[-1].leaves()) if arguments else [])


def _vulkan_tensor(table: Table, blob: DelegateBlob) -> Value:
    dtype, shape = named(_VULKAN_TYPES, table["datatype"]), checked_shape(table["dims"])
    staging = dtype if table["staging"] == _UNSET else named(_VULKAN_TYPES, table["staging"])
    traits = {"dtype": dtype, "shape": shape, "storage": named(_STORAGE, table["storage"])}
    traits["layout"] = named(_LAYOUTS, table["layout"])
    if staging != dtype:
        traits["staging_dtype"] = staging
    value = Value("tensor", traits=traits, place=(table["memory_object"],) if table["memory_object"] >= 0 else None)
    if table["constant"] >= 0:
        data = blob.constant(item(blob.graph["constants"], table["constant"], "constant"), byte_count(staging, shape))
        value.constants[DATA] = Constant(staging, shape, data)
    return value


def _read_xnnpack(data: memoryview, arguments: Sequence[Value], storage: Storage) -> Partition:
    blob = DelegateBlob(data, b"XH00", schemas.XNNPACK, XNNPACK, storage)
    values: dict[int, Value] = {}
    externals = []
    for entry in blob.graph["values"]:
        if (table := entry["value"]) is None:
            raise Damaged(f"a value of {XNNPACK} has no type")
        if not table:  # of a newer kind, which is compared by its hash
            continue
        if (tensor := table.get("tensor", table)) is None:
            raise Damaged(f"a quantised value of {XNNPACK} has no tensor")
        values[tensor["id"]] = value = _xnnpack_tensor(tensor, table.get("quantization"), blob)
        if tensor["flags"] & 3:
            externals.append((tensor["external_id"], value))
    # The call's arguments are the external values in the order of their ids, which may have gaps.
    order = sorted({number for number, _ in externals})
    for number, value in externals:
        value.outer = item(arguments, number if order[-1] < len(arguments) else order.index(number), "argument")
    whole = len(values) == len(blob.graph["values"])
    ops = [_xnnpack_op(node, values, whole) for node in blob.graph["nodes"]]
    return Partition(XNNPACK, ops, list(values.values()), {"version": blob.graph["version"]}, blob.opaque(values, ops))


def _xnnpack_op(entry: Table, values: Mapping[int, Value], whole: bool) -> Op:
    if (node := entry["node"]) is None:
        raise Damaged(f"a node of {XNNPACK} has no type")
    op, settings = Op(node.kind, {}, []), {}
    count = int(node.kind[-1]) if node.kind.startswith("XNNConcatenate") else 5
    for name, field in node.items():
        if not name.endswith("_id"):
            settings[name] = literal_value(field)
        elif name not in (f"input{unused}_id" for unused in range(count + 1, 6)):
            if field not in values and field != _NO_VALUE and whole:
                raise Damaged(f"a node of {XNNPACK} refers to value {field:,}, which it lacks")
            value = values.get(field) or Value("none")
            if name.startswith("output"):
                op.outputs.append(value)
            else:
                op.inputs[name.removesuffix("_id")] = value
    clamp = entry["clamp"]
    settings["clamp"] = literal_value(clamp and (clamp["output_min"], clamp["output_max"]))
    op.inputs |= settings
    return op


def _xnnpack_tensor(table: Table, quantization: Table | None, blob: DelegateBlob) -> Value:
    dtype, shape = named(_XNNPACK_TYPES, table["datatype"]), checked_shape(table["dims"])
    if table["rank"] != len(shape):
        raise Damaged(f"a tensor of {XNNPACK} has {len(shape)} sizes for {table['rank']:,} dimensions")
    traits: dict[str, Any] = {"dtype": dtype, "shape": shape, "external": _EXTERNAL[table["flags"] & 3]}
    traits |= {
        "flags": table["flags"] & ~3,
        "dq_dtype": table["dq_datatype"] and named(_XNNPACK_TYPES, table["dq_datatype"]),
    }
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
