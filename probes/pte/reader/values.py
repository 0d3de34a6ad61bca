"""What the formats of programs and of Vulkan graphs have in common: a list of values that calls refer to."""

from collections.abc import Callable, Mapping, Sequence

from bitwatch.probes.files.flatbuffer import Damaged, Table, item
from bitwatch.probes.pte.reader.program import Op, Value, literal_value

MOST_DIMENSIONS = 64


def named(names: Mapping[int, str], number: int) -> str:
    return names.get(number) or f"unknown ({number})"


def checked_shape(sizes: Sequence[int]) -> tuple[int, ...]:
    if len(sizes) > MOST_DIMENSIONS or any(size < 0 for size in sizes):
        raise Damaged(f"a tensor has a negative size, or over {MOST_DIMENSIONS} dimensions")
    return tuple(sizes)


def read_values(entries: Sequence[Table], read_tensor: Callable[[Table], Value]) -> list[Value]:
    tables = [entry["value"] for entry in entries]
    values = [_value(table, read_tensor) for table in tables]
    for table, value in zip(tables, values, strict=True):
        if table and "indices" in table:
            # An optional tensor that is absent has the index -1.
            value.items = tuple(Value("none") if at == -1 else item(values, at, "value") for at in table["indices"])
            if any(each.kind == "list" for each in value.items):
                raise Damaged("a list holds another list")
    return values


def _value(table: Table | None, read_tensor: Callable[[Table], Value]) -> Value:
    if table is None:
        raise Damaged("a value has no type")
    if table.kind in ("Tensor", "VkTensor"):
        return read_tensor(table)
    if table.kind == "SymInt":
        return Value("symint", table["literal"])
    if "indices" in table:
        return Value("list")
    if "literal" in table or "literals" in table:
        return literal_value(next(iter(table.values())))
    return Value("none" if table.kind == "Null" else table.kind)


def numbered(values: Sequence[Value]) -> dict[str, Value]:
    return {str(number): value for number, value in enumerate(values)}


def numbering(values: Mapping[int, Value], ops: Sequence[Op]) -> bytes:
    """Which value has which number, since a field of a newer schema may refer to any of them by it.

    A value that a known op uses is compared there, and is named by that place. Any other is spelt out.
    """
    places = {value: (at, number) for at, op in enumerate(ops) for number, value in enumerate(op.values())}

    def spelt(value: Value) -> object:
        constants = [each.identity for each in value.constants.values()]
        return value.kind, value.literal, value.traits, value.place, constants, [*map(spelt, value.items)]

    return repr([(number, places.get(value) or spelt(value)) for number, value in values.items()]).encode()
