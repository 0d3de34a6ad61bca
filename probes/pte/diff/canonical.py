"""One hash of all that a program does, whichever way it is stored and its values are numbered."""

import hashlib

from bitwatch.probes.pte.reader.program import Method, Program, Value


def program_sha256(program: Program) -> str:
    methods = {name: method_sha256(method) for name, method in sorted(program.methods.items())}
    opaque = sorted((each.what, each.digest) for each in program.opaque)
    return hashlib.sha256(repr((program.version, methods, opaque)).encode()).hexdigest()


def method_sha256(method: Method, with_constants: bool = True) -> str:
    changing = {*method.inputs, *(value for op in method.ops for value in op.outputs)}
    changing |= {value.root for value in changing}
    numbers: dict[Value, int] = {}

    def described(value: Value) -> object:
        if value in numbers:
            return numbers[value]
        if value.kind == "list":
            return [described(each) for each in value.items]
        # Whether two uses of a fixed value share one entry is a matter of storage.
        if value in changing or (value.kind == "tensor" and not value.constants):
            numbers[value] = len(numbers)
        constants = {role: constant.identity for role, constant in value.constants.items() if with_constants}
        return value.kind, value.literal, value.traits, constants, value.place, value.outer and described(value.outer)

    digest = hashlib.sha256(repr(([*map(described, method.inputs)], method.arenas, method.settings)).encode())
    for op in method.ops:
        inputs = {name: described(value) for name, value in op.inputs.items()}
        digest.update(repr((op.name, op.backend, op.instruction, inputs, [*map(described, op.outputs)])).encode())
    for each in method.partitions:
        whole = each.backend, sorted(each.settings.items()), each.opaque, each.scratch
        digest.update(repr((whole, [*map(described, each.arguments)])).encode())
    unused = sorted(method.unused_constants) if with_constants else []
    digest.update(repr(([*map(described, method.outputs)], unused)).encode())
    return digest.hexdigest()
