"""Binding arithmetic formulas to a statement's operands, and fusing a multiplication with an addition as ptxas does."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.arithmetic.formula import Formula, FormulaMaker
from bitwatch.probes.replay.arithmetic.table import FORMULAS
from bitwatch.probes.replay.machine.decoder import CARRY, Builder, Decoder, Linker
from bitwatch.probes.replay.machine.flow import Block, Instruction, decode
from bitwatch.probes.replay.machine.inexact import EXACT, Inexact
from bitwatch.probes.replay.machine.lanes import Lanes, Step
from bitwatch.probes.replay.ptx.syntax import SINK, Function, Malformed, Name, Operand, Pair, Scope, Variable
from bitwatch.probes.replay.ptx.types import PRED, TYPES, Modifiers, PtxType, Unsupported

_SIGNS = {"f32": 1 << 31, "f64": 1 << 63, "f16": 0x8000, "bf16": 0x8000, "f16x2": 0x8000_8000, "bf16x2": 0x8000_8000}
_FOLDED = ("mov", "neg", "add", "sub", "mul")


def builder_for(make: FormulaMaker) -> Builder:
    def build(decoder: Decoder) -> Step:
        if not decoder.statement.operands:
            raise Malformed(f"{decoder.statement.instruction} has no operands")
        target, *sources = decoder.statement.operands
        formula = make(decoder.modifiers, len(sources))
        decoder.modifiers.finish()  # one that is left may be why the operands are not as the formula has them
        decoder.operands(1 + len(formula.arguments))
        targets = [target.first, target.second] if isinstance(target, Pair) else [target]
        if len(targets) > len(formula.results):
            raise Unsupported("a second result is not supported here")
        step = _bind(decoder, formula, [*targets, SINK][: len(formula.results)], sources)
        return _selecting(decoder, formula, step, sources) if decoder.statement.opcode in ("selp", "slct") else step

    return build


def _selecting(decoder: Decoder, formula: Formula, step: Step, sources: Sequence[Operand]) -> Step:
    """An inexact value that is not chosen must earn the other no tolerance."""
    *choices, in_condition = map(decoder.flags_reader, sources)
    condition, kind = decoder.reader(sources[2], formula.arguments[2]), formula.arguments[0]

    def run(lanes: Lanes) -> None:
        if lanes.inexact is not EXACT:
            flags = (each(lanes).astype(kind.storage).view(kind.dtype) for each in choices)
            chosen = formula.compute(*flags, condition(lanes)).view(kind.storage).astype(np.uint8)
            lanes.inexact = chosen | in_condition(lanes)
        step(lanes)

    return run


def _bind(decoder: Decoder, formula: Formula, targets: Sequence[Operand], sources: Sequence[Operand]) -> Step:
    readers = [decoder.reader(*pair) for pair in zip(sources, formula.arguments, strict=True)]
    readers += [decoder.reader(CARRY, PRED)] if formula.reads_carry else []
    writers = [decoder.writer(*pair) for pair in zip(targets, formula.results, strict=True)]
    writers += [decoder.writer(CARRY, PRED)] if formula.writes_carry else []
    compute, write = formula.compute, writers[0]
    flag = decoder.inexact_source(Inexact.APPROXIMATE) if formula.approximate else None

    def run(lanes: Lanes) -> None:
        results = compute(*[read(lanes) for read in readers])
        for each, values in zip(writers, results if len(writers) > 1 else (results,), strict=True):
            each(lanes, values)
        if flag:
            lanes.inexact = np.bitwise_or(lanes.inexact, flag(lanes))

    if flag or len(writers) > 1 or len(readers) != 2:
        return run
    first, second = readers
    return lambda lanes: write(lanes, compute(first(lanes), second(lanes)))


@dataclass(eq=False)
class _Product:
    index: int
    flavour: frozenset[str]
    is_needed: bool = False
    """Whether something other than a fusable addition uses it."""


@dataclass(frozen=True)
class _Use:
    product: _Product
    negated: bool


def contract(linker: Linker, function: Function, block: Block, apply: bool) -> int:
    """How many additions of the block can be fused with a multiplication into one rounding. With `apply`, they are.

    The rule is what ptxas 13 is seen to do: neither has a rounding mode, both are in one basic block, and nothing but
    such additions uses the product, be it through mov or neg. Of two products, the first operand's is fused. A product
    of constants is worked out beforehand, and nothing is fused in a debug build.
    """
    if linker.layout.module.is_debug:
        return 0
    fused = {}
    for index, uses in _additions(linker, function, block).items():
        if (side := next((side for side, use in uses.items() if not use.product.is_needed), None)) is not None:
            fused[index] = (side, uses[side])
    factors: dict[_Product, tuple[Variable, ...]] = {}
    for index, (side, use) in fused.items() if apply else ():
        if use.product not in factors:
            multiplication = block.instructions[use.product.index]
            kind = _type(use.product.flavour)
            factors[use.product] = tuple(Variable(name, "reg", kind, 0) for name in ("(left)", "(right)"))
            block.instructions[use.product.index] = _keeping(linker, function, multiplication, factors[use.product])
        block.instructions[index] = _fused(linker, function, block.instructions[index], side, use, factors[use.product])
    return len(fused)


def _type(flavour: frozenset[str]) -> PtxType:
    return TYPES[next(word for word in flavour if word in _SIGNS)]


def _flavour(instruction: Instruction) -> frozenset[str] | None:
    words = frozenset(instruction.statement.modifiers) - ({"sat"} if instruction.statement.opcode != "mul" else set())
    plain = len(words - {"ftz"}) == 1 and words - {"ftz"} <= _SIGNS.keys()
    return words if plain and not instruction.refusal else None


def _additions(linker: Linker, function: Function, block: Block) -> dict[int, dict[int, _Use]]:
    """By index, those that add a product, and which of their operands are one."""
    held: dict[int | None, _Use] = {}
    additions: dict[int, dict[int, _Use]] = {}
    constants: set[int | None] = set()
    for index, each in enumerate(block.instructions):
        opcode, result = each.statement.opcode, None
        uses = [held[slot] for slot in each.reads if slot in held]
        flavour = _flavour(each) if uses or opcode == "mul" else None
        is_copy = opcode == "mov" and len(each.reads) == len(each.writes) == 1 and not each.guard
        is_constant = opcode in _FOLDED and not each.guard and constants.issuperset(each.reads)
        is_constant &= bool(each.reads) or not any(isinstance(one, Name) for one in each.statement.operands[1:])
        (constants.update if is_constant else constants.difference_update)(each.writes)
        if uses and opcode in ("add", "sub") and len({use.product for use in uses}) == len(uses):
            decoder = Decoder(linker, function, each.statement)
            registers = enumerate(map(decoder.register, each.statement.operands[1:]))
            sides = {side: held[found.slot] for side, found in registers if found and found.slot in held}
            additions[index] = {side: use for side, use in sides.items() if use.product.flavour == flavour}
            uses = [use for use in uses if use.product.flavour != flavour]
        elif uses and (is_copy or (opcode == "neg" and flavour == uses[0].product.flavour and not each.guard)):
            result, uses = _Use(uses[0].product, uses[0].negated != (opcode == "neg")), []
        elif opcode == "mul" and flavour and not each.guard and not is_constant:
            result = _Use(_Product(index, flavour), False)
        overwritten = [held.pop(slot) for slot in each.writes if slot in held]
        for use in uses + overwritten if each.guard else uses:
            use.product.is_needed = True
        if result:
            held[each.writes[0]] = result
    for slot, use in held.items():
        use.product.is_needed |= slot is not None and bool(block.alive_after >> slot & 1)
    return additions


def _with_factors(decoder: Decoder, factors: tuple[Variable, ...]) -> list[Name]:
    scope = Scope(decoder.statement.scope, {each.name: each for each in factors})
    decoder.statement = replace(decoder.statement, scope=scope)
    return [Name(each.name) for each in factors]


def _keeping(linker: Linker, function: Function, original: Instruction, factors: tuple[Variable, ...]) -> Instruction:
    """The multiplication also sets its factors aside, since their registers may change before the addition."""

    def build(decoder: Decoder) -> Step:
        plain, (target, *sources) = FORMULAS["mul"](decoder.modifiers, 2), decoder.operands(3)
        formula = replace(plain, compute=lambda a, b: (plain.compute(a, b), a, b), results=plain.results * 3)
        return _bind(decoder, formula, [target, *_with_factors(decoder, factors)], sources)

    return decode(linker, function, original.statement, build)


def _fused(
    linker: Linker, function: Function, original: Instruction, side: int, use: _Use, factors: tuple[Variable, ...]
) -> Instruction:
    subtracts, kind = original.statement.opcode == "sub", _type(use.product.flavour)
    sign = np.array(_SIGNS[kind.name], kind.storage)

    def signed(values: Array, negated: bool) -> Array:
        return (values.view(kind.storage) ^ sign).view(kind.dtype) if negated else values

    def build(decoder: Decoder) -> Step:
        decoder.modifiers = Modifiers(["rn", *decoder.modifiers.left])
        fma, (target, *sources) = FORMULAS["fma"](decoder.modifiers, 3), decoder.operands(3)
        minus_product, minus_addend = use.negated != (subtracts and side == 1), subtracts and side == 0
        formula = replace(
            fma, compute=lambda a, b, c: fma.compute(signed(a, minus_product), b, signed(c, minus_addend))
        )
        return _bind(decoder, formula, [target], [*_with_factors(decoder, factors), sources[1 - side]])

    fused = decode(linker, function, original.statement, build)
    return original if fused.refusal else fused
