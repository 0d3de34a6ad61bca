"""Triton kernels made of the helpers that PyTorch installs. It answers as triton_kernels.py does."""

import importlib
import json
import sys
from pathlib import Path

sys.path += [str(Path(__file__).parent), sys.argv[1]]

import torch.utils._triton
import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers as helpers

import triton_kernels

torch.utils._triton.has_triton = lambda: True  # or with no GPU it would not define its sparse kernels
bsr_softmax = importlib.import_module("torch.sparse._triton_ops")._bsr_softmax_kernel


@triton.jit
def add(left, right):
    return left + right


@triton.jit
def across_blocks(x, out, scratch, N: tl.constexpr, WHAT: tl.constexpr):
    block, at = tl.program_id(0), tl.program_id(0) * N + tl.arange(0, N)
    values, wide = tl.load(x + at), scratch.to(tl.pointer_type(tl.uint64))
    if WHAT == "lookback":
        before = helpers.exclusive_scan_decoupled_lookback(wide, tl.sum(values), block, add, tl.uint32, tl.uint64)
        tl.store(out + at, tl.cumsum(values) + tl.where(block > 0, before, 0))
    elif WHAT == "wide_lookback":
        before = helpers.exclusive_scan_decoupled_lookback_64(wide, tl.sum(values).to(tl.float64), block, add)
        tl.store(out + at, tl.cumsum(values) + tl.where(block > 0, before, 0))
    else:
        tl.store(out + block, tl.sum(values))
        helpers.x_grid_barrier(scratch.to(tl.pointer_type(tl.uint32)))
        tl.store(out + N + block, tl.sum(tl.load(out + tl.arange(0, 4))))


@triton.jit
def on_rows(x, out, R: tl.constexpr, C: tl.constexpr, WHAT: tl.constexpr):
    rows, columns = tl.arange(0, R)[:, None], tl.arange(0, C)[None, :]
    values = tl.load(x + rows * C + columns)
    if WHAT == "welford":
        _, squares, _ = helpers.welford(values, tl.zeros_like(values), tl.full(values.shape, 1, tl.float32), 1)
        result = squares[:, None]
    elif WHAT == "argmax":
        result = helpers.max_with_index(values, tl.broadcast_to(columns, values.shape), 1)[1][:, None]
    elif WHAT == "online_softmax":
        result = helpers.online_softmax_reduce(values, tl.full(values.shape, 1, tl.float32), 1, False)[1][:, None]
    else:
        result = helpers.sort_with_index(values, columns, None, 1, stable=True)[1]
    tl.store(out + rows * C + columns, result + tl.zeros_like(values))


vars(triton_kernels).update(across_blocks=across_blocks, on_rows=on_rows, bsr_softmax=bsr_softmax)
for line in sys.stdin:
    try:
        answer = triton_kernels.compiled(**json.loads(line))
    except Exception as error:
        answer = {"error": repr(error)}
    print(json.dumps(answer), flush=True)
