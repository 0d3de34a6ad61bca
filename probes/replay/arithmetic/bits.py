"""Bitwise logic, shifts, byte permutation, and the instructions that count, find, extract and insert bits."""

from functools import partial

import numpy as np

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.arithmetic.formula import Compute, Formula, FormulaMaker, select, signed, unsigned
from bitwatch.probes.replay.arithmetic.integers import INTEGER_TYPES
from bitwatch.probes.replay.ptx.types import B32, PRED, S32, U32, Modifiers, PtxType

BIT_TYPES = ("b16", "b32", "b64")
BOOLEAN: dict[str, Compute] = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}

_PERMUTATIONS = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}
"""For each mode of prmt, the general selectors that its four choices stand for."""

_WORDS = ("u32", "u64", "s32", "s64")
_NOT_FOUND = np.full(1, 0xFFFFFFFF, np.uint32)


def _bitwise(operation: Compute, operands: int, modifiers: Modifiers, _: int) -> Formula:
    kind = modifiers.type("pred", *BIT_TYPES)
    return Formula(operation, (kind,), (kind,) * operands)


def _cnot(modifiers: Modifiers, _: int) -> Formula:
    kind = modifiers.type(*BIT_TYPES)
    return Formula(lambda a: (a == 0).astype(kind.dtype), (kind,), (kind,))


def _look_up(a: Array, b: Array, c: Array, table: Array) -> Array:
    """Each operand in turn chooses, bit by bit, between the halves of the truth table."""
    rows = [-(table >> row & 1) for row in range(8)]
    for operand in (c, b, a):
        rows = [clear ^ (clear ^ set_) & operand for clear, set_ in zip(rows[::2], rows[1::2], strict=True)]
    return rows[0]


def _lop3(modifiers: Modifiers, _: int) -> Formula:
    modifiers.required("b32")
    if (word := modifiers.optional("and", "or")) is None:
        return Formula(_look_up, (B32,), (B32,) * 4)
    combine = BOOLEAN[word]

    def with_predicate(a: Array, b: Array, c: Array, table: Array, q: Array) -> tuple[Array, Array]:
        result = _look_up(a, b, c, table)
        return result, combine(result != 0, q)

    return Formula(with_predicate, (B32, PRED), (B32, B32, B32, B32, PRED))


def _shift(operation: Compute, types: tuple[str, ...], modifiers: Modifiers, _: int) -> Formula:
    """numpy, like PTX, shifts every bit out when the amount is the width or more."""
    kind = modifiers.type(*types)
    if kind.dtype != U32.dtype:
        bits, dtype = kind.bits, kind.dtype
        return Formula(lambda a, amount: operation(a, np.minimum(amount, bits).astype(dtype)), (kind,), (kind, U32))
    return Formula(operation, (kind,), (kind, U32))


def _funnel(modifiers: Modifiers, _: int) -> Formula:
    left, wraps = modifiers.required("l", "r") == "l", modifiers.required("wrap", "clamp") == "wrap"
    modifiers.required("b32")

    def shift(low: Array, high: Array, amount: Array) -> Array:
        amount = amount & 31 if wraps else np.minimum(amount, 32)
        result: Array = high << amount | low >> 32 - amount if left else high << 32 - amount | low >> amount
        return result

    return Formula(shift, (B32,), (B32, B32, U32))


def _permute(a: Array, b: Array, selectors: Array) -> Array:
    result: Array = np.zeros(1, np.uint32)
    for place in range(4):
        selector = selectors >> 4 * place
        upper, spreads_sign = (selector & 4) != 0, (selector & 8) != 0
        word = select(upper, b, a) if upper.size > 1 else b if upper[0] else a
        byte = word >> 8 * (selector & 3) & 0xFF
        if spreads_sign.any():
            byte = select(spreads_sign, (byte >> 7) * 0xFF, byte)
        result = result | byte << 8 * place
    return result


def _prmt(modifiers: Modifiers, _: int) -> Formula:
    modifiers.required("b32")
    if (mode := modifiers.optional(*_PERMUTATIONS)) is None:
        return Formula(_permute, (B32,), (B32,) * 3)
    selectors = np.array(_PERMUTATIONS[mode], np.uint32)
    return Formula(lambda a, b, c: _permute(a, b, selectors[c & 3]), (B32,), (B32,) * 3)


def _every_byte(byte: int, values: Array) -> int:
    return int.from_bytes(bytes([byte]) * values.itemsize)


def _count(a: Array) -> Array:
    a = a - (a >> 1 & _every_byte(0x55, a))
    a = (a & _every_byte(0x33, a)) + (a >> 2 & _every_byte(0x33, a))
    a = (a + (a >> 4) & _every_byte(0x0F, a)) * _every_byte(1, a)
    counts: Array = (a >> 8 * a.itemsize - 8).astype(np.uint32, copy=False)
    return counts


def _length(a: Array) -> Array:
    """The number of bits up to the highest that is set."""
    for step in range(a.itemsize.bit_length() + 2):
        a = a | a >> (1 << step)
    return _count(a)


def _reverse(a: Array) -> Array:
    for distance, byte in ((1, 0x55), (2, 0x33), (4, 0x0F)):
        mask = _every_byte(byte, a)
        a = a >> distance & mask | (a & mask) << distance
    return a.byteswap()


def _counting(count: Compute, modifiers: Modifiers, _: int) -> Formula:
    return Formula(count, (U32,), (modifiers.type("b32", "b64"),))


def _brev(modifiers: Modifiers, _: int) -> Formula:
    kind = modifiers.type("b32", "b64")
    return Formula(_reverse, (kind,), (kind,))


def _bfind(modifiers: Modifiers, _: int) -> Formula:
    kind, as_shift = modifiers.type(*_WORDS), modifiers.flag("shiftamt")

    def find(a: Array) -> Array:
        length = _length(unsigned(a ^ a >> kind.bits - 1) if kind.kind == "signed" else a)
        return select(length == 0, _NOT_FOUND, kind.bits - length) if as_shift else length - 1

    return Formula(find, (U32,), (kind,))


def _nth_set_bit(mask: Array, base: Array, offset: Array) -> Array:
    downward, wanted = offset < 0, np.maximum(unsigned(np.abs(offset)), 1)
    start = select(downward, 31 - base, base)
    ahead = select(downward, _reverse(mask), mask) >> start
    ahead = select(offset == 0, ahead & 1, ahead)
    distance = np.zeros(1, np.uint32)
    for step in (16, 8, 4, 2, 1):
        further = distance + step
        distance = select(_count(ahead & _low_bits(further)) < wanted, further, distance)
    return select(_count(ahead) < wanted, _NOT_FOUND, select(downward, base - distance, base + distance))


def _fns(modifiers: Modifiers, _: int) -> Formula:
    modifiers.required("b32")
    return Formula(_nth_set_bit, (B32,), (B32, U32, S32))


def _low_bits(count: Array) -> Array:
    mask: Array = (np.ones(1, count.dtype) << count) - 1
    return mask


def _field_operand(value: Array, kind: PtxType) -> Array:
    """The ISA allows 0 to 255. Beyond that, the GPU takes the low byte for 32-bit types and all of it for 64."""
    return value & 0xFF if kind.bits == 32 else value.astype(np.uint64)


def _extend(a: Array, length: Array) -> Array:
    """The low bits of a number, extended as its type says."""
    if a.dtype.kind == "u":
        low: Array = a & _low_bits(length)
        return low
    spare = signed(8 * a.itemsize - np.minimum(length, 8 * a.itemsize))
    extended: Array = a << spare >> spare
    return extended


def _bfe(modifiers: Modifiers, _: int) -> Formula:
    kind = modifiers.type(*_WORDS)

    def extract(a: Array, start: Array, length: Array) -> Array:
        return _extend(a >> _field_operand(start, kind).view(kind.dtype), _field_operand(length, kind))

    return Formula(extract, (kind,), (kind, U32, U32))


def _bfi(modifiers: Modifiers, _: int) -> Formula:
    kind = modifiers.type("b32", "b64")

    def insert(field: Array, into: Array, start: Array, length: Array) -> Array:
        start = _field_operand(start, kind)
        result: Array = into ^ (into ^ field << start) & _low_bits(_field_operand(length, kind)) << start
        return result

    return Formula(insert, (kind,), (kind, kind, U32, U32))


def _amount_mask(modifiers: Modifiers) -> int:
    return 31 if modifiers.required("clamp", "wrap") == "wrap" else 0xFFFFFFFF


def _szext(modifiers: Modifiers, _: int) -> Formula:
    kind, mask = modifiers.type("u32", "s32"), _amount_mask(modifiers)
    return Formula(lambda a, length: _extend(a, length & mask), (kind,), (kind, U32))


def _bmsk(modifiers: Modifiers, _: int) -> Formula:
    kind, mask = modifiers.type("b32"), _amount_mask(modifiers)
    return Formula(lambda start, length: _low_bits(length & mask) << (start & mask), (kind,), (U32, U32))


MAKERS: dict[str, FormulaMaker] = {
    **{opcode: partial(_bitwise, operation, 2) for opcode, operation in BOOLEAN.items()},
    "not": partial(_bitwise, np.invert, 1),
    "cnot": _cnot,
    "lop3": _lop3,
    "shl": partial(_shift, np.left_shift, BIT_TYPES),
    "shr": partial(_shift, np.right_shift, BIT_TYPES + INTEGER_TYPES),
    "shf": _funnel,
    "prmt": _prmt,
    "popc": partial(_counting, _count),
    "clz": partial(_counting, lambda a: 8 * a.itemsize - _length(a)),
    "brev": _brev,
    "bfind": _bfind,
    "fns": _fns,
    "bfe": _bfe,
    "bfi": _bfi,
    "szext": _szext,
    "bmsk": _bmsk,
}
