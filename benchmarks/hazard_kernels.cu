// Kernels that do little but touch memory, so that hazard checks weigh the most.
#define KERNEL(name) extern "C" __global__ void name(const int *in, int *out, int n)
#define X (blockIdx.x * blockDim.x + threadIdx.x)
#define Y (blockIdx.y * blockDim.y + threadIdx.y)

KERNEL(in_place) { out[X] += 2 * in[X]; }

KERNEL(stencil) {
    if (X > 0 && X < n - 1) out[X] = in[X - 1] + in[X] + in[X + 1];
}

KERNEL(plain_matmul) {
    int sum = 0;
    for (int k = 0; k < n; k++) sum += in[Y * n + k] * in[k * n + X];
    out[Y * n + X] = sum;
}

KERNEL(tiled_matmul) {
    __shared__ int a[16][16], b[16][16];
    int sum = 0, x = threadIdx.x, y = threadIdx.y;
    for (int k = 0; k < n; k += 16) {
        a[y][x] = in[Y * n + k + x], b[y][x] = in[(k + y) * n + X];
        __syncthreads();
        for (int j = 0; j < 16; j++) sum += a[y][j] * b[j][x];
        __syncthreads();
    }
    out[Y * n + X] = sum;
}

KERNEL(tree_sum) {
    __shared__ int part[256];
    part[threadIdx.x] = in[X];
    for (int step = blockDim.x / 2; step; step /= 2) {
        __syncthreads();
        if (threadIdx.x < step) part[threadIdx.x] += part[threadIdx.x + step];
    }
    if (!threadIdx.x) out[blockIdx.x] = part[0];
}

KERNEL(histogram) {
    __shared__ int bins[256];
    bins[threadIdx.x] = 0;
    __syncthreads();
    atomicAdd(bins + (in[X] & 255), 1);
    __syncthreads();
    atomicAdd(out + threadIdx.x, bins[threadIdx.x]);
}

// Its second step reads words that nothing wrote, and leaves them out of the result.
KERNEL(masked_sum) {
    __shared__ int part[32];
    int sum = in[X];
    for (int step = 16; step; step /= 2) sum += __shfl_down_sync(~0u, sum, step);
    if (threadIdx.x % 32 == 0) part[threadIdx.x / 32] = sum;
    __syncthreads();
    sum = part[threadIdx.x % 32];
    for (int step = 4; step; step /= 2) sum += __shfl_down_sync(~0u, sum, step);
    if (!threadIdx.x) out[blockIdx.x] = sum;
}
