"""Kernels of the kinds that people write. It runs in Triton's environment, and compiles one for each line of JSON."""

import json
import sys

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.language.extra import libdevice

Known = tl.constexpr


@triton.jit
def matmul(a, b, c, m, n, k, BM: Known, BN: Known, BK: Known, TA: Known, TB: Known, ACC: Known, PRECISION: Known):
    rows, columns = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN)
    ks = tl.arange(0, BK)
    a += rows[:, None] + ks[None, :] * m if TA else rows[:, None] * k + ks[None, :]
    b += ks[:, None] + columns[None, :] * k if TB else ks[:, None] * n + columns[None, :]
    total = tl.zeros((BM, BN), ACC)
    for start in range(0, k, BK):
        left = tl.load(a, (rows[:, None] < m) & (ks[None, :] < k - start), 0.0)
        right = tl.load(b, (ks[:, None] < k - start) & (columns[None, :] < n), 0.0)
        total = tl.dot(left, right, total, input_precision=PRECISION, out_dtype=ACC)
        a += BK * m if TA else BK
        b += BK if TB else BK * n
    tl.store(c + rows[:, None] * n + columns[None, :], total, (rows[:, None] < m) & (columns[None, :] < n))


@triton.jit
def attention(q, k, v, out, length, BM: Known, BN: Known, D: Known):
    rows, dims = tl.program_id(0) * BM + tl.arange(0, BM), tl.arange(0, D)
    queries = tl.load(q + rows[:, None] * D + dims[None, :])
    peak, weight = tl.full((BM,), -float("inf"), tl.float32), tl.zeros((BM,), tl.float32)
    total = tl.zeros((BM, D), tl.float32)
    for start in range(0, tl.minimum(length, (tl.program_id(0) + 1) * BM), BN):
        columns = start + tl.arange(0, BN)
        scores = tl.dot(queries, tl.trans(tl.load(k + columns[:, None] * D + dims[None, :]))) * (1.44269504 / D**0.5)
        scores = tl.where(rows[:, None] >= columns[None, :], scores, -1e6)
        higher = tl.maximum(peak, tl.max(scores, 1))
        shares, fading = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        values = tl.load(v + columns[:, None] * D + dims[None, :])
        total = tl.dot(shares.to(values.dtype), values, total * fading[:, None])
        peak, weight = higher, weight * fading + tl.sum(shares, 1)
    tl.store(out + rows[:, None] * D + dims[None, :], total / weight[:, None])


@triton.jit
def layer_norm(x, gain, out, n, N: Known):
    at = tl.arange(0, N)
    row = tl.load(x + tl.program_id(0) * n + at, at < n, 0.0).to(tl.float32)
    centred = tl.where(at < n, row - tl.sum(row) / n, 0.0)
    scaled = centred * tl.rsqrt(tl.sum(centred * centred) / n + 1e-5) * tl.load(gain + at, at < n)
    tl.store(out + tl.program_id(0) * n + at, scaled, at < n)


@triton.jit
def on_tile(x, out, R: Known, C: Known, WHAT: Known):
    rows, columns = tl.arange(0, R), tl.arange(0, C)
    at = rows[:, None] * C + columns[None, :]
    tile = tl.load(x + at)
    if WHAT == "transpose":
        tl.store(out + columns[:, None] * R + rows[None, :], tl.trans(tile))
    elif WHAT == "softmax":
        powers = tl.exp(tile - tl.max(tile, 1)[:, None])
        tl.store(out + at, powers / tl.sum(powers, 1)[:, None])
    elif WHAT == "cumsum":
        tl.store(out + at, tl.cumsum(tile, 1))
    elif WHAT == "cumsum_up":
        tl.store(out + at, tl.cumsum(tile, 0, reverse=True))
    elif WHAT == "sort":
        tl.store(out + at, tl.sort(tile, 1))
    elif WHAT == "flip":
        tl.store(out + at, tl.flip(tile, 1))
    elif WHAT == "gather":
        tl.store(out + at, tl.gather(tile, at * 7 % C, 1))
    elif WHAT == "cast":
        tl.store(out + at, tile.to(out.dtype.element_ty))
    elif WHAT == "sum":
        tl.store(out + columns, tl.sum(tile, 0))
    elif WHAT == "min":
        tl.store(out + rows, tl.min(tile, 1))
    elif WHAT == "argmax":
        tl.store(out + rows, tl.argmax(tile, 1))
    elif WHAT == "xor":
        tl.store(out + rows, tl.xor_sum(tile, 1))
    elif WHAT == "histogram":
        tl.store(out + columns, tl.histogram(tl.ravel(tile) & (C - 1), C))
    elif WHAT == "atomic_add":
        tl.atomic_add(out + at % C, tile, sem="relaxed")
    else:
        tl.atomic_max(out + at % C, tile)


@triton.jit
def locked_sum(x, lock, out, N: Known):
    at = tl.arange(0, N)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(out + at, tl.load(out + at, volatile=True) + tl.load(x + tl.program_id(0) * N + at))
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


@triton.jit
def random(whole, uniform, normal, seed, N: Known):
    at = tl.arange(0, N)
    tl.store(whole + at, tl.randint(seed, at))
    tl.store(uniform + at, tl.rand(seed, at))
    tl.store(normal + at, tl.randn(seed, at))


@triton.jit
def mathematics(x, out, N: Known):
    value = tl.load(x + tl.arange(0, N))
    size = tl.abs(value)
    results = (
        libdevice.tanh(value),
        libdevice.erf(value),
        libdevice.sin(value * 1048576),
        libdevice.atan2(value, size + 1),
        libdevice.pow(size, value),
        libdevice.log1p(size),
        libdevice.expm1(value),
        libdevice.fmod(value * 64, size + 1),
        libdevice.lgamma(size + 3),
        libdevice.rint(value),
        tl.cos(value),
        tl.log(size),
        tl.sqrt(size),
        tl.sigmoid(value),
        tl.floor(value),
    )
    for index in tl.static_range(15):
        tl.store(out + index * N + tl.arange(0, N), results[index])


@triton.jit
def linear(x, weights, scales, bias, out, m, n, k, B: Known, WHAT: Known):
    """Blocks go in groups, rows wrap around, and the weights may be bytes or pairs of 4 bits."""
    across, down = tl.cdiv(n, B), tl.cdiv(m, B)
    first = tl.program_id(0) // (2 * across) * 2
    height, within = min(down - first, 2), tl.program_id(0) % (2 * across)
    rows, columns = (first + within % height) * B + tl.arange(0, B), within // height * B + tl.arange(0, B)
    total = tl.zeros((B, B), tl.float32)
    for step in tl.range(tl.program_id(1), tl.cdiv(k, 32), tl.num_programs(1)):
        ks = step * 32 + tl.arange(0, 32)
        left = tl.load(x + rows[:, None] % m * k + ks[None, :], eviction_policy="evict_last")
        if WHAT == "int4":
            right = (tl.load(weights + ks[:, None] // 2 * n + columns[None, :]) >> ks[:, None] % 2 * 4 & 15) - 8
        else:
            right = tl.load(weights + ks[:, None] * n + columns[None, :], cache_modifier=".cg")
        total += tl.dot(left, right.to(left.dtype))
    total *= tl.load(scales + columns)[None, :]
    at, inside = out + rows[:, None] * n + columns[None, :], rows[:, None] < m
    if WHAT == "split":
        tl.atomic_add(at, total, inside)
    else:
        total += tl.load(bias + columns)[None, :]
        if WHAT == "gelu":
            total *= 0.5 + 0.5 * tl.erf(total * 0.70710678)
        elif WHAT == "silu":
            total *= tl.sigmoid(total)
        else:
            total = tl.clamp(tl.where(total > 0, total, total / 4), -20, 20, tl.PropagateNan.ALL)
        tl.store(at, total, inside, cache_modifier=".cs")


@triton.jit
def chained(a, b, c, out, N: Known, WHAT: Known):
    """Products of products, as in attention and its gradient, where operands come from registers."""
    at = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    x, y, z = tl.load(a + at), tl.load(b + at), tl.load(c + at)
    if WHAT == "batched":
        shape: Known = (4, N // 2, N // 2)
        result = tl.reshape(tl.dot(tl.reshape(x, shape), tl.reshape(y, shape)), (N, N))
    else:
        first = tl.clamp(tl.dot(x, tl.trans(y)).to(tl.float32), -4, 4).to(z.dtype)
        if WHAT == "left":
            result = tl.dot(first, z)
        elif WHAT == "transposed":
            result = tl.dot(tl.trans(first), z)
        else:
            result = tl.dot(z, first)
    tl.store(out + at, result)


@triton.jit
def merge_moments(mean, spread, count, other_mean, other_spread, other_count):
    gap, both = other_mean - mean, count + other_count
    return mean + gap * other_count / both, spread + other_spread + gap * gap * count * other_count / both, both


@triton.jit(noinline=True)
def scaled_place(row, n):
    return row * n


@triton.jit
def on_rows(x, out, N: Known, WHAT: Known):
    at = scaled_place(tl.program_id(0).to(tl.int64), N) + tl.arange(0, N)
    stored = tl.load(x + at)
    row = stored.to(tl.float32)
    if WHAT == "rms_norm":
        result = tl.div_rn(row, tl.sqrt_rn(tl.sum(row * row) / N + 1e-6))
    elif WHAT == "welford":
        mean, spread, _ = tl.reduce((row, tl.zeros_like(row), tl.full((N,), 1, tl.float32)), 0, merge_moments)
        result = (row - mean) * libdevice.rsqrt(spread / N)
    elif WHAT == "log_softmax":
        result = row - tl.max(row) - tl.log(tl.sum(tl.exp(row - tl.max(row))))
    elif WHAT == "dropout":
        result = tl.where(tl.rand(7, at) > 0.25, row / 0.75, 0.0)
    elif WHAT == "rotary":
        even, odd = tl.split(tl.reshape(row, (N // 2, 2)))
        angles = tl.arange(0, N // 2) / 16
        result = tl.interleave(
            even * tl.cos(angles) - odd * tl.sin(angles), even * tl.sin(angles) + odd * tl.cos(angles)
        )
    elif WHAT == "quantize":
        result = libdevice.llrint(tl.div_rn(row * 127, tl.max(tl.abs(row)))).to(tl.int8)
    else:
        result = tl.maximum(tl.fma(stored, stored, -stored), tl.abs(stored)) - tl.minimum(stored, stored + stored)
    tl.store(out + at, result)


@triton.jit
def described(x, rows, columns, R: Known, C: Known):
    """A descriptor from the host as it is, or one made here from a pointer."""
    if isinstance(x, tl.tensor_descriptor):
        return x
    else:
        return tl.make_tensor_descriptor(x, [rows, columns], [columns, 1], [R, C])


@triton.jit
def tma_matmul(a, b, c, m, n, k, BM: Known, BN: Known, BK: Known, TA: Known, TB: Known, ACC: Known, WHAT: Known):
    """Each block takes several tiles. With "split", blocks share the work along k and add to C."""
    a = described(a, k, m, BK, BM) if TA else described(a, m, k, BM, BK)
    b = described(b, n, k, BN, BK) if TB else described(b, k, n, BK, BN)
    c = described(c, m, n, BM, BN)
    across = tl.cdiv(n, BN)
    for tile in tl.range(
        tl.program_id(0), tl.cdiv(m, BM) * across, tl.num_programs(0), warp_specialize=WHAT == "specialized"
    ):
        row, column = tile // across * BM, tile % across * BN
        total = tl.zeros((BM, BN), ACC)
        for start in range(tl.program_id(1) * BK, k, tl.num_programs(1) * BK):
            left = a.load([start, row]).T if TA else a.load([row, start])
            right = b.load([column, start]).T if TB else b.load([start, column])
            total = tl.dot(left, right, total, out_dtype=ACC)
        if WHAT == "split":
            c.atomic_add([row, column], total)
        else:
            c.store([row, column], total)


@triton.jit
def tma_softmax(x, out, rows, columns, R: Known, C: Known):
    x, out = described(x, rows, columns, R, C), described(out, rows, columns, R, C)
    tile = tl.where(tl.arange(0, C)[None, :] < columns, x.load([tl.program_id(0) * R, 0]), -float("inf"))
    powers = tl.exp(tile - tl.max(tile, 1)[:, None])
    out.store([tl.program_id(0) * R, 0], powers / tl.sum(powers, 1)[:, None])


@triton.jit
def tma_attention(q, k, v, out, length, BM: Known, BN: Known, D: Known, SPECIALIZED: Known):
    q, out = described(q, length, D, BM, D), described(out, length, D, BM, D)
    k, v = described(k, length, D, BN, D), described(v, length, D, BN, D)
    first = tl.program_id(0) * BM
    queries, total = q.load([first, 0]), tl.zeros((BM, D), tl.float32)
    peak, weight = tl.full((BM,), -float("inf"), tl.float32), tl.zeros((BM,), tl.float32)
    for start in tl.range(0, first + BM, BN, warp_specialize=SPECIALIZED):
        scores = tl.dot(queries, k.load([start, 0]).T) * (1.44269504 / D**0.5)
        # With `first` on the left, Triton 3.9 adds the second warpgroup's 64 rows twice when it specialises for sm_90.
        scores = tl.where(tl.arange(0, BM)[:, None] >= start - first + tl.arange(0, BN)[None, :], scores, -1e6)
        higher = tl.maximum(peak, tl.max(scores, 1))
        shares, fading = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        total = tl.dot(shares.to(v.dtype), v.load([start, 0]), total * fading[:, None])
        peak, weight = higher, weight * fading + tl.sum(shares, 1)
    out.store([first, 0], (total / weight[:, None]).to(out.dtype))


@triton.jit
def tma_rows(x, picks, out, rows, columns, R: Known, C: Known):
    """The rows that are picked, put where the picks in reverse say."""
    x, out = described(x, rows, columns, 1, C), described(out, rows, columns, 1, C)
    out.scatter(x.gather(tl.load(picks + tl.arange(0, R)), 0), tl.load(picks + R - 1 - tl.arange(0, R)), 0)


@triton.jit
def scaled_matmul(a, b, a_scales, b_scales, c, k, BN: Known, A: Known, B: Known, SPAN: Known, TMA: Known):
    """128 rows of A by BN of B. Through TMA, scales come in the order in which tcgen05.cp takes them."""
    rows, columns, BK, count = tl.arange(0, 128), tl.arange(0, BN), 256, k // SPAN
    A_BYTES: Known = 128 if A == "e2m1" else 256
    B_BYTES: Known = 128 if B == "e2m1" else 256
    S: Known = 256 // SPAN
    total = tl.zeros((128, BN), tl.float32)
    for step in range(k // BK):
        if TMA:
            left, right = a.load([0, step * A_BYTES]), b.load([0, step * B_BYTES])
            of_a = a_scales.load([0, 0, step * S // 4, 0, 0]).reshape(1, S // 4, 32, 4, 4)
            of_b = b_scales.load([0, 0, step * S // 4, 0, 0]).reshape(BN // 128, S // 4, 32, 4, 4)
            of_a, of_b = of_a.trans(0, 3, 2, 1, 4).reshape(128, S), of_b.trans(0, 3, 2, 1, 4).reshape(BN, S)
        else:
            left = tl.load(a + (rows[:, None] * (k // BK) + step) * A_BYTES + tl.arange(0, A_BYTES)[None, :])
            right = tl.load(b + (columns[:, None] * (k // BK) + step) * B_BYTES + tl.arange(0, B_BYTES)[None, :])
            of_a = tl.load(a_scales + rows[:, None] * count + step * S + tl.arange(0, S)[None, :])
            of_b = tl.load(b_scales + columns[:, None] * count + step * S + tl.arange(0, S)[None, :])
        total = tl.dot_scaled(left, of_a, A, right.T, of_b, B, total)
    tl.store(c + rows[:, None] * BN + columns[None, :], total)


def compiled(name, types, constants, architecture, options, aligned):
    kernel = globals()[name]
    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
    constants = {key: tl.dtype(value) if key == "ACC" else value for key, value in constants.items()}
    hints = {(index,): [["tt.divisibility", 16]] for index in range(len(types)) if aligned and "<" not in types[index]}
    target = GPUTarget("cuda", architecture, 32)
    result = triton.compile(ASTSource(kernel, signature, constants, hints), target=target, options=options)
    metadata = result.metadata
    answer = {"ptx": result.asm["ptx"], "shared": metadata.shared, "warps": metadata.num_warps}
    return answer | {"scratch": metadata.global_scratch_size, "maps": getattr(metadata, "tensordesc_meta", None)}


if __name__ == "__main__":
    for line in sys.stdin:
        try:
            answer = compiled(**json.loads(line))
        except Exception as error:
            answer = {"error": str(error)}
        print(json.dumps(answer), flush=True)
