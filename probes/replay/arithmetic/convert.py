"""cvt: between scalars, and the forms that pack two values into a register or unpack them."""

from functools import partial

import numpy as np

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.arithmetic.doubles import QUIET
from bitwatch.probes.replay.arithmetic.floats import format_of
from bitwatch.probes.replay.arithmetic.formats import (
    BFLOAT,
    DOUBLE,
    FORMATS,
    HALF,
    MODES,
    SINGLE,
    FloatFormat,
    flushing_operands,
    flushing_rounded,
    is_nan,
    narrow,
    rectify,
    redirect,
    saturate,
    sum_to_odd,
    two_sum,
    widen,
)
from bitwatch.probes.replay.arithmetic.formula import Compute, Formula, FormulaMaker, clamp, has_nan, then, unsigned
from bitwatch.probes.replay.arithmetic.integers import INTEGER_TYPES
from bitwatch.probes.replay.ptx.types import B32, F32, S32, U32, Modifiers, PtxType

_SCALARS = ("u8", "s8", *INTEGER_TYPES, "f16", "bf16", "f32", "f64")
_TO_INTEGER: dict[str, Compute] = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}

_SMALL = ("e4m3x2", "e5m2x2", "e2m3x2", "e3m2x2", "e2m1x2")
_SCALES = "ue8m0x2"
_PACKED = ("f16x2", "bf16x2", *_SMALL, _SCALES)


def _between_integers(modifiers: Modifiers, target: PtxType) -> Compute:
    dtype, limits = target.dtype, np.iinfo(target.dtype)
    if modifiers.flag("sat"):
        return lambda a: clamp(a, limits.min, limits.max).astype(dtype)
    return lambda a: a.astype(dtype)


def _integer_to_float(modifiers: Modifiers, target: FloatFormat, source: PtxType) -> Compute:
    mode = modifiers.required(*MODES)
    if target is SINGLE:
        modifiers.flag("ftz")  # no integer is subnormal
    if source.bits < 64:
        if target is DOUBLE or (target is SINGLE and mode == "rn"):
            dtype = np.float64 if target is DOUBLE else np.float32
            return lambda a: a.astype(dtype)
        return lambda a: narrow(a.astype(np.float64), target, mode)

    def from_words(a: Array) -> Array:
        high, low = (a >> 32).astype(np.float64) * 2.0**32, (a & 0xFFFFFFFF).astype(np.float64)
        return redirect(*two_sum(high, low), mode) if target is DOUBLE else narrow(sum_to_odd(high, low), target, mode)

    return from_words


def _float_to_integer(modifiers: Modifiers, target: PtxType, source: FloatFormat) -> Compute:
    to_integer, limits = _TO_INTEGER[modifiers.required(*_TO_INTEGER)], np.iinfo(target.dtype)
    modifiers.flag("sat")  # these conversions always saturate
    least, beyond = float(limits.min), float(limits.max + 1)
    for_nan = 1 << target.bits - 1 if source is DOUBLE or target.bits == 64 else 0

    def convert(a: Array) -> Array:
        whole = to_integer(widen(a, source, np.float32))
        result: Array = whole.astype(target.dtype)
        if not least <= whole.item(whole.argmin()) <= whole.item(whole.argmax()) < beyond:
            result[whole < least] = limits.min
            result[whole >= beyond] = limits.max
            unsigned(result)[np.isnan(whole)] = for_nan
        return result

    return flushing_operands(convert, SINGLE) if source is SINGLE and modifiers.flag("ftz") else convert


def _payloads(bits: Array, source: FloatFormat, target: FloatFormat) -> Array:
    """The same NaNs in another format, made quiet."""
    wide = bits.astype(np.uint64)
    fraction = (wide << 64 - source.fraction_bits >> 12 | QUIET) >> 52 - target.fraction_bits
    moved: Array = wide // source.sign * target.sign | target.infinity | fraction
    return moved


def _reformat(target: FloatFormat, source: FloatFormat, mode: str = "rn", to_integer: Compute | None = None) -> Compute:
    keeps_payload = DOUBLE in (target, source) and target in (SINGLE, DOUBLE)

    def convert(a: Array) -> Array:
        values = widen(a, source, np.float32)
        if to_integer:
            values = to_integer(values)
        result = unsigned(values.astype(np.float64)) if target is DOUBLE else narrow(values, target, mode)
        if keeps_payload and has_nan(values):
            lanes = is_nan(a, source)
            result[lanes] = _payloads(unsigned(a)[lanes], source, target)
        return result

    return convert


def _between_floats(modifiers: Modifiers, target: FloatFormat, source: FloatFormat) -> Compute:
    """What becomes of a NaN follows the code that ptxas emits, and its constant folding."""
    ftz = SINGLE in (target, source) and modifiers.flag("ftz")
    to_integer, mode = None, "rn"
    if target is source:
        to_integer = _TO_INTEGER.get(modifiers.optional(*_TO_INTEGER) or "")
    elif source is BFLOAT or (source is HALF and target is BFLOAT):
        mode = modifiers.optional(*MODES) or mode
    elif target.fraction_bits < source.fraction_bits:
        mode = modifiers.required(*MODES)
    convert = _reformat(target, source, mode, to_integer)
    if target is DOUBLE and (source is HALF or ftz):
        convert = then(_reformat(SINGLE, source), _reformat(DOUBLE, SINGLE))
    if ftz:
        if source is SINGLE:
            return flushing_operands(convert, SINGLE)
        return flushing_rounded(convert, partial(widen, layout=source), SINGLE, mode)
    if target is source and target in (SINGLE, DOUBLE) and not to_integer:
        return np.copy
    return partial(widen, layout=BFLOAT, to=np.float32) if target is SINGLE and source is BFLOAT else convert


def _ties_away_tf32(a: Array, finite: bool) -> Array:
    """As the integer code that ptxas emits, which does not keep every NaN a NaN."""
    last_place = 1 << FORMATS["tf32"].padding
    bits: Array = (unsigned(a) + np.isfinite(a) * np.uint32(last_place // 2)) // last_place * last_place
    return bits - ~np.isfinite(bits.view(np.float32)) * np.uint32(last_place) if finite else bits


def _scalar(modifiers: Modifiers, target: PtxType, source: PtxType) -> Compute:
    if source.kind != "float" and target.kind != "float":
        return _between_integers(modifiers, target)
    if source.kind != "float":
        compute = _integer_to_float(modifiers, format_of(target), source)
    elif target.kind != "float":
        compute = _float_to_integer(modifiers, target, format_of(source))
    else:
        compute = _between_floats(modifiers, format_of(target), format_of(source))
    if target.name in ("f16", "f32", "f64") and modifiers.flag("sat"):
        compute = then(compute, partial(saturate, layout=format_of(target)))
    return compute


def _cvt(modifiers: Modifiers, _: int) -> Formula:
    if modifiers.flag("pack"):
        return _packed_integers(modifiers)
    target = modifiers.type(*_SCALARS, "tf32", *_PACKED)
    if target.kind == "packed":
        return _packed_floats(modifiers, target)
    if target.name == "tf32" or (target.name in ("f16", "bf16") and {"relu", "satfinite"} & {*modifiers.left}):
        modifiers.required("f32")
        if target.name == "tf32" and modifiers.flag("rna"):
            return Formula(partial(_ties_away_tf32, finite=modifiers.flag("satfinite")), (target,), (F32,))
        return Formula(_narrowing(modifiers, format_of(target)), (target,), (F32,))
    source = modifiers.type(*_SCALARS)
    return Formula(_scalar(modifiers, target, source), (target,), (source,))


def _narrowing(modifiers: Modifiers, layout: FloatFormat) -> Compute:
    """From float32 to a format's bits, with .satfinite and .relu."""
    if layout.storage.itemsize == 1:
        mode, finite = modifiers.required("rn"), bool(modifiers.required("satfinite"))
    else:
        mode, finite = modifiers.required("rn", "rz"), modifiers.flag("satfinite")
    compute = partial(narrow, layout=layout, mode=mode, finite=finite)
    return then(compute, partial(rectify, layout=layout)) if modifiers.flag("relu") else compute


def _to_scale(modifiers: Modifiers) -> Compute:
    """ue8m0 is a bare exponent: code 0 is 2**-127, and 255 is NaN."""
    upward, largest = modifiers.required("rz", "rp") == "rp", 254 if modifiers.flag("satfinite") else 255

    def convert(values: Array) -> Array:
        bits = unsigned(values) & SINGLE.nan
        codes = (bits + 0x7FFFFF >> 23) * (bits > 0x400000) if upward else bits >> 23
        return np.where(np.isnan(values), 255, np.minimum(codes, largest))

    return convert


def _from_scale(codes: Array) -> Array:
    return np.where(codes == 255, BFLOAT.nan, np.maximum(codes.astype(np.uint16) << 7, 0x40))


def _element(modifiers: Modifiers, target: PtxType, source: PtxType) -> Compute:
    if source.name == _SCALES:
        modifiers.required("rn")
        return _from_scale
    if target.name == _SCALES:
        convert = _to_scale(modifiers)
    elif source.name in _SMALL:
        modifiers.required("rn")
        layout = format_of(target)
        convert = partial(narrow, layout=layout, finite=layout is BFLOAT and modifiers.flag("satfinite"))
        if modifiers.flag("relu"):
            convert = then(convert, partial(rectify, layout=layout))
    else:
        convert = _narrowing(modifiers, format_of(target))
    return then(partial(widen, layout=format_of(source), to=np.float32), convert)


def _packed_floats(modifiers: Modifiers, target: PtxType) -> Formula:
    others = {"f16x2": _SMALL, "bf16x2": (*_SMALL, _SCALES), _SCALES: ("bf16x2",)}.get(target.name, ("f16x2", "bf16x2"))
    source = modifiers.type("f32", *others)
    convert, width = _element(modifiers, target, source), source.bits // 2

    def pack(high: Array, low: Array) -> Array:
        packed: Array = convert(high).astype(target.dtype) << target.bits // 2 | convert(low).astype(target.dtype)
        return packed

    if source is F32:
        return Formula(pack, (target,), (F32, F32))
    part = np.uint16 if width == 16 else np.uint8
    return Formula(lambda a: pack((a >> width).astype(part), (a & (1 << width) - 1).astype(part)), (target,), (source,))


def _packed_integers(modifiers: Modifiers) -> Formula:
    modifiers.required("sat")
    field = modifiers.required("u16", "s16", "u8", "s8", "u4", "s4", "u2", "s2")
    modifiers.required("s32")
    width = int(field[1:])
    mask, least = (1 << width) - 1, -(1 << width - 1) if field[0] == "s" else 0

    def pack(a: Array, b: Array) -> Array:
        high, low = (unsigned(clamp(each, least, least + mask)) & mask for each in (a, b))
        packed: Array = high << width | low
        return packed

    if width == 16:
        return Formula(pack, (U32,), (S32, S32))
    modifiers.required("b32")
    return Formula(lambda a, b, c: c << 2 * width | pack(a, b), (U32,), (S32, S32, B32))


MAKERS: dict[str, FormulaMaker] = {
    "cvt": _cvt,
}
