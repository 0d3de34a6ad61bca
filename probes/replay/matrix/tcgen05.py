"""tcgen05.mma: one thread starts a product whose sum lies in tensor memory. It is done when issued.

No measurement says how this unit rounds, so a sum is inexact unless every unit would give the same bits.
"""

import copy
from dataclasses import dataclass, replace

import numpy as np

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.arithmetic.formats import BFLOAT, FORMATS, SINGLE, FloatFormat, narrow, widen
from bitwatch.probes.replay.machine.decoder import Decoder
from bitwatch.probes.replay.machine.inexact import EXACT, Inexact, either
from bitwatch.probes.replay.machine.lanes import Lanes
from bitwatch.probes.replay.matrix.descriptors import (
    check_tcgen05,
    chunk_addresses,
    read_matrices,
    read_padded,
)
from bitwatch.probes.replay.matrix.forms import BITS, Form, Shape
from bitwatch.probes.replay.matrix.own_unit import OwnUnit
from bitwatch.probes.replay.matrix.product import Matrices, Product, condensed, elements_of
from bitwatch.probes.replay.matrix.tensor_memory import (
    TensorMemory,
    alike,
    claim_group,
    issuer_flags,
    pair_member,
    tensor_address,
    turns,
)
from bitwatch.probes.replay.matrix.units import FP8_FRACTION_BITS, dot, units_agree
from bitwatch.probes.replay.ptx.syntax import Brackets, Malformed, Vector
from bitwatch.probes.replay.ptx.types import PRED, U32, U64, Unsupported

_NARROW = {0: "e4m3", 1: "e5m2", 3: "e2m3", 4: "e3m2", 5: "e2m1"}
_NARROW_BITS = {"e2m3": 6, "e3m2": 6, "e2m1": 4}
_SCALED_SUM = FloatFormat("scaled sum", SINGLE.exponent_bits, FP8_FRACTION_BITS)
"""The least that a unit is known to keep of a sum of narrow products."""


@dataclass(frozen=True)
class _Kind:
    k: int
    inputs: dict[int, str]
    sums: dict[int, str]
    """Both by their numbers in the instruction descriptor. A kind with scales has no such field for D."""
    scales: dict[str | None, int]
    """How many a row has, by the modifier that says so."""


_KINDS = {
    "f16": _Kind(16, {0: "f16", 1: "bf16"}, {0: "f16", 1: "f32"}, {}),
    "tf32": _Kind(8, {2: "tf32"}, {1: "f32"}, {}),
    "f8f6f4": _Kind(32, _NARROW, {0: "f16", 1: "f32"}, {}),
    "i8": _Kind(32, {0: "u8", 1: "s8"}, {2: "s32"}, {}),
    "mxf8f6f4": _Kind(32, _NARROW, {}, {None: 1, "scale_vec::1X": 1, "block32": 1}),
    "mxf4": _Kind(64, {1: "e2m1"}, {}, {None: 2, "scale_vec::2X": 2, "block32": 2}),
    "mxf4nvf4": _Kind(64, {1: "e2m1"}, {}, {"scale_vec::2X": 2, "block32": 2, "scale_vec::4X": 4, "block16": 4}),
}


@dataclass(frozen=True)
class _Factor:
    type: str
    k_major: bool
    first_scale: int
    """The byte of a cell."""


@dataclass(frozen=True)
class _Described:
    """What an instruction descriptor says."""

    shape: Shape
    d: str
    a: _Factor
    b: _Factor
    negated: bool
    saturates: bool
    scale_type: str


def _described(word: int, kind: _Kind, group: int, scales: int) -> _Described:
    def field(first: int, bits: int = 1) -> int:
        return word >> first & (1 << bits) - 1

    def refusal(what: str) -> Unsupported:
        return Unsupported(f"its instruction descriptor {word:#x} has {what}")

    reserved = 0x8700_004B if scales else 0x2080_0040
    if field(2) or word & reserved:
        raise refusal("a sparse A, a k of 96, or a reserved bit set")
    a, b = (kind.inputs.get(field(first, 3)) for first in (7, 10))
    d = "f32" if scales else kind.sums.get(field(4, 2))
    if not (a and b and d) or ("bf16" in (a, b) and (a, b, d) != ("bf16", "bf16", "f32")):
        raise refusal("types that this kind does not take together")
    m, n = field(24, 5) << 4, field(17, 6) << 3
    if m not in (64 * group, 128 * group) or not 0 < n <= 256 or n % (8 * group):
        raise refusal(f"the shape {m} by {n}")
    if (field(13, 2) if d == "s32" else field(3)) or (kind.k == 64 and field(15, 2)):
        raise refusal("a negation, saturation or transposition that this kind lacks")
    if field(16) and kind.k == 32 and n % (16 * group):
        raise refusal(f"a transposed B of bytes with {n} columns")
    firsts = field(29, 2), field(4, 2)
    if scales and (any(each % scales for each in firsts) or not (field(23) or scales == 4)):
        raise refusal("scales that this kind does not take")
    factors = _Factor(a, not field(15), firsts[0]), _Factor(b, not field(16), firsts[1])
    scale_type = "ue8m0" if field(23) else "ue4m3"
    return _Described(Shape(m, n, kind.k), d, *factors, field(13) != field(14), bool(field(3)), scale_type)


@dataclass(frozen=True)
class _Tile:
    """A part of D that lies in one block, with a row a lane."""

    member: int
    """Of the pair of blocks."""
    lanes: Array
    b_members: tuple[int, ...]
    """Those that hold its columns of B, an equal share each."""


def _tiles(m: int, group: int, first_lane: int) -> list[_Tile]:
    rows = np.arange(m // group)
    if first_lane not in ((0, 16) if m == 64 else (0,)):
        raise Unsupported(f"a product of {m} rows cannot start at lane {first_lane} of tensor memory")
    if group == 1:
        return [_Tile(0, rows // 16 * 32 + rows % 16 + first_lane if m == 64 else rows, (0,))]
    if m == 256:
        return [_Tile(member, rows, (0, 1)) for member in (0, 1)]
    return [_Tile(member, rows + 64 * half, (half,)) for member in (0, 1) for half in (0, 1)]


class Multiplication:
    def __init__(self, decoder: Decoder) -> None:
        modifiers = decoder.modifiers
        if word := modifiers.optional("sp", "ws", "ashift"):
            raise Unsupported(f"products with .{word} are not supported")
        self._group, self._decoder = claim_group(decoder), decoder
        self._kind = kind = _KINDS[modifiers.required(*(f"kind::{name}" for name in _KINDS)).removeprefix("kind::")]
        # The collector only saves reading A again.
        modifiers.optional(*(f"collector::a::{use}" for use in ("fill", "use", "lastuse", "discard")))
        self._scales = 0
        if kind.scales:
            modifiers.required("block_scale")
            self._scales = kind.scales.get(modifiers.optional(*filter(None, kind.scales)), 0)
            if not self._scales:
                raise Unsupported("this kind needs the size of its scale vector")
        d, a, b, word_operand, *rest = decoder.operands(*((7,) if kind.scales else (5, 6, 7)))
        self._a_descriptor = None if isinstance(a, Brackets) else decoder.reader(a, U64)
        self._b_descriptor, self._word = decoder.reader(b, U64), decoder.reader(word_operand, U32)
        places = {"d": d} | ({} if self._a_descriptor else {"a": a})
        if kind.scales:
            places |= {"a_scales": rest.pop(0), "b_scales": rest.pop(0)}
        self._places = {name: tensor_address(decoder, each) for name, each in places.items()}
        masks = decoder.elements(rest.pop(0), 4 * self._group) if isinstance(rest[0], Vector) else ()
        self._masks = [decoder.reader(each, U32) for each in masks]
        self._halvings = decoder.whole_number(rest.pop()) if len(rest) == 2 else 0
        if len(rest) != 1 or not 0 <= self._halvings <= (15 if kind.k <= 16 else 0):
            raise Malformed("tcgen05.mma ends with a predicate, and for f16 and tf32 may add a scale from 0 to 15")
        self._keeps = decoder.reader(rest[0], PRED)
        self._raise_flag = decoder.inexact_source(Inexact.MATRIX_UNIT) if kind is not _KINDS["i8"] else None
        linker = decoder.linker
        self._own_unit = linker.mma if isinstance(linker.mma, OwnUnit) else None
        self._wants_exact_bits = bool(self._own_unit) or (linker.mma_is_known and linker.mma in ("exact", "split16"))
        self._products: dict[_Described, Product] = {}

    def __call__(self, lanes: Lanes) -> None:
        keys = [lanes.each(read(lanes)) for read in (self._word, self._keeps, *self._places.values(), *self._masks)]
        for some, (_, word, keeps, *rest) in alike(turns(lanes, self._group), *keys):
            places, masks = dict(zip(self._places, rest, strict=False)), rest[len(self._places) :]
            described = _described(word, self._kind, self._group, self._scales)
            disabled = np.unpackbits(np.array(masks or [0] * 8, "<u4").view(np.uint8), bitorder="little")
            for tile in _tiles(described.shape.m, self._group, places["d"] >> 16):
                enabled = disabled[128 * tile.member + tile.lanes] == 0
                self._multiply(_Operands(lanes, some, self._group, tile), described, places, bool(keeps), enabled)

    def _multiply(
        self, operands: "_Operands", described: _Described, places: dict[str, int], keeps: bool, enabled: Array
    ) -> None:
        lanes, tile, (_, n, k) = operands.lanes, operands.tile, described.shape
        if self._a_descriptor:
            a = operands.shared(self._a_descriptor(lanes), described.a, k, len(tile.lanes), (tile.member,))
        elif places["a"] >> 16 != places["d"] >> 16:
            raise Unsupported("A and D must start at the same lane of tensor memory")
        else:
            a = operands.held(places["a"] & 0xFFFF, described.a, k)
        b = operands.shared(self._b_descriptor(lanes), described.b, k, n // self._group, tile.b_members)
        cells = operands.cells((places["d"] & 0xFFFF) + np.arange(b.bits.shape[1]), writes=True)
        c = self._addend(operands.memory, cells, described.d) if keeps else None
        c = c or Matrices(np.zeros(cells.shape, f"u{BITS[described.d] // 8}"), EXACT)
        if self._scales:
            a_scales = operands.a_scales(places["a_scales"], described.a.first_scale, self._scales)
            b_scales = operands.b_scales(places["b_scales"], described.b.first_scale, self._scales, b.bits.shape[1])
            left, right = _scaled(a, described.a, a_scales, described), _scaled(b, described.b, b_scales, described)
            words, flags = self._scaled_product(lanes, left, right, c, described.negated)
        else:
            words, flags = self._product(described)(lanes, _as_fp8(a, described.a), _as_fp8(b, described.b), c)
        flags = either(flags, issuer_flags(lanes, operands.some))
        if not enabled.all():
            flags = flags if flags.ndim == 1 else np.broadcast_to(flags, cells.shape)[:, enabled]
            cells, words = cells[:, enabled], words[:, enabled]
        operands.memory.write(cells, words, flags)

    def _addend(self, memory: TensorMemory, cells: Array, name: str) -> Matrices:
        words, flags = memory.read(cells)
        words = words.astype(np.uint16) if name == "f16" else words
        if self._halvings and self._raise_flag:
            values = widen(words, FORMATS[name]) / 2**self._halvings
            words = narrow(values, FORMATS[name])
            if (rounded := np.abs(widen(words, FORMATS[name]) - values) > 0).any():
                flags = flags | rounded * np.uint8(Inexact.MATRIX_UNIT)
        return Matrices(words, flags)

    def _product(self, described: _Described) -> Product:
        if described not in self._products:
            a, b = ("e4m3" if each.type in _NARROW_BITS else each.type for each in (described.a, described.b))
            variant = "satfinite" if described.saturates else None
            form = Form("tcgen05", described.shape, described.d, a, b, described.d, variant)
            # The B200's mma.sync is the best guess there is, except for its two passes over fp8.
            decoder, linker = copy.copy(self._decoder), self._decoder.linker
            model = "exact" if self._kind.k > 16 and not self._wants_exact_bits else linker.mma
            decoder.linker = replace(linker, mma=model, mma_is_known=self._wants_exact_bits)
            self._products[described] = Product(decoder, form, described.negated)
        return self._products[described]

    def _scaled_product(self, lanes: Lanes, a: Matrices, b: Matrices, c: Matrices, negated: bool) -> Matrices:
        """A and B hold float64 values."""
        addend, signed = widen(c.bits, SINGLE), -a.bits if negated else a.bits
        own = self._own_unit
        total = own.accumulate(signed, b.bits, addend) if own else dot(signed, b.bits) + addend + 0.0
        of_b = b.row_flags()
        flags = either(either(a.row_flags(), of_b if of_b.ndim == 1 else of_b.swapaxes(1, 2)), c.flags)
        if self._raise_flag and not self._wants_exact_bits:
            left, right = narrow(a.bits, BFLOAT), narrow(b.bits, BFLOAT)
            agree = units_agree(left, right, addend, total, (BFLOAT, BFLOAT, _SCALED_SUM))
            agree &= (widen(left, BFLOAT) == a.bits).all(axis=2)[:, :, None]
            agree &= (widen(right, BFLOAT) == b.bits).all(axis=2)[:, None]
            if not agree.all():
                flags = flags | ~agree * self._raise_flag(lanes)
        return Matrices(narrow(total, SINGLE), condensed(flags))


def _as_fp8(matrices: Matrices, factor: _Factor) -> Matrices:
    """Every number of 4 or 6 bits is also one of e4m3."""
    if factor.type not in _NARROW_BITS:
        return matrices
    return Matrices(narrow(widen(matrices.bits, FORMATS[factor.type]), FORMATS["e4m3"]), matrices.flags)


def _scaled(matrices: Matrices, factor: _Factor, scales: Matrices, described: _Described) -> Matrices:
    if described.scale_type == "ue4m3":
        sizes = widen(scales.bits & 0x7F, FORMATS["e4m3"])
    else:
        sizes = np.where(scales.bits == 0xFF, np.nan, np.ldexp(1.0, scales.bits.astype(np.int32) - 127))
    values = widen(matrices.bits, FORMATS[factor.type]) * sizes.repeat(described.shape.k // sizes.shape[2], axis=2)
    return Matrices(values, either(matrices.flags, scales.row_flags()))


class _Operands:
    """Those of one tile, for some threads that issue the same product in different blocks."""

    def __init__(self, lanes: Lanes, some: Array, group: int, tile: _Tile) -> None:
        self.lanes, self.some, self.tile, self.memory = lanes, some, tile, TensorMemory.of(lanes)
        self._threads, self._group = lanes.threads[some], group
        self._blocks = pair_member(lanes, self._threads, group, tile.member)[0]

    def cells(self, columns: Array, lanes: Array | None = None, writes: bool = False) -> Array:
        rows = self.tile.lanes[:, None] if lanes is None else lanes
        return self.memory.locate(self._threads, self._blocks, columns, rows, writes)

    def shared(self, descriptors: Array, factor: _Factor, k: int, rows: int, members: tuple[int, ...]) -> Matrices:
        """So many rows from each of these blocks of the pair."""
        descriptors, room = self.lanes.each(descriptors)[self.some], 256 // k
        check_tcgen05(descriptors, has_wide_atoms=room == 32 and not factor.k_major)
        addresses = chunk_addresses(descriptors, np.arange(rows)[None], factor.k_major, room)
        bits = _NARROW_BITS.get(factor.type, room)
        read, parts = read_matrices if bits == room else read_padded, []
        for member in members:
            ranks = pair_member(self.lanes, self._threads, self._group, member)[1]
            parts.append(read(self.lanes, self._threads, addresses, bits, factor.k_major, ranks))
        if len(parts) == 1:
            return parts[0]
        flags = np.hstack([np.broadcast_to(part.flags, part.bits.shape) for part in parts])
        return Matrices(np.hstack([part.bits for part in parts]), condensed(flags))

    def held(self, column: int, factor: _Factor, k: int) -> Matrices:
        """An A in tensor memory."""
        room = 256 // k
        if not factor.k_major or _NARROW_BITS.get(factor.type, room) != room:
            raise Unsupported("an A in tensor memory that is transposed, or has padded elements, is not supported")
        words, flags = self.memory.read(self.cells(column + np.arange(8)))
        return Matrices(elements_of(words, room), flags if flags.ndim == 1 else flags.repeat(32 // room, axis=2))

    def a_scales(self, address: int, first: int, count: int) -> Matrices:
        rows = np.arange(len(self.tile.lanes))[:, None]
        return self._scale_bytes(address, rows // 32, self.tile.lanes[:, None], first, count)

    def b_scales(self, address: int, first: int, count: int, columns: int) -> Matrices:
        """Each quarter of the lanes has a copy of its own."""
        rows = np.arange(columns)[:, None]
        one, *copies = (self._scale_bytes(address, rows // 32, top + rows % 32, first, count) for top in self._tops)
        if any((each.bits != one.bits).any() for each in copies):
            raise Unsupported("the scales of B are not the same in each quarter of tensor memory's lanes")
        return one

    @property
    def _tops(self) -> Array:
        return self.tile.lanes[::32]

    def _scale_bytes(self, address: int, columns: Array, lanes: Array, first: int, count: int) -> Matrices:
        # CUTLASS keeps the number of the first byte in an address's top two bits, and leaves it there.
        if address >> 16 & 0x3FFF:
            raise Unsupported("scales must start at the first lane of tensor memory")
        words, flags = self.memory.read(self.cells((address & 0xFFFF) + columns, lanes))
        return Matrices(words.view(np.uint8)[..., first : first + count], flags)
