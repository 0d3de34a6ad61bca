"""The shapes and types of matrix instructions, and which element each lane holds in which part of which register."""

import re
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.arithmetic.formats import MODES
from bitwatch.probes.replay.ptx.types import Modifiers, Unsupported

_BY_WIDTH = {64: "f64", 32: "f32 tf32 s32", 16: "f16 bf16", 8: "e4m3 e5m2 s8 u8", 4: "s4 u4", 1: "b1"}
BITS = {name: bits for bits, names in _BY_WIDTH.items() for name in names.split()}
# Types of one family may be mixed between A and B. Each family is named for its first type.
_FAMILIES = {"e5m2": "e4m3", "u8": "s8", "u4": "s4"}
_ACCUMULATORS = {
    **dict.fromkeys(("f16", "e4m3"), ("f16", "f32")),
    **dict.fromkeys(("bf16", "tf32"), ("f32",)),
    **dict.fromkeys(("s8", "s4", "b1"), ("s32",)),
    "f64": ("f64",),
}

_LANE = np.arange(32)[:, None]


class Shape(NamedTuple):
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"m{self.m}n{self.n}k{self.k}"


@dataclass(frozen=True)
class Form:
    opcode: str
    shape: Shape
    d: str
    a: str
    b: str
    c: str
    variant: str | None = None
    """The rounding of f64, `satfinite` for integers, or the operation on single bits."""

    @property
    def family(self) -> str:
        return family_of(self.a)

    def refusal(self) -> Unsupported:
        return Unsupported(f"{self.opcode} has no shape .{self.shape} with these types and layouts")


def family_of(name: str) -> str:
    return _FAMILIES.get(name, name)


def claim_convergence(modifiers: Modifiers) -> None:
    """Whole warps run these instructions together, which is what both words ask. Old PTX leaves out the second."""
    modifiers.required("sync")
    modifiers.flag("aligned")


def claim_shape(modifiers: Modifiers) -> Shape:
    for word in modifiers.left:
        if found := re.fullmatch(r"m([1-9]\d{0,2})n([1-9]\d{0,2})k([1-9]\d{0,2})", word):
            modifiers.flag(word)
            return Shape(*map(int, found.groups()))
    raise Unsupported("it needs a shape, such as .m16n8k16")


def claim_form(opcode: str, modifiers: Modifiers) -> Form:
    if modifiers.optional("sp", "sp::ordered_metadata"):
        raise Unsupported("sparse matrices are not supported")
    if modifiers.flag("block_scale"):
        raise Unsupported("block scaling is not supported")
    if narrow := modifiers.optional("e3m2", "e2m3", "e2m1"):
        raise Unsupported(f"matrices of .{narrow} are not supported")
    claim_convergence(modifiers)
    shape = claim_shape(modifiers)
    types = list(iter(lambda: modifiers.optional(*BITS), None))
    if opcode == "wmma" and len(types) == 2:
        types[1:1] = "f16", "f16"
    elif opcode == "wgmma":
        types += types[:1]
    if len(types) != 4:
        raise Unsupported(f"these are not the types that {opcode} takes")
    d, a, b, c = map(str, types)
    family = family_of(a)
    if family_of(b) != family or not {c, d} <= set(_ACCUMULATORS.get(family, ())):
        raise Unsupported(f"{opcode} does not make .{d} from .{a}, .{b} and .{c}")
    return Form(opcode, shape, d, a, b, c, _claim_variant(family, modifiers))


def _claim_variant(family: str, modifiers: Modifiers) -> str | None:
    if family == "f64":
        return modifiers.optional(*MODES) or "rn"
    if family == "b1":
        modifiers.required("popc")
        return modifiers.required("xor", "and")
    return modifiers.optional("satfinite") if family in ("s8", "s4") else None


@dataclass(frozen=True, eq=False)
class Fragment:
    """B counts as an n by k matrix, so that it is laid out as A is."""

    shape: tuple[int, int]
    bits: int
    places: Array
    """By register, lane and element within the register, the index into the warp's flattened matrices."""

    @property
    def registers(self) -> int:
        return len(self.places)

    @cached_property
    def holders(self) -> Array:
        """For each element of the matrices, its index into the flattened `places`."""
        return np.argsort(self.places, axis=None)

    def transposed(self) -> "Fragment":
        rows, columns = np.divmod(self.places, self.shape[1])
        return Fragment(self.shape[::-1], self.bits, columns * self.shape[0] + rows)


def _fragment(shape: tuple[int, int], bits: int, places: Array) -> Fragment:
    """`places` has a row for each lane, with its elements in order."""
    return Fragment(shape, bits, places.reshape(32, -1, max(1, 32 // bits)).swapaxes(0, 1).copy())


def _tiled(rows: int, columns: int, bits: int, run: int, band: int) -> Fragment:
    """Four lanes share each of a tile's 8 rows, a run of elements each. Tiles go down a band of rows, then across."""
    band = min(band, rows)
    tile = _LANE // 4 * columns + _LANE % 4 * run + np.arange(run)
    corners = [
        row * columns + column
        for top in range(0, rows, band)
        for column in range(0, columns, 4 * run)
        for row in range(top, top + band, 8)
    ]
    return _fragment((rows, columns), bits, np.hstack([tile + corner for corner in corners]))


@cache
def multiplicand(rows: int, k: int, bits: int, band: int = 16) -> Fragment:
    return _tiled(rows, k, bits, max(1, 32 // bits), band)


@cache
def accumulator(m: int, n: int, bits: int) -> Fragment:
    return _tiled(m, n, bits, 2, 16)


# With f16, m8n8k4 is four separate products. Lanes 0-3 and 16-19 hold the first, and so on.
_QUAD, _UPPER = _LANE // 4 % 4, _LANE // 16 * 4


@cache
def quad_multiplicand(along_k: bool) -> Fragment:
    element, lane = np.arange(4), _LANE % 4
    row, k = (lane, element) if along_k else (element, lane)
    return _fragment((8, 4), 16, (_QUAD * 8 + _UPPER + row) * 4 + k)


@cache
def quad_accumulator(bits: int) -> Fragment:
    element = np.arange(8)
    row, column = (_LANE % 4, element) if bits == 16 else ((_LANE & 1) + (element & 2), (_LANE & 2) + (element & 5))
    return _fragment((8, 8), bits, (_QUAD * 8 + _UPPER + row) * 8 + column)
