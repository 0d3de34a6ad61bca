"""From a .pte file to a Program: its methods, portable kernels and delegate calls."""

import bisect
import dataclasses
import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bitwatch.probes.errors import UserError, one_line
from bitwatch.probes.files.flatbuffer import Damaged, Table, item
from bitwatch.probes.pte.reader.delegates import VULKAN, VULKAN_OPTIONS, read_delegate
from bitwatch.probes.pte.reader.program import (
    DATA,
    JUMP,
    Blob,
    Constant,
    Method,
    Op,
    Opaque,
    Partition,
    Program,
    Value,
    byte_count,
    literal_value,
)
from bitwatch.probes.pte.reader.storage import Storage, reading, unknown_fields
from bitwatch.probes.pte.reader.values import checked_shape, named, numbered, numbering, read_values

_TYPES = {
    **dict(enumerate("uint8 int8 int16 int32 int64 float16 float32 float64".split())),
    **dict(enumerate("bool qint8 quint8 qint32 bfloat16 quint4x2 quint2x4".split(), 11)),
    **dict(enumerate("bits16 float8_e5m2 float8_e4m3fn float8_e5m2fnuz float8_e4m3fnuz".split(), 22)),
    **dict(enumerate("uint16 uint32 uint64".split(), 27)),
}
_DYNAMISM = dict(enumerate(("static", "dynamic", "dynamic without bound")))


def read_program(path: Path, data: Sequence[Path] = ()) -> Program:
    """`data` are its .ptd files, or folders of them."""
    files = data_files(data)
    storage = Storage(path, files)
    methods: dict[str, Method] = {}
    with reading(path):
        for plan in storage.root["plans"]:
            if plan["name"] in methods:
                raise Damaged(f'two methods are named "{one_line(plan["name"], 80)}"')
            methods[plan["name"]] = _MethodReader(plan, storage).read()
    if storage.decoded.unknown:
        numbers = (numbering(dict(enumerate(method.values)), method.ops) for method in methods.values())
        storage.opaque += unknown_fields(storage.decoded, "the program", *numbers)
    unread = storage.opaque or any(each.opaque for method in methods.values() for each in method.partitions)
    opaque = storage.opaque + storage.unclaimed(in_data_files=bool(unread))
    return Program(path, files, methods, storage.root["version"], opaque, list(storage.missing))


def data_files(data: Sequence[Path]) -> list[Path]:
    files = []
    for path in data:
        inside = [file for file in sorted(path.glob("[!.]*")) if file.suffix.lower() == ".ptd"]
        if path.is_dir() and not inside:
            raise UserError(f"{path} holds no .ptd file. Name the file itself.")
        files += inside if path.is_dir() else [path]
    return list(dict.fromkeys(files))


class _MethodReader:
    def __init__(self, plan: Table, storage: Storage) -> None:
        self._plan, self._storage = plan, storage
        self._values = read_values(plan["values"], self._tensor)
        self._partitions: list[Partition] = []
        self._used = set(self._at(plan["inputs"]))

    def read(self) -> Method:
        plan = self._plan
        ops: list[Op] = []
        instructions = [
            (number, step["call"]) for chain in plan["chains"] for number, step in enumerate(chain["instructions"])
        ]
        for instruction, (in_chain, call) in enumerate(instructions):
            for op in self._ops(call, in_chain):
                op.instruction, op.index = instruction, len(ops)
                ops.append(op)
                self._used.update(value.root for value in op.values())
        containers = plan["containers"] or {}
        settings = {
            **{f"nesting of {which}": _nesting(containers.get(which, "")) for which in ("inputs", "outputs")},
            "devices of the arenas": [list(each.values()) for each in plan["arena_devices"]],
            "chains": len(plan["chains"]),
        }
        values = [*self._values, *(value for partition in self._partitions for value in partition.values)]
        inputs, outputs = self._at(plan["inputs"]), self._at(plan["outputs"])
        # The runtime ignores the first size.
        return Method(plan["name"], inputs, outputs, ops, self._partitions, values, list(plan["arenas"][1:]), settings)

    def _at(self, indices: Sequence[int]) -> list[Value]:
        return [item(self._values, index, "value") for index in indices]

    def _ops(self, call: Table | None, in_chain: int) -> list[Op]:
        if call is None:
            raise Damaged("an instruction has no type")
        if call.kind == "KernelCall":
            return [_kernel(item(self._plan["operators"], call["operator"], "operator"), self._at(call["args"]))]
        if call.kind == "DelegateCall":
            self._partitions.append(partition := self._partition(call))
            return partition.ops
        if call.kind == "MoveCall":
            return [Op("runtime::move", numbered(self._at([call["source"]])), self._at([call["target"]]))]
        if call.kind == "JumpFalseCall":
            condition, distance = self._at([call["condition"]])[0], literal_value(call["destination"] - in_chain)
            return [Op(JUMP, {"condition": condition, "distance": distance}, [])]
        if call.kind == "FreeCall":
            return [Op("runtime::free", numbered(self._at([call["value"]])), [])]
        return [Op(call.kind, {}, [])]

    def _partition(self, call: Table) -> Partition:
        delegate, arguments = item(self._plan["delegates"], call["delegate"], "delegate"), self._at(call["args"])
        backend, data = delegate["backend"], self._blob(delegate["blob"])
        partition = read_delegate(backend, data, arguments, self._storage)
        if partition is None:
            opaque = [Opaque(f"the delegate {one_line(backend, 80)}", Blob(data, "").digest)]
            partition = Partition(backend, [self._opaque_call(backend, arguments)], [], {}, opaque, readable=False)
        for op in partition.ops:
            op.backend = backend
        for spec in delegate["compile_specs"]:
            key = spec["key"]
            while key in partition.settings:  # an option may be given twice
                key += "+"
            partition.settings[key] = _spec_in_words(backend, spec["key"], bytes(spec["value"]))
        partition.size, partition.arguments = len(data), arguments
        partition.scratch = [(each["size"], *(_place(each["allocation"]) or ())) for each in call.get("scratch", ())]
        return partition

    def _opaque_call(self, backend: str, arguments: list[Value]) -> Op:
        """The file does not say where the inputs end. The outputs are the last arguments, which nothing used before."""
        fresh = itertools.takewhile(lambda each: each not in self._used and not each.constants, reversed(arguments))
        count = len(arguments) - len(list(fresh))
        return Op(backend, numbered(arguments[:count]), arguments[count:])

    def _blob(self, reference: Table | None) -> memoryview:
        if reference is None or reference["location"] not in (0, 1):
            raise Damaged("a delegate has no data")
        if reference["location"]:
            return self._storage.segment(reference["index"])
        return memoryview(item(self._storage.root["delegate_data"], reference["index"], "delegate's data")["data"])

    def _tensor(self, table: Table) -> Value:
        dtype, shape = named(_TYPES, table["scalar_type"]), checked_shape(table["sizes"])
        extra: dict[str, Any] = table["extra"] or {}
        value = Value("tensor", place=_place(table["allocation"]))
        if blob := self._tensor_data(table, extra, dtype, shape):
            value.constants[DATA] = Constant(dtype, shape, blob)
        unusual = {
            "device": extra.get("device_type") and f"{extra['device_type']}:{extra['device_index']}",
            # A constant has a name only where it is stored under one.
            "name": None if extra.get("location") else extra.get("name"),
            "mutable": bool(blob and value.place),
            **{name: table[name] for name in ("storage_offset", "layout")},
        }
        value.traits = {"dtype": dtype, "shape": shape, "dynamism": named(_DYNAMISM, table["dynamism"])}
        value.traits |= {name: trait for name, trait in unusual.items() if trait}
        if table["dim_order"] != tuple(range(len(shape))):
            value.traits["dim_order"] = table["dim_order"]
        return value

    def _tensor_data(self, table: Table, extra: dict[str, Any], dtype: str, shape: tuple[int, ...]) -> Blob | None:
        storage, root, size, index = self._storage, self._storage.root, byte_count(dtype, shape), table["buffer"]
        if extra.get("location"):
            return self._external(table, extra["name"], size)
        if not index:
            return None
        if table["allocation"]:
            offsets = item(root["mutable_segments"], extra.get("mutable_segment", 0), "mutable segment")
        elif not (offsets := root["constant_segment"]) or not offsets["offsets"]:
            buffer = item(root["constant_buffer"], index, "constant")
            buffer["data"] = whole = buffer["data"] or memoryview(b"")
            return storage.slice(whole, 0, len(whole) if size is None else size, "inline")
        whole, start = storage.segment(offsets["segment"]), item(offsets["offsets"], index, "constant")
        if size is None:  # of a newer type, so all up to the next constant
            ends = sorted([*offsets["offsets"], len(whole)])
            size = ends[min(bisect.bisect(ends, start), len(ends) - 1)] - start
        return storage.slice(whole, start, size, "segment")

    def _external(self, table: Table, key: str, size: int | None) -> Blob:
        blob = self._storage.by_key(key, size or 0)
        if blob.data is None:
            return blob
        layout = self._storage.named[key].layout
        if layout and any(layout[name] != table[name] for name in layout):
            raise self._storage.misfit(key, "lacks the type, shape or order of dimensions")
        return blob if size in (None, len(blob.data)) else dataclasses.replace(blob, data=blob.data[:size])


def _kernel(operator: Table, arguments: list[Value]) -> Op:
    """The last argument is what the kernel returns. For an `out` variant, the same values come just before it."""
    name = ".".join(filter(None, operator.values()))
    if name.startswith("executorch_prim::et_copy_index"):  # it fills a row of its first argument, and returns nothing
        return Op(name, numbered(arguments), arguments[:1])
    inputs, outputs = arguments[:-1], list(arguments[-1].leaves()) if arguments else []
    if outputs and inputs[-len(outputs) :] == outputs:
        del inputs[-len(outputs) :]
    elif outputs and inputs and list(inputs[-1].leaves()) == outputs:
        del inputs[-1]
    return Op(name, numbered(inputs), outputs)


def _place(allocation: Table | None) -> tuple[int, ...] | None:
    return (allocation["arena"], allocation["high"] << 32 | allocation["low"]) if allocation else None


def _spec_in_words(backend: str, key: str, value: bytes) -> str:
    if backend == VULKAN and key in VULKAN_OPTIONS and len(value) <= 8:
        return named(VULKAN_OPTIONS[key], int.from_bytes(value, "little"))
    if value.isascii() and value.decode().isprintable():
        return json.dumps(value.decode())
    return f"{int.from_bytes(value, 'little')}" if len(value) in (1, 4) else f"0x{value.hex()}"


def _nesting(written: str) -> str:
    """PyTorch's JSON for a tree of containers, with its spacing made regular."""
    try:
        return json.dumps(json.loads(written))
    except (ValueError, RecursionError):
        return written
