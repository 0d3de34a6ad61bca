"""The contents of a .pte as text for people."""

from collections.abc import Iterator, Sequence

from bitwatch.probes.errors import listing
from bitwatch.probes.pte.contents import Argument, Call, Contents, Interface, StoredConstant


def contents_lines(contents: Contents) -> Iterator[str]:
    for method in contents.methods or ():
        yield from _interface_lines(method)
    if contents.ops is not None:
        yield from _op_lines(contents.ops)
    if contents.constants is not None:
        yield from _constant_lines(contents.constants)
    for what in contents.opaque:
        yield f"opaque, so known only by its hash: {what}"


def _interface_lines(method: Interface) -> Iterator[str]:
    yield f"method {method.name}"
    for which, arguments in (("input", method.inputs), ("output", method.outputs), ("state", method.state)):
        for each in arguments:
            order = f", dimensions in the order {each.traits['dim_order']}" if "dim_order" in each.traits else ""
            yield f"  {which} {each.name}: {each.text}{order}"
    for each_call in method.delegates:
        ops = "opaque" if each_call.opaque else f"{each_call.ops:,} ops"
        yield f"  delegate {each_call.backend}: {ops}, {each_call.bytes:,} bytes"
    kernels = method.undelegated_kernels
    if method.delegates or kernels:
        yield f"  undelegated kernels: {sum(kernels.values()):,}"
        yield from (f"    {count:>5,}  {name}" for name, count in kernels.items())
        yield f"  planned memory: {method.planned_bytes:,} bytes"


def _op_lines(calls: Sequence[Call]) -> Iterator[str]:
    for last, call in zip([None, *calls], calls, strict=False):
        if last is None or last.method != call.method:
            yield from (f"method {call.method}", f"  {call.backend}")
        elif last.backend != call.backend or (call.backend != "portable" and last.instruction != call.instruction):
            yield f"  {call.backend}"
        arguments = (("" if each.name.isdecimal() else f"{each.name}=") + _spelt(each) for each in call.arguments)
        outputs = ", ".join(map(_spelt, call.outputs)) or "none"
        yield f"  {call.index:>5}  {call.name}({', '.join(arguments)}) -> {outputs}"
    yield f"{len(calls):,} ops"


def _spelt(argument: Argument) -> str:
    if argument.items:
        return f"[{', '.join(map(_spelt, argument.items))}]"
    if argument.id is not None:
        return f"%{argument.id} {argument.text if argument.dtype else argument.kind}"
    if argument.kind == "constant":
        return f"constant {argument.text}" + ("" if argument.value is None else f" = {argument.value}")
    return argument.text


def _constant_lines(constants: Sequence[StoredConstant]) -> Iterator[str]:
    kinds = [f"{each.dtype} {each.shape}" for each in constants]
    width = max(map(len, kinds), default=0)
    for kind, each in zip(kinds, constants, strict=True):
        uses = (
            f"{use.method} {f'op {use.op_index} ({use.op}), ' if use.op else ''}{use.place}" for use in each.used_by
        )
        size = "?" if each.bytes is None else f"{each.bytes:,}"
        name = f"  {each.key}" if each.key and each.key.removeprefix("scale_") != each.sha256 else ""
        yield f"{kind:<{width}} {size:>13} bytes  {(each.sha256 or 'missing')[:16]:<16}  {listing(uses, 3)}{name}"
    yield f"{len(constants):,} constants, {sum(each.bytes or 0 for each in constants):,} bytes"
