// As in language.cu, with cooperative groups, CUB and libcu++.
#include <cooperative_groups.h>
#include <cooperative_groups/memcpy_async.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
#include <cub/block/block_histogram.cuh>
#include <cub/block/block_load.cuh>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/block/block_store.cuh>
#include <cuda/atomic>
#include <cuda/barrier>
#include <cuda/pipeline>

namespace cg = cooperative_groups;
#define KERNEL(name) extern "C" __global__ void name(const unsigned* __restrict__ in, unsigned* out)
#define I (blockIdx.x * blockDim.x + threadIdx.x)
#pragma nv_diag_suppress static_var_with_dynamic_init

KERNEL(tiles) {
  auto tile = cg::tiled_partition<8>(cg::this_thread_block());
  out[I] = cg::reduce(tile, in[I], cg::greater<unsigned>()) - cg::inclusive_scan(tile, in[I]);
}

KERNEL(wide_tiles) {
  __shared__ cg::block_tile_memory<128> memory;
  out[I] = cg::reduce(cg::tiled_partition<64>(cg::this_thread_block(memory)), in[I], cg::plus<unsigned>());
}

KERNEL(coalesced) {
  if (in[I] & 1) {
    auto group = cg::coalesced_threads();
    out[I] = group.thread_rank() + cg::reduce(group, in[I], cg::plus<unsigned>());
  }
}

KERNEL(cub_reduce) {
  using Reduce = cub::BlockReduce<unsigned, 128>;
  __shared__ Reduce::TempStorage room;
  unsigned sum = Reduce(room).Sum(in[I], 100);
  if (threadIdx.x == 0) out[blockIdx.x] = sum;
}

KERNEL(cub_scan) {
  using Scan = cub::BlockScan<unsigned, 128>;
  __shared__ Scan::TempStorage room;
  Scan(room).InclusiveSum(in[I], out[I]);
}

KERNEL(cub_sort) {
  using Load = cub::BlockLoad<unsigned, 128, 4, cub::BLOCK_LOAD_WARP_TRANSPOSE>;
  using Sort = cub::BlockRadixSort<unsigned, 128, 4>;
  __shared__ union { Load::TempStorage load; Sort::TempStorage sort; } room;
  unsigned keys[4];
  Load(room.load).Load(in, keys);
  __syncthreads();
  Sort(room.sort).Sort(keys);
  cub::StoreDirectBlockedVectorized(threadIdx.x, out, keys);
}

KERNEL(cub_histogram) {
  using Histogram = cub::BlockHistogram<unsigned char, 128, 1, 128>;
  __shared__ Histogram::TempStorage room;
  unsigned char bins[1] = {(unsigned char)(in[I] % 128)};
  Histogram(room).Histogram(bins, out + 128 * blockIdx.x);
}

KERNEL(atomic_references) {
  cuda::atomic_ref<unsigned, cuda::thread_scope_device> most(out[0]), arrived(out[1]);
  most.fetch_max(in[I]);
  arrived++;
  while (arrived.load(cuda::memory_order_acquire) < 512) {}
  if (I > 1) out[I] = most.load() - in[I];
}

// The next four reverse each block's words.
KERNEL(group_copy) {
  __shared__ alignas(16) unsigned near[128];
  auto block = cg::this_thread_block();
  cg::memcpy_async(block, near, in + 128 * blockIdx.x, sizeof near);
  cg::wait(block);
  out[I] = near[127 - threadIdx.x];
}

KERNEL(thread_pipeline) {
  __shared__ unsigned near[128];
  auto pipe = cuda::make_pipeline();
  pipe.producer_acquire();
  cuda::memcpy_async(near + threadIdx.x, in + I, sizeof(unsigned), pipe);
  pipe.producer_commit();
  pipe.consumer_wait();
  __syncthreads();
  out[I] = near[127 - threadIdx.x];
}

KERNEL(barrier_copy) {
  __shared__ alignas(16) unsigned near[128];
  __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
  auto block = cg::this_thread_block();
  if (threadIdx.x == 0) init(&barrier, 128);
  block.sync();
  cuda::memcpy_async(block, near, in + 128 * blockIdx.x, cuda::aligned_size_t<16>(sizeof near), barrier);
  barrier.arrive_and_wait();
  unsigned mine = near[127 - threadIdx.x];
  barrier.wait(barrier.arrive());
  out[I] = mine;
}

KERNEL(block_pipeline) {
  __shared__ alignas(16) unsigned near[2][32];
  __shared__ cuda::pipeline_shared_state<cuda::thread_scope_block, 2> state;
  auto block = cg::this_thread_block();
  auto pipe = cuda::make_pipeline(block, &state);
  for (int done = 0, asked = 0; done < 4; done++) {
    for (; asked < 4 && asked < done + 2; asked++) {
      pipe.producer_acquire();
      cuda::memcpy_async(block, near[asked % 2], in + 128 * blockIdx.x + 32 * asked, sizeof near[0], pipe);
      pipe.producer_commit();
    }
    pipe.consumer_wait();
    if (threadIdx.x / 32 == 3 - done) out[I] = near[done % 2][31 - threadIdx.x % 32];
    pipe.consumer_release();
  }
}

KERNEL(grid_sync) {
  auto grid = cg::this_grid();
  out[I] = in[I];
  grid.sync();
  unsigned mirrored = out[511 - I];
  grid.sync();
  out[I] = mirrored;
}
