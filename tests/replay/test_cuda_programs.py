"""CUDA as people write it, compiled by nvcc, against what numpy says that the source means."""

import math

import numpy as np
import pytest

from replay_support import compiled_by_nvcc, needs_nvcc, run_kernel

X = np.random.default_rng(0).integers(0, 1 << 32, 512)
AT, BLOCKS, WARPS = np.arange(512), X.reshape(4, 128), X.reshape(16, 32)
LAUNCHES = {
    "grid_stride": {"grid": 3, "block": 50},
    "three_dimensions": {"grid": (2, 3, 2), "block": (5, 2, 4)},
    "volatile_sum": {"shared": 512},
    "cub_sort": {"grid": 1},
}

pytestmark = needs_nvcc


def copied(i):
    room = bytearray([1] * 16)
    room[i % 3 : i % 3 + i % 5] = X.astype(np.uint32).tobytes()[i : i + i % 5]
    return int.from_bytes(room[1:5], "little")


def language():
    small, operated, pair = X % 100, np.where(AT % 2, X // 2, 2 * X), np.stack([X % 32, X % 7], axis=1)
    ones, x = np.array([each.bit_count() for each in X.tolist()]), X % 1000 / 8
    erf = np.array([math.erf(each / 50) for each in x])
    return {
        "grid_stride": (3 * X + AT)[:500],
        "three_dimensions": (AT + 1000 * (AT - AT % 40 % 32))[:480],
        "local_sort": [sorted(X[(i + 61 * np.arange(8)) % 512])[i % 8] for i in AT],
        "cases": np.choose(X % 9, [(X + 5) * 3, X * 3, ones, 0, X[X % 512], X >> 3, ~X, 7, 7]),
        "structs": small + 3 + 2 * small + 1 + 6 * small - 2 * (1 + AT % 3) * small,
        "recursion": np.array([0, 1, 1, 2, 3, 5, 8, 13, 21])[X % 9],
        "indirect": operated * np.where(AT % 3, operated, 3),
        "tables": np.array([2, 3, 5, 7, -11])[X % 5] * [(b"even", b"odd!")[i % 2][i // 2 % 4] for i in AT],
        "allocas": 4 + 2 * X + X % (1 + AT % 7) + X % 40,
        "copies": [copied(i) for i in AT],
        "any_space": X + (1 << AT % 3),
        "halves": (pair * pair[:, ::-1] + 0.5 - pair).astype(np.float16).view(np.uint32),
        "volatile_sum": BLOCKS.sum(axis=1),
        "last_block": [X.sum(), *BLOCKS.sum(axis=1)],
        "spin_lock": [X.sum()],
        "retried_maximum": [*X.reshape(-1, 4).max(axis=0), *((WARPS & 1) << AT[:32]).sum(axis=1)],
        "counted_votes": (BLOCKS & 1).sum(axis=1).repeat(128)
        + 1000 * (WARPS[:, :, None] % 3 == WARPS[:, None] % 3).sum(axis=2).ravel(),
        "library_maths": np.sin(x) + np.log1p(x) + x**0.3 + erf + np.cos(1e9 * x) + np.exp(-x / 64),
    }


def libraries():
    tiles, odd = X.reshape(-1, 8), WARPS & 1
    return {
        "tiles": tiles.max(axis=1, keepdims=True) - tiles.cumsum(axis=1),
        "wide_tiles": X.reshape(-1, 64).sum(axis=1).repeat(64),
        "coalesced": odd * (odd.cumsum(axis=1) - 1 + (odd * WARPS).sum(axis=1, keepdims=True)),
        "cub_reduce": BLOCKS[:, :100].sum(axis=1),
        "cub_scan": BLOCKS.cumsum(axis=1),
        "cub_sort": np.sort(X),
        "grid_sync": X[::-1],
        "cub_histogram": [np.bincount(each % 128, minlength=128) for each in BLOCKS],
        "atomic_references": [X.max(), 512, *(X.max() - X[2:])],
        **dict.fromkeys(["group_copy", "thread_pipeline", "barrier_copy", "block_pipeline"], BLOCKS[:, ::-1]),
    }


EXPECTED = {"language": language(), "libraries": libraries()}
OPTIONS = ["-arch=sm_75 -lineinfo", "-arch=sm_80 --use_fast_math", "-arch=sm_90 -G", "-arch=sm_90", "-arch=sm_120 -O3"]


def cases():
    for source, kernels in EXPECTED.items():
        for options in OPTIONS:
            mark = pytest.mark.slow if (source, options) == ("language", "-arch=sm_90") else pytest.mark.full
            yield from (pytest.param(source, options, name, marks=mark) for name in kernels)


@pytest.mark.parametrize(("source", "options", "name"), list(cases()))
def test_a_kernel_computes_what_its_source_says(source, options, name):
    launch, wanted = {"grid": 4, "block": 128} | LAUNCHES.get(name, {}), np.ravel(EXPECTED[source][name])
    ptx = compiled_by_nvcc(source, options)
    ran = run_kernel(ptx, X.astype(np.uint32), np.zeros(512, np.uint32), kernel=name, hazards=True, **launch)
    # That one counts on a warp's running in lock step.
    assert {each.kind for each in ran.run.hazards} == ({"race"} if name == "volatile_sum" else set()), ran.run.hazards
    out = ran.arrays[1]
    if wanted.dtype.kind == "f":
        np.testing.assert_allclose(out.view(np.float32), wanted, atol=1e-4 if "fast" in options else 4e-6)
    else:
        np.testing.assert_array_equal(out, np.pad(wanted.astype(np.uint32), (0, 512 - len(wanted))))
