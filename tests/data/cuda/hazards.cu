// Kernels that are sound unless `bad`, and idioms that are always sound. Each runs as 4 blocks of 128 threads on 512
// random words, with 2,048 words of zeros to write to.
#define GIVEN const unsigned *in, unsigned *out
#define BODY(name) template <bool bad> __device__ __forceinline__ void name(GIVEN, unsigned t, unsigned b, unsigned i)
#define ENTRY(name, as, bad, ...) extern "C" __global__ void __VA_ARGS__ as(GIVEN) { \
    name<bad>(in, out, threadIdx.x, blockIdx.x, blockIdx.x * blockDim.x + threadIdx.x); }
#define TWINS(name, ...) BODY(name); ENTRY(name, name##_ok, false, __VA_ARGS__) ENTRY(name, name##_bad, true, __VA_ARGS__) BODY(name)
#define SOUND(name) BODY(name); ENTRY(name, name##_ok, false, ) BODY(name)
#define PAIRS __cluster_dims__(2, 1, 1)
#define ALL 0xffffffffu
#define SHARED(pointer) (unsigned)__cvta_generic_to_shared(pointer)
#define DO(...) asm volatile(__VA_ARGS__ : "memory")

__device__ __forceinline__ void make(void *barrier, unsigned count) {
    DO("mbarrier.init.shared.b64 [%0], %1;" ::"r"(SHARED(barrier)), "r"(count));
}
__device__ __forceinline__ void arrive(void *barrier) { DO("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(SHARED(barrier))); }
__device__ __forceinline__ void await(void *barrier, unsigned parity) {
    unsigned done = 0;
    while (!done)
        DO("{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
           : "=r"(done) : "r"(SHARED(barrier)), "r"(parity));
}
__device__ __forceinline__ void copy(void *to, const void *from) {
    DO("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(SHARED(to)), "l"(from));
}
__device__ __forceinline__ void commit() { DO("cp.async.commit_group;" ::); }
__device__ __forceinline__ void sync_cluster() { DO("barrier.cluster.arrive; barrier.cluster.wait;" ::); }
__device__ __forceinline__ unsigned *in_other_block(unsigned *pointer, unsigned b) {
    asm("mapa.u64 %0, %0, %1;" : "+l"(pointer) : "r"(~b & 1));
    return pointer;
}

// Races in shared memory
TWINS(reused_tile) {
    __shared__ unsigned tile[128];
    unsigned sum = 0;
#pragma unroll 1
    for (int k = 0; k < 4; k++) {
        tile[t] = in[128 * k + t];
        __syncthreads();
        for (int j = 0; j < 128; j++) sum += tile[j] * (j + t);
        if (!bad) __syncthreads();
    }
    out[i] = sum;
}
TWINS(only_in_the_last_block) {
    __shared__ unsigned s[128];
    s[t] = in[i];
    if (!bad || b != gridDim.x - 1) __syncthreads();
    out[i] = s[127 - t];
}
TWINS(warp_sync_for_a_block) {
    __shared__ unsigned s[128];
    s[t] = in[i];
    if (bad) __syncwarp(); else __syncthreads();
    out[i] = s[(t + 1) % 128];
}
TWINS(half_warp_sync) {
    __shared__ unsigned s[128];
    s[t] = in[i];
    __syncwarp(t & 16 ? 0xffff0000 : 0xffff);
    out[i] = s[t ^ (bad ? 16 : 8)];
}
TWINS(syncs_in_a_chain) {
    __shared__ unsigned s[128];
    s[t] = in[i];
    if (t % 32 < 2 && !bad) __syncwarp(3);
    if (t % 32 == 1 || t % 32 == 2) __syncwarp(6);
    if (t % 32 == 2) out[i] = s[t - 2];
}
TWINS(shuffle_is_no_sync) {
    __shared__ unsigned s[128];
    s[t] = in[i];
    unsigned other = __shfl_xor_sync(ALL, t, 1);
    if (!bad) __syncwarp();
    out[i] = s[other];
}
TWINS(volatile_reduction) {
    __shared__ volatile unsigned s[160];
    s[t] = in[i];
    __syncthreads();
    if (t >= 32) return;
#pragma unroll 1
    for (int step = 32; step; step /= 2) {
        unsigned sum = s[t] + s[t + step];
        if (!bad) __syncwarp();
        s[t] = sum;
        if (!bad) __syncwarp();
    }
    if (!t) out[b] = s[0];
}
TWINS(one_reader_among_many) {
    __shared__ unsigned s;
    if (!t) s = in[b];
    __syncthreads();
    unsigned seen;
    DO("ld.shared.u32 %0, [%1];" : "=r"(seen) : "r"(SHARED(&s)));
    if (!bad) __syncthreads();
    if (!t) s = 7;
    __syncthreads();
    out[i] = t == 77 ? seen : s;
}
TWINS(bytes_under_a_word) {
    __shared__ unsigned s[32];
    ((unsigned char *)s)[t] = in[i];
    if (!bad) __syncwarp();
    if (t % 4 == 0) out[i] = s[t / 4];
}
TWINS(histogram_cleared_late) {
    __shared__ unsigned bins[128];
    bins[t] = 0;
    if (!bad) __syncthreads();
    atomicAdd(&bins[in[i] % 128], 1);
    __syncthreads();
    out[i] = bins[t];
}
TWINS(histogram_read_early) {
    __shared__ unsigned total;
    if (!t) total = 0;
    __syncthreads();
    atomicAdd(&total, in[i]);
    if (!bad) __syncthreads();
    if (t == 127) out[b] = total;
}
TWINS(named_barrier) {
    __shared__ unsigned s[128];
    s[t] = in[i];
    if (t < 32) DO("bar.arrive 1, 64;" ::);
    else if (t < 64) {
        DO("bar.sync 1, 64;" ::);
        out[i] = s[bad ? t + 32 : t - 32];
    }
}
TWINS(store_after_arriving) {
    __shared__ unsigned s[32];
    if (t < 32) {
        if (!bad) s[t] = in[i];
        DO("bar.arrive 1, 64;" ::);
        if (bad) s[t] = in[i];
    } else if (t < 64) {
        DO("bar.sync 1, 64;" ::);
        out[i] = s[t - 32];
    }
}

__device__ __forceinline__ void raise_to(unsigned *most, unsigned value) {
    for (unsigned old = *most, expected = ~old; old < value && old != expected;)
        old = atomicCAS(most, expected = old, value);
}
TWINS(maximum_by_swapping) {
    __shared__ unsigned most;
    if (!t) most = 0;
    __syncthreads();
    raise_to(&most, in[i]);
    if (!bad) __syncthreads();
    if (!t) raise_to(out, most);
}
TWINS(winner_chosen_early) {
    __shared__ unsigned most;
    if (!t) most = 0;
    __syncthreads();
    atomicMax(&most, in[i]);
    if (!bad) __syncthreads();
    if (in[i] == most) out[b] = t;
}
TWINS(volatile_sum_cleared_late) {
    __shared__ volatile unsigned sum;
    if (!t) sum = 0;
    if (!bad) __syncthreads();
    atomicAdd((unsigned *)&sum, in[i]);
    __syncthreads();
    out[i] = sum;
}
TWINS(sums_of_warps_never_joined) {
    float sum = 1000 + in[i] % 7;
    for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(ALL, sum, step);
    if (t % 32 == 0) out[bad ? b : i / 32] = __float_as_uint(sum);
}

// Races in global memory
TWINS(maximum_by_exchanging) {
    if (in[i] > *out) bad ? atomicExch(out, in[i]) : atomicMax(out, in[i]);
}
TWINS(grid_barrier_used_twice) {
    for (unsigned round = 1; round < 3; round++) {
        out[512 * (round - 1) + i] = in[i] + (round == 2 ? out[511 - i] : 0);
        __syncthreads();
        if (!t) {
            __threadfence();
            atomicAdd(out + 2047, 1);
            while (*(volatile unsigned *)(out + 2047) < gridDim.x * (bad ? 1 : round)) {}
        }
        __syncthreads();
    }
    out[1024 + i] = out[512 + (i + 128) % 512];
}
TWINS(last_block_by_its_index) {
    if (t) return;
    out[b] = in[b];
    __threadfence();
    out[8 + b] = atomicAdd(out + 1024, 1);
    if ((bad ? b : out[8 + b]) != gridDim.x - 1) return;
    out[16] = out[0] + out[1] + out[2] + out[3];
    out[1024] = 0;
}
TWINS(a_flag_for_each_thread) {
    out[i] = in[i];
    if (!bad) __threadfence();
    atomicExch(out + 1024 + i, 1);
    while (!atomicAdd(out + 1024 + 511 - i, 0)) {}
    out[512 + i] = out[511 - i];
}
TWINS(neighbours_in_place) {
    out[i] = in[i];
    __syncthreads();
    out[512 + i] = out[bad ? (i + 1) % 512 : i ^ 64];
}
TWINS(lost_update) {
    if (t) return;
    if (bad) *out += in[b]; else atomicAdd(out, in[b]);
}
TWINS(lost_count) {
    if (bad) ++*out; else atomicAdd(out, 1);
}
TWINS(cleared_by_one_block) {
    if (bad && !i) *out = 0;
    __syncthreads();
    atomicAdd(out, in[i]);
}
TWINS(atomic_of_one_block) { bad ? atomicAdd_block(out, in[i]) : atomicAdd_block(out + b, in[i]); }
BODY(sum_in_the_last_block) {
    __shared__ bool is_last;
    if (!t) is_last = atomicAdd(out + 1024, 1) == (bad ? 0 : gridDim.x - 1);
    __syncthreads();
    if (is_last) out[512 + t] = out[t] + out[128 + t] + out[256 + t] + out[384 + t];
}
TWINS(ticket_with_no_fence) {
    out[i] = in[i];
    if (!bad) __threadfence();
    __syncthreads();
    sum_in_the_last_block<false>(in, out, t, b, i);
}
TWINS(fence_of_one_block) {
    out[i] = in[i];
    __syncthreads();
    if (!t) bad ? __threadfence_block() : __threadfence();
    sum_in_the_last_block<false>(in, out, t, b, i);
}
TWINS(fence_before_the_barrier) {
    out[i] = in[i];
    if (!bad || !t) __threadfence();
    __syncthreads();
    sum_in_the_last_block<false>(in, out, t, b, i);
}
TWINS(wrong_ticket) {
    out[i] = in[i];
    __threadfence();
    __syncthreads();
    sum_in_the_last_block<bad>(in, out, t, b, i);
}
TWINS(lock_with_no_fence) {
    if (t % 32) return;
    while (atomicCAS(out + 1, 0, 1)) {}
    __threadfence();
    *(volatile unsigned *)out += in[i];
    if (!bad) __threadfence();
    atomicExch(out + 1, 0);
}
__device__ __forceinline__ void pass_along(GIVEN, unsigned t, unsigned b, bool releases, bool acquires, bool fences) {
    unsigned *flag = out + 1024 + b, ready = 0;
    while (b && !t && !ready) {
        if (acquires) DO("ld.acquire.gpu.u32 %0, [%1];" : "=r"(ready) : "l"(flag - 1));
        else DO("ld.relaxed.gpu.u32 %0, [%1];" : "=r"(ready) : "l"(flag - 1));
    }
    if (fences && !t) DO("fence.acquire.gpu;" ::);
    __syncthreads();
    out[128 * b + t] = in[t] + (b ? out[127 - t] : 0);
    __syncthreads();
    if (!t && releases) DO("st.release.gpu.u32 [%0], 1;" ::"l"(flag));
    else if (!t) DO("st.relaxed.gpu.u32 [%0], 1;" ::"l"(flag));
}
TWINS(flag_with_no_release) { pass_along(in, out, t, b, !bad, true, false); }
TWINS(flag_with_no_acquire) { pass_along(in, out, t, b, true, false, !bad); }
TWINS(volatile_flag) {
    volatile unsigned *flag = out + 1024;
    if (i == 511) {
        if (!bad) *out = in[0];
        __threadfence();
        if (bad) *out = in[0];
        *flag = 1;
    }
    if (i == 0) {
        while (!*flag) {}
        __threadfence();
        out[1] = *out;
    }
}

// Asynchronous work
TWINS(copy_waited_for_by_another) {
    __shared__ unsigned s[128];
    copy(s + t, in + i);
    if (bad) __syncthreads();
    DO("cp.async.wait_all;" ::);
    if (!bad) __syncthreads();
    out[i] = s[127 - t];
}
TWINS(one_group_too_many) {
    __shared__ unsigned s[2][128];
    copy(&s[0][t], in + i), commit();
    copy(&s[1][t], in + 511 - i), commit();
    DO("cp.async.wait_group 1;" ::);
    out[i] = s[bad][t];
}
TWINS(copy_never_committed) {
    __shared__ unsigned s[128];
    copy(s + t, in + i);
    if (!bad) commit();
    DO("cp.async.wait_group 0;" ::);
    out[i] = s[t];
}
TWINS(copy_with_an_mbarrier) {
    __shared__ unsigned s[128];
    __shared__ unsigned long long barrier;
    if (!t) make(&barrier, 128);
    __syncthreads();
    copy(s + t, in + i);
    if (!bad) DO("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(SHARED(&barrier)));
    arrive(&barrier);
    await(&barrier, 0);
    out[i] = s[127 - t];
}
__device__ __forceinline__ void bulk_load(GIVEN, unsigned t, unsigned b, bool syncs, unsigned parity, unsigned bytes) {
    __shared__ alignas(16) unsigned s[128];
    __shared__ unsigned long long barrier;
    if (!t) make(&barrier, 1);
    if (syncs) __syncthreads();
    if (!t) DO("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(SHARED(&barrier)), "r"(bytes));
    for (int half = 0; half < 128 && !t; half += 64)
        DO("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 256, [%2];"
           ::"r"(SHARED(s + half)), "l"(in + 128 * b + half), "r"(SHARED(&barrier)));
    if (parity < 2) await(&barrier, parity); else __syncthreads();
    out[128 * b + t] = s[t];
}
TWINS(barrier_for_an_mbarrier) { bulk_load(in, out, t, b, true, bad ? 2 : 0, 512); }
TWINS(too_few_bytes_expected) { bulk_load(in, out, t, b, true, 0, bad ? 256 : 512); }
TWINS(mbarrier_used_as_it_is_made) { bulk_load(in, out, t, b, !bad, 0, 512); }
TWINS(bulk_store_overtaken) {
    __shared__ alignas(16) unsigned s[128];
    s[t] = in[i];
    __syncthreads();
    if (!t) {
        DO("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 512;" ::"l"(out + 128 * b), "r"(SHARED(s)));
        DO("cp.async.bulk.commit_group;" ::);
        if (!bad) DO("cp.async.bulk.wait_group.read 0;" ::);
    }
    __syncthreads();
    s[t] = t;
    __syncthreads();
    out[512 + i] = s[127 - t];
}
TWINS(producer_and_consumers) {
    __shared__ unsigned s[32];
    __shared__ unsigned long long full, empty;
    if (!t) make(&full, 32), make(&empty, 96);
    __syncthreads();
#pragma unroll 1
    for (int k = 0; k < 4; k++) {
        if (t < 32) {
            if (k) await(&empty, ~k & 1);
            s[t] = in[128 * k + t];
            arrive(&full);
        } else {
            await(&full, k & 1);
            if (bad) arrive(&empty);
            out[512 * k + i] = s[31 - t % 32];
            if (!bad) arrive(&empty);
        }
    }
}

// Clusters
TWINS(read_from_a_cluster, PAIRS) {
    __shared__ unsigned s[128];
    s[t] = in[i];
    if (bad) __syncthreads(); else sync_cluster();
    out[i] = in_other_block(s, b)[t];
    sync_cluster();
}
TWINS(block_exits_first, PAIRS) {
    __shared__ unsigned s[128];
    s[t] = in[i];
    sync_cluster();
    out[i] = in_other_block(s, b)[t];
    if (!bad) sync_cluster();
}

// Uninitialised memory
TWINS(histogram_never_cleared) {
    __shared__ unsigned bins[128];
    if (!bad || t < 127) bins[t] = 0;
    __syncthreads();
    atomicAdd(&bins[127 - t], in[i]);
    __syncthreads();
    out[i] = bins[t];
}
TWINS(flag_never_cleared) {
    __shared__ unsigned state;
    if (!t && (!bad || b)) state = in[b];
    __syncthreads();
    out[i] = state == 77 ? 1 : 2;
}
TWINS(local_array) {
    unsigned counts[16];
#pragma unroll 1
    for (unsigned k = bad; k < blockDim.x / 8; k++) counts[k] = k;
    out[i] = counts[in[i] % 16];
}
TWINS(padding_times_zero) {
    __shared__ float s[128];
    if (!bad || t < 100) s[t] = in[i];
    __syncthreads();
    out[i] = __float_as_uint(s[127 - t] * (float)(t >= 28));
}
TWINS(padding_in_a_minimum) {
    __shared__ float s[128];
    if (!bad || t < 100) s[t] = -1.0f - in[i];
    __syncthreads();
    out[i] = __float_as_uint(fminf(s[t / 2], s[t]));
}

// Indexes that leave their array
__device__ __noinline__ void put(unsigned *to, unsigned value) { *to = value; }
#define TWO_ARRAYS __shared__ unsigned first[128], second[128]; first[t] = in[i], second[t] = t; __syncthreads();
TWINS(before_the_start) { TWO_ARRAYS out[i] = first[t ^ 1] + second[bad ? (int)t - 1 : t ^ 1]; }
TWINS(far_into_the_next) { TWO_ARRAYS out[i] = first[t + bad * 64 * (in[i] & t < 8) * 2] + second[t ^ 1]; }
TWINS(through_a_call) {
    TWO_ARRAYS
    put(first + t + bad, 5);
    __syncthreads();
    out[i] = first[t ^ 1] + second[t ^ 1];
}
TWINS(into_dynamic_memory) {
    __shared__ unsigned fixed[128];
    extern __shared__ unsigned room[];
    room[t] = t;
    __syncthreads();
    fixed[t + bad] = in[i];
    __syncthreads();
    out[i] = fixed[t | 1] + room[t | 1];
}

// Divergent barriers
TWINS(barrier_gone_round) {
    __shared__ unsigned s[128];
    unsigned value = 0;
    if (!bad || t < 64) {
        s[t] = in[i];
        __syncthreads();
        value = s[t ^ 32];
    }
    out[i] = value;
}
TWINS(barrier_inside_a_reduction) {
    __shared__ unsigned s[128];
    s[t] = in[i];
    __syncthreads();
    for (unsigned step = blockDim.x / 2; step; step /= 2) {
        if (t < step) {
            s[t] += s[t + step];
            if (bad) __syncthreads();
        }
        if (!bad) __syncthreads();
    }
    if (!t) out[b] = s[0];
}
TWINS(barrier_in_an_uneven_loop) {
    unsigned sum = 0;
#pragma unroll 1
    for (unsigned k = bad ? t : 0; k < 200; k += 128) {
        sum += in[k + t];
        __syncthreads();
    }
    out[i] = sum;
}

// Shuffles
TWINS(source_outside_the_mask) { out[i] = __shfl_xor_sync(t & 16 ? 0xffff0000 : 0xffff, in[i], bad ? 16 : 8); }
TWINS(full_mask_in_a_branch) {
    unsigned votes = 0, mask = bad ? ALL : __ballot_sync(ALL, in[i] & 1);
    if (in[i] & 1) votes = __ballot_sync(mask, in[i] & 2);
    out[i] = votes;
}
TWINS(lane_outside_its_mask) {
    if (t % 32 < 16 || bad) out[i] = __shfl_sync(0xffff, in[i], 0);
}

// Always sound
SOUND(one_value_from_all) {
    __shared__ unsigned s, flag;
    s = in[b];
    DO("" ::);
    out[i] = s;
    if (!t) flag = 0;
    __syncthreads();
    if (in[i] & 1) flag = 1, out[1024] = 1;
    __syncthreads();
    out[512 + i] = flag;
}
SOUND(one_table_from_each_warp) {
    __shared__ unsigned s[32];
#pragma unroll 1
    for (unsigned warp = 0; warp < 4; warp++) {
        if (t / 32 != warp) continue;
        s[t % 32] = out[1024 + t % 32] = in[t % 32];
        __syncwarp();
        out[i] = s[31 - t % 32] + out[1024 + 31 - t % 32];
    }
}
SOUND(masked_padding) {
    __shared__ uint4 s[128];
    __shared__ unsigned part[32];
    s[t].x = in[i], s[t].z = t;
    if (t % 32 == 0) part[t / 32] = in[i];
    __syncthreads();
    uint4 v;
    DO("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(SHARED(s + 127 - t)));
    unsigned sum = part[t % 32];
    for (int step = 2; step; step /= 2) sum += __shfl_down_sync(ALL, sum, step);
    out[i] = v.x + v.z + (t % 32 ? 0 : sum);
}
SOUND(masked_shuffle) {
    unsigned mask = __ballot_sync(ALL, t < 100), sum = in[i];
    if (t >= 100) return;
    for (int step = 16; step; step /= 2) {
        unsigned other = __shfl_down_sync(mask, sum, step);
        if (t + step < 100) sum += other;
    }
    out[i] = sum;
}
SOUND(early_exit) {
    __shared__ unsigned s[128];
    s[t] = in[i];
    if (t >= 70) return;
    __syncthreads();
    out[i] = s[127 - t];
}
SOUND(swap_loop) {
    unsigned old = *out, expected;
    do old = atomicCAS(out, expected = old, old + in[i]);
    while (old != expected);
}
SOUND(look_before_an_atomic) {
    if (in[i] > *out) atomicMax(out, in[i]);
}
SOUND(flag_set_once) {
    if (in[i] & 1 && !*out) *out = 1;
}
SOUND(queue_of_slots) {
    __shared__ unsigned count, s[128];
    if (!t) count = 0;
    __syncthreads();
    if (in[i] & 1) s[atomicAdd(&count, 1)] = in[i];
    __syncthreads();
    if (t < count) atomicAdd(out, s[t]);
}
SOUND(two_buffers) {
    __shared__ unsigned first[128], second[128];
    unsigned *from = first, *to = second;
    from[t] = in[i];
#pragma unroll 1
    for (unsigned step = 1; step < blockDim.x; step *= 2) {
        __syncthreads();
        to[t] = from[t] + (t >= step ? from[t - step] : 0);
        unsigned *other = from;
        from = to, to = other;
    }
    out[i] = from[t];
}
SOUND(a_barrier_for_each_pair_of_warps) {
    __shared__ unsigned s[128];
    s[t] = in[i];
    if (t < 32) {
        DO("bar.sync 1, 64;" ::);
        out[i] = s[t + 32];
    } else if (t < 64) {
        DO("bar.cta.sync 1, 64;" ::);
        out[i] = ~s[t - 32];
    } else {
        DO("bar.sync 2, 64;" ::);
        out[i] = s[t ^ 32];
    }
}
