"""Where each argument of a method's ops comes from."""

from dataclasses import dataclass
from typing import NamedTuple

from bitwatch.probes.pte.reader.program import Method, Op, Value


class Source(NamedTuple):
    """An output of an op, or with no op, an input of the method."""

    op: Op | None
    number: int

    def __str__(self) -> str:
        if self.op is None:
            return f"input {self.number}"
        return f"output {self.number} of {self.op}" if len(self.op.outputs) > 1 else str(self.op)


@dataclass(frozen=True)
class Operand:
    value: Value
    source: Source | None
    """None for a literal, a constant, or state that an earlier call left."""

    @property
    def is_literal(self) -> bool:
        return self.source is None and self.value.kind != "tensor"

    @property
    def content(self) -> object:
        """What is known of it before anything runs."""
        if self.value.kind != "tensor":
            return repr([leaf.literal for leaf in self.value.leaves()])
        return tuple(each.blob.digest for each in self.value.held.values())

    def __str__(self) -> str:
        if self.source or self.is_literal:
            return str(self.source or self.value)
        return f"the {'constant' if self.content else 'state'} {self.value}"


class Dataflow:
    """Branches are read straight through, so after a `cond` a value's source is in its last branch."""

    def __init__(self, method: Method) -> None:
        self.method = method
        self._writers: dict[Value | tuple[int, ...], Source] = {}
        self._note_writes(None, method.inputs)
        self.operands: dict[Op, dict[str, Operand]] = {}
        for op in method.ops:
            self.operands[op] = self._spread(op.inputs)
            self._note_writes(op, op.outputs)
        self.results = self._spread({str(number): value for number, value in enumerate(method.outputs)})

    def _note_writes(self, op: Op | None, values: list[Value]) -> None:
        for number, value in enumerate(values):
            self._writers[value.root] = Source(op, number)
            if place := _planned_place(value):
                self._writers[place] = Source(op, number)

    def _source(self, value: Value) -> Source | None:
        """A view of a static tensor has no op. It is a tensor that nothing writes, planned at its base's address."""
        return self._writers.get(value.root) or self._writers.get(_planned_place(value))

    def _spread(self, values: dict[str, Value]) -> dict[str, Operand]:
        """A list of literals is one operand. Any other list gives one for each item."""
        operands = {}
        for name, value in values.items():
            leaves = [Operand(leaf, self._source(leaf)) for leaf in value.leaves()]
            if value.kind != "list":
                operands[name] = leaves[0]
            elif all(leaf.is_literal for leaf in leaves):
                operands[name] = Operand(value, None)
            else:
                operands |= {f"{name}[{number}]": leaf for number, leaf in enumerate(leaves)}
        return operands

    def written_at(self, source: Source) -> Value:
        """An operand from there is this value, or a view of it."""
        return (source.op.outputs if source.op else self.method.inputs)[source.number]

    def is_written(self, value: Value) -> bool:
        return value.root in self._writers

    def state(self) -> list[Value]:
        """What is read before it is written, other than the inputs."""
        read = [each.value.root for side in self.operands.values() for each in side.values() if not each.source]
        return [each for each in dict.fromkeys(read) if each.kind == "tensor" and each.place and each in self._writers]

    def histories(self) -> dict[Op, int]:
        """Equal for two ops that compute the same from the method's inputs, wherever in their lists they stand."""
        found: dict[Op | None, int] = {None: 0}
        for op, operands in self.operands.items():
            sources = [(each.source and (found[each.source.op], each.source.number)) for each in operands.values()]
            found[op] = hash((op.name, *sources, *(each.content for each in operands.values())))
        return {op: history for op, history in found.items() if op}


def _planned_place(value: Value) -> tuple[int, ...]:
    """In the method's own memory. Vulkan's objects are shared in another way, and an empty tensor occupies none."""
    root = value.root
    return root.place if root.place and "dynamism" in root.traits and all(root.traits["shape"]) else ()
