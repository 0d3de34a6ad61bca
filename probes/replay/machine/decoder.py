"""What an instruction's builder uses to bind its operands, once, before any thread runs."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.machine.controls import Control, Poll
from bitwatch.probes.replay.machine.inexact import EXACT, Inexact, either
from bitwatch.probes.replay.machine.lanes import (
    CLOCKS,
    VECTORS,
    Lanes,
    Reader,
    Step,
    Writer,
    clock_register,
    special_register,
)
from bitwatch.probes.replay.machine.layout import GRID_WORKSPACE, RESERVED_SHARED, Layout, immediate
from bitwatch.probes.replay.machine.memory import RANK_SHIFT, WINDOWS
from bitwatch.probes.replay.ptx.syntax import (
    SINK,
    Brackets,
    Function,
    Integer,
    Malformed,
    Name,
    Operand,
    Statement,
    Variable,
    Vector,
)
from bitwatch.probes.replay.ptx.types import PRED, TYPES, U32, U64, Modifiers, PtxType, Unsupported

_COMPONENTS = {letter: index for letters in ("xyzw", "rgba") for index, letter in enumerate(letters)}


@dataclass(frozen=True)
class Register:
    slot: int
    name: str
    type: PtxType
    declaration: Variable


@dataclass
class Linker:
    """What the decoders of one program share."""

    layout: Layout
    mma: str
    """The model of the matrix unit."""
    mma_is_known: bool
    """False where the model is a mere default, so that a sum which units round differently is inexact."""
    registers: dict[tuple[Variable, str], Register] = field(default_factory=dict)

    def register(self, declaration: Variable, name: str) -> Register:
        if (declaration, name) not in self.registers:
            if declaration.type is None or declaration.shape:
                raise Malformed(f"{name} cannot be a register")
            self.registers[declaration, name] = Register(len(self.registers), name, declaration.type, declaration)
        return self.registers[declaration, name]


CARRY, STACK_TOP = Name("(carry)"), Name("(stack)")
_HIDDEN = {CARRY.text: Variable("carry", "reg", PRED, 0), STACK_TOP.text: Variable("stack", "reg", U64, 0)}


class Decoder:
    """A builder claims every modifier that it honours, and raises Unsupported or Malformed for what it cannot do."""

    def __init__(self, linker: Linker, function: Function, statement: Statement) -> None:
        self.linker, self.function, self.statement = linker, function, statement
        self.modifiers = Modifiers(statement.modifiers)
        self.reads: list[int] = []
        self.writes: list[int | None] = []
        """A slot for each writer, in the order in which they were made. None is a sink."""
        self.may_be_inexact = False
        self.polls = Poll.NOBODY

    def operands(self, *counts: int) -> tuple[Operand, ...]:
        if len(found := self.statement.operands) not in counts:
            self.modifiers.finish()  # one that is not known here may be what calls for those operands
            wanted = " or ".join(map(str, counts))
            raise Malformed(f"{self.statement.instruction} takes {wanted} operands, not {len(found)}")
        return found

    def elements(self, operand: Operand, count: int | None = None) -> tuple[Operand, ...]:
        """Those of `{a, b}` or of a vector register. Anything else is its own one element."""
        items = operand.items if isinstance(operand, Vector) else (operand,)
        if isinstance(operand, Name) and (found := self.variable(operand)) and found.space == "reg" and found.width > 1:
            items = tuple(Name(f"{operand.text}.{letter}") for letter in "xyzw"[: found.width])
        elif isinstance(operand, Name) and count == 4 and operand.text in VECTORS:
            items = tuple(Name(f"{operand.text}.{letter}") for letter in "xyzw")
        if count is not None and len(items) != count:
            raise Malformed(f"{self.statement.instruction} needs {count} elements in a vector, not {len(items)}")
        return items

    def whole_number(self, operand: Operand) -> int:
        if not isinstance(operand, Integer):
            raise Malformed(f"{self.statement.instruction} needs a whole number for one of its operands")
        return operand.value

    def variable(self, name: Name) -> Variable | None:
        return _HIDDEN.get(name.text) or self.statement.scope.find(name.text)

    def register(self, operand: Operand) -> Register | None:
        if not isinstance(operand, Name):
            return None
        stem, _, part = operand.text.partition(".")
        found = self.variable(Name(stem) if part else operand)
        if found is None or found.space != "reg":
            return None
        if found.width == 1 and part:
            raise Unsupported(f"the selector .{part} is not supported")
        if found.width > 1 and _COMPONENTS.get(part, found.width) >= found.width:
            raise Malformed(f"{stem} is a vector, and one of its elements is needed here")
        return self.linker.register(found, f"{stem}.{'xyzw'[_COMPONENTS[part]]}" if part else stem)

    def reader(self, operand: Operand, kind: PtxType) -> Reader:
        """Gives the type's dtype. A wider register is cut to it."""
        dtype = kind.dtype
        if isinstance(operand, Vector) and len(operand.items) == 1:
            operand = operand.items[0]
        if not isinstance(operand, Name):
            value = immediate(operand, kind).view(dtype)
            return lambda _: value
        if (register := self.register(operand)) is None:
            return self._symbol(operand, kind)
        slot, storage = register.slot, kind.storage
        self._check_fit(register, kind, operand)
        self.reads.append(slot)
        if operand.negated:
            return lambda lanes: ~lanes[slot]
        if operand.offset:
            offset = immediate(Integer(operand.offset), kind)
            return lambda lanes: (lanes[slot].astype(storage, copy=False) + offset).view(dtype)
        if register.type.bits > kind.bits:
            return lambda lanes: lanes[slot].astype(storage).view(dtype)
        return (lambda lanes: lanes[slot]) if dtype == storage else lambda lanes: lanes[slot].view(dtype)

    def writer(self, operand: Operand, kind: PtxType) -> Writer:
        """Takes any dtype of the type's width. A wider register gets the value extended by the type's sign."""
        if isinstance(operand, Vector) and len(operand.items) == 1:
            operand = operand.items[0]
        if operand == SINK:
            self.writes.append(None)
            return lambda _, __: None
        register = self.register(operand)
        if register is None or not isinstance(operand, Name) or operand.negated or operand.offset:
            if isinstance(operand, Name) and register is None:
                raise Malformed(f"{operand.text} is not a declared register")
            raise Malformed("a result needs a register")
        self._check_fit(register, kind, operand)
        self.writes.append(slot := register.slot)
        storage = register.type.storage
        source = kind.dtype if kind.kind == "signed" else kind.storage

        def write(lanes: Lanes, values: Array) -> None:
            lanes[slot] = values if values.dtype is storage else values.view(storage)

        def extend(lanes: Lanes, values: Array) -> None:
            lanes[slot] = values.view(source).astype(storage)

        return extend if register.type.bits > kind.bits else write

    def _check_fit(self, register: Register, kind: PtxType, name: Name) -> None:
        bits = register.type.bits
        if bits < kind.bits or (bits != kind.bits and (kind is PRED or bits > 64)) or (name.negated and bits > 1):
            raise Malformed(f"{register.name} is .{register.type.name}, where .{kind.name} is needed")
        if name.element or name.index or (name.offset and kind.kind not in ("bits", "signed", "unsigned")):
            raise Malformed(f"{register.name} takes no index or offset here")

    def _symbol(self, name: Name, kind: PtxType) -> Reader:
        layout, offset = self.linker.layout, name.offset
        if name.text == "%is_explicit_cluster" and kind is PRED:
            is_explicit = bool(layout.launch.cluster) or "reqnctapercluster" in layout.entry.directives
            return lambda _: np.full(1, is_explicit != name.negated)
        if kind.kind not in ("bits", "signed", "unsigned") or kind.bits > 64:
            if self.variable(name) is None and kind is PRED:
                special_register(name.text)  # one that exists is refused as unsupported
            raise Malformed(f"{name.text} is not a declared .{kind.name} register")

        def as_kind(address: int) -> Array:
            return immediate(Integer(address), kind).view(kind.dtype)

        if name.index:
            return self._indexed(name, kind)
        if variable := self.variable(name):
            offset += layout.address_of(variable) + name.element * variable.element_size
            if layout.space_of(variable) == "local":
                return lambda lanes: as_kind(layout.frame_start(lanes.depth) + offset)
            if variable.space == "shared":
                return self._in_own_block(lambda _: as_kind(layout.dynamic_shared_start * variable.external + offset))
        elif function := layout.module.functions.get(name.text):
            offset += layout.function_address(function)
        elif name.text == "%reserved_smem_offset_1":
            offset += layout.address_of(RESERVED_SHARED)
            return self._in_own_block(lambda _: as_kind(offset))
        elif name.text in ("%envreg1", "%envreg2"):
            return _of_whole_grid(as_kind(divmod(layout.address_of(GRID_WORKSPACE), 1 << 32)[name.text == "%envreg2"]))
        elif name.text in CLOCKS:
            clock = clock_register(name.text, self.statement.line)
            return lambda lanes: clock(lanes).astype(kind.dtype)
        else:
            special, added = special_register(name.text), as_kind(offset)
            return lambda lanes: special(lanes).astype(kind.dtype) + added
        value = as_kind(offset)
        return lambda _: value

    def _in_own_block(self, address: Reader) -> Reader:
        if self.linker.layout.cluster == (1, 1, 1):
            return address

        def read(lanes: Lanes) -> Array:
            plain = address(lanes)
            ranked: Array = plain + (lanes.batch.ranks(lanes.threads) << RANK_SHIFT).astype(plain.dtype)
            return ranked

        return read

    def _indexed(self, name: Name, kind: PtxType) -> Reader:
        variable, register = self.variable(name), self.register(Name(name.index or ""))
        if not (variable and register and register.type.bits in (16, 32, 64)):
            raise Malformed(f"{name.text}[{name.index}] needs an array and a register")
        start, stride = self._symbol(replace(name, index=None), kind), variable.element_size
        index = self.reader(Name(register.name), TYPES[f"s{register.type.bits}"])
        return lambda lanes: start(lanes) + (index(lanes).astype(np.int64) * stride).astype(kind.dtype)

    def space(self, *allowed: str) -> str:
        """Claim the state space. An instruction that names none takes generic addresses."""
        spellings = {"shared::cta": "shared", "shared::cluster": "shared"}
        spellings |= {"param::entry": "param", "param::func": "param"}
        word = self.modifiers.optional(*allowed, *(each for each, space in spellings.items() if space in allowed))
        return spellings.get(word, word) if word else "generic"

    def address(self, operand: Operand, space: str) -> Reader:
        """Gives uint64 addresses in that space."""
        if isinstance(operand, Name) and (variable := self.variable(operand)) and variable.shape:
            operand = Brackets((operand,))  # as in `table[3]`
        if not isinstance(operand, Brackets) or len(operand.items) != 1:
            raise Malformed(f"{self.statement.instruction} needs an address in [brackets]")
        [inner] = operand.items
        if isinstance(inner, Name) and (register := self.register(inner)):
            if register.type.bits == 64 and space not in WINDOWS:
                return self.reader(inner, U64)
            if space not in WINDOWS or register.type.bits < 64:
                narrow = self.reader(inner, U32)
                return lambda lanes: narrow(lanes).astype(np.uint64)
            wide = self.reader(inner, U64)  # a GPU heeds only the low half of a shared or local address
            return lambda lanes: wide(lanes) & np.uint64(0xFFFF_FFFF)
        read = self.reader(inner, U64)
        if isinstance(inner, Name) and (variable := self.variable(inner)):
            home = self.linker.layout.space_of(variable)
            if space == "generic" and home in WINDOWS:
                return lambda lanes: read(lanes) + np.uint64(WINDOWS[home])
            if space not in ("generic", home, variable.space):
                raise Malformed(f"{variable.name} is in .{variable.space} memory, not .{space}")
        return read

    def flags_reader(self, operand: Operand) -> Reader:
        """The inexact flags of the registers of one operand, for a step that tells its operands apart."""
        if isinstance(operand, Vector | Brackets):
            readers = [self.flags_reader(item) for item in operand.items]

            def combined(lanes: Lanes) -> Array:
                inexact = EXACT
                for read in readers:
                    inexact = either(inexact, read(lanes))
                return inexact

            return combined
        with contextlib.suppress(Malformed):  # an image's coordinates may be a whole vector register
            if register := self.register(operand):
                slot = ~register.slot
                return lambda lanes: lanes[slot]
        return lambda _: EXACT

    def inexact_source(self, kind: Inexact) -> Callable[[Lanes], np.uint8]:
        """For an instruction that may itself give an inexact value. Call it when it does: it gives the flag."""
        self.may_be_inexact = True
        statement = self.statement

        def raise_flag(lanes: Lanes) -> np.uint8:
            lanes.batch.state.inexact_sources.setdefault((kind, statement.instruction), statement.line)
            return np.uint8(kind)

        return raise_flag


def _of_whole_grid(value: Array) -> Reader:
    def read(lanes: Lanes) -> Array:
        if not lanes.batch.state.is_whole_grid:
            raise Unsupported("it leads to a grid-wide sync, which needs every block")
        return value

    return read


Builder = Callable[[Decoder], Step | Control]
