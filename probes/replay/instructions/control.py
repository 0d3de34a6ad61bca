"""Branches, ends of threads, barriers, and calls with the places that their arguments and results pass through."""

import numpy as np

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.instructions.memory import side_by_side
from bitwatch.probes.replay.machine.controls import Barrier, Call, ClusterWait, Exchange, Jump, Leave, Place
from bitwatch.probes.replay.machine.decoder import Builder, Decoder
from bitwatch.probes.replay.machine.faults import Fault
from bitwatch.probes.replay.machine.inexact import EXACT
from bitwatch.probes.replay.machine.lanes import Lanes, Step
from bitwatch.probes.replay.ptx.syntax import Arguments, Function, Malformed, Name, Operand, Scope, Variable
from bitwatch.probes.replay.ptx.types import B32, PRED, U32, U64, PtxType, Unsupported


def _label(scope: Scope, label: Operand) -> int:
    if not isinstance(label, Name):
        raise Malformed("a branch needs a label")
    if (owner := next((each for each in scope.outwards() if label.text in each.labels), None)) is None:
        raise Malformed(f"the label {label.text} is not defined")
    return owner.labels[label.text]


def _branch(decoder: Decoder) -> Jump:
    decoder.modifiers.flag("uni")
    return Jump((_label(decoder.statement.scope, decoder.operands(1)[0]),))


def _indexed_branch(decoder: Decoder) -> Jump:
    decoder.modifiers.required("idx")
    decoder.modifiers.flag("uni")
    index, table = decoder.operands(2)
    for scope in decoder.statement.scope.outwards():
        if isinstance(table, Name) and (labels := scope.branch_targets.get(table.text)):
            return Jump(tuple(_label(scope, Name(label)) for label in labels), decoder.reader(index, U32))
    raise Malformed("brx.idx needs the label of a .branchtargets list")


def _leave(decoder: Decoder) -> Leave:
    decoder.modifiers.flag("uni")
    decoder.operands(0)
    return Leave(whole_thread=decoder.function.is_entry or decoder.statement.opcode == "exit")


def _aborting(what: str) -> Step:
    def run(lanes: Lanes) -> None:
        raise Fault(lanes.threads[0], "trap", what)

    return run


def _trap(decoder: Decoder) -> Step:
    decoder.operands(0)
    return _aborting("aborts the launch")


def _cluster_barrier(decoder: Decoder) -> ClusterWait | Step:
    decoder.modifiers.flag("aligned")
    decoder.modifiers.optional("release", "relaxed", "acquire")
    decoder.operands(0)
    if decoder.modifiers.required("arrive", "wait") == "wait":
        return ClusterWait()

    def arrive(lanes: Lanes) -> None:
        phases = lanes.batch.cluster_phases
        phases[lanes.threads] += 1
        lanes.memory.monitor.cluster_arrive(decoder.statement, lanes.threads, phases[lanes.threads])

    return arrive


def _barrier(decoder: Decoder) -> Barrier | Exchange | ClusterWait | Step:
    modifiers = decoder.modifiers
    if modifiers.flag("cluster"):
        return _cluster_barrier(decoder)
    if modifiers.flag("warp"):
        modifiers.required("sync")
        members = decoder.reader(decoder.operands(1)[0], B32)
        return Exchange("bar.warp", members, (), lambda _threads, _members, inexact: (inexact,), ())
    modifiers.flag("cta")
    modifiers.flag("aligned")
    mode = modifiers.required("sync", "arrive", "red")
    reduction = modifiers.required("popc", "and", "or") if mode == "red" else None
    kind = modifiers.type("u32" if reduction == "popc" else "pred") if reduction else None
    modifiers.finish()
    if kind is None:
        number, *count = decoder.operands(*((1, 2) if mode == "sync" else (2,)))
        return Barrier(decoder.reader(number, U32), decoder.reader(count[0], U32) if count else None, mode == "sync")
    target, number, *count, vote = decoder.operands(3, 4)
    readers = decoder.reader(number, U32), decoder.reader(count[0], U32) if count else None
    return Barrier(*readers, True, reduction, decoder.reader(vote, PRED), decoder.writer(target, kind))


def place_of(decoder: Decoder, operand: Operand, formal_type: PtxType | None = None) -> Place:
    """A constant has the type of the parameter that it is for."""
    variable = decoder.variable(operand) if isinstance(operand, Name) else None
    if variable and variable.space == "param":
        if decoder.linker.layout.space_of(variable) != "local":
            raise Unsupported("passing on a kernel's own parameter is not supported")
        return _in_frame(decoder, variable)
    elements = decoder.elements(operand)
    registers = [register for each in elements if (register := decoder.register(each))]
    if (kind := registers[0].type if registers else formal_type) is None:
        raise Unsupported("a constant as an argument of an indirect call is not supported")
    readers, inexact = [decoder.reader(each, kind) for each in elements], decoder.flags_reader(operand)

    def get(lanes: Lanes) -> tuple[Array, Array]:
        data, flags = side_by_side([read(lanes) for read in readers], lanes.count).view(np.uint8), inexact(lanes)
        return data, flags if flags is EXACT else np.broadcast_to(flags[:, None], data.shape)

    def put(lanes: Lanes, data: Array, flags: Array) -> None:
        for register, values in zip(registers, np.ascontiguousarray(data).view(kind.storage).T.copy(), strict=True):
            lanes[register.slot] = values
            lanes[~register.slot] = flags if flags is EXACT else np.bitwise_or.reduce(flags, axis=1)

    return Place(kind.size * len(elements), get, put)


def _in_frame(decoder: Decoder, variable: Variable) -> Place:
    layout, size = decoder.linker.layout, variable.size
    offset = layout.address_of(variable)
    return Place(
        size,
        lambda lanes: lanes.memory.frame_bytes(lanes.threads, layout.frame_start(lanes.depth) + offset, size),
        lambda lanes, *given: lanes.memory.set_frame_bytes(
            lanes.threads, layout.frame_start(lanes.depth) + offset, *given
        ),
    )


def _call(decoder: Decoder) -> Call | Step:
    decoder.modifiers.flag("uni")
    first, *rest = decoder.operands(1, 2, 3, 4)
    results, (target, *rest) = (first.items, rest) if isinstance(first, Arguments) and rest else ((), (first, *rest))
    arguments = rest[0].items if rest and isinstance(rest[0], Arguments) else ()
    if decoder.register(target):
        return Call(decoder.reader(target, U64), *(_places(decoder, each, None) for each in (arguments, results)))
    layout = decoder.linker.layout
    if not isinstance(target, Name) or (function := layout.module.functions.get(target.text)) is None:
        raise Malformed("the function that it calls is not declared")
    if function.statements is None:
        return _external(function)
    if function.is_entry or (len(arguments), len(results)) != (len(function.parameters), len(function.results)):
        raise Malformed(f"this call does not fit {function.name}, which is declared at line {function.line}")
    if not all(isinstance(each, Name) and decoder.variable(each) for each in results):
        raise Malformed("a call's result needs a register or a parameter")
    layout.reach(function)
    return Call(function, _places(decoder, arguments, function.parameters), _places(decoder, results, function.results))


def _places(decoder: Decoder, operands: tuple[Operand, ...], formals: list[Variable] | None) -> tuple[Place, ...]:
    return tuple(
        place_of(decoder, each, formals[index].type if formals else None) for index, each in enumerate(operands)
    )


def _external(function: Function) -> Step:
    if function.name == "__assertfail":
        return _aborting("fails an assertion")
    if function.name != "vprintf":
        raise Unsupported(f"{function.name} is not defined in this PTX")

    def note(lanes: Lanes) -> None:
        lanes.batch.state.notes["printf"] = "The kernel calls printf. What it prints is not reproduced or compared."

    return note


CONTROL: dict[str, Builder] = {
    "bar": _barrier,
    "barrier": _barrier,
    "bra": _branch,
    "brx": _indexed_branch,
    "exit": _leave,
    "ret": _leave,
    "trap": _trap,
    "call": _call,
}
