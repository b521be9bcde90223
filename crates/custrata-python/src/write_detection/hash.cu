// A 128-bit hash of device memory, which tells whether another library has changed it.
//
// Each word of 16 bytes is enciphered by Philox4x32-7 under its index, and the results are summed.
// The cipher is a bijection, so a change within one word always changes the hash, and it is
// non-linear and keyed by position, so changes to several words do not cancel. The sum lets
// threads work in any order.

typedef unsigned long long u64;

constexpr int THREADS = 256;
constexpr int WORDS_IN_FLIGHT = 4;

struct Sum {
    u64 low, high;
};

// One for each stream that hashes. Every launch leaves its own at zero.
__device__ struct {
    u64 low, high;
    unsigned blocks_done;
} totals[3];

__device__ void add_word(Sum& sum, uint4 word, u64 index) {
    constexpr unsigned FIRST = 0xD2511F53u, SECOND = 0xCD9E8D57u;
    unsigned key0 = index, key1 = index >> 32;
#pragma unroll
    for (int round = 0; round < 7; ++round) {
        word = make_uint4(__umulhi(SECOND, word.z) ^ word.y ^ key0, SECOND * word.z,
                          __umulhi(FIRST, word.x) ^ word.w ^ key1, FIRST * word.x);
        key0 += 0x9E3779B9u;
        key1 += 0xBB67AE85u;
    }
    sum.low += u64(word.y) << 32 | word.x;
    sum.high += u64(word.w) << 32 | word.z;
}

// Reads a word at any address, with zeros in place of the bytes from `len` on.
__device__ uint4 load_bytes(const unsigned char* from, u64 len) {
    unsigned parts[4] = {};
#pragma unroll
    for (int byte = 0; byte < 16; ++byte) {
        if (byte < len) parts[byte / 4] |= unsigned(from[byte]) << byte % 4 * 8;
    }
    return make_uint4(parts[0], parts[1], parts[2], parts[3]);
}

__device__ Sum sum_of_warp(Sum sum) {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) {
        sum.low += __shfl_down_sync(~0u, sum.low, distance);
        sum.high += __shfl_down_sync(~0u, sum.high, distance);
    }
    return sum;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    custrata_hash(const unsigned char* bytes, u64 len, u64* hash, u64 stream) {
    const u64 step = u64(gridDim.x) * THREADS, aligned_words = u64(bytes) % 16 ? 0 : len / 16;
    const uint4* words = (const uint4*)bytes;
    u64 index = u64(blockIdx.x) * THREADS + threadIdx.x;
    Sum sum = {};
#pragma unroll 1
    for (; index + (WORDS_IN_FLIGHT - 1) * step < aligned_words; index += WORDS_IN_FLIGHT * step) {
        uint4 loaded[WORDS_IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < WORDS_IN_FLIGHT; ++i) loaded[i] = words[index + i * step];
#pragma unroll
        for (int i = 0; i < WORDS_IN_FLIGHT; ++i) add_word(sum, loaded[i], index + i * step);
    }
#pragma unroll 1
    for (; 16 * index < len; index += step) {
        const u64 at = 16 * index;
        const uint4 word = index < aligned_words ? words[index] : load_bytes(bytes + at, len - at);
        add_word(sum, word, index);
    }

    __shared__ Sum of_warps[THREADS / 32];
    sum = sum_of_warp(sum);
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = sum;
    __syncthreads();
    if (threadIdx.x >= 32) return;
    sum = sum_of_warp(threadIdx.x < THREADS / 32 ? of_warps[threadIdx.x] : Sum{});
    if (threadIdx.x > 0) return;

    // `hash` is host memory, where atomics may not work, so the last block writes the total there.
    auto& total = totals[stream];
    atomicAdd(&total.low, sum.low);
    atomicAdd(&total.high, sum.high);
    __threadfence();
    if (atomicInc(&total.blocks_done, gridDim.x - 1) == gridDim.x - 1) {
        __threadfence();
        hash[0] = atomicExch(&total.low, 0);
        hash[1] = atomicExch(&total.high, 0);
    }
}
