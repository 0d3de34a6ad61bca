"""Every shape and type puts each element where the PTX ISA says. The values are such that no sum is rounded."""

import numpy as np
import pytest

from bitwatch.probes.replay.machine.faults import Stop

from arithmetic_support import spell
from matrix_reference import DTYPES, small
from matrix_support import around, mma, sizes_of, vector, wgmma
from replay_support import kernel, run_kernel

FORMS = spell(
    "m16n8k{8,16} {f16.f16.f16.f16,f32.f16.f16.f32,f32.bf16.bf16.f32}",
    "m16n8k{4,8} f32.tf32.tf32.f32",
    "m16n8k{16,32} f32.{e4m3,e5m2}.{e4m3,e5m2}.f32",
    "m16n8k{16,32} f16.{e4m3,e5m2}.{e4m3,e5m2}.f16",
    "{m8n8k4,m16n8k4,m16n8k8,m16n8k16} f64.f64.f64.f64",
    "{m8n8k16,m16n8k16,m16n8k32} s32.{s8,u8}.{s8,u8}.s32",
    "{m8n8k32,m16n8k32,m16n8k64} s32.{s4,u4}.{s4,u4}.s32",
)


def operands(shape, types, count=8):
    random, (m, n, k), names = np.random.default_rng(1), sizes_of(shape), types.split(".")
    sizes = zip((names[1], names[2], names[-1] if len(names) == 4 else names[0]), ((m, k), (k, n), (m, n)), strict=True)
    return [small(random, name, count, *size) for name, size in sizes]


def product(a, b, c):
    return a.astype(float) @ b.astype(float) + c


@pytest.mark.parametrize("form", list(FORMS))
def test_mma(form):
    given = operands(*form.split())
    result = mma(*form.split(), *given)
    np.testing.assert_array_equal(result.d, product(*given))
    assert not result.inexact


@pytest.mark.parametrize("layouts", ["row.row", "row.col", "col.row", "col.col"])
@pytest.mark.parametrize("types", ["f16.f16.f16.f16", "f32.f16.f16.f16", "f32.f16.f16.f32"])
def test_voltas_shape_is_four_products(types, layouts):
    given = operands("m8n8k4", types)
    np.testing.assert_array_equal(mma("m8n8k4", types, *given, layouts, mma="volta").d, product(*given))


@pytest.mark.parametrize("shape", ["m8n8k128", "m16n8k128", "m16n8k256"])
@pytest.mark.parametrize(("word", "operation"), [("xor", np.bitwise_xor), ("and", np.bitwise_and)])
def test_single_bits(shape, word, operation):
    a, b, c = operands(shape, "s32.b1.b1.s32")
    d = mma(shape, "s32.b1.b1.s32", a, b, c, variant=f".{word}.popc").d
    np.testing.assert_array_equal(d, operation(a[..., None], b[:, None]).sum(2, int) + c)


def test_integers_wrap_unless_they_saturate():
    a, b, c = operands("m16n8k32", "s32.s8.u8.s32")
    c = np.where(c < 0, -(2**31) - c, 2**31 - 1 - c).astype(np.int32)
    total = product(a, b, c).astype(np.int64)
    assert total.min() < -(2**31) and total.max() >= 2**31
    np.testing.assert_array_equal(mma("m16n8k32", "s32.s8.u8.s32", a, b, c).d, total.astype(np.int32))
    saturated = mma("m16n8k32", "s32.s8.u8.s32", a, b, c, variant=".satfinite").d
    np.testing.assert_array_equal(saturated, total.clip(-(2**31), 2**31 - 1))


@pytest.mark.parametrize("a_from", ["shared", "registers"])
@pytest.mark.parametrize("swizzle", [16, 32, 64, 128])
@pytest.mark.parametrize(
    "form",
    [
        "m64n24k16 f32.f16.f16",
        "m64n8k16 f16.f16.f16",
        "m64n16k8 f32.tf32.tf32",
        "m64n8k32 f32.e4m3.e5m2",
        "m64n32k32 s32.s8.u8",
    ],
)
def test_wgmma(form, swizzle, a_from):
    given = operands(*form.split(), count=2)
    np.testing.assert_array_equal(wgmma(form.split()[1], *given, a_from, swizzle).d, product(*given))


@pytest.mark.parametrize("swizzle", [16, 32, 64, 128])
@pytest.mark.parametrize(
    ("a_from", "transposes"), [("shared", (1, 0)), ("shared", (0, 1)), ("shared", (1, 1)), ("registers", (0, 1))]
)
def test_wgmma_transposes(swizzle, a_from, transposes):
    given = operands("m64n128k16", "f32.bf16.bf16", count=2)
    np.testing.assert_array_equal(wgmma("f32.bf16.bf16", *given, a_from, swizzle, transposes).d, product(*given))


def test_wgmma_of_single_bits():
    given = operands("m64n8k256", "s32.b1.b1", count=2)
    as_bytes = (np.packbits(each, axis, bitorder="little") for each, axis in zip(given[:2], (2, 1), strict=True))
    d = wgmma("s32.b1.b1.and.popc", *as_bytes, given[2]).d
    np.testing.assert_array_equal(d, product(*given))


@pytest.mark.parametrize(("signs", "keeps"), [((-1, 1), 1), ((1, -1), 0), ((-1, -1), 1)])
def test_wgmma_scales(signs, keeps):
    a, b, c = operands("m64n8k16", "f32.f16.f16", count=2)
    d = wgmma("f32.f16.f16", a, b, c if keeps else c * np.nan, signs=signs, keeps=keeps).d
    np.testing.assert_array_equal(d, product(a * signs[0], b * signs[1], c * keeps))


def in_lanes(matrices, transposed):
    """Lane 4r + t holds elements 2t and 2t + 1 of row r, in a register for each 8 by 8 matrix."""
    matrices = matrices.swapaxes(2, 3) if transposed else matrices
    return np.ascontiguousarray(matrices.reshape(len(matrices), -1, 32, 2).swapaxes(1, 2)).view(np.uint32)[..., 0]


def tile_kernel(statements, count, space, **words):
    """Each warp has 32 rows of 16 bytes in shared memory. Lane i names row 31 - i, or nonsense where it is not used."""
    address = "cvta.shared.u64 %rd2, %rd2;" * (not space)
    body = f"""mad.wide.u32 %rd5, i, 16, rows; ld.global.v2.b64 {{%rd6, %rd7}}, [%rd5];
mov.u64 %rd1, tile; mad.wide.u32 %rd3, t, 16, %rd1; st.shared.v2.b64 [%rd3], {{%rd6, %rd7}}; bar.sync 0;
xor.b32 %r1, t, 31; mad.wide.u32 %rd2, %r1, 16, %rd1; {address}
mov.u32 %r2, %laneid; setp.lt.u32 %p0, %r2, {8 * count}; selp.b64 %rd2, %rd2, 0x7777777, %p0;
{statements}
bar.sync 0; ld.shared.v2.b64 {{%rd6, %rd7}}, [%rd3]; st.global.v2.b64 [%rd5], {{%rd6, %rd7}};"""
    return kernel(around(body, **words), " ".join([*words, "rows"]), ".shared .align 16 .b8 tile[1024];")


@pytest.mark.parametrize("space", [".shared", ".shared::cta", ""])
@pytest.mark.parametrize("trans", ["", ".trans"])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_ldmatrix_and_stmatrix(count, trans, space):
    rows = np.arange(4 * 32 * 8, dtype=np.uint16).reshape(4, 32, 8)
    held = in_lanes(rows[:, ::-1].reshape(4, 4, 8, 8)[:, :count], trans)
    form, blank = f"sync.aligned.m8n8.x{count}{trans}{space}.b16", np.zeros_like(held)
    ptx = tile_kernel(f"ldmatrix.{form} {vector('%d', count)}, [%rd2];", count, space, d=blank)
    np.testing.assert_array_equal(run_kernel(ptx, blank, rows, grid=2, block=64).arrays[0], held)
    ptx = tile_kernel(f"stmatrix.{form} [%rd2], {vector('%a', count)};", count, space, d=blank, a=held)
    stored = run_kernel(ptx, blank, held, np.zeros_like(rows), grid=2, block=64).arrays[2]
    np.testing.assert_array_equal(stored, rows * (np.arange(32) >= 32 - 8 * count)[:, None])


@pytest.mark.parametrize("count", [1, 2])
def test_ldmatrix_transposes_bytes(count):
    rows = np.random.default_rng(2).integers(0, 256, (2, 32, 16), np.uint8)
    blank = np.zeros((2, 32, 2 * count), np.uint32)
    statement = f"ldmatrix.sync.aligned.m16n16.x{count}.trans.shared.b8 {vector('%d', 2 * count)}, [%rd2];"
    held = run_kernel(tile_kernel(statement, 2 * count, ".shared", d=blank), blank, rows, block=64).arrays[0]
    lane, register, byte = np.ogrid[:32, : 2 * count, :4]
    expected = rows[:, ::-1][:, register // 2 * 16 + lane % 4 * 4 + byte, lane // 4 + register % 2 * 8]
    np.testing.assert_array_equal(held.view(np.uint8).reshape(expected.shape), expected)


@pytest.mark.parametrize("count", [1, 2, 4])
def test_stmatrix_transposes_bytes(count):
    held = np.random.default_rng(3).integers(0, 2**32, (2, 32, count), np.uint32)
    rows, statement = np.zeros((2, 32, 16), np.uint8), f"stmatrix.sync.aligned.m16n8.x{count}.trans.shared.b8"
    ptx = tile_kernel(f"{statement} [%rd2], {vector('%a', count)};", count, ".shared", d=held, a=held)
    stored = run_kernel(ptx, held, held, rows, block=64).arrays[2][:, ::-1]
    lane, register, byte = np.ogrid[:32, :count, :4]
    found = stored[:, register * 8 + lane % 4 * 2 + byte % 2, lane // 4 + byte // 2 * 8]
    np.testing.assert_array_equal(found, held.view(np.uint8).reshape(found.shape))


def test_movmatrix():
    matrices = np.arange(3 * 64, dtype=np.uint16).reshape(3, 1, 8, 8)
    held = in_lanes(matrices, False)
    ptx = kernel(around("movmatrix.sync.aligned.m8n8.trans.b16 %d0, %a0;", d=held, a=held), "d a")
    np.testing.assert_array_equal(run_kernel(ptx, held, held, block=96).arrays[0], in_lanes(matrices, True))


@pytest.mark.parametrize(("offset", "kind"), [(8, "misaligned"), (16, "out of bounds")])
def test_a_bad_row_address_is_a_crash(offset, kind):
    blank = np.zeros((2, 32, 1), np.uint32)
    ptx = tile_kernel(f"ldmatrix.sync.aligned.m8n8.x1.shared.b16 {{%d0}}, [%rd2+{offset}];", 1, ".shared", d=blank)
    with pytest.raises(Stop, match=kind):
        run_kernel(ptx, blank, np.zeros((2, 32, 8), np.uint16), block=64)


D4, A4, B2 = "{%f0,%f1,%f2,%f3}", "{%r0,%r1,%r2,%r3}", "{%r4,%r5}"
MMA = "mma.sync.aligned"


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        (f"mma.sp.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {D4}, {B2}, {B2}, {D4}, %r6, 0", "sparse"),
        (f"{MMA}.m16n8k32.row.col.kind::f8f6f4.f32.e2m1.e3m2.f32 {D4}, {A4}, {B2}, {D4}", "e2m1"),
        (f"{MMA}.m16n8k32.row.col.kind::mxf8f6f4.block_scale.f32.e4m3.e4m3.f32.ue8m0 {D4}, {A4}", "block scaling"),
        (f"{MMA}.m16n8k32.row.col.f32.f16.f16.f32 {D4}, {A4}, {B2}, {D4}", "no shape .m16n8k32"),
        (f"{MMA}.m16n8k16.col.row.f32.f16.f16.f32 {D4}, {A4}, {B2}, {D4}", "layouts"),
        (f"{MMA}.m16n8k16.row.col.f32.f16.bf16.f32 {D4}, {A4}, {B2}, {D4}", "from .f16, .bf16"),
        (f"{MMA}.m16n8k16.row.col.rz.f32.f16.f16.f32 {D4}, {A4}, {B2}, {D4}", "modifier .rz"),
        (f"{MMA}.m16n8k16.row.col.satfinite.f32.f16.f16.f32 {D4}, {A4}, {B2}, {D4}", "modifier .satfinite"),
        (f"wgmma.mma_async.sp.sync.aligned.m64n8k32.f32.f16.f16 {D4}, %rd0, %rd1, %r0, 0, 1, 1, 1, 0, 0", "sparse"),
        (f"wgmma.mma_async.sync.aligned.m64n8k8.f32.f16.f16 {D4}, %rd0, %rd1, 1, 1, 1, 0, 0", "no shape .m64n8k8"),
        (f"wmma.load.a.sync.aligned.row.m16n16k8.f16 {A4}, [out]", "no matrix A of .f16"),
        (f"ldmatrix.sync.aligned.m8n16.x2.shared.b8x16.b4x16_p64 {B2}, [%r0]", "only with one of .m8n8"),
        ("tcgen05.mma.sp.cta_group::1.kind::f16 [%r0], %rd0, %rd1, [%r2], %r1, %p0", "products with .sp"),
    ],
    ids=lambda text: text.split()[0],
)
def test_what_is_not_supported_is_refused_by_name(statement, words):
    with pytest.raises(Stop, match=words) as stop:
        run_kernel(kernel(statement + ";"), np.zeros(256, DTYPES["f32"]), block=128)
    assert statement.split()[0] in str(stop.value)


def test_half_a_warp_cannot_multiply():
    with pytest.raises(Stop, match="warp"):
        run_kernel(kernel(f"{MMA}.m16n8k16.row.col.f32.f16.f16.f32 {D4}, {A4}, {B2}, {D4};"), np.zeros(1), block=16)
