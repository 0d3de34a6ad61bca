// Kernels and their rewrites. Each takes (x, y, out, n). A comment names the variants that first differ on its line.
#include <cuda_fp16.h>
#include <mma.h>

#define KERNEL(name) extern "C" __global__ void name(const float *x, const float *y, float *out, int n)
#define PLACE int i = blockIdx.x * blockDim.x + threadIdx.x

KERNEL(axpy) { PLACE; if (i < n) out[i] = fmaf(x[i], 1.7f, y[i]); }
KERNEL(axpy_strided) {
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
        out[i] = fmaf(1.7f, x[i], y[i]);
}
KERNEL(axpy_by_four) {
    PLACE;
    if (4 * i >= n) return;
    float4 a = ((const float4 *)x)[i], b = ((const float4 *)y)[i];
    ((float4 *)out)[i] = {fmaf(a.x, 1.7f, b.x), fmaf(a.y, 1.7f, b.y), fmaf(a.z, 1.7f, b.z), fmaf(a.w, 1.7f, b.w)};
}
KERNEL(axpy_twice_rounded) {
    PLACE;
    if (i >= n) return;
    float scaled = __fmul_rn(x[i], 1.7f); // axpy_twice_rounded
    out[i] = __fadd_rn(scaled, y[i]);
}
KERNEL(axpy_short) {
    PLACE;
    if (i < n - 1) // axpy_short
        out[i] = fmaf(x[i], 1.7f, y[i]);
}
KERNEL(axpy_neighbour) {
    PLACE;
    if (i >= n) return;
    int j = i ^ 1;
    float other = y[j];
    out[i] = fmaf(x[i], 1.7f, other);
}
KERNEL(axpy_misplaced) {
    PLACE;
    if (i >= n) return;
    int j = i ^ 2;
    out[j] = fmaf(x[i], 1.7f, y[i]);
}
KERNEL(axpy_overrun) { PLACE; out[i + n] = fmaf(x[i], 1.7f, y[i]); }
KERNEL(idle) {}
KERNEL(zeros) { PLACE; if (i < n) out[i] = 0; }
KERNEL(not_a_number) { PLACE; if (i < n) out[i] = sqrtf(-1 - x[i] * x[i]); }
KERNEL(clamp) { PLACE; if (i < n) out[i] = out[i] < 0 ? 0 : out[i]; }
KERNEL(clamp_if_needed) { PLACE; if (i < n && out[i] < 0) out[i] = 0; }

KERNEL(chain) {
    PLACE;
    if (i >= n / 8) return;
    float sum = 0;
    for (int k = 0; k < 8; k++) sum += x[8 * i + k];
    out[i] = sum * y[i];
}
KERNEL(chain_in_two) {
    PLACE;
    if (i >= n / 8) return;
    float low = x[8 * i] + x[8 * i + 1];
    low = low + x[8 * i + 2] + x[8 * i + 3];
    float high = x[8 * i + 4] + x[8 * i + 5]; // chain_in_two
    high = high + x[8 * i + 6] + x[8 * i + 7];
    out[i] = (low + high) * y[i];
}

#define LOOP(name, count, scale, unrolled) KERNEL(name) { \
    PLACE; if (i >= 16) return; float sum = 0; _Pragma(unrolled) \
    for (int k = 0; k < count; k++) sum = fmaf(x[16 * k + i], y[k], sum); out[i] = sqrtf(sum * sum + scale); }
LOOP(loop, n / 16, 0.5f, "unroll 1")
LOOP(loop_unrolled, n / 16, 0.5f, "unroll 4")

KERNEL(loop_unrolled_changed) {
    PLACE;
    if (i >= 16) return;
    float sum = 0;
#pragma unroll 4
    for (int k = 0; k < n / 16; k++) sum = fmaf(x[16 * k + i], y[k], sum);
    float square = sum * sum + 0.51f; // loop_unrolled_changed
    out[i] = sqrtf(square);
}
KERNEL(loop_one_short) {
    PLACE;
    if (i >= 16) return;
    float sum = 0;
#pragma unroll 1
    for (int k = 0; k < n / 16 - 1; k++) // loop_one_short
        sum = fmaf(x[16 * k + i], y[k], sum);
    out[i] = sqrtf(sum * sum + 0.5f);
}

__device__ float block_sum(float value) {
    __shared__ float partial[32];
    for (int step = 16; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
    __syncthreads();
    float sum = 0;
    for (int warp = 0; warp < blockDim.x / 32; warp++) sum += partial[warp];
    return sum;
}
KERNEL(normed) { PLACE; out[i] = y[i] * rsqrtf(block_sum(fmaxf(x[i] * 1.1f, -1)) + 99); }
KERNEL(norm_reordered) { PLACE; float scale = rsqrtf(99 + block_sum(fmaxf(-1, 1.1f * x[i]))); out[i] = scale * y[i]; }
KERNEL(norm_scaled) {
    PLACE;
    float scaled = x[i] * 1.1001f; // norm_scaled
    out[i] = y[i] * rsqrtf(block_sum(fmaxf(scaled, -1)) + 99);
}
KERNEL(norm_precise) {
    PLACE;
    float scale = __frsqrt_rn(block_sum(fmaxf(x[i] * 1.1f, -1)) + 99); // norm_precise
    out[i] = y[i] * scale;
}

KERNEL(mirror) {
    __shared__ float tile[64];
    PLACE;
    tile[threadIdx.x] = x[i] * y[i];
    __syncthreads();
    out[i] = tile[63 - threadIdx.x] + 1;
}
KERNEL(mirror_direct) { PLACE; out[i] = __fadd_rn(x[i ^ 63] * y[i ^ 63], 1); }
KERNEL(mirror_askew) {
    __shared__ float tile[64];
    PLACE;
    tile[threadIdx.x] = x[i] * y[i];
    __syncthreads();
    int from = 62 ^ threadIdx.x;
    float taken = tile[from];
    out[i] = taken + 1;
}
KERNEL(mirror_racing) {
    __shared__ float tile[64];
    PLACE;
    tile[threadIdx.x] = x[i] * y[i];
    out[i] = tile[63 - threadIdx.x] + 1;
}

KERNEL(total) { PLACE; atomicAdd(out, x[i] * y[i] + 3); }
KERNEL(total_shuffled) { PLACE; i = 37 * i % n; atomicAdd(out, x[i] * y[i] + 3); }
KERNEL(total_changed) {
    PLACE;
    float term = x[i] * y[i] + 3.00001f; // total_changed
    atomicAdd(out, term);
}

KERNEL(count) { PLACE; int v = x[i] * 4; out[i] = ((v + 3) & 7) * (v >> 1); }
KERNEL(count_changed) {
    PLACE;
    int v = x[i] * 4;
    int moved = v + 4; // count_changed
    out[i] = (moved & 7) * (v >> 1);
}
KERNEL(leaky) { PLACE; float v = x[i]; out[i] = v > 0.25f ? v * y[i] : v + y[i]; }
KERNEL(leaky_changed) {
    PLACE;
    float v = x[i];
    bool high = v > 0.5f; // leaky_changed
    out[i] = high ? v * y[i] : v + y[i];
}

__device__ __noinline__ float curve(float v) { return v * v + 0.3f; }
__device__ __noinline__ float curve_changed(float v) {
    return v * v + 0.31f; // called_changed
}
KERNEL(called) { PLACE; out[i] = curve(x[i] + y[i]) * 3; }
KERNEL(called_changed) { PLACE; out[i] = curve_changed(x[i] + y[i]) * 3; }

KERNEL(halves) { PLACE; ((half *)out)[i] = __float2half(x[i] * 0.3f + y[i]); }
KERNEL(halves_paired) {
    PLACE;
    if (2 * i >= n) return;
    float low = x[2 * i] * 0.3f + y[2 * i];
    float high = x[2 * i + 1] * 0.31f + y[2 * i + 1]; // halves_paired
    ((half2 *)out)[i] = __floats2half2_rn(low, high);
}

__device__ void multiply(const half *a, const half *b, float *out) {
    using namespace nvcuda::wmma;
    fragment<matrix_a, 16, 16, 16, half, row_major> left;
    fragment<matrix_b, 16, 16, 16, half, row_major> right;
    fragment<accumulator, 16, 16, 16, float> sum;
    __syncthreads();
    if (threadIdx.x >= 32 || blockIdx.x) return;
    fill_fragment(sum, 0);
    load_matrix_sync(left, a, 16);
    load_matrix_sync(right, b, 16);
    mma_sync(sum, left, right, sum);
    store_matrix_sync(out, sum, 16, mem_row_major);
}
KERNEL(product) {
    __shared__ __align__(32) half a[256], b[256];
    for (int i = threadIdx.x; i < 256; i += blockDim.x) a[i] = x[i] * 0.7f, b[i] = y[i];
    multiply(a, b, out);
}
KERNEL(product_changed) {
    __shared__ __align__(32) half a[256], b[256];
    for (int i = threadIdx.x; i < 256; i += blockDim.x) {
        float scaled = x[i] * 0.71f; // product_changed
        a[i] = scaled, b[i] = y[i];
    }
    multiply(a, b, out);
}
