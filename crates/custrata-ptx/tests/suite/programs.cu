// nvrtc: --gpu-architecture=compute_80
// Correct kernels. Each takes some words, and programs.rs says what they must become.

#define KERNEL extern "C" __global__ void
#define INDEX (blockIdx.x * blockDim.x + threadIdx.x)

__device__ __noinline__ unsigned fibonacci(unsigned n) {
    return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2);
}

KERNEL recursion(unsigned* words) { words[INDEX] = fibonacci(words[INDEX] % 12); }

struct Mixed {
    char small;
    double wide;
    short list[5];
};

__device__ __noinline__ Mixed advanced(Mixed it, unsigned at) {
    it.list[at % 5] += it.small;
    it.wide *= 2;
    return it;
}

// Through a generic address, which may be in any space.
__device__ __noinline__ void increase(unsigned* word, unsigned by) { *word += by; }

KERNEL structs_and_spaces(unsigned* words) {
    __shared__ unsigned tile[64];
    const unsigned n = words[INDEX];
    const Mixed it = advanced({-3, n + 0.5, {10, 20, 30, 40, 50}}, n);
    unsigned own[3] = {1, 2, 3};
    tile[threadIdx.x] = 100;
    words[INDEX] = 1000;
    increase(n % 3 == 0 ? own + n % 2 : n % 3 == 1 ? tile + threadIdx.x : words + INDEX, n);
    words[INDEX] += tile[threadIdx.x] + own[0] + own[1] + it.list[n % 5] + (unsigned)it.wide;
}

__device__ unsigned doubled(unsigned n) { return 2 * n; }
__device__ unsigned squared(unsigned n) { return n * n; }
__device__ unsigned (*functions[])(unsigned) = {doubled, squared, fibonacci};
__constant__ short offsets[2][2] = {{-1, 2}, {3}};
__device__ unsigned primes[] = {2, 3, 5, 7};
__device__ const unsigned* third_prime = primes + 2;

KERNEL tables(unsigned* words) {
    const unsigned n = words[INDEX];
    words[INDEX] = functions[n % 3](n % 10) + offsets[n / 2 % 2][n % 2] + *third_prime;
}

// Lanes loop for different times, and meet at different instructions.
KERNEL divergence(unsigned* words) {
    unsigned n = words[INDEX] + 1, steps = 0;
    for (; n != 1; ++steps) n = n % 2 ? 3 * n + 1 : n / 2;
    const unsigned odd = __ballot_sync(~0u, steps % 2);
    if (steps % 2) {
        steps += __reduce_add_sync(odd, steps);
        asm volatile("shfl.sync.bfly.b32 %0, %0, 1, 31, -1; // odd" : "+r"(steps));
    } else {
        asm volatile("shfl.sync.bfly.b32 %0, %0, 1, 31, -1; // even" : "+r"(steps));
        steps += 10000;
    }
    words[INDEX] = steps;
}

// Every thread takes the lock in words[0], also against its own warp.
KERNEL spin_lock(unsigned* words) {
    while (atomicCAS(words, 0, 1) != 0) {}
    __threadfence();
    words[1] += INDEX;
    __threadfence();
    atomicExch(words, 0);
}

// Each block waits for the one before it.
KERNEL chain(unsigned* words) {
    unsigned* ready = words + gridDim.x;
    if (threadIdx.x == 0) {
        for (unsigned seen = blockIdx.x == 0; !seen;) {
            asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(seen) : "l"(ready + blockIdx.x - 1) : "memory");
        }
    }
    __syncthreads();
    if (threadIdx.x == 40) words[blockIdx.x] = 1 + (blockIdx.x ? words[blockIdx.x - 1] : 0);
    __syncthreads();
    if (threadIdx.x == 0) asm volatile("st.release.gpu.u32 [%0], 1;" ::"l"(ready + blockIdx.x) : "memory");
}

// As cooperative groups do it, in the workspace that the driver gives.
__device__ void sync_grid() {
    unsigned high, low;
    asm("mov.u32 %0, %%envreg1; mov.u32 %1, %%envreg2;" : "=r"(high), "=r"(low));
    unsigned* arrived = (unsigned*)((size_t)high << 32 | low) + 1;
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        const unsigned before = atomicAdd(arrived, blockIdx.x == 0 ? 0x80000001 - gridDim.x : 1);
        while (((before ^ *(volatile unsigned*)arrived) & 0x80000000) == 0) {}
        __threadfence();
    }
    __syncthreads();
}

KERNEL reverse_grid(unsigned* words) {
    const unsigned other = words[gridDim.x * blockDim.x - 1 - INDEX];
    sync_grid();
    words[INDEX] = other;
}

// The first warp feeds the second through named barriers.
KERNEL pipeline(unsigned* words) {
    __shared__ unsigned slot[32];
    const unsigned lane = threadIdx.x % 32;
    for (unsigned round = 0; round < 3; ++round) {
        if (threadIdx.x < 32) {
            slot[lane] = round + lane;
            asm volatile("bar.arrive 1, 64; bar.sync 2, 64;" ::: "memory");
        } else {
            asm volatile("bar.sync 1, 64;" ::: "memory");
            words[lane] += slot[31 - lane];
            asm volatile("bar.arrive 2, 64;" ::: "memory");
        }
    }
}

// What looks like a mistake, and is none.
KERNEL idioms(unsigned* words) {
    __shared__ unsigned tile[64], flag;
    __shared__ unsigned char bytes[64];
    if (threadIdx.x >= 48) return;
    flag = blockDim.x;
    tile[threadIdx.x] = bytes[threadIdx.x] = threadIdx.x;
    const unsigned half = threadIdx.x & 16 ? 0xffff0000 : 0xffff;
    __syncwarp(half);
    const unsigned neighbour = tile[threadIdx.x ^ 1];
    __syncthreads();
    const unsigned term = neighbour + flag + bytes[47 - threadIdx.x];
    for (unsigned seen = *words, assumed = ~seen; seen != assumed;) {
        assumed = seen;
        seen = atomicCAS(words, assumed, assumed + term);
    }
}

KERNEL print(unsigned* words) {
    printf("[%d|%5u|%-4x|%#06X|%lld|%c|%.2s|%+.3f|%e|%g|%g|%%]\n", -7, words[0], 255, 255, -(1ll << 40),
           'z', "text", 2.5, 1234.5, 0.0001, 1e10);
}
