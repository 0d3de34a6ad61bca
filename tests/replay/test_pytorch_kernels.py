"""Kernels that PyTorch ships must give the right values, and no false hazard."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from packaging.version import Version

from bitwatch.probes.replay.capture.corpus import entries_in
from bitwatch.probes.runtimes.environments import Environment

from replay_support import CUDA_SOURCES, needs_nvcc, run_kernel
from support import python_with_executorch
from triton_support import Triton

pytestmark = pytest.mark.full
X = np.random.default_rng(0).normal(size=(4, 128)).astype(np.float32)
# The build for CPUs lacks the headers of NVIDIA's libraries, which only host code needs.
STAND_INS = {
    "c10/cuda/impl/cuda_cmake_macros.h": "",
    "ATen/cuda/CUDAConfig.h": "#define AT_ROCM_ENABLED() 0",
    "ATen/cuda/Exceptions.h": "#include <c10/cuda/CUDAException.h>\n#define AT_CUDA_CHECK C10_CUDA_CHECK",
    "ATen/cuda/CUDAContextLight.h": """#pragma once
#include <ATen/cuda/Exceptions.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/cuda/CUDACachingAllocator.h>
namespace at::cuda { using namespace c10::cuda; cudaDeviceProp *getCurrentDeviceProperties(); int warp_size(); }""",
}


def packages_of(python):
    return next(Path(python).parents[1].glob("lib/*/site-packages"))


@pytest.fixture(scope="module")
def ptx(tmp_path_factory):
    folder, headers = tmp_path_factory.mktemp("aten"), packages_of(python_with_executorch()) / "torch/include"
    for name, text in STAND_INS.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text + "\n")
    options = ["-std=c++20", "-ptx", "-w", "-arch=sm_80", "--expt-relaxed-constexpr", "--extended-lambda"]
    options += ["-DCUB_WRAPPED_NAMESPACE=at_cuda_detail"]
    command = ["nvcc", *options, "-I", folder, "-I", headers, CUDA_SOURCES / "pytorch.cu", "-o", folder / "aten.ptx"]
    subprocess.run(command, check=True)
    return (folder / "aten.ptx").read_text()


def outputs(ptx, name, *arguments, **launch):
    [entry] = [each for each in entries_in(ptx) if name in each]
    ran = run_kernel(ptx, *arguments, kernel=entry, hazards=True, **launch)
    assert [each.message for each in ran.run.hazards] == []
    return ran.arrays


@needs_nvcc
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("block_sums", X.sum(1) + X.max(1)),
        ("binary_scan", (X > 0).cumsum(1) - (X > 0) + 1000 * (X > 0).sum(1, keepdims=True)),
        ("radix_select", np.sort(X)[:, -10]),
        ("bitonic_sort", np.sort(X[:2], axis=None)[:128]),
        ("atomics_by_swapping", np.array([X.max(), np.int16([256, 256]).view(np.float32)[0]])),
    ],
)
def test_device_functions(ptx, name, expected):
    out = outputs(ptx, name, X, np.zeros(512, np.float32), grid=4, block=128)[1]
    np.testing.assert_allclose(out[: expected.size], expected.ravel(), rtol=1e-5)


@needs_nvcc
def test_softmax(ptx):
    x, rest = X[:, :100].copy(), (*np.int32([4, 100, 100]), np.uint64(0), np.int32(-1), np.uint8(0))
    out = outputs(ptx, "softmax_warp_forward", np.zeros_like(x), x, *rest, block=(32, 4))[0]
    np.testing.assert_allclose(out, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)


@needs_nvcc
def test_scans(ptx):
    x, launch = X[:, :100].copy(), {"grid": 2, "block": (16, 2), "shared": 1024}
    out = outputs(ptx, "innermost_dimI", 0 * x, x, *np.uint32([4, 100, 4]), np.float32(0), np.uint8(0), **launch)[0]
    np.testing.assert_allclose(out, x.cumsum(1), atol=1e-5)
    rest = np.zeros(x.shape, np.int64), *np.uint32([4, 100, 32, 4]), np.float32(-np.inf), np.uint8(0)
    out = outputs(ptx, "dim_with_indices", x, 0 * x, *rest, **launch)[1]
    np.testing.assert_array_equal(out, np.maximum.accumulate(x, 1))


@needs_nvcc
def test_batch_norm_sums_up_in_the_last_block(ptx):
    x, launch = X.reshape(64, 8), {"grid": (1, 4), "block": (8, 8)}
    room, sizes = (np.zeros(256, np.float32), np.zeros(1, np.int32)), np.int32([64, 8])
    zeros = np.zeros((4, 8), np.float32)
    _, mean, variance, *_ = outputs(ptx, "collect_statistics", x, *zeros[:2], *room, *sizes, np.float32(0), **launch)
    np.testing.assert_allclose([mean, variance], [x.mean(0), x.var(0)], atol=1e-6)
    summed = outputs(
        ptx, "backward_reduce_channels_last_kernelILi4Efff", x, x, mean, variance, *zeros, *room, *sizes, **launch
    )[4]
    np.testing.assert_allclose(summed, x.sum(0), atol=1e-5)


@pytest.fixture(scope="module")
def inductor():
    environment = Environment("triton", Version("3.9.0"), companions=("numpy",))
    environment.ensure()
    script = Path(__file__).parents[1] / "inductor_kernels.py"
    command = [python_with_executorch(), "-I", script, packages_of(environment.python)]
    variables = os.environ | {"TRITON_CACHE_DIR": str(environment.folder / "kernels")}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=variables) as process:
        yield Triton(process)


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("what", ["lookback", "wide_lookback", "grid_barrier"])
def test_inductor_across_blocks(inductor, architecture, what):
    arguments = X, np.zeros(512, np.float32), np.zeros(16, np.int64)
    out = inductor.run("across_blocks", arguments, architecture, {"N": 128, "WHAT": what}, grid=4)[1]
    found, expected = (out[128:132], X.sum()) if what == "grid_barrier" else (out, X.cumsum())
    np.testing.assert_allclose(found, expected, atol=1e-4)


ON_ROWS = {
    "welford": lambda x: x.var(1, keepdims=True) * x.shape[1],
    "argmax": lambda x: x.argmax(1, keepdims=True),
    "online_softmax": lambda x: np.exp(x - x.max(1, keepdims=True)).sum(1, keepdims=True),
    "argsort": np.argsort,
}


@pytest.mark.parametrize("shape", [(4, 128), (1, 512)])
@pytest.mark.parametrize("what", ON_ROWS)
def test_inductor_on_rows(inductor, shape, what):
    x = X.reshape(shape)
    out = inductor.run("on_rows", (x, 0 * x), 90, {"R": shape[0], "C": shape[1], "WHAT": what}, num_warps=8)[1]
    np.testing.assert_allclose(out, np.broadcast_to(ON_ROWS[what](x), shape), rtol=1e-5)


def test_sparse_softmax_in_place(inductor):
    arguments = np.int32([0, 8]), *np.int32([0, 1]), X, *np.int32([0, 128, 16, 4, 16])
    out = inductor.run("bsr_softmax", arguments, 90, {"MAX_ROW_NNZ": 128, "TILE": 128}, grid=(1, 4), aligned=False)[1]
    np.testing.assert_allclose(out, np.exp(X) / np.exp(X).sum(1, keepdims=True), rtol=1e-5)
