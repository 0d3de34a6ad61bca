"""What is in one program, as records: its interface, its ops and its constants."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, JsonValue

from bitwatch.probes.pte.diff.constant_changes import few_elements
from bitwatch.probes.pte.diff.dataflow import Dataflow
from bitwatch.probes.pte.reader.methods import read_program
from bitwatch.probes.pte.reader.program import DATA, PORTABLE, Constant, Method, Program, Value
from bitwatch.probes.pte.structure import missing_data
from bitwatch.probes.result import FORMAT


class Argument(BaseModel):
    name: str
    kind: str
    """`tensor`, `constant`, `list`, `int`, `double`, `bool`, `string`, `symint` or `none`."""
    text: str
    id: int | None = None
    """The same wherever a method uses one tensor or computed number."""
    dtype: str | None = None
    shape: list[int] | None = None
    value: JsonValue = None
    traits: dict[str, JsonValue] = {}
    items: list["Argument"] = []


class Call(BaseModel):
    method: str
    index: int
    instruction: int
    backend: str
    name: str
    arguments: list[Argument]
    outputs: list[Argument]


class Delegate(BaseModel):
    backend: str
    ops: int
    bytes: int
    opaque: bool
    options: dict[str, str]


class Interface(BaseModel):
    name: str
    inputs: list[Argument]
    outputs: list[Argument]
    state: list[Argument]
    """The buffers that it changes and keeps from one call to the next."""
    delegates: list[Delegate]
    undelegated_kernels: dict[str, int]
    planned_bytes: int
    arenas: list[int]


class Use(BaseModel):
    method: str
    op: str | None
    op_index: int | None
    place: str


class StoredConstant(BaseModel):
    dtype: str
    shape: list[int]
    bytes: int | None
    sha256: str | None
    """None where its .ptd was not given."""
    stored: str
    key: str | None
    used_by: list[Use]


class Contents(BaseModel):
    """The parts that were not asked for are None."""

    format: int = FORMAT
    file: str
    methods: list[Interface] | None = None
    ops: list[Call] | None = None
    constants: list[StoredConstant] | None = None
    opaque: list[str]
    missing: list[str]
    warnings: list[str]


def read_pte(
    file: str | Path,
    data: str | Path | Sequence[str | Path] = (),
    *,
    parts: Sequence[str] = ("methods", "ops", "constants"),
) -> Contents:
    """What a .pte holds. `data` names its .ptd files. Leave `constants` out of `parts` to save hashing them."""
    program = read_program(Path(file), [Path(each) for each in ([data] if isinstance(data, str | Path) else data)])
    methods = program.methods.values()
    return Contents(
        file=str(file),
        methods=[*map(_interface, methods)] if "methods" in parts else None,
        ops=[call for method in methods for call in _calls(method)] if "ops" in parts else None,
        constants=_constants(program) if "constants" in parts else None,
        opaque=program.opaque_parts,
        missing=program.missing,
        warnings=[missing_data("program", program)] if program.missing else [],
    )


def _interface(method: Method) -> Interface:
    ids = _ids(method)
    return Interface(
        name=method.name,
        inputs=[_argument(str(number), value, ids) for number, value in enumerate(method.inputs)],
        outputs=[_argument(str(number), value, ids) for number, value in enumerate(method.outputs)],
        state=[_argument(str(number), value, ids) for number, value in enumerate(Dataflow(method).state())],
        delegates=[
            Delegate(
                backend=each.backend,
                ops=len(each.ops),
                bytes=each.size,
                opaque=not each.readable,
                options=each.settings,
            )
            for each in method.partitions
        ],
        undelegated_kernels=dict(Counter(op.name for op in method.ops if op.backend == PORTABLE).most_common()),
        planned_bytes=sum(method.arenas),
        arenas=method.arenas,
    )


def _calls(method: Method) -> list[Call]:
    ids = _ids(method)
    return [
        Call(
            method=method.name,
            index=op.index,
            instruction=op.instruction,
            backend=op.backend,
            name=op.name,
            arguments=[_argument(name, value, ids) for name, value in op.inputs.items()],
            outputs=[_argument(str(number), value, ids) for number, value in enumerate(op.outputs)],
        )
        for op in method.ops
    ]


def _ids(method: Method) -> dict[Value, int]:
    written = [*method.inputs, *(value.root for op in method.ops for value in op.outputs)]
    read = [value for op in method.ops for value in op.values() if value.kind == "tensor"]
    variables = [value.root for value in read if DATA not in value.held]
    return {value: number for number, value in enumerate(dict.fromkeys([*written, *variables]))}


def _argument(name: str, value: Value, ids: dict[Value, int]) -> Argument:
    traits = value.root.traits | value.traits
    is_constant = DATA in value.held and not traits.get("mutable")
    kind = "constant" if is_constant else value.kind
    argument = Argument(name=name, kind=kind, text=str(value), id=ids.get(value.root))
    if value.kind == "tensor":
        argument.dtype, argument.shape = traits.pop("dtype"), list(traits.pop("shape"))
        if is_constant and (small := few_elements(value.held[DATA])) is not None:
            argument.value = _plain(small)
        argument.traits = {trait: _plain(each) for trait, each in traits.items()}
    elif value.kind == "list" and any(each.kind == "tensor" or each.root in ids for each in value.items):
        argument.items = [_argument(str(number), each, ids) for number, each in enumerate(value.items)]
    else:
        argument.value = _plain(tuple(each.literal for each in value.items) if value.kind == "list" else value.literal)
    return argument


def _plain(value: Any) -> JsonValue:
    """Strict JSON has no infinity, and a clamp often does."""
    if isinstance(value, tuple | list):
        return [_plain(each) for each in value]
    plain: JsonValue = str(value) if isinstance(value, float) and not math.isfinite(value) else value
    return plain


def _constants(program: Program) -> list[StoredConstant]:
    uses: dict[Constant, list[Use]] = {}
    for method in program.methods.values():
        for constant, role, op, place in method.constant_uses():
            where = place if role == DATA else f"{role} of {place}"
            use = Use(method=method.name, op=op.name if op else None, op_index=op.index if op else None, place=where)
            uses.setdefault(constant, []).append(use)
    return [
        StoredConstant(
            dtype=constant.dtype,
            shape=list(constant.shape),
            bytes=constant.size,
            sha256=constant.blob.sha256,
            stored=constant.blob.stored,
            key=constant.blob.key or None,
            used_by=used_by,
        )
        for constant, used_by in uses.items()
    ]
