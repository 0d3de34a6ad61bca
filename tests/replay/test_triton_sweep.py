"""Triton is the independent witness here: its layouts, descriptors and swizzles are known to work on real GPUs."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest

from matrix_reference import DTYPES, bits_of, small
from triton_support import started_triton

pytestmark = pytest.mark.full
ARCHITECTURES = (80, 89, 90, 120, 100)


@pytest.fixture(scope="module")
def triton():
    with started_triton() as started:
        yield started


def matmul_cases():
    """Each pair of types meets every architecture and transposition. The rest is drawn."""
    random = np.random.default_rng(1)
    kinds = ["f16 f16 f32", "f16 f16 f16", "bf16 bf16 f32", "tf32 tf32 f32", "s8 s8 s32", "f64 f64 f64"]
    for kind in (*kinds, "e4m3 e4m3 f32", "e5m2 e4m3 f32", "e5m2 e5m2 f16"):
        for architecture in ARCHITECTURES[kind not in kinds :]:
            for transposes in ("nn", "nt", "tn", "tt"):
                rows = (64, 128) if architecture in (90, 100) else (16, 32, 64, 128)
                depths = (32, 64, 128) if kind[0] in "se" else (16, 32, 64)
                choices = (
                    rows,
                    (16, 32, 64, 128, 256),
                    depths,
                    (4, 8) if architecture in (90, 100) else (1, 2, 4, 8),
                    (1, 2, 3),
                )
                bm, bn, bk, warps, stages = (int(random.choice(each)) for each in choices)
                most = 512 if "f64" in kind else 2048
                yield kind, architecture, transposes, bm, min(bn, max(16, most * warps // bm)), bk, warps, stages


def check_matmul(triton, kind, architecture, transposes, bm, bn, bk, size, precision="tf32", **options):
    random, (m, n, k), names = np.random.default_rng(2), size, kind.split()
    a, b = small(random, names[0], m, k), small(random, names[1], k, n)
    stored = [each.T.copy() if letter == "t" else each for each, letter in zip((a, b), transposes, strict=True)]
    arguments = *stored, np.zeros((m, n), DTYPES[names[2]]), *np.int32(size)
    constants = {"BM": bm, "BN": bn, "BK": bk, "TA": transposes[0] == "t", "TB": transposes[1] == "t"}
    constants |= {"ACC": names[2].replace("f", "fp").replace("s", "int"), "PRECISION": precision}
    c = triton.run("matmul", arguments, architecture, constants, grid=(-(-m // bm), -(-n // bn)), **options)[2]
    np.testing.assert_array_equal(c, a.astype(float) @ b.astype(float))


@pytest.mark.parametrize("case", list(matmul_cases()), ids=lambda case: "-".join(map(str, case)).replace(" ", "."))
def test_matmul(triton, case):
    *settings, bm, bn, bk, warps, stages = case
    size = bm + 16, bn + 16, 3 * bk + 16
    check_matmul(triton, *settings, bm, bn, bk, size, num_warps=warps, num_stages=stages)


@pytest.mark.parametrize("architecture", [80, 90, 100])
@pytest.mark.parametrize(
    ("kind", "precision"), [("f16 f16 f32", "tf32"), ("f32 f32 f32", "ieee"), ("f32 f32 f32", "tf32x3")]
)
def test_matmul_of_odd_sizes(triton, architecture, kind, precision):
    check_matmul(triton, kind, architecture, "nn", 64, 32, 32, (67, 45, 83), precision, aligned=False)


@pytest.mark.parametrize(
    ("architecture", "model"), [(80, "ampere"), (89, "ada"), (90, "hopper"), (100, "blackwell"), (120, "exact")]
)
@pytest.mark.parametrize(("name", "depth", "warps"), [("f16", 64, 4), ("bf16", 32, 8), ("f16", 128, 8)])
def test_causal_attention(triton, architecture, model, name, depth, warps):
    q, k, v = np.random.default_rng(3).normal(size=(3, 256, depth)).astype(DTYPES[name])
    arguments, constants = (q, k, v, np.zeros_like(q), np.int32(256)), {"BM": 128, "BN": 64, "D": depth}
    out = triton.run("attention", arguments, architecture, constants, grid=2, mma=model, num_warps=warps)[3]
    shares = np.tril(np.exp(q.astype(float) @ k.astype(float).T / depth**0.5))
    expected = shares / shares.sum(1, keepdims=True) @ v.astype(float)
    np.testing.assert_allclose(out.astype(float), expected, atol=2e-3 if name == "f16" else 2e-2)


EPILOGUES = {
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    "silu": lambda x: x / (1 + np.exp(-x)),
    "int4": lambda x: np.where(x > 0, x, x / 4).clip(-20, 20),
    "split": lambda x: x - 1,
}


@pytest.mark.parametrize("architecture", [80, 90, 100, 120])
@pytest.mark.parametrize(
    ("what", "inputs", "stored"),
    [("gelu", "f16", "f16"), ("silu", "bf16", "s8"), ("int4", "f16", "s32"), ("split", "bf16", "e5m2")],
)
def test_fused_linear_layers(triton, architecture, what, inputs, stored):
    random = np.random.default_rng(10)
    x, weights = small(random, inputs, 144, 128), random.integers(-4, 5, (128, 128))
    scales, bias = (random.integers(1, 5, 128) / 64).astype(np.float32), np.ones(128, x.dtype)
    kept = weights[::2] + 8 | weights[1::2] + 8 << 4 if what == "int4" else weights
    out = np.zeros((144, 128), np.float32 if what == "split" else x.dtype)
    arguments = x, kept.astype(DTYPES[stored]), scales, bias, out, *np.int32([144, 128, 128])
    grid = 6, 1 + (what == "split")
    out = triton.run("linear", arguments, architecture, {"B": 64, "WHAT": what}, grid)[4]
    expected = EPILOGUES[what](x.astype(float) @ weights * scales + 1)
    np.testing.assert_allclose(out.astype(float), expected, rtol=float(ml_dtypes.finfo(out.dtype).eps), atol=1e-6)


@pytest.mark.parametrize("what", ["left", "transposed", "right", "batched"])
@pytest.mark.parametrize(
    ("architecture", "name"),
    [(80, "bf16"), (89, "e4m3"), (120, "s8"), *itertools.product((90, 100), ("f16", "e4m3", "tf32", "s8"))],
)
def test_products_of_products(triton, architecture, name, what):
    given = np.random.default_rng(11).integers(-2, 3, (3, 64, 64))
    (a, b, c), out = given, np.zeros((64, 64), np.float32)
    first, batched = (a @ b.T).clip(-4, 4), a.reshape(4, 32, 32) @ b.reshape(4, 32, 32)
    expected = {"left": first @ c, "transposed": first.T @ c, "right": c @ first, "batched": batched.reshape(64, 64)}
    out = triton.run("chained", (*given.astype(DTYPES[name]), out), architecture, {"N": 64, "WHAT": what})[3]
    np.testing.assert_array_equal(out, expected[what])


ON_ROWS = {
    "rms_norm": lambda x: x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-6),
    "welford": lambda x: (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True),
    "log_softmax": lambda x: x - np.log(np.exp(x).sum(1, keepdims=True)),
    "rotary": lambda x: (x.view(complex) * np.exp(1j * np.arange(256) / 16)).view(float),
    "quantize": lambda x: np.rint(x * 127 / abs(x).max(1, keepdims=True)),
    "narrow": lambda x: np.maximum(x * x - x, abs(x)) - np.minimum(x, 2 * x),
    "dropout": lambda x: x / 0.75,
}


@pytest.mark.parametrize(
    ("architecture", "name"), [(80, "bf16"), (89, "f16"), (90, "bf16"), (100, "bf16"), (120, "f16")]
)
@pytest.mark.parametrize("what", ON_ROWS)
def test_operations_on_rows(triton, architecture, name, what):
    x = (np.random.default_rng(12).integers(-15, 16, (3, 512)) / 4).astype(DTYPES[name])
    arguments, expected = (x, np.zeros(x.shape, np.float32)), ON_ROWS[what](x.astype(float))
    out = triton.run("on_rows", arguments, architecture, {"N": 512, "WHAT": what}, grid=3)[1]
    if what == "dropout":
        assert 0.2 < np.mean(out[expected != 0] == 0) < 0.3
        expected *= out != 0
    np.testing.assert_allclose(out, expected, rtol=2**-7 if (what, name) == ("narrow", "bf16") else 1e-6, atol=1e-6)


@pytest.mark.parametrize("architecture", [80, 90, 100, 120])
def test_layer_norm(triton, architecture):
    gain, *rows = np.random.default_rng(4).normal(size=(6, 1000)).astype(np.float16)
    x = np.array(rows)
    arguments = x, gain, np.zeros(x.shape, np.float32), np.int32(1000)
    out = triton.run("layer_norm", arguments, architecture, {"N": 1024}, grid=5, aligned=False)[2]
    centred = x - x.mean(1, float, keepdims=True)
    np.testing.assert_allclose(out, centred / np.sqrt(centred.var(1, keepdims=True) + 1e-5) * gain, atol=1e-5)


ON_TILES = {
    "transpose": (np.transpose, "float16 float32 int8 int64"),
    "cumsum": (lambda x: x.cumsum(1, x.dtype), "float32 int32 int64"),
    "cumsum_up": (lambda x: x[::-1].cumsum(0, x.dtype)[::-1], "float64"),
    "sort": (np.sort, "float32 int16"),
    "flip": (np.fliplr, "float16"),
    "gather": (lambda x: x[:, np.arange(64) * 7 % 64], "float32"),
    "sum": (lambda x: x.sum(0, x.dtype), "float32 int32 float64"),
    "min": (lambda x: x.min(1), "bfloat16 int8 uint32"),
    "argmax": (lambda x: x.argmax(1).astype(np.int32), "float32 float16"),
    "xor": (lambda x: np.bitwise_xor.reduce(x, 1), "int32"),
    "histogram": (lambda x: np.bincount(x.ravel() & 63, minlength=64).astype(np.int32), "int32"),
    "atomic_add": (lambda x: x.sum(0, x.dtype), "float32 float16 int32 int64"),
    "atomic_max": (lambda x: x.max(0, initial=0), "float32 int32"),
}


@pytest.mark.parametrize("architecture", [80, 90, 100, 120])
@pytest.mark.parametrize(("what", "dtype"), [(what, each) for what in ON_TILES for each in ON_TILES[what][1].split()])
def test_operations_on_a_tile(triton, architecture, what, dtype):
    x = np.random.default_rng(5).integers(-60, 60, (32, 64)).astype(dtype)
    expected = np.ascontiguousarray(ON_TILES[what][0](x))
    out = triton.run("on_tile", (x, np.zeros_like(expected)), architecture, {"R": 32, "C": 64, "WHAT": what})[1]
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("architecture", [80, 90, 100, 120])
def test_softmax(triton, architecture):
    x = np.random.default_rng(6).normal(size=(8, 256)).astype(np.float32)
    out = triton.run("on_tile", (x, np.zeros_like(x)), architecture, {"R": 8, "C": 256, "WHAT": "softmax"})[1]
    np.testing.assert_allclose(out, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)


@pytest.mark.parametrize("architecture", [89, 90, 100, 120])
@pytest.mark.parametrize("wide", ["f32", "f16", "bf16"])
@pytest.mark.parametrize("narrow", ["e4m3", "e5m2"])
def test_fp8_casts(triton, architecture, wide, narrow):
    random, constants = np.random.default_rng(7), {"R": 16, "C": 64, "WHAT": "cast"}
    x = (random.normal(size=(16, 64)) * 2.0 ** random.integers(-18, 14, (16, 64))).astype(DTYPES[wide])
    largest = float(ml_dtypes.finfo(DTYPES[narrow]).max)
    expected = x.astype(np.float32).clip(-largest, largest).astype(DTYPES[narrow])
    for source, wanted in ((x, expected), (expected, expected.astype(np.float32).astype(x.dtype))):
        out = triton.run("on_tile", (source, np.zeros_like(wanted)), architecture, constants)[1]
        np.testing.assert_array_equal(bits_of(out), bits_of(wanted))


@pytest.mark.parametrize("architecture", [80, 90, 100])
def test_blocks_take_turns_under_a_spin_lock(triton, architecture):
    x = np.random.default_rng(8).integers(0, 1000, (6, 128), np.int32)
    arguments = x, np.zeros(1, np.int32), np.zeros(128, np.int32)
    np.testing.assert_array_equal(triton.run("locked_sum", arguments, architecture, {"N": 128}, grid=6)[2], x.sum(0))


@pytest.mark.parametrize("architecture", [80, 90, 100])
def test_random_numbers(triton, architecture):
    arguments = np.zeros(2048, np.uint32), np.zeros(2048, np.float32), np.zeros(2048, np.float32), np.int32(0)
    whole, uniform, normal = triton.run("random", arguments, architecture, {"N": 2048})
    assert whole[0] == 0x6627E8D5  # Philox4x32-10's published answer for a key and a counter of zero
    folded = np.where(whole >> 31, ~whole, whole)
    np.testing.assert_allclose(uniform, folded / 2**31, rtol=1e-6)
    assert abs(normal.mean()) < 0.1 and abs(normal.std() - 1) < 0.1


@pytest.mark.parametrize("architecture", [80, 90, 100, 120])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-6), (np.float64, 1e-14)])
def test_libdevice(triton, architecture, dtype, tolerance):
    x = np.random.default_rng(9).uniform(-5, 5, 128).astype(dtype)
    out = triton.run("mathematics", (x, np.zeros((15, 128), dtype)), architecture, {"N": 128})[1]
    above_one, above_three, x = (abs(x) + 1).astype(float), (abs(x) + 3).astype(float), x.astype(float)
    expected = [np.tanh(x), list(map(math.erf, x)), np.sin(x * 2**20), np.arctan2(x, above_one), abs(x) ** x]
    expected += [np.log1p(abs(x)), np.expm1(x), np.fmod(x * 64, above_one), list(map(math.lgamma, above_three))]
    expected += [np.rint(x), np.cos(x), np.log(abs(x)), np.sqrt(abs(x)), 1 / (1 + np.exp(-x)), np.floor(x)]
    np.testing.assert_allclose(out, expected, rtol=tolerance, atol=tolerance / 10)
