"""D = A x B + C on whole matrices of bits with their inexact flags, into and out of the registers of whole warps."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.arithmetic import doubles
from bitwatch.probes.replay.arithmetic.formats import FORMATS, FloatFormat, narrow, widen
from bitwatch.probes.replay.machine.decoder import Decoder
from bitwatch.probes.replay.machine.inexact import EXACT, Inexact, either
from bitwatch.probes.replay.machine.lanes import Lanes
from bitwatch.probes.replay.matrix.forms import BITS, Form, Fragment
from bitwatch.probes.replay.matrix.own_unit import OwnUnit
from bitwatch.probes.replay.matrix.units import accumulate, dot, summation, units_agree
from bitwatch.probes.replay.ptx.syntax import Operand, Real
from bitwatch.probes.replay.ptx.types import B32, F32, F64

_PIECE = 1 << 14
"""Elements of D that are worked on at once, so that the temporaries stay in the cache."""


class Matrices(NamedTuple):
    """A is [count, m, k], B is [count, n, k], and C and D are [count, m, n]."""

    bits: Array
    flags: Array
    """Of the same shape, or one for all."""

    def row_flags(self) -> Array:
        return self.flags if self.flags.ndim == 1 else np.bitwise_or.reduce(self.flags, axis=2, keepdims=True)

    def regrouped(self, rows: int) -> "Matrices":
        shape = (-1, rows, self.bits.shape[2])
        return Matrices(self.bits.reshape(shape), self.flags if self.flags.ndim == 1 else self.flags.reshape(shape))


def condensed(flags: Array) -> Array:
    """One for all where all are the same, as they usually are."""
    if flags is EXACT or not (highest := flags.max()):
        return EXACT
    return np.full(1, highest) if flags.min() == highest else flags


class Product:
    def __init__(self, decoder: Decoder, form: Form, negated: bool = False) -> None:
        self._form, self._negated = form, negated
        self._is_rounded = form.d in ("f16", "f32")
        self._raise_flag = None
        self._accumulate: Callable[[Array, Array, Array], Array]
        if self._is_rounded:
            # Where the types of C and D differ, the sum is made in f32 and converted outside the unit.
            accumulator = form.d if form.c == form.d else "f32"
            self._formats: tuple[FloatFormat, ...] = tuple(FORMATS[name] for name in (form.a, form.b, accumulator))
            if isinstance(model := decoder.linker.mma, OwnUnit):
                self._accumulate = model.accumulate
            else:
                how = summation(model, form.opcode, form.a, form.shape.k)
                self._accumulate = partial(accumulate, how, formats=self._formats)
            if not decoder.linker.mma_is_known:
                self._raise_flag = decoder.inexact_source(Inexact.MATRIX_UNIT)

    def __call__(self, lanes: Lanes, a: Matrices, b: Matrices, c: Matrices) -> Matrices:
        of_b = b.row_flags()
        flags = either(either(a.row_flags(), of_b if of_b.ndim == 1 else of_b.swapaxes(1, 2)), c.flags)
        shape = c.bits.shape
        d = np.empty(shape, f"u{BITS[self._form.d] // 8}")
        # A long sum is inexact from its first steps on, and the rest need no proof.
        agree = np.ones(shape, bool) if self._raise_flag and not (flags & np.uint8(Inexact.MATRIX_UNIT)).all() else None
        count = max(1, _PIECE // (shape[1] * shape[2]))
        with np.errstate(all="ignore"):
            for start in range(0, shape[0], count):
                piece = slice(start, start + count)
                operands = a.bits[piece], b.bits[piece], c.bits[piece]
                if self._is_rounded:
                    d[piece] = self._floats(*operands, None if agree is None else agree[piece])
                else:
                    d[piece] = self._doubles(*operands) if self._form.d == "f64" else self._integers(*operands)
        if self._raise_flag and agree is not None and not agree.all():
            flags = flags | ~agree * self._raise_flag(lanes)
        flags = condensed(flags)
        return Matrices(d, flags if flags.ndim == 1 else np.broadcast_to(flags, shape))

    def _floats(self, a: Array, b: Array, c: Array, agree: Array | None) -> Array:
        form, formats = self._form, self._formats
        left, right, addend = widen(a, formats[0]), widen(b, formats[1]), widen(c, FORMATS[form.c])
        total = self._accumulate(-left if self._negated else left, right, addend)
        if agree is not None:
            agree[...] = units_agree(a, b, addend, total, formats)
        return narrow(total, FORMATS[form.d])

    def _doubles(self, a: Array, b: Array, c: Array) -> Array:
        mode = str(self._form.variant)
        fma = doubles.with_payloads(lambda x, y, z: doubles.fma(x, y, z, mode))
        total = c.view(np.float64).ravel()
        for k in range(a.shape[2]):
            left, right = np.broadcast_arrays(a[:, :, None, k], b[:, None, :, k])
            total = fma(left.ravel().view(np.float64), right.ravel().view(np.float64), total)
        return total.view(np.uint64).reshape(c.shape)

    def _integers(self, a: Array, b: Array, c: Array) -> Array:
        form = self._form
        left, right = _integer_values(a, form.a), _integer_values(b, form.b)
        sums = dot(left, 1 - right) + dot(1 - left, right) if form.variant == "xor" else dot(left, right)
        total: Array = sums.astype(np.int64) + c.view(np.int32)
        return (total.clip(-(2**31), 2**31 - 1) if form.variant == "satfinite" else total).astype(np.uint32)


def _integer_values(bits: Array, name: str) -> Array:
    """As float32, for BLAS: no sum of an instruction's products needs more than 21 bits."""
    if name.startswith("s"):
        spare = 8 - BITS[name]
        bits = (bits << spare).view(np.int8) >> spare
    return bits.astype(np.float32)


class Sources:
    """Registers that are read together, as an array by warp, register and lane."""

    def __init__(self, decoder: Decoder, operands: Sequence[Operand], bits: int = 32) -> None:
        self._word = np.dtype(np.uint64 if bits == 64 else np.uint32)
        kinds = [F64 if bits == 64 else F32 if isinstance(each, Real) else B32 for each in operands]
        self._readers = [decoder.reader(each, kind) for each, kind in zip(operands, kinds, strict=True)]
        self._flag_readers = [decoder.flags_reader(each) for each in operands]

    def words(self, lanes: Lanes) -> Array:
        return _stacked(lanes, [read(lanes).view(self._word) for read in self._readers])

    def flags(self, lanes: Lanes) -> Array:
        """Of the shape of the words, or one for all."""
        if lanes.inexact is EXACT:
            return EXACT
        flags = [read(lanes) for read in self._flag_readers]
        if all(len(each) == 1 and each[0] == flags[0][0] for each in flags):
            return condensed(flags[0])
        return condensed(_stacked(lanes, flags))


def _stacked(lanes: Lanes, registers: Sequence[Array]) -> Array:
    stack = np.empty((lanes.count // 32, len(registers), 32), registers[0].dtype)
    for index, values in enumerate(registers):
        stack[:, index] = values if len(values) == 1 else values.reshape(-1, 32)
    return stack


class Destinations:
    """All the registers that a statement writes."""

    def __init__(self, decoder: Decoder, operands: Sequence[Operand], bits: int = 32) -> None:
        self._writers = [decoder.writer(each, F64 if bits == 64 else B32) for each in operands]

    def write(self, lanes: Lanes, words: Array, flags: Array) -> None:
        """Both are by warp, register and lane, unless there are the same flags for all."""
        for index, write in enumerate(self._writers):
            write(lanes, words[:, index].flatten())
        flags = condensed(flags)
        lanes.inexact = flags if flags.ndim == 1 else flags.swapaxes(0, 1).reshape(len(self._writers), -1)


class FragmentReader:
    def __init__(self, decoder: Decoder, operand: Operand, fragment: Fragment, registers: int | None = None) -> None:
        """A GPU does not read any `registers` beyond those of the fragment."""
        operands = decoder.elements(operand, registers or fragment.registers)
        self.sources = Sources(decoder, operands[: fragment.registers], fragment.bits)
        self._fragment = fragment

    def __call__(self, lanes: Lanes) -> Matrices:
        return self.arrange(self.sources.words(lanes), self.sources.flags(lanes))

    def arrange(self, words: Array, flags: Array) -> Matrices:
        fragment, shape = self._fragment, (-1, *self._fragment.shape)
        bits = elements_of(words.reshape(len(words), -1), fragment.bits).take(fragment.holders, axis=1)
        if flags.ndim > 1:
            holders = fragment.holders // fragment.places.shape[2]
            flags = flags.reshape(len(words), -1).take(holders, axis=1).reshape(shape)
        return Matrices(bits.reshape(shape), flags)


class FragmentWriter:
    def __init__(self, decoder: Decoder, operand: Operand, fragment: Fragment) -> None:
        self._destinations = Destinations(decoder, decoder.elements(operand, fragment.registers), fragment.bits)
        self._places = fragment.places

    def __call__(self, lanes: Lanes, matrices: Matrices) -> None:
        warps, (bits, flags) = lanes.count // 32, matrices
        elements = bits.reshape(warps, -1).take(self._places, axis=1)
        if flags.ndim > 1:
            flags = np.bitwise_or.reduce(flags.reshape(warps, -1).take(self._places, axis=1), axis=3)
        self._destinations.write(lanes, (elements.view(np.uint32) if bits.itemsize < 4 else elements)[..., 0], flags)


def elements_of(words: Array, bits: int) -> Array:
    """Unpack along the last axis. An element narrower than a byte gets one to itself."""
    if bits >= 8:
        return words.view(f"u{bits // 8}")
    parts: Array = words.view(np.uint8)[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
    return parts.reshape(*words.shape[:-1], -1)
