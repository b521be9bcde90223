// What the lanes of a warp do together. All 32 must make each call.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;

#define WARP 32u
#define ALL_LANES 0xffffffffu
#define INLINE __device__ __forceinline__

INLINE u32 lane() { return threadIdx.x % WARP; }

template <class T>
INLINE T from_last_lane(T value) {
    return __shfl_sync(ALL_LANES, value, WARP - 1);
}

// The sum over this lane and those before it.
INLINE u32 prefix_sum(u32 value) {
#pragma unroll
    for (u32 step = 1; step < WARP; step *= 2)
        // The shuffle's own predicate saves a comparison and a selection.
        asm volatile(
            "{ .reg .u32 other; .reg .pred exists;\n\t"
            "shfl.sync.up.b32 other|exists, %0, %1, 0, 0xffffffff;\n\t"
            "@exists add.u32 %0, %0, other; }"
            : "+r"(value)
            : "r"(step));
    return value;
}

INLINE u64 prefix_sum(u64 value) {
#pragma unroll
    for (u32 step = 1; step < WARP; step *= 2) {
        u64 other = __shfl_up_sync(ALL_LANES, value, step);
        if (lane() >= step) value += other;
    }
    return value;
}

template <class T>
INLINE T warp_max(T value) {
#pragma unroll
    for (u32 step = 1; step < WARP; step *= 2)
        value = max(value, __shfl_xor_sync(ALL_LANES, value, step));
    return value;
}

template <class T>
INLINE T warp_min(T value) {
    return ~warp_max(~value);
}

// Copies a multiple of 8 bytes.
INLINE void warp_copy(const u8* from, u8* to, u32 bytes) {
#pragma unroll 4
    for (u32 at = lane() * 8; at < bytes; at += WARP * 8)
        *(uint2*)(to + at) = *(const uint2*)(from + at);
}
