"""cvt against exact fractions."""

# ruff: noqa: B023 (each oracle is used up within its round of the loop)

import math

import numpy as np
import pytest

from bitwatch.probes.replay.arithmetic import formats
from bitwatch.probes.replay.arithmetic.formats import narrow, widen
from bitwatch.probes.replay.ptx.types import Unsupported

from arithmetic_oracle import FORMATS, MODES, is_nan
from arithmetic_support import as_signed, check, make, result_of, sizes, spell

INTEGERS = "{u8,u16,u32,u64,s8,s16,s32,s64}"
ROUNDED, WHOLE = "{rn,rz,rm,rp}", "{rni,rzi,rmi,rpi}"
TO_INTEGER = {"rni": round, "rzi": math.trunc, "rmi": math.floor, "rpi": math.ceil}
F32 = FORMATS["f32"]


def nan_bits(bits, target, source, words):
    to, origin = FORMATS[target], FORMATS[source]
    if not words and (target, source) in (("f32", "f32"), ("f64", "f64"), ("f32", "bf16")):
        return bits << to.fraction - origin.fraction
    if target == "f64" and (source == "f16" or "ftz" in words):
        return 0x7FFFFFFFE0000000
    if target == "f64" or (target, source) == ("f32", "f64"):
        payload = bits % 2**origin.fraction * 2**to.fraction >> origin.fraction
        return bits // origin.sign * to.sign | to.largest + 1 | payload | 1 << to.fraction - 1
    return to.nan


def convert(bits, target, source, words):
    if source in FORMATS:
        value = FORMATS[source].decode(bits, "ftz" in words and source == "f32")
    else:
        value = as_signed(bits, int(source[1:])) if source[0] == "s" else bits
    if words and words[0] in TO_INTEGER and math.isfinite(value):
        value = math.copysign(TO_INTEGER[words[0]](value), value)
    if target not in FORMATS:
        width = int(target[1:])
        least = -(2 ** (width - 1)) if target[0] == "s" else 0
        if is_nan(value):
            return 2 ** (width - 1) if source == "f64" or width == 64 else 0
        return int(min(max(value, least), least + 2**width - 1)) if words else value
    layout, mode = FORMATS[target], next((each for each in words if each in MODES), "rn")
    if is_nan(value):
        return layout.limit(nan_bits(bits, target, source, words), words)
    return layout.limit(layout.encode(value, mode, "ftz" in words and target == "f32", "satfinite" in words), words)


def boundaries(target, source):
    """The source's values on and beside the target's ties and limits."""
    if source not in FORMATS:
        return []
    values = [0.5, 1.5, 2.5, 127.5, 255.5, *(2.0**power for power in (7, 8, 15, 16, 31, 32, 63, 64))]
    if (layout := FORMATS.get(target)) and target != "f64":
        codes = [0, 1, 2**layout.fraction - 1, layout.encode(1.0), layout.encode(1.0) + 1, layout.largest - 1]
        values += [(layout.decode(code) + layout.decode(code + 1)) / 2 for code in codes]
        values.append(1.5 * layout.decode(layout.largest) - 0.5 * layout.decode(layout.largest - 1))
    origin = FORMATS[source]
    near = [(origin.encode(value) + step) % origin.sign for value in values for step in (-1, 0, 1)]
    return near + [each | origin.sign for each in near]


@sizes
@pytest.mark.parametrize(
    "pattern",
    [
        f"cvt.{{sat,}}.{INTEGERS}.{INTEGERS}",
        f"cvt.{ROUNDED}.{{f16,bf16,f32,f64}}.{INTEGERS}",
        "cvt.rn.{sat.f16,ftz.sat.f32,sat.f64}.{s32,u64}",
        f"cvt.{WHOLE}.{INTEGERS}.{{f16,bf16,f32,f64}}",
        f"cvt.{WHOLE}.ftz.{{sat,}}.{{s32,u64}}.f32",
        "cvt.{rni,rzi,rmi,rpi,}.{sat,}.{f16.f16,f32.f32,ftz.f32.f32,f64.f64}",
        "cvt.{rni,rzi,rmi,rpi,}.bf16.bf16",
        f"cvt.{ROUNDED}.{{sat,}}.{{f16.f32,ftz.f16.f32,f16.f64,f32.f64,ftz.f32.f64}}",
        f"cvt.{ROUNDED}.{{bf16.f32,ftz.bf16.f32,bf16.f64,bf16.f16,f16.bf16}}",
        "cvt.{f32.f16,sat.f32.f16,ftz.f32.f16,f32.bf16,ftz.f32.bf16,f64.f16,f64.bf16,f64.f32,ftz.f64.f32,sat.f64.f32}",
        "cvt.{bf16.f16,f16.bf16}",
        "cvt.{rn,rz}.{relu,satfinite,relu.satfinite}.{f16,bf16}.f32",
    ],
)
def test_scalars(pattern, size):
    for statement in spell(pattern):
        _, *words, target, source = statement.split(".")
        rows = [(each,) for each in boundaries(target, source)]
        check(statement, lambda a: convert(a, target, source, words), size // 2, rows=rows)


@sizes
def test_tf32(size):
    rows = [(each,) for each in boundaries("tf32", "f32")]
    for statement in spell("cvt.{rn,rz}.{relu,}.{satfinite,}.tf32.f32"):
        check(statement, lambda a: convert(a, "tf32", "f32", statement.split(".")[1:-2]) << 13, size, rows=rows)
    for finite in (False, True):

        def ties_away(a):
            if is_nan(F32.decode(a)):
                return (a >> 13) - finite << 13
            return FORMATS["tf32"].encode(F32.decode(a), "rna", finite=finite) << 13

        check(f"cvt.rna{'.satfinite' * finite}.tf32.f32", ties_away, size, rows=rows)


def packed(statement, convert_one):
    target, source = (make(statement).results[0].bits // 2), make(statement).arguments[0].bits // 2

    def oracle(*operands):
        high, low = operands if len(operands) == 2 else divmod(operands[0], 2**source)
        return convert_one(high) << target | convert_one(low)

    return oracle


@sizes
@pytest.mark.parametrize(
    "pattern",
    [
        "cvt.{rn,rz}.{relu,}.{satfinite,}.{f16x2,bf16x2}.f32",
        "cvt.rn.satfinite.{relu,}.{e4m3x2,e5m2x2,e2m3x2,e3m2x2,e2m1x2}.{f32,f16x2,bf16x2}",
        "cvt.rn.{relu,}.{f16x2,bf16x2,satfinite.bf16x2}.{e4m3x2,e5m2x2,e2m3x2,e3m2x2,e2m1x2}",
    ],
)
def test_pairs(pattern, size):
    for statement in spell(pattern):
        _, *words, target, source = statement.replace("x2", "").split(".")
        if source[0] == "e":
            rows = [(each,) for each in range(2 * FORMATS[source].sign)]
        else:
            rows = [(each, 0) if source == "f32" else (each,) for each in boundaries(target, source)]
        check(statement, packed(statement, lambda a: convert(a, target, source, words)), size, rows=rows)


@sizes
def test_scales(size):
    for statement in spell("cvt.{rz,rp}.{satfinite,}.ue8m0x2.{f32,bf16x2}"):
        source = FORMATS[statement.split(".")[-1].removesuffix("x2")]

        def to_scale(bits):
            if is_nan(value := abs(source.decode(bits))):
                return 255
            part, power = math.frexp(min(max(value, 2.0**-127), 2.0**128))
            return min(power + 126 + (part > 0.5 and ".rp" in statement), 255 - ("satfinite" in statement))

        check(statement, packed(statement, to_scale), size)
    statement = "cvt.rn.bf16x2.ue8m0x2"
    oracle = packed(statement, lambda code: FORMATS["bf16"].encode(2.0 ** (code - 127) if code < 255 else math.nan))
    check(statement, oracle, size, rows=[(code,) for code in range(256)])


def test_values_known_from_ptxas_and_the_isa():
    assert result_of("cvt.f64.f32", 0x7FC00123) == 0x7FF8002460000000
    assert result_of("cvt.rn.f32.f64", 0xFFF8123400000001) == 0xFFC091A0
    assert result_of("cvt.rn.satfinite.e4m3x2.f32", F32.encode(1e6), F32.encode(-1.0)) == 0x7EB8
    assert result_of("cvt.rn.f16.f64", FORMATS["f64"].encode(1 + 2**-11 + 2**-40)) == 0x3C01
    assert result_of("cvt.rn.f32.u64", 2**63 + 2**39 + 1) == 0x5F000001


@pytest.mark.parametrize("name", [name for name in FORMATS if name not in ("f64", "f32", "tf32")])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_number_of_a_small_format_survives_a_round_trip(name, dtype):
    layout = formats.FORMATS[name]
    codes = np.arange(2 * layout.sign).astype(layout.storage).reshape(4, -1).T
    with np.errstate(all="ignore"):
        values = widen(codes, layout, dtype)
        back = [narrow(values, layout, mode) for mode in (*MODES, "rna")]
    np.testing.assert_array_equal(values.ravel(), [FORMATS[name].decode(code) for code in codes.ravel().tolist()])
    assert all((each == np.where(np.isnan(values), layout.nan, codes)).all() for each in back)


@pytest.mark.parametrize(
    "statement",
    [
        *"add.rz.f16 add.ftz.f64 add.sat.u64 add.sat.bf16 add.cc.u16 add.cc.sat.s32 add.rn.rz.f32 mul.s32".split(),
        *"mul.wide.u64 mad.lo.sat.s32 mad.f32 fma.f32 fma.rz.f16 fma.rn.oob.f16 fma.rn.sat.relu.f16 div.f32".split(),
        *"min.NaN.f64 min.abs.f32 min.xorsign.f32 min.relu.u32 sin.f32 tanh.approx.ftz.f32 rcp.approx.f64".split(),
        *"setp.ltu.s32 setp.lt.b32 setp.lt.ftz.f64 shl.s32 shf.l.b32 cvt.s32.f32 cvt.f32.s32 cvt.f16.f32".split(),
        *"set.eq.u64.u32 set.eq.f32.f16x2 set.eq.f16x2.f32 vadd4.u32.u32.u32.sat.add addc.sat.s32".split(),
        *"vadd.u32.u32.u32.min vshl.u32.u32.u32.sat.clamp cvt.rn.scaled::n2::ue8m0.bf16x2.e4m3x2".split(),
        *"cvt.rni.f16.f32 cvt.rn.ftz.f16.f64 cvt.rs.f16x2.f32 cvt.rn.e4m3x2.f32 cvt.rm.relu.f16.f32".split(),
    ],
)
def test_what_cannot_be_honoured_is_refused(statement):
    with pytest.raises(Unsupported):
        make(statement)
