"""The graph inside a Vulkan delegate."""

from collections.abc import Sequence

from bitwatch.probes.pte.reader.delegate_blob import DelegateBlob
from bitwatch.probes.pte.reader.flatbuffer import Damaged, Table, item
from bitwatch.probes.pte.reader.program import DATA, Constant, Op, Opaque, Partition, Value, byte_count
from bitwatch.probes.pte.reader.schemas import VULKAN
from bitwatch.probes.pte.reader.storage import Storage
from bitwatch.probes.pte.reader.values import checked_shape, named, numbered, read_values

BACKEND = "VulkanBackend"
MARKS = (b"VH00", b"VK00")

_TYPES = dict(enumerate("bool uint8 int8 int32 float16 float32 float64 int64".split()))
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
OPTIONS = {"storage_type_override": _STORAGE, "memory_layout_override": _LAYOUTS}


def read_vulkan(data: memoryview, arguments: Sequence[Value], storage: Storage) -> Partition:
    blob = DelegateBlob(data, MARKS[0], VULKAN, BACKEND, storage)
    graph = blob.graph
    values = read_values(graph["values"], lambda table: _tensor(table, blob))
    ends = [[item(values, index, "value") for index in graph[which]] for which in ("inputs", "outputs")]
    if max(map(len, ends)) > len(arguments):
        raise Damaged(f"{BACKEND} has more inputs or outputs than its call has arguments")
    # Outputs are the last arguments. An input that the graph changes may also be listed among them.
    passed_through = []
    for inner, outer in (*zip(ends[0], arguments, strict=False), *zip(ends[1][::-1], arguments[::-1], strict=False)):
        if inner.outer in (None, outer):
            inner.outer = outer
        else:
            passed_through.append(Op("vulkan::pass_through", {"0": inner}, [outer]))
    ops = [*(_op(call, values) for call in graph["calls"]), *passed_through]
    settings = {
        "version": graph["version"],
        "storage override": named(_STORAGE, graph["storage_type_override"]),
        "layout override": named(_LAYOUTS, graph["memory_layout_override"]),
    }
    shaders = [Opaque(f"a shader of {BACKEND}", blob.constant(entry, None).digest) for entry in graph["shaders"]]
    return Partition(BACKEND, ops, values, settings, [*shaders, *blob.opaque(dict(enumerate(values)), ops)])


def _op(call: Table, values: Sequence[Value]) -> Op:
    arguments: list[Value] = [item(values, index, "value") for index in call["args"]]
    return Op(call["name"], numbered(arguments[:-1]), list(arguments[-1].leaves()) if arguments else [])


def _tensor(table: Table, blob: DelegateBlob) -> Value:
    dtype, shape = named(_TYPES, table["datatype"]), checked_shape(table["dims"])
    staging = dtype if table["staging"] == _UNSET else named(_TYPES, table["staging"])
    traits = {"dtype": dtype, "shape": shape, "storage": named(_STORAGE, table["storage"])}
    traits["layout"] = named(_LAYOUTS, table["layout"])
    if staging != dtype:
        traits["staging_dtype"] = staging
    value = Value("tensor", traits=traits, place=(table["memory_object"],) if table["memory_object"] >= 0 else None)
    if table["constant"] >= 0:
        data = blob.constant(item(blob.graph["constants"], table["constant"], "constant"), byte_count(staging, shape))
        value.constants[DATA] = Constant(staging, shape, data)
    return value
