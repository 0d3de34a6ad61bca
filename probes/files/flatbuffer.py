"""A FlatBuffers decoder that checks every offset, and accounts for the fields that its schema lacks.

The `flatbuffers` package has no verifier, and reads most truncated files without complaint.
"""

import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import xxhash

MOST_ITEMS = 2_000_000
MOST_TEXT_BYTES = 16 << 20
# Offsets may share what they point to, so a small damaged file could otherwise unfold into a huge one.
_MOST_READS_A_BYTE = 4

_CODES = {"bool": "?", "i8": "b", "u8": "B", "i16": "h", "u16": "H", "i32": "i", "u32": "I", "i64": "q", "u64": "Q"}
_SCALARS = {name: struct.Struct(f"<{code}") for name, code in (_CODES | {"f32": "f", "f64": "d"}).items()}
_U32, _I32, _TWO_U16 = _SCALARS["u32"], _SCALARS["i32"], struct.Struct("<HH")


class Damaged(Exception):
    """Continues a sentence such as "model.pte is cut short or damaged:"."""


@dataclass(frozen=True)
class Field:
    name: str
    type: str
    slot: int
    default: Any


class Schema:
    """A table is written as its fields in order, each `name:type` or `name:type=default`.

    A type is a scalar, `str`, `bytes`, `floats` (as bytes), a table, a union or `[type]`. A union is written as its
    members in order, each `Table` or `Name:Table`.
    """

    def __init__(self, root: str, tables: Mapping[str, str], unions: Mapping[str, str] = {}) -> None:
        self.root = root
        self.unions = {
            name: [(member.partition(":")[0], member.rpartition(":")[2]) for member in members.split()]
            for name, members in unions.items()
        }
        self.tables = {name: self._fields(fields) for name, fields in tables.items()}

    def _fields(self, written: str) -> list[Field]:
        fields, slot = [], -1
        for entry in written.split():
            name, _, rest = entry.partition(":")
            kind, _, default = rest.partition("=")
            slot += 2 if kind in self.unions else 1  # a union's tag has the slot before it
            absent = {"str": "", "bytes": b"", "floats": b"", "bool": False, "f32": 0.0, "f64": 0.0}.get(kind)
            if absent is None:
                absent = int(default or 0) if kind in _SCALARS else () if kind[0] == "[" else None
            fields.append(Field(name, kind, slot, absent))
        return fields


class Table(dict[str, Any]):
    """Every field of its schema, with defaults for those that the file leaves out."""

    __slots__ = ("kind",)
    kind: str
    """In a union, the member's name."""


@dataclass(frozen=True)
class Decoded:
    root: Table
    unknown: Counter[str]
    """How often each field or union member that the schema lacks occurs."""
    unknown_digest: str
    """Of their bytes, and of everything that they may point to."""


def decode(data: memoryview, schema: Schema, start: int = 0) -> Decoded:
    """`start` is the length of a header that the format puts after the root offset."""
    decoder = _Decoder(data, schema, None)
    root = decoder.root()
    if not decoder.unknown:
        return Decoded(root, Counter(), "")
    # The type of an unknown field is unknown too. If it is an offset, its content is in bytes that nothing else read.
    spans = [(0, max(8, start)), (len(data), len(data))]
    _Decoder(data, schema, spans).root()
    digest, end = xxhash.xxh3_128(repr(decoder.unknown).encode()), 0
    for first, last in sorted(spans):
        if first > end and (first - end > 4096 or any(data[end:first])):
            digest.update(data[end:first])
        end = max(end, last)
    return Decoded(root, Counter(what for what, _, _ in decoder.unknown), digest.hexdigest())


def part(data: memoryview, start: int, size: int, what: str) -> memoryview:
    if size < 0 or start < 0 or start + size > len(data):
        raise Damaged(f"{what} needs bytes {start:,} to {start + size:,} of only {len(data):,}")
    return data[start : start + size]


def item(items: Sequence[Any], index: int, what: str) -> Any:
    if not 0 <= index < len(items):
        raise Damaged(f"it refers to {what} {index:,}, of only {len(items):,}")
    return items[index]


class _Decoder:
    def __init__(self, data: memoryview, schema: Schema, spans: list[tuple[int, int]] | None) -> None:
        self._data, self._schema, self._spans = data, schema, spans
        self._budget = _MOST_READS_A_BYTE * len(data)
        self._layouts: dict[int, tuple[int, tuple[int, ...]]] = {}
        self._seen: Counter[str] = Counter()
        self.unknown: list[tuple[str, int, bytes]] = []

    def root(self) -> Table:
        try:
            return self._table(self._follow(0), self._schema.root, self._schema.root)
        except struct.error:
            raise Damaged(f"an offset points past the end of its {len(self._data):,} bytes") from None

    def _follow(self, at: int) -> int:
        offset: int = _U32.unpack_from(self._data, at)[0]
        if not offset or (at + offset) % 4:
            raise Damaged(f"the offset at byte {at:,} is not valid")
        return at + offset

    def _claim(self, start: int, size: int, what: str, cost: int) -> None:
        if start < 0 or start + size > len(self._data):
            part(self._data, start, size, what)
        self._budget -= cost
        if self._budget < 0:
            raise Damaged("its offsets lead to the same bytes over and over")
        if self._spans is not None:
            self._spans.append((start, start + size))

    def _layout(self, at: int) -> tuple[int, tuple[int, ...]]:
        if at not in self._layouts:
            self._claim(at, 4, "a table's layout", 0)
            length, size = _TWO_U16.unpack_from(self._data, at)
            self._claim(at, length, "a table's layout", length)
            offsets = struct.unpack_from(f"<{max(0, length - 4) // 2}H", self._data, at + 4)
            if length < 4 or length % 2 or size < 4 or any(offset and not 4 <= offset < size for offset in offsets):
                raise Damaged(f"the layout of a table at byte {at:,} is not valid")
            self._layouts[at] = size, offsets
        return self._layouts[at]

    def _table(self, at: int, kind: str, name: str) -> Table:
        size, offsets = self._layout(at - _I32.unpack_from(self._data, at)[0])
        self._claim(at, size, "a table", 4 + len(offsets))
        fields, table, count = self._schema.tables.get(kind, ()), Table(), len(offsets)
        table.kind = name
        self._seen[name] += 1
        for field in fields:
            offset = offsets[field.slot] if field.slot < count else 0
            if not offset:
                table[field.name] = field.default
            elif field.type in self._schema.unions:
                tag = self._data[at + offsets[field.slot - 1]] if offsets[field.slot - 1] else 0
                table[field.name] = self._member(at + offset, field.type, tag)
            else:
                table[field.name] = self._value(at + offset, field.type)
        for slot in range(fields[-1].slot + 1 if fields else 0, count):
            if offset := offsets[slot]:
                end = min((other for other in offsets if other > offset), default=size)
                self._budget -= count
                self.unknown.append((f"field {slot} of {name}", self._seen[name], bytes(self._data[at:][offset:end])))
        return table

    def _member(self, at: int, union: str, tag: int) -> Table | None:
        members = self._schema.unions[union]
        if not tag:
            return None
        name, kind = members[tag - 1] if tag <= len(members) else (f"{union} {tag}", "")
        if not kind:
            self.unknown.append((name, 0, b""))
        return self._table(self._follow(at), kind, name)

    def _value(self, at: int, kind: str) -> Any:
        if kind in _SCALARS:
            number = _SCALARS[kind].unpack_from(self._data, at)[0]
            return _shortest(number) if kind == "f32" else number
        at = self._follow(at)
        if kind in self._schema.tables:
            return self._table(at, kind, kind)
        count: int = _U32.unpack_from(self._data, at)[0]
        if kind in ("bytes", "floats"):
            size = count * (4 if kind == "floats" else 1)
            self._claim(at, 4 + size, "a block of data", 4)
            return self._data[at + 4 : at + 4 + size]
        if kind == "str":
            self._claim(at, 5 + count, "a text", 4 + count // 64)
            if count > MOST_TEXT_BYTES or self._data[at + 4 + count]:
                raise Damaged(f"the text at byte {at:,} has no end within the limit of 16 MiB")
            return str(self._data[at + 4 : at + 4 + count], "utf-8", "backslashreplace")
        scalar = _SCALARS.get(inner := kind[1:-1])
        self._claim(at, 4 + count * (scalar.size if scalar else 4), "a list", 4 + count)
        if count > MOST_ITEMS:
            raise Damaged(f"a list has {count:,} items, over the limit of {MOST_ITEMS:,}")
        if scalar:
            return struct.unpack_from(f"<{count}{scalar.format[1]}", self._data, at + 4)
        return [self._value(place, inner) for place in range(at + 4, at + 4 + 4 * count, 4)]


def _shortest(number: float) -> float:
    """The 0.1 that was written, and not the 0.10000000149 that a float32 holds. No two float32 give the same."""
    single = _SCALARS["f32"]
    for digits in range(1, 10):
        rounded = float(f"{number:.{digits}g}")
        if abs(rounded) < 3.4e38 and single.pack(rounded) == single.pack(number):
            return rounded
    return number
