"""Prints what ExecuTorch's own deserialisers find in each .pte. Runs in its environment; a .ptd follows a colon."""

import dataclasses
import hashlib
import json
import math
import sys
import tempfile
from pathlib import Path

from executorch.backends.vulkan.serialization import vulkan_graph_serialize as vulkan
from executorch.backends.xnnpack.serialization import xnnpack_graph_serialize as xnnpack
from executorch.exir._serialize._cord import Cord
from executorch.exir._serialize._flatbuffer import _flatc_decompile
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.exir.tensor import get_scalar_type
from executorch.extension.flat_tensor.serialize.serialize import FlatTensorSerializer


def sha256(data):
    return hashlib.sha256(bytes(data)).hexdigest()


def portable_leaves(value, plan, file, named):
    kind, value = type(value.val).__name__, value.val
    if kind in ("IntList", "TensorList", "OptionalTensorList"):
        return [leaf for at in value.items for leaf in portable_leaves(plan.values[at], plan, file, named)]
    if kind != "Tensor":
        return list(getattr(value, "items", None) or dataclasses.astuple(value) or [None])
    dtype, data = get_scalar_type(value.scalar_type), None
    if value.extra_tensor_info and value.extra_tensor_info.location:
        data = named[value.extra_tensor_info.fully_qualified_name]
    elif value.data_buffer_idx:
        data = (file.mutable_data if value.allocation_info else file.program.constant_buffer)[
            value.data_buffer_idx
        ].storage
    digest = data and sha256(data[: math.prod(value.sizes) * dtype.itemsize])
    return [[str(dtype).removeprefix("torch."), value.sizes, digest]]


def vulkan_ops(blob, named):
    graph = vulkan.flatbuffer_to_vk_graph(vulkan.extract_vk_flatbuffer(blob))

    def leaves(index):
        value = graph.values[index].value
        if type(value).__name__ == "ValueList":
            return [leaf for at in value.items for leaf in leaves(at)]
        if type(value).__name__ != "VkTensor":
            return list(getattr(value, "items", None) or dataclasses.astuple(value) or [None])
        digest = sha256(named[graph.constants[value.constant_id].named_key]) if value.constant_id >= 0 else None
        return [[value.datatype.name.lower(), value.dims, digest]]

    return [[call.name, [leaf for at in call.args for leaf in leaves(at)]] for call in graph.chain]


def xnnpack_ops(blob, named):
    header = xnnpack.XNNHeader.from_bytes(blob[:30])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "graph.bin").write_bytes(blob[header.flatbuffer_offset :][: header.flatbuffer_size])
        schema = Path(xnnpack.__file__).with_name("schema.fbs")
        _flatc_decompile(folder, str(schema), f"{folder}/graph.bin", ["--raw-binary"])
        graph = json.loads(
            Path(folder, "graph.json").read_text().replace(": inf", ": Infinity").replace("-inf", "-Infinity")
        )
    tensors = {}
    for value in (each["xvalue_union"] for each in graph["xvalues"]):
        tensor = value.get("tensor_value", value)
        index = tensor["constant_buffer_idx"]
        digest = sha256(named[graph["constant_data"][index]["named_key"]]) if index else None
        tensors[tensor["id_out"]] = [tensor["datatype"][13:].replace("fp", "float"), tensor["dims"], digest]
    return [
        [
            node["xnode_union_type"],
            [tensors.get(at) for name, at in node["xnode_union"].items() if name.endswith("_id")],
        ]
        for node in graph["xnodes"]
    ]


def read(path, data):
    file, named = deserialize_pte_binary(Path(path).read_bytes()), {}
    if file.named_data:
        named = {key: file.named_data.buffers[entry.buffer_index] for key, entry in file.named_data.pte_data.items()}
    if data:
        payload = FlatTensorSerializer().deserialize(Cord(Path(data).read_bytes()))
        named |= {key: payload.buffers[entry.buffer_index] for key, entry in payload.named_data.items()}
    methods = {}
    for plan in file.program.execution_plan:

        def leaves(indices, plan=plan):
            return [leaf for at in indices for leaf in portable_leaves(plan.values[at], plan, file, named)]

        ops = []
        for call in (each.instr_args for each in plan.chains[0].instructions):
            if type(call).__name__ == "KernelCall":
                operator = plan.operators[call.op_index]
                # Other kernels take their outputs as arguments, and list them again as what they return.
                arguments = call.args if operator.name.startswith(("executorch_prim", "aten::sym_")) else call.args[:-1]
                ops.append([f"{operator.name}.{operator.overload}".rstrip("."), leaves(arguments)])
            elif type(call).__name__ == "DelegateCall":
                delegate = plan.delegates[call.delegate_index]
                blob = file.program.backend_delegate_data[delegate.processed.index].data
                inside = {"VulkanBackend": vulkan_ops, "XnnpackBackend": xnnpack_ops}.get(delegate.id)
                ops += inside(blob, named) if inside else [[delegate.id, leaves(call.args)]]
        ends = {"inputs": leaves(plan.inputs), "outputs": leaves(plan.outputs)}
        methods[plan.name] = ends | {"ops": ops, "arenas": plan.non_const_buffer_sizes[1:]}
    return methods


print(json.dumps({each: read(*each.partition(":")[::2]) for each in sys.argv[1:]}))
