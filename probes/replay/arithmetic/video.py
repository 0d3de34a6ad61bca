"""The video instructions, on whole registers: operands with selectors or masks never reach a formula."""

from functools import partial

import numpy as np

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.arithmetic.compare import ORDER
from bitwatch.probes.replay.arithmetic.formula import Compute, Formula, FormulaMaker, clamp, split
from bitwatch.probes.replay.ptx.types import TYPES, U32, Modifiers

_OPERATIONS: dict[str, Compute | None] = {
    "vadd": np.add,
    "vsub": np.subtract,
    "vavrg": lambda a, b: a + b + (a + b >= 0) >> 1,
    "vabsdiff": lambda a, b: np.abs(a - b),
    "vmin": np.minimum,
    "vmax": np.maximum,
    "vset": None,
}
_SHIFTS: dict[str, Compute] = {"vshl": np.left_shift, "vshr": np.right_shift}


def _simd(operation: Compute | None, count: int, modifiers: Modifiers, _: int) -> Formula:
    width = 32 // count
    parts = [TYPES[f"{modifiers.required('u32', 's32')[0]}{width}"].dtype for _ in range(3 if operation else 2)]
    accumulates = modifiers.flag("add")
    limits = np.iinfo(parts[0]) if operation and not accumulates and modifiers.flag("sat") else None
    apply = operation or ORDER[modifiers.required(*ORDER)]

    def compute(a: Array, b: Array, c: Array) -> Array:
        x, y = split(a, parts[-2]), split(b, parts[-1])
        total = c.view(np.int32) if accumulates else np.zeros(c.size, np.int32)
        for place in range(count):
            value = apply(x[place::count].astype(np.int32), y[place::count].astype(np.int32)).astype(np.int32)
            if limits:
                value = clamp(value, limits.min, limits.max)
            total = total + (value if accumulates else (value & (1 << width) - 1) << width * place)
        return total

    return Formula(compute, (U32,), (U32,) * 3)


def _shift(operation: Compute, modifiers: Modifiers) -> Compute:
    if modifiers.required("clamp", "wrap") == "wrap":
        return lambda a, b: operation(a, b & 31)
    return lambda a, b: operation(a, np.minimum(b, 32))


def _scalar(name: str, modifiers: Modifiers, _: int) -> Formula:
    kinds = [modifiers.type("u32", "s32") for _ in range(2 if name == "vset" else 3)]
    if name in _SHIFTS:
        apply = _shift(_SHIFTS[name], modifiers)
    else:
        apply = _OPERATIONS[name] or ORDER[modifiers.required(*ORDER)]
    # A left shift overflows the 34 bits that the ISA works in, so it is unclear what it saturates.
    limits = np.iinfo(kinds[0].dtype) if name not in ("vset", "vshl") and modifiers.flag("sat") else None

    def compute(a: Array, b: Array, *addend: Array) -> Array:
        value = apply(a.astype(np.int64), b.astype(np.int64))
        result: Array = (clamp(value, limits.min, limits.max) if limits else value).astype(np.uint32)
        return result + addend[0] if addend else result

    return Formula(compute, (U32,), (*kinds[-2:], U32) if modifiers.flag("add") else tuple(kinds[-2:]))


MAKERS: dict[str, FormulaMaker] = {
    **{
        f"{name}{count}": partial(_simd, operation, count)
        for name, operation in _OPERATIONS.items()
        for count in (2, 4)
    },
    **{name: partial(_scalar, name) for name in (*_OPERATIONS, *_SHIFTS) if name != "vavrg"},
}
