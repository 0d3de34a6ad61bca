"""Triton's kernels with TMA and tcgen05. Its descriptors, swizzles and layouts are known to work on real GPUs."""

import ml_dtypes
import numpy as np
import pytest

from matrix_reference import DTYPES, small
from triton_support import Descriptor, started_triton

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def triton():
    with started_triton() as started:
        yield started


def described(where, array, *block):
    return Descriptor(array, block) if where == "host" else array


def check_matmul(triton, kind, architecture, where, transposes, bm, bn, bk, what="plain", **options):
    random, names, (m, n, k) = np.random.default_rng(2), kind.split(), (bm + 16, bn + 16, 3 * bk + 16)
    a, b = small(random, names[0], m, k), small(random, names[1], k, n)
    ta, tb = (letter == "t" for letter in transposes)
    arguments = (
        described(where, a.T.copy(), bk, bm) if ta else described(where, a, bm, bk),
        described(where, b.T.copy(), bn, bk) if tb else described(where, b, bk, bn),
        described(where, np.zeros((m, n), DTYPES[names[2]]), bm, bn),
        *np.int32([m, n, k]),
    )
    constants = {"BM": bm, "BN": bn, "BK": bk, "TA": ta, "TB": tb, "WHAT": what}
    constants["ACC"] = names[2].replace("f", "fp").replace("s", "int")
    c = triton.run("tma_matmul", arguments, architecture, constants, (3, 1 + (what == "split")), **options)[2]
    np.testing.assert_array_equal(c, a.astype(float) @ b.astype(float))
    assert "cp.async.bulk.tensor" in triton.last_ptx
    assert ("tensormap.replace" in triton.last_ptx) == (where == "device")


def matmul_cases():
    random = np.random.default_rng(1)
    for kind in ("f16 f16 f32", "f16 f16 f16", "bf16 bf16 f32", "tf32 tf32 f32", "s8 s8 s32", "e4m3 e5m2 f32"):
        for architecture in (90, 100):
            for transposes in ("nn", "nt", "tn", "tt"):
                depths = (32, 64, 128) if kind[0] in "se" else (16, 32, 64)
                stages = (1,) if kind[0] == "t" and architecture == 100 and transposes != "nt" else (1, 2, 3)
                choices = ((64, 128), (16, 32, 64, 128), depths, (4, 8), stages)
                where = str(random.choice(["host", "device"]))
                yield kind, architecture, where, transposes, *(int(random.choice(each)) for each in choices)


@pytest.mark.parametrize("case", list(matmul_cases()), ids=lambda case: "-".join(map(str, case)).replace(" ", "."))
def test_matmul(triton, case):
    *settings, warps, stages = case
    check_matmul(triton, *settings, num_warps=warps, num_stages=stages)


def test_triton_refills_a_transposed_tile_of_tf32_while_a_product_may_still_read_it(triton):
    """It has one buffer for the tile, and waits only for the product before the last."""
    check_matmul(triton, "tf32 tf32 f32", 100, "host", "tn", 128, 64, 16, num_stages=2, hazards=["race"])


# Triton 3.9 cannot compile specialised warps for sm_90 with descriptors from the host.
@pytest.mark.parametrize(("architecture", "where"), [(90, "device"), (100, "host"), (100, "device")])
@pytest.mark.parametrize(("what", "witness"), [("split", "cp.reduce.async.bulk.tensor"), ("specialized", "setmaxnreg")])
def test_matmul_that_shares_its_work(triton, architecture, where, what, witness):
    check_matmul(triton, "f16 f16 f32", architecture, where, "nt", 128, 64, 64, what, num_stages=2)
    assert witness in triton.last_ptx


@pytest.mark.parametrize("architecture", [90, 100, 120])
@pytest.mark.parametrize("where", ["host", "device"])
def test_softmax(triton, architecture, where):
    x = np.random.default_rng(6).normal(size=(21, 100)).astype(np.float32)
    arguments = described(where, x, 8, 128), described(where, np.zeros_like(x), 8, 128), *np.int32(x.shape)
    out = triton.run("tma_softmax", arguments, architecture, {"R": 8, "C": 128}, grid=3, aligned=False)[1]
    np.testing.assert_allclose(out, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)


@pytest.mark.parametrize(("architecture", "model"), [(90, "hopper"), (100, "blackwell")])
@pytest.mark.parametrize(
    ("where", "name", "depth", "warps", "specialized"),
    [
        ("host", "f16", 64, 4, False),
        ("device", "bf16", 32, 8, False),
        ("host", "e4m3", 128, 8, False),
        ("device", "f16", 64, 4, True),
        ("device", "bf16", 128, 4, True),
    ],
)
def test_causal_attention(triton, architecture, model, where, name, depth, warps, specialized):
    q, k, v = np.random.default_rng(3).normal(size=(3, 256, depth)).astype(DTYPES[name])
    arrays = (described(where, each, rows, depth) for each, rows in ((q, 128), (k, 64), (v, 64), (0 * q, 128)))
    arguments, constants = (*arrays, np.int32(256)), {"BM": 128, "BN": 64, "D": depth, "SPECIALIZED": specialized}
    out = triton.run("tma_attention", arguments, architecture, constants, 2, model, num_warps=warps, num_stages=2)[3]
    shares = np.tril(np.exp(q.astype(float) @ k.astype(float).T / depth**0.5))
    expected = shares / shares.sum(1, keepdims=True) @ v.astype(float)
    np.testing.assert_allclose(out.astype(float), expected, atol=2.5 * float(ml_dtypes.finfo(q.dtype).eps))


@pytest.mark.parametrize("architecture", [90, 100])
def test_matmul_on_two_blocks_of_a_cluster(triton, architecture):
    check_matmul(triton, "f16 f16 f32", architecture, "host", "nt", 256, 64, 64, num_stages=2, num_ctas=2)


@pytest.mark.parametrize("where", ["host", "device"])
def test_gather_and_scatter(triton, where):
    random = np.random.default_rng(4)
    x, picks = random.normal(size=(40, 48)).astype(np.float16), random.permutation(40)[:32].astype(np.int32)
    arguments = described(where, x, 1, 64), picks, described(where, 0 * x, 1, 64), *np.int32(x.shape)
    out, expected = triton.run("tma_rows", arguments, 100, {"R": 32, "C": 64})[2], np.zeros_like(x)
    expected[picks[::-1]] = x[picks]
    np.testing.assert_array_equal(out, expected)


def narrow_matrix(random, name, rows, k):
    """Its values, and its bytes."""
    if name != "e2m1":
        values = small(random, name, rows, k)
        return values.astype(float), values
    codes = random.integers(0, 16, (rows, k), np.uint8)
    return codes.view(ml_dtypes.float4_e2m1fn).astype(float), codes[:, ::2] | codes[:, 1::2] << 4


@pytest.mark.parametrize(("tma", "columns"), [(False, 64), (True, 128), (True, 256)])
@pytest.mark.parametrize("kind", ["e4m3 e5m2 32", "e2m1 e2m1 32", "e2m1 e2m1 16", "e4m3 e2m1 32"])
def test_block_scaled_matmul(triton, kind, tma, columns):
    random, (*names, span), k = np.random.default_rng(5), kind.split(), 512
    span, factors, data, scales = int(span), [], [], []
    for name, rows in zip(names, (128, columns), strict=True):
        values, stored = narrow_matrix(random, name, rows, k)
        sizes = random.choice([0.5, 1, 2] if span == 32 else [0.75, 1, 2.5], (rows, k // span))
        codes = (np.log2(sizes) + 127).astype(np.uint8) if span == 32 else sizes.astype(DTYPES["e4m3"])
        factors.append(values * sizes.repeat(span, axis=1))
        if tma:
            shuffled = codes.reshape(rows // 128, 4, 32, -1, 4).transpose(0, 3, 2, 1, 4)
            codes = Descriptor(shuffled.reshape(1, rows // 128, -1, 2, 256), (1, rows // 128, 64 // span, 2, 256))
            stored = Descriptor(stored, (rows, stored.shape[1] // 2))
        data.append(stored)
        scales.append(codes)
    arguments = *data, *scales, np.zeros((128, columns), np.float32), np.int32(k)
    constants = {"BN": columns, "A": names[0], "B": names[1], "SPAN": span, "TMA": tma}
    c = triton.run("scaled_matmul", arguments, 100, constants, num_stages=2)[4]
    np.testing.assert_array_equal(c, factors[0] @ factors[1].T)
    assert "block_scale" in triton.last_ptx
