"""Comparison and selection."""

import numpy as np

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.arithmetic.bits import BIT_TYPES, BOOLEAN
from bitwatch.probes.replay.arithmetic.floats import HALF_TYPES, format_of
from bitwatch.probes.replay.arithmetic.formats import SINGLE, claim_ftz, flush, flushing_operands, widen
from bitwatch.probes.replay.arithmetic.formula import Compute, Formula, FormulaMaker, select, split, then
from bitwatch.probes.replay.arithmetic.integers import INTEGER_TYPES
from bitwatch.probes.replay.ptx.types import F32, PRED, Modifiers, PtxType, Unsupported

_SCALARS = (*BIT_TYPES, *INTEGER_TYPES, "f32", "f64")
_EQUALITY: dict[str, Compute] = {"eq": np.equal, "ne": np.not_equal}
ORDER: dict[str, Compute] = _EQUALITY | {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_UNSIGNED = ORDER | {"lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal}
_FLOAT: dict[str, Compute] = ORDER | {
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}
_RELATIONS = {"bits": _EQUALITY, "signed": ORDER, "unsigned": _UNSIGNED, "float": _FLOAT, "packed": _FLOAT}
_SET_SOURCES = {
    **dict.fromkeys(("u16", "s16"), ("f16", "bf16")),
    **dict.fromkeys(("u32", "s32"), _SCALARS + HALF_TYPES),
    **dict.fromkeys(("f16", "bf16"), (*_SCALARS, "f16", "bf16")),
    "f32": _SCALARS,
    "f16x2": ("f16x2",),
    "bf16x2": ("bf16x2",),
}


def _subnormal(a: Array) -> Array:
    found: Array = (np.abs(a) < np.finfo(a.dtype).smallest_normal) & (a != 0)
    return found


_CLASSES: dict[str, Compute] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda a: a == a,
    "notanumber": np.isnan,
    "normal": lambda a: np.isfinite(a) & ~_subnormal(a),  # the ISA counts zeros as normal
    "subnormal": _subnormal,
}


def _comparison(modifiers: Modifiers, kind: PtxType) -> Compute:
    """For a packed type, it gives a pair: the outcomes of the low and of the high halves."""
    relations = _RELATIONS[kind.kind]
    relation = relations[modifiers.required(*relations)]
    if relations is not _FLOAT:
        return relation
    layout = format_of(kind)

    def of_halves(a: Array, b: Array) -> Array:
        outcome: Array = relation(widen(a, layout, np.float32), widen(b, layout, np.float32))
        return outcome

    compare = of_halves if kind.name in HALF_TYPES else relation
    if claim_ftz(modifiers, layout):
        compare = flushing_operands(compare, layout)
    if kind.kind != "packed":
        return compare
    part = layout.storage
    return lambda a, b: tuple(compare(split(a, part)[half::2], split(b, part)[half::2]) for half in (0, 1))


def _combined(modifiers: Modifiers, kind: PtxType, outcomes: Compute) -> tuple[Compute, tuple[PtxType, ...]]:
    """Combine each outcome with a third operand, if the statement names a Boolean operation."""
    if (word := modifiers.optional(*BOOLEAN)) is None:
        return outcomes, (kind, kind)
    combine = BOOLEAN[word]
    return lambda a, b, c: tuple(combine(each, c) for each in outcomes(a, b)), (kind, kind, PRED)


def _setp(modifiers: Modifiers, _: int) -> Formula:
    kind = modifiers.type(*_SCALARS, *HALF_TYPES)
    compare = _comparison(modifiers, kind)
    outcomes = compare if kind.kind == "packed" else then(compare, lambda outcome: (outcome, ~outcome))
    compute, arguments = _combined(modifiers, kind, outcomes)
    return Formula(compute, (PRED, PRED), arguments)


def _set(modifiers: Modifiers, _: int) -> Formula:
    result = modifiers.type(*_SCALARS, *HALF_TYPES)
    if result.name not in _SET_SOURCES:
        raise Unsupported(f"its result cannot be .{result.name}")
    kind = modifiers.type(*_SET_SOURCES[result.name])
    compare, packed = _comparison(modifiers, kind), kind.kind == "packed"
    outcomes, arguments = _combined(modifiers, kind, compare if packed else then(compare, lambda outcome: (outcome,)))
    width = 16 if packed else result.bits
    true = format_of(result).one if result.kind in ("float", "packed") else (1 << width) - 1

    def encode(halves: tuple[Array, ...]) -> Array:
        low: Array = halves[0].astype(result.storage) * true
        return low | halves[1].astype(result.storage) * (true << 16) if packed else low

    return Formula(then(outcomes, encode), (result,), arguments)


def _selp(modifiers: Modifiers, _: int) -> Formula:
    kind = modifiers.type(*_SCALARS)
    return Formula(lambda a, b, c: select(c, a, b), (kind,), (kind, kind, PRED))


def _slct(modifiers: Modifiers, _: int) -> Formula:
    kind, tested = modifiers.type(*_SCALARS), modifiers.type("s32", "f32")
    ftz = tested is F32 and modifiers.flag("ftz")
    return Formula(lambda a, b, c: select((flush(c, SINGLE) if ftz else c) >= 0, a, b), (kind,), (kind, kind, tested))


def _testp(modifiers: Modifiers, _: int) -> Formula:
    return Formula(_CLASSES[modifiers.required(*_CLASSES)], (PRED,), (modifiers.type("f32", "f64"),))


MAKERS: dict[str, FormulaMaker] = {"setp": _setp, "set": _set, "selp": _selp, "slct": _slct, "testp": _testp}
