"""mma.sync and wmma: a warp multiplies matrices that lie in its registers.

wmma's fragments are opaque in the ISA, but kernels index them, so they lie as ptxas puts them from sm_80 on.
"""

import numpy as np

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.machine.controls import WholeWarp
from bitwatch.probes.replay.machine.decoder import Decoder
from bitwatch.probes.replay.machine.inexact import EXACT, either
from bitwatch.probes.replay.machine.lanes import Lanes
from bitwatch.probes.replay.machine.memory import stored_type
from bitwatch.probes.replay.matrix.forms import (
    BITS,
    Form,
    Fragment,
    Shape,
    accumulator,
    claim_convergence,
    claim_form,
    claim_shape,
    family_of,
    multiplicand,
    quad_accumulator,
    quad_multiplicand,
)
from bitwatch.probes.replay.matrix.product import Destinations, FragmentReader, FragmentWriter, Product, Sources
from bitwatch.probes.replay.ptx.syntax import Integer, Operand
from bitwatch.probes.replay.ptx.types import TYPES, U32, Unsupported

_MMA_SHAPES = {
    "f16": ("m8n8k4", "m16n8k8", "m16n8k16"),
    "bf16": ("m16n8k8", "m16n8k16"),
    "tf32": ("m16n8k4", "m16n8k8"),
    "e4m3": ("m16n8k16", "m16n8k32"),
    "f64": ("m8n8k4", "m16n8k4", "m16n8k8", "m16n8k16"),
    "s8": ("m8n8k16", "m16n8k16", "m16n8k32"),
    "s4": ("m8n8k32", "m16n8k32", "m16n8k64"),
    "b1": ("m8n8k128", "m16n8k128", "m16n8k256"),
}

_K16 = ("m16n16k16", "m32n8k16", "m8n32k16")
_WMMA_SHAPES = {
    **dict.fromkeys(("f16", "bf16", "s8"), _K16),
    "tf32": ("m16n16k8",),
    "f64": ("m8n8k4",),
    "s4": ("m8n8k32",),
    "b1": ("m8n8k128",),
}
_ACCUMULATOR_SHAPES = {
    "f16": _K16,
    "f32": (*_K16, "m16n16k8"),
    "s32": (*_K16, "m8n8k32", "m8n8k128"),
    "f64": ("m8n8k4",),
}


def mma(decoder: Decoder) -> WholeWarp:
    modifiers, model = decoder.modifiers, decoder.linker.mma
    form = claim_form("mma", modifiers)
    layouts = modifiers.required("row", "col"), modifiers.required("row", "col")
    # For sm_100, ptxas emits the same two passes with this word and without.
    if form.family == "e4m3" and modifiers.flag("kind::f8f6f4") and model not in ("exact", "split16", "blackwell"):
        raise Unsupported(f"the matrix unit of the {model} model has no .kind::f8f6f4")
    if str(form.shape) not in _MMA_SHAPES[form.family]:
        raise form.refusal()
    m, n, k = form.shape
    if form.a == "f16" and k == 4:
        factors = quad_multiplicand(layouts[0] == "row"), quad_multiplicand(layouts[1] == "col")
        of_c, of_d = quad_accumulator(BITS[form.c]), quad_accumulator(BITS[form.d])
    elif layouts == ("row", "col"):
        factors = multiplicand(m, k, BITS[form.a]), multiplicand(n, k, BITS[form.b])
        of_c, of_d = accumulator(m, n, BITS[form.c]), accumulator(m, n, BITS[form.d])
    else:
        raise form.refusal()
    d, *operands = decoder.operands(4)
    a, b, c = (FragmentReader(decoder, *each) for each in zip(operands, (*factors, of_c), strict=True))
    return _in_registers(decoder, form, FragmentWriter(decoder, d, of_d), a, b, c)


def _in_registers(
    decoder: Decoder, form: Form, write: FragmentWriter, a: FragmentReader, b: FragmentReader, c: FragmentReader
) -> WholeWarp:
    product = Product(decoder, form)

    def step(lanes: Lanes) -> None:
        write(lanes, product(lanes, a(lanes), b(lanes), c(lanes)))

    return WholeWarp(step)


def wmma(decoder: Decoder) -> WholeWarp:
    builders = {"load": _load, "store": _store, "mma": _multiply}
    return builders[decoder.modifiers.required(*builders)](decoder)


def _fragment(matrix: str, shape: Shape, name: str) -> tuple[Fragment, int]:
    """Also the number of registers in the operand: an A or B of f16 is repeated to fill eight."""
    (m, n, k), bits = shape, BITS[name]
    if str(shape) not in (_WMMA_SHAPES if matrix in "ab" else _ACCUMULATOR_SHAPES).get(family_of(name), ()):
        raise Unsupported(f"wmma has no matrix {matrix.upper()} of .{name} in the shape .{shape}")
    # m8n32k16 is run as the transpose of m32n8k16.
    if matrix in "cd":
        fragment = accumulator(n, m, bits).transposed() if n == 32 else accumulator(m, n, bits)
        return fragment, fragment.registers
    fragment = multiplicand(m, k, bits) if matrix == "a" else multiplicand(n, k, bits, 16 if n == 32 else 8)
    return fragment, 8 if name == "f16" else fragment.registers


def _multiply(decoder: Decoder) -> WholeWarp:
    form = claim_form("wmma", decoder.modifiers)
    # Loading has already put either layout into the one arrangement of registers.
    layouts = [decoder.modifiers.required("row", "col") for _ in "ab"]
    if BITS[form.a] < 8 and layouts != ["row", "col"]:
        raise form.refusal()
    d, *operands = decoder.operands(4)
    a, b, c = (
        FragmentReader(decoder, operand, *_fragment(matrix, form.shape, name))
        for operand, matrix, name in zip(operands, "abc", (form.a, form.b, form.c), strict=True)
    )
    return _in_registers(decoder, form, FragmentWriter(decoder, d, _fragment("d", form.shape, form.d)[0]), a, b, c)


class _Access:
    """Where a fragment lies in memory. A register is one access if its elements are adjacent, or else one for each."""

    def __init__(self, decoder: Decoder, matrix: str, address: Operand, stride: Operand | None) -> None:
        modifiers = decoder.modifiers
        claim_convergence(modifiers)
        shape, self.name = claim_shape(modifiers), modifiers.required(*BITS)
        self.fragment, self.registers = _fragment(matrix, shape, self.name)
        bits, by_rows = self.fragment.bits, modifiers.required("row", "col") == ("col" if matrix == "b" else "row")
        if bits < 8 and not by_rows:
            raise Unsupported(f"matrices of .{self.name} are supported only as a .row A and a .col B")
        lines, along = np.divmod(self.fragment.places, self.fragment.shape[1])[:: 1 if by_rows else -1]
        if (lines == lines[..., :1]).all():
            lines, along = lines[..., :1], along[..., :1]
        self._lines, self._along = lines.astype(np.uint64), along.astype(np.uint64)
        self.word = np.dtype(f"u{max(bits, 32) // 8 // lines.shape[2]}")
        self.space = decoder.space("global", "shared")
        stride = stride or Integer(self.fragment.shape[by_rows])
        self._start, self._stride = decoder.address(address, self.space), decoder.reader(stride, U32)
        self._flag_readers = decoder.flags_reader(address), decoder.flags_reader(stride)

    def locate(self, lanes: Lanes) -> tuple[Array, Array, Array]:
        """The thread, the address and its inexact flags, each by warp, register, lane and access within a register."""

        def by_lane(values: Array) -> Array:
            return lanes.each(values).reshape(-1, 1, 32, 1)

        offsets = (self._lines * by_lane(self._stride(lanes)) + self._along) * self.fragment.bits >> 3
        flags = either(*(read(lanes) for read in self._flag_readers))
        threads = np.broadcast_to(by_lane(lanes.threads), offsets.shape)
        flags = flags if flags is EXACT else np.broadcast_to(by_lane(flags), offsets.shape)
        return threads, by_lane(self._start(lanes)) + offsets, flags


def _load(decoder: Decoder) -> WholeWarp:
    target, address, *stride = decoder.operands(2, 3)
    access = _Access(decoder, decoder.modifiers.required("a", "b", "c"), address, stride[0] if stride else None)
    destinations = Destinations(decoder, decoder.elements(target, access.registers), access.fragment.bits)
    repeated = np.arange(access.registers) % access.fragment.registers

    def step(lanes: Lanes) -> None:
        threads, addresses, flags = access.locate(lanes)
        values, found = lanes.memory.load(access.space, threads.ravel(), addresses.ravel(), access.word)
        flags = either(flags, found if found is EXACT else found.reshape(addresses.shape))
        words = values.reshape(addresses.shape).view(np.uint64 if access.name == "f64" else np.uint32)[..., 0]
        flags = flags if flags is EXACT else np.bitwise_or.reduce(flags, axis=3)[:, repeated]
        destinations.write(lanes, words[:, repeated], flags)

    return WholeWarp(step)


def _store(decoder: Decoder) -> WholeWarp:
    address, source, *stride = decoder.operands(2, 3)
    access = _Access(decoder, decoder.modifiers.required("d"), address, stride[0] if stride else None)
    sources = Sources(decoder, decoder.elements(source, access.registers), access.fragment.bits)
    kind, statement = TYPES[access.name], decoder.statement

    def step(lanes: Lanes) -> None:
        threads, addresses, flags = access.locate(lanes)
        held = sources.flags(lanes)
        flags = either(flags, held if held is EXACT else held[..., None])
        flags = flags if flags is EXACT else np.broadcast_to(flags, addresses.shape).reshape(-1, 1)
        words = sources.words(lanes).view(kind.storage).reshape(addresses.size, -1)
        lanes.memory.store(access.space, threads.ravel(), addresses.ravel(), words, flags, stored_type(kind), statement)

    return WholeWarp(step)
