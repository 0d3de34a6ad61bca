"""A program as bitwatch sees it: for each method, one list of ops that runs through its delegates."""

import functools
import hashlib
import itertools
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from bitwatch.probes.errors import one_line

PORTABLE = "portable"
DATA = "data"
JUMP = "runtime::jump_if_false"
UNUSED = "no known op"
ELEMENT_BYTES = {
    **dict.fromkeys(("bool", "int8", "uint8", "qint8", "quint8", "qcint8", "quint4x2", "quint2x4"), 1),
    **dict.fromkeys(("float8_e5m2", "float8_e4m3fn", "float8_e5m2fnuz", "float8_e4m3fnuz"), 1),
    **dict.fromkeys(("int16", "uint16", "float16", "bfloat16", "bits16"), 2),
    **dict.fromkeys(("int32", "uint32", "float32", "qint32", "qcint32"), 4),
    **dict.fromkeys(("int64", "uint64", "float64"), 8),
}
Identity = tuple[str, tuple[int, ...], str]


@dataclass(eq=False)
class Blob:
    """Bytes in a mapped file. `data` is None where they are in a .ptd that was not given."""

    data: memoryview | None
    stored: str
    key: str = ""

    @functools.cached_property
    def digest(self) -> str:
        """What equality is judged by. SHA-256 would be most of a comparison's time."""
        return "missing" if self.data is None else xxhash.xxh3_128_hexdigest(self.data)

    @functools.cached_property
    def sha256(self) -> str | None:
        return None if self.data is None else hashlib.sha256(self.data).hexdigest()


@dataclass(frozen=True)
class Constant:
    dtype: str
    shape: tuple[int, ...]
    blob: Blob

    @property
    def size(self) -> int | None:
        return byte_count(self.dtype, self.shape) if self.blob.data is None else len(self.blob.data)

    @property
    def identity(self) -> Identity:
        return self.dtype, self.shape, self.blob.digest

    def __str__(self) -> str:
        name = f" {one_line(self.blob.key, 80)}" if self.blob.key and self.blob.key.count(".") else ""
        return f"{self.dtype} {list(self.shape)}{name}"


@dataclass(eq=False, slots=True)
class Value:
    kind: str
    """`tensor`, `list`, `none`, `int`, `double`, `bool`, `string`, `symint`, or the name of a newer kind."""
    literal: Any = None
    items: tuple["Value", ...] = ()
    traits: dict[str, Any] = field(default_factory=dict)
    """Of a tensor: `dtype`, `shape`, and whatever else its format says about it."""
    constants: dict[str, Constant] = field(default_factory=dict)
    """Its data or first state, and its scales."""
    place: tuple[int, ...] | None = None
    """In planned memory."""
    outer: "Value | None" = None
    """For a delegate's input or output, the method's value that it stands for."""

    @property
    def root(self) -> "Value":
        return self.outer or self

    @property
    def held(self) -> dict[str, Constant]:
        """Its constants, which a delegate may get from the method as an argument."""
        return self.root.constants | self.constants

    def leaves(self) -> tuple["Value", ...]:
        return self.items if self.kind == "list" else (self,)

    def __str__(self) -> str:
        if self.kind == "list":
            return f"[{', '.join(map(str, self.items))}]"
        if self.kind != "tensor":
            return self.kind if self.literal is None else one_line(json.dumps(self.literal, ensure_ascii=False), 200)
        dynamic = self.root.traits.get("dynamism", "static") != "static"
        return f"{self.traits['dtype']} {'up to ' if dynamic else ''}{list(self.traits['shape'])}"


def literal_value(literal: Any) -> Value:
    if isinstance(literal, tuple):
        return Value("list", items=tuple(map(literal_value, literal)))
    return Value({bool: "bool", int: "int", float: "double", str: "string"}.get(type(literal), "none"), literal)


@dataclass(eq=False)
class Op:
    name: str
    inputs: dict[str, Value]
    """By name, which is a number where the format has none."""
    outputs: list[Value]
    backend: str = PORTABLE
    instruction: int = 0
    """Of the method. The ops of one call of a delegate share it."""
    index: int = 0

    def values(self) -> Iterator[Value]:
        for value in (*self.inputs.values(), *self.outputs):
            yield from value.leaves()

    def __str__(self) -> str:
        return f"op {self.index} ({one_line(self.name, 100)})"


@dataclass(frozen=True)
class Opaque:
    """What can be compared only by its hash."""

    what: str
    digest: str


@dataclass
class Partition:
    """One call of a delegate."""

    backend: str
    ops: list[Op]
    values: list[Value]
    settings: dict[str, Any] = field(default_factory=dict)
    opaque: list[Opaque] = field(default_factory=list)
    arguments: list[Value] = field(default_factory=list)
    size: int = 0
    readable: bool = True
    scratch: list[tuple[int, ...]] = field(default_factory=list)


@dataclass
class Method:
    name: str
    inputs: list[Value]
    outputs: list[Value]
    ops: list[Op]
    partitions: list[Partition]
    values: list[Value]
    """The method's own, and its delegates'."""
    arenas: list[int]
    settings: dict[str, Any]

    @property
    def is_constant(self) -> bool:
        return not self.inputs and not self.ops

    @property
    def changed_inputs(self) -> list[int]:
        """The numbers of those that it writes to, which the exporter puts first among its outputs."""
        written = {value.root for op in self.ops for value in op.outputs}
        changed = itertools.takewhile(lambda value: value in written and value in self.inputs, self.outputs)
        return [self.inputs.index(value) for value in dict.fromkeys(changed)]

    @property
    def unused_constants(self) -> dict[Identity, Constant]:
        return {constant.identity: constant for constant, _, _, place in self.constant_uses() if place == UNUSED}

    def constant_uses(self) -> Iterator[tuple[Constant, str, Op | None, str]]:
        """Each use of a constant: what it is to its tensor, the op if any, and the place in words."""
        used = set()
        places: Iterable[tuple[Op | None, str, Value]] = [
            *((op, f"argument {name}", value) for op in self.ops for name, value in op.inputs.items()),
            *((op, "output", value) for op in self.ops for value in op.outputs),
            *((None, f"output {number}", value) for number, value in enumerate(self.outputs)),
        ]
        for op, place, value in places:
            for tensor in (each for leaf in value.leaves() for each in dict.fromkeys((leaf, leaf.root))):
                used.add(tensor)
                yield from ((constant, role, op, place) for role, constant in tensor.constants.items())
        for value in self.values:
            if value not in used:
                yield from ((constant, role, None, UNUSED) for role, constant in value.constants.items())


@dataclass
class Program:
    path: Path
    data_files: list[Path]
    methods: dict[str, Method]
    version: int
    opaque: list[Opaque]
    missing: list[str]
    """The keys of constants that are in none of the files."""

    @functools.cached_property
    def constants(self) -> list[Constant]:
        """Each stored constant once, however many ops and methods use it."""
        values = (value for method in self.methods.values() for value in method.values)
        return list(dict.fromkeys(constant for value in values for constant in value.constants.values()))

    @property
    def ops(self) -> list[Op]:
        return [op for method in self.methods.values() for op in method.ops]

    @property
    def partitions(self) -> list[Partition]:
        return [partition for method in self.methods.values() for partition in method.partitions]

    @property
    def opaque_parts(self) -> list[str]:
        inside = [each for partition in self.partitions for each in partition.opaque]
        return list(dict.fromkeys(each.what for each in (*self.opaque, *inside)))


def byte_count(dtype: str, shape: tuple[int, ...]) -> int | None:
    """None for a type that is packed or unknown."""
    return math.prod(shape) * ELEMENT_BYTES[dtype] if dtype in ELEMENT_BYTES else None
