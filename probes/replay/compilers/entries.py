"""The kernels of a PTX module: picking one by name, and the parameters that its source does not show."""

from bitwatch.probes.errors import UserError, listing, one_line
from bitwatch.probes.replay.compilers.nvcc import source_name
from bitwatch.probes.replay.ptx.syntax import Brackets, Function, Module, Name

MOST_HIDDEN = 2


def find_entry(module: Module, asked: str | None, usual: str | None, where: str, key: str) -> Function:
    """The one that is `asked` for; or else the `usual` one, or the only one. `key` is how the user asks."""
    entries = [each for each in module.functions.values() if each.is_entry and each.statements is not None]
    name = asked or usual or ""
    found = (
        [each for each in entries if each.name == name]
        or [each for each in entries if source_name(each.name) == source_name(name)]
        or [each for each in entries if source_name(each.name).rpartition("::")[2] == name]
        or [each for each in entries if not asked or asked in each.name]
    )
    if len(found) == 1:
        return found[0]
    if not entries:
        raise UserError(f"{where} has no kernel. A template needs an explicit instantiation.")
    names = listing((one_line(each.name, 120) for each in found or entries), 12)
    problem = f"has {len(found)} kernels that may be meant" if found else f'has no kernel "{one_line(name, 120)}"'
    raise UserError(f"{where} {problem}. Name one with {key}: {names}.")


def is_from_triton(module: Module, entry: Function) -> bool:
    """Nothing in the text says so, but nvcc signs its PTX otherwise, and Triton always fixes the size of a block."""
    return "reqntid" in entry.directives and any("LLVM NVPTX Back-End" in line for line in module.lines[:8])


def hidden_parameters(module: Module, entry: Function) -> int:
    """How many of the last parameters may be the scratch pointers that Triton adds: none, one or two, by release."""
    named = {
        item.text
        for statement in entry.statements or ()
        for operand in statement.operands
        for item in (operand.items if isinstance(operand, Brackets) else (operand,))
        if isinstance(item, Name)
    }
    count = 0
    for parameter in entry.parameters[::-1][:MOST_HIDDEN]:
        # Triton hands them on to the functions that a kernel calls, which need not use them either.
        if parameter.size != 8 or (parameter.name in named and not _only_passes_on(module, entry, parameter.name)):
            break
        count += 1
    return count


def _only_passes_on(module: Module, entry: Function, parameter: str) -> bool:
    statements = entry.statements or []
    loads = [each for each in statements if Brackets((Name(parameter),)) in each.operands]
    registers = {each.operands[0] for each in loads}
    users = [each for each in statements if each not in loads and registers & set(each.operands)]
    is_argument = (each.opcode == "st" and "param" in each.modifiers for each in users)
    return is_from_triton(module, entry) and bool(users) and all(is_argument)
