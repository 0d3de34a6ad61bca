"""A PTX module as the parser gives it."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path

from bitwatch.probes.errors import UserError
from bitwatch.probes.replay.ptx.types import PtxType


class Malformed(Exception):
    """PTX that no assembler would take. Whoever knows the line turns it into `bad_ptx`."""


def bad_ptx(path: Path, line: int, problem: object) -> UserError:
    return UserError(f"{path}, line {line}: {problem}. Check that it is the whole PTX, as the compiler wrote it.")


@dataclass(frozen=True)
class Integer:
    value: int
    unsigned: bool = False


@dataclass(frozen=True)
class Real:
    bits: int
    width: int
    """32 for a 0f literal. Any other is a double."""


@dataclass(frozen=True)
class Name:
    """A register, a variable, a label or a function."""

    text: str
    negated: bool = False
    offset: int = 0
    element: int = 0
    """As in `table[3]`, which counts in elements."""
    index: str | None = None
    """As in `table[%r1]`, a register that counts further elements."""
    byte: int | None = None
    """In an initialiser, which one byte of the address is meant."""


@dataclass(frozen=True)
class Vector:
    items: tuple["Operand", ...]


@dataclass(frozen=True)
class Pair:
    first: "Operand"
    second: "Operand"


@dataclass(frozen=True)
class Brackets:
    """An address, or an image with its coordinates."""

    items: tuple["Operand", ...]


@dataclass(frozen=True)
class Arguments:
    items: tuple["Operand", ...]


Operand = Integer | Real | Name | Vector | Pair | Brackets | Arguments
SINK = Name("_")


@dataclass(frozen=True, eq=False)
class Variable:
    name: str
    space: str
    type: PtxType | None
    """None for an opaque one, such as a texture reference."""
    line: int
    alignment: int = 1
    width: int = 1
    """2 or 4 for a vector."""
    shape: tuple[int, ...] = ()
    external: bool = False
    initial: tuple[tuple[int, Operand], ...] = ()
    """Values by element."""

    @property
    def element_size(self) -> int:
        return (self.type.size if self.type else 8) * self.width

    @property
    def size(self) -> int:
        return self.element_size * math.prod(self.shape)


@dataclass(eq=False)
class Scope:
    parent: "Scope | None" = None
    variables: dict[str, Variable] = field(default_factory=dict)
    numbered: dict[str, tuple[int, Variable]] = field(default_factory=dict)
    """`%r<8>` is here as `%r`, with its count."""
    labels: dict[str, int] = field(default_factory=dict)
    """The index of the statement that each stands before."""
    branch_targets: dict[str, tuple[str, ...]] = field(default_factory=dict)

    def outwards(self) -> list["Scope"]:
        return [self, *(self.parent.outwards() if self.parent else ())]

    def find(self, name: str) -> Variable | None:
        if name in self.variables:
            return self.variables[name]
        if self.numbered and (digits := re.search(r"\d{1,9}$", name)):
            for cut in range(digits.start(), len(name)):  # the stem may itself end in a digit
                if (entry := self.numbered.get(name[:cut])) and int(name[cut:]) < entry[0]:
                    return entry[1]
        return self.parent.find(name) if self.parent else None


@dataclass(frozen=True)
class SourceLine:
    file: int
    line: int
    inlined_at: "SourceLine | None" = None
    """The outermost call."""


@dataclass(frozen=True, eq=False)
class Statement:
    line: int
    opcode: str
    modifiers: tuple[str, ...]
    operands: tuple[Operand, ...]
    guard: Name | None
    scope: Scope
    source: SourceLine | None

    @property
    def instruction(self) -> str:
        return ".".join((self.opcode, *self.modifiers))


@dataclass(eq=False)
class Function:
    name: str
    line: int
    is_entry: bool
    scope: Scope
    parameters: list[Variable] = field(default_factory=list)
    results: list[Variable] = field(default_factory=list)
    directives: dict[str, tuple[int, ...]] = field(default_factory=dict)
    statements: list[Statement] | None = None
    """None if it is only declared."""


@dataclass
class Module:
    path: Path
    lines: list[str]
    scope: Scope = field(default_factory=Scope)
    functions: dict[str, Function] = field(default_factory=dict)
    files: dict[int, str] = field(default_factory=dict)
    version: tuple[int, ...] = ()
    is_debug: bool = False
    """Whether its target says `debug`, as after nvcc -G."""

    def text_of(self, line: int) -> str:
        return " ".join(self.lines[line - 1].partition("//")[0].split())

    def source_in_words(self, source: SourceLine | None) -> str | None:
        if source is None:
            return None
        place = f"{self.files.get(source.file, f'file {source.file}')}:{source.line}"
        return f"{place}, inlined at {self.source_in_words(source.inlined_at)}" if source.inlined_at else place
