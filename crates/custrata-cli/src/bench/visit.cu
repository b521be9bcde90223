// Checks a part's bytes against its pattern, or adds them to a checksum, and may add 1 to each.

// Adds byte by byte, with no carry between them.
__device__ unsigned add_bytes(unsigned a, unsigned b) {
    return ((a & 0x7f7f7f7f) + (b & 0x7f7f7f7f)) ^ ((a ^ b) & 0x80808080);
}

__device__ unsigned pattern(unsigned salt, size_t word) {
    const unsigned bits = (salt + (unsigned)word) * 0x9e3779b1;
    return bits ^ (bits >> 15);
}

struct Expected {
    size_t len;
    unsigned salt;
    unsigned short writes, has_pattern;
};

struct Totals {
    unsigned long long mismatches, checksum;
};

// What `value` adds to a total: its wrong bytes, or its term of the checksum, which any change of
// it alters. It is the word at `place`, or a byte after the last word, without the writes.
__device__ unsigned long long score(Expected it, unsigned value, unsigned wanted, size_t place) {
    if (!it.has_pattern) return (value + 1ull) * (pattern(it.salt, place) | 1);
    unsigned differs = value ^ wanted, wrong = 0;
    for (; differs; differs >>= 8) wrong += (differs & 0xff) != 0;
    return wrong;
}

__device__ void check(unsigned char* bytes, Expected it, unsigned increase, Totals* totals) {
    const size_t first = blockIdx.x * (size_t)blockDim.x + threadIdx.x, count = it.len / 4;
    const unsigned undo = (-it.writes & 0xff) * 0x01010101u;
    unsigned* words = reinterpret_cast<unsigned*>(bytes);
    unsigned long long sum = 0;
#pragma unroll 1
    for (size_t i = first; i < count; i += gridDim.x * (size_t)blockDim.x) {
        const unsigned found = words[i];
        sum += score(it, add_bytes(found, undo), pattern(it.salt, i), i);
        if (increase) words[i] = add_bytes(found, 0x01010101);
    }
    if (first < it.len % 4) {
        unsigned char& last = bytes[count * 4 + first];
        const unsigned wanted = pattern(it.salt, count) >> 8 * first & 0xff;
        sum += score(it, (last + undo) & 0xff, wanted, count + first);
        if (increase) ++last;
    }
    if (!__any_sync(0xffffffff, sum != 0)) return;
    for (int step = 16; step; step /= 2) sum += __shfl_down_sync(0xffffffff, sum, step);
    if (threadIdx.x % 32) return;
    atomicAdd(it.has_pattern ? &totals->mismatches : &totals->checksum, sum);
}

extern "C" __global__ void visit(unsigned char* part, Expected expected, unsigned increase,
                                 Totals* totals) {
    check(part, expected, increase, totals);
}

// A row of blocks takes each part.
extern "C" __global__ void visit_set(unsigned char* const* parts, const Expected* expected,
                                     size_t count, unsigned increase, Totals* totals) {
    for (size_t i = blockIdx.y; i < count; i += gridDim.y)
        check(parts[i], expected[i], increase, totals);
}
