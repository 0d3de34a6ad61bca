// Kernels and device functions from the headers that PyTorch installs.
#include <cub/cub.cuh>
#include <ATen/cuda/ScanUtils.cuh>
// Two of these headers define the same constants.
#define MAX_BLOCK_SIZE NORMALIZATION_BLOCK_SIZE
#define MAX_GRID_SIZE NORMALIZATION_GRID_SIZE
#include <ATen/native/cuda/Normalization.cuh>
#undef MAX_BLOCK_SIZE
#undef MAX_GRID_SIZE
#include <ATen/native/cuda/PersistentSoftmax.cuh>
#include <ATen/native/cuda/SortingCommon.cuh>
#include <ATen/native/cuda/SortingRadixSelect.cuh>
#include <ATen/native/cuda/ScanUtils.cuh>
#include <ATen/native/cuda/SortUtils.cuh>

using namespace at::native;
#define KERNEL(name) extern "C" __global__ void name(const float *in, float *out)
#define AT (blockIdx.x * blockDim.x + threadIdx.x)

const void *instances[] = {
    (void *)softmax_warp_forward<float, float, float, 7, false, false, 32>,
    (void *)tensor_kernel_scan_innermost_dim<float, std::plus<float>>,
    (void *)tensor_kernel_scan_innermost_dim_with_indices<float, std::greater_equal<float>>,
    (void *)batch_norm_collect_statistics_channels_last_kernel<Var, float, float, 4>,
    (void *)batch_norm_backward_reduce_channels_last_kernel<4, float, float, float>,
};

KERNEL(block_sums) {
    __shared__ float room[32];
    float sum = cuda_utils::BlockReduceSum(in[AT], room), most = cuda_utils::BlockReduceMax(in[AT], room);
    if (!threadIdx.x) out[blockIdx.x] = sum + most;
}

KERNEL(binary_scan) {
    __shared__ int room[32];
    int before, total;
    at::cuda::exclusiveBinaryPrefixScan<int, true>(room, in[AT] > 0, &before, &total, std::plus<int>());
    out[AT] = before + 1000 * total;
}

KERNEL(radix_select) {
    __shared__ unsigned room[32];
    float found;
    radixSelect<float, unsigned, unsigned>(in + 128 * blockIdx.x, 10, true, 128, 1, room, &found);
    if (!threadIdx.x) out[blockIdx.x] = found;
}

KERNEL(bitonic_sort) {
    __shared__ float keys[256];
    __shared__ int places[256];
    __shared__ bool valid[256];
    for (int k = threadIdx.x; k < 256; k += 128) keys[k] = in[k], places[k] = k, valid[k] = true;
    bitonicSort<256, unsigned>(keys, places, valid, LTOp<float>());
    if (!blockIdx.x) out[threadIdx.x] = keys[threadIdx.x];
}

KERNEL(atomics_by_swapping) {
    gpuAtomicMax(out, in[AT]);
    gpuAtomicAdd((int16_t *)(out + 1) + AT % 2, (int16_t)1);
}
