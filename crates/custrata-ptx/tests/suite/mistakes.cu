// nvrtc: --gpu-architecture=compute_80 -lineinfo
// Wrong kernels, for the simulator only. Each takes 256 words of 0, and runs as 2 blocks of 64.
#line 4 "/mistakes.cu"

#define KERNEL extern "C" __global__ void
#define INDEX (blockIdx.x * blockDim.x + threadIdx.x)

KERNEL missing_barrier(unsigned* words) {
    __shared__ unsigned tile[64];
    tile[threadIdx.x] = 0;
    __syncthreads();
    tile[threadIdx.x] = INDEX;
    words[INDEX] = tile[63 - threadIdx.x];
}

KERNEL missing_warp_barrier(unsigned* words) {
    words[INDEX] = INDEX;
    words[128 + INDEX] = words[INDEX ^ 1];
}

KERNEL wrong_half_of_warp(unsigned* words) {
    words[INDEX] = INDEX;
    __syncwarp(threadIdx.x & 16 ? 0xffff0000 : 0xffff);
    words[128 + INDEX] = words[INDEX ^ 16];
}

KERNEL barrier_across_blocks(unsigned* words) {
    words[INDEX] = INDEX;
    __syncthreads();
    words[128 + INDEX] = words[127 - INDEX];
}

KERNEL different_values(unsigned* words) {
    if (threadIdx.x == 0) *words = blockIdx.x;
}

KERNEL one_writer_among_readers(unsigned* words) {
    words[1 + INDEX] = *words;
    __syncthreads();
    if (INDEX == 127) *words = 1;
}

KERNEL byte_in_a_word(unsigned* words) {
    if (INDEX == 0) *words = 0x01010101;
    if (INDEX == 64) ((char*)words)[2] = 2;
}

KERNEL plain_beside_atomic(unsigned* words) {
    if (INDEX == 64) words[1] = *words;
    if (INDEX < 64) atomicAdd(words, 1);
}

KERNEL narrow_atomic(unsigned* words) { atomicAdd_block(words, 1); }

template <class Release, class Acquire>
__device__ void pass_message(unsigned* words, Release release, Acquire acquire) {
    if (INDEX == 64) {
        words[1] = 7;
        release();
        atomicExch(words, 1);
    } else if (INDEX == 0) {
        while (*(volatile unsigned*)words == 0) {}
        acquire();
        words[2] = words[1];
    }
}

KERNEL missing_release(unsigned* words) { pass_message(words, [] {}, [] { __threadfence(); }); }
KERNEL missing_acquire(unsigned* words) { pass_message(words, [] { __threadfence(); }, [] { __threadfence_block(); }); }
KERNEL narrow_fence(unsigned* words) { pass_message(words, [] { __threadfence_block(); }, [] { __threadfence(); }); }

KERNEL global_overrun(unsigned* words) { words[129 + INDEX] = 1; }

KERNEL shared_overrun(unsigned* words) {
    __shared__ volatile unsigned first[64], second[64];
    second[threadIdx.x] = 1;
    first[threadIdx.x + 1] = 2;
}

KERNEL dynamic_overrun(unsigned* words) {
    extern __shared__ volatile unsigned none[];
    none[threadIdx.x] = 1;
}

KERNEL local_overrun(unsigned* words) {
    volatile unsigned own[4] = {};
    own[*words + 4] = 1;
}

__constant__ unsigned constants[4];
KERNEL constant_overrun(unsigned* words) { words[INDEX] = constants[threadIdx.x]; }

KERNEL misaligned(unsigned* words) { ((uint2*)(words + 1))[INDEX / 2] = {}; }

KERNEL unwritten_shared(unsigned* words) {
    __shared__ unsigned tile[64];
    if (INDEX != 69) tile[threadIdx.x] = INDEX;
    __syncthreads();
    words[INDEX] = tile[63 - threadIdx.x];
}

KERNEL missing_copy_wait(unsigned* words) {
    __shared__ volatile unsigned tile[64];
    const unsigned to = __cvta_generic_to_shared((void*)(tile + threadIdx.x));
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4; cp.async.commit_group; cp.async.wait_group 1;" ::"r"(to), "l"(words));
    words[1 + INDEX] = tile[threadIdx.x];
}

KERNEL skipped_barrier(unsigned* words) {
    if (threadIdx.x < 16) __syncthreads();
    words[INDEX] = 1;
}

KERNEL two_barriers(unsigned* words) {
    if (threadIdx.x < 32) asm volatile("bar.sync 0; // first");
    else asm volatile("bar.sync 0; // second");
}

KERNEL shuffle_against_barrier(unsigned* words) {
    if (threadIdx.x % 2) words[INDEX] = __shfl_xor_sync(~0u, INDEX, 1);
    __syncthreads();
}

KERNEL endless(unsigned* words) {
    while (*(volatile unsigned*)words == 0) {}
}

__device__ __noinline__ unsigned descend(volatile unsigned* words) { return *words ? 0 : descend(words) ^ words[1]; }
KERNEL bottomless(unsigned* words) { words[2] = descend(words); }

KERNEL unimplemented(unsigned* words) {
    if (*words == 0) asm volatile("discard.global.L2 [%0], 128;" ::"l"(words));
}

KERNEL failed_assertion(unsigned* words) { assert(words[0] + INDEX != 70); }

// For contracts.rs.
KERNEL copy(const unsigned* from, unsigned* to) { to[INDEX] = from[INDEX]; }
