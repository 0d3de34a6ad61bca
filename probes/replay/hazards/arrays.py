"""Which shared array each address is computed from. An index past its end lands in the next, and faults nowhere."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bitwatch.probes.replay.executor.program import Program
from bitwatch.probes.replay.machine.controls import Call
from bitwatch.probes.replay.machine.flow import Instruction
from bitwatch.probes.replay.ptx.syntax import (
    Arguments,
    Brackets,
    Function,
    Integer,
    Name,
    Operand,
    Pair,
    Statement,
    Variable,
    Vector,
)

Origin = frozenset[Variable | None]
"""The arrays that a value may point into. None among them stands for anything else."""
_NUMBER: Origin = frozenset()
_UNKNOWN: Origin = frozenset([None])
Holder = tuple[Variable, str]
"""A register or a parameter."""

_WITH_AN_ARRAY = ("ld", "st", "atom", "red", "ldmatrix", "stmatrix", "wmma", "cp")


class _Assignment(NamedTuple):
    target: Holder
    operation: str
    sources: Sequence[Holder | Origin]


def arrays_meant(program: Program) -> dict[Statement, tuple[Variable, ...]]:
    if len(set(program.layout.shared_arrays.values())) < 2:
        return {}
    own = [each for each in program.instructions if each.counted and not each.refusal]
    origins = _solved([one for each in own for one in _assignments(each, program)])
    meant = {}
    for statement in (each.statement for each in own if each.statement.opcode in _WITH_AN_ARRAY):
        places = [each.items[0] for each in statement.operands if isinstance(each, Brackets) and each.items]
        source = _source(statement, places[0]) if places else _NUMBER
        origin = source if isinstance(source, frozenset) else origins.get(source, _NUMBER)
        if origin and None not in origin:
            meant[statement] = tuple(sorted(filter(None, origin), key=lambda each: each.line))
    return meant


def _solved(assignments: list[_Assignment]) -> dict[Holder, Origin]:
    """A register that is assigned in several places may hold any of those values."""
    origins: dict[Holder, Origin] = {}
    changed = True
    while changed:
        changed = False
        for target, operation, sources in assignments:
            given = [each if isinstance(each, frozenset) else origins.get(each) for each in sources]
            if None not in given:
                new = _result(operation, [each for each in given if each is not None])
                new = _either([new, origins.get(target, new)])
                changed |= origins.get(target) != new
                origins[target] = new
    return origins


def _either(origins: Sequence[Origin]) -> Origin:
    joined = _NUMBER.union(*origins)
    return _UNKNOWN if None in joined or (joined and not all(origins)) else joined


def _result(operation: str, origins: list[Origin]) -> Origin:
    pointers = [each for each in origins if each]
    if not pointers:
        return _NUMBER
    if operation == "selp":
        return _either(origins[:2])
    if operation == "sub" and origins[0] == origins[1] and len(origins[0]) == 1 and None not in origins[0]:
        return _NUMBER
    base = {"sub": 0, "mapa": 0, "mad": 2, "mov": 0, "cvt": 0, "cvta": 0, "align": 0}.get(operation)
    keeps = operation in ("add", "or", "xor") or (base is not None and origins[base])
    return pointers[0] if keeps and len(pointers) == 1 else _UNKNOWN


def _assignments(instruction: Instruction, program: Program) -> Iterator[_Assignment]:
    statement, action = instruction.statement, instruction.action
    operation, operands = statement.opcode, statement.operands
    if isinstance(action, Call):
        *_, arguments = (each.items for each in (Arguments(()), *operands[1:]) if isinstance(each, Arguments))
        formals = action.callee.parameters if isinstance(action.callee, Function) else []
        for formal, actual in zip(formals, arguments, strict=False):
            origin = _UNKNOWN if program.layout.function_addresses else _source(statement, actual)
            yield _Assignment((formal, formal.name), "mov", [origin])
        operands = operands[:1] if isinstance(operands[0], Arguments) else ()
    elif not instruction.writes and not (operation == "st" and "param" in statement.modifiers):
        return
    sources = [_source(statement, each) for each in operands[1:]]
    if operation in ("ld", "st") and "param" in statement.modifiers and _is_passed(statement, program):
        operands, operation = [each.items[0] if isinstance(each, Brackets) else each for each in operands], "mov"  # type: ignore[assignment]
        sources = [_source(statement, operands[1])]
    elif operation == "and" and isinstance(mask := operands[-1], Integer) and mask.value >> 24 & 0xFF == 0xFF:
        operation = "align"
    for name in _names(operands[0]) if operands else ():
        if not isinstance(target := _source(statement, name), frozenset):
            yield _Assignment(target, operation, sources)


def _is_passed(statement: Statement, program: Program) -> bool:
    """Whether it moves the whole of a call's argument."""
    place = next((each.items[0] for each in statement.operands if isinstance(each, Brackets)), None)
    if not isinstance(place, Name) or (variable := statement.scope.find(place.text)) is None or variable.shape:
        return False
    return statement.opcode == "st" or any(variable in each.parameters for each in program.layout.functions[1:])


def _names(operand: Operand) -> list[Operand]:
    if isinstance(operand, Pair):
        return [operand.first, operand.second]
    return list(operand.items) if isinstance(operand, Vector | Arguments) else [operand]


def _source(statement: Statement, operand: Operand) -> Holder | Origin:
    if isinstance(operand, Vector):
        return _UNKNOWN
    if not isinstance(operand, Name) or (variable := statement.scope.find(operand.text.partition(".")[0])) is None:
        return _NUMBER
    if variable.space in ("reg", "param"):
        return variable, operand.text
    return frozenset([variable]) if variable.space == "shared" else _NUMBER
