"""Triton kernels, and captures of them that `make_capture` makes. It runs where Triton is, as a script."""

import sys

import numpy as np
import triton
import triton.language as tl

import bitwatch


@triton.jit
def layer_norm(x, out, stride, n, eps, BLOCK: tl.constexpr, SLIP: tl.constexpr = False):
    columns = tl.arange(0, BLOCK)
    places, inside = tl.program_id(0) * stride + columns, columns < n
    row = tl.load(x + places, inside, 0.0).to(tl.float32)
    centred = tl.where(inside, row - tl.sum(row) / n, 0.0)
    variance = tl.sum(centred * centred) / n
    if SLIP:
        variance = tl.maximum(variance, 0.99)  # slip of layer_norm
    tl.store(out + places, centred * tl.rsqrt(variance + eps), inside)


@triton.jit
def matmul(a, b, out, K, across, down, N: tl.constexpr, TILE: tl.constexpr, SLIP: tl.constexpr = False):
    rows, columns = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, K, 32):
        ks = start + tl.arange(0, 32)
        left = tl.load(a + rows[:, None] * K + ks[None, :])
        if SLIP:
            left = (left * 1.01).to(tl.float16)  # slip of matmul
        total = tl.dot(left, tl.load(b + ks[:, None] * down + columns[None, :] * across), total)
    tl.store(out + rows[:, None] * N + columns[None, :], total.to(tl.float16))


@triton.jit
def scale_described(source, target, SLIP: tl.constexpr = False):
    tile = source.load([32 * tl.program_id(0), 0]).to(tl.float32) + 0.3
    if SLIP:
        tile = tile * 1.01  # slip of scale_described
    target.store([32 * tl.program_id(0), 0], tile.to(tl.float16))


@triton.jit
def double_on_device(x, out):
    source = tl.make_tensor_descriptor(x, [64, 64], [64, 1], [32, 64])
    target = tl.make_tensor_descriptor(out, [64, 64], [64, 1], [32, 64])
    target.store([32 * tl.program_id(0), 0], source.load([32 * tl.program_id(0), 0]) * 2)


def layer_norms(prefix):
    x = np.random.default_rng(0).standard_normal((3, 100), np.float32)
    wide = x.astype(np.float64)
    expected = {"out": (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5)}
    variants = {"": {}, "-slip": {"SLIP": True}, "-one-warp": {"num_warps": 1}}
    for name, more in variants.items():
        arguments = [x, np.zeros_like(x), 100, 100, 1e-5]
        bitwatch.make_capture(f"{prefix}{name}", layer_norm, 3, arguments, expected=expected, BLOCK=128, **more)


def matmuls(prefix, capability="8.0"):
    a, b = np.random.default_rng(1).standard_normal((2, 64, 64)).astype(np.float16)
    variants = {"": {"TILE": 64}, "-small": {"TILE": 32, "num_warps": 2}, "-slip": {"TILE": 32, "SLIP": True}}
    for name, more in variants.items():
        bitwatch.make_capture(
            f"{prefix}{name}",
            matmul,
            lambda meta: (64 // meta["TILE"],) * 2,
            [a, b.T, np.zeros_like(a), 64, 64, 1],
            expected={2: a.astype(np.float64) @ b.T},
            capability=capability,
            N=64,
            **more,
        )


def descriptors(prefix):
    import torch
    from triton.tools.tensor_descriptor import TensorDescriptor

    x, out = torch.randn(64, 64, generator=torch.manual_seed(0)).half(), torch.zeros(64, 64).half()
    described = [TensorDescriptor.from_tensor(each, [32, 64]) for each in (x, out)]
    variants = {"": {}, "-slip": {"SLIP": True}, "-sm80": {"capability": "8.0"}, "-cluster": {"num_ctas": 2}}
    for name, more in variants.items():
        keywords = {"capability": "9.0", "expected": {"target": x.float() + 0.3}} | more
        bitwatch.make_capture(f"{prefix}{name}", scale_described, 2, described, **keywords)
    bitwatch.make_capture(f"{prefix}-device", double_on_device, 2, [x, out], expected={1: 2 * x}, capability="9.0")


if __name__ == "__main__":
    for request in sys.argv[1:]:
        name, _, prefix = request.partition("=")
        globals()[name](prefix)
