// Checks a part's bytes against its pattern, and may add 1 to each.

// Adds byte by byte, with no carry between them.
__device__ unsigned add_bytes(unsigned a, unsigned b) {
    return ((a & 0x7f7f7f7f) + (b & 0x7f7f7f7f)) ^ ((a ^ b) & 0x80808080);
}

__device__ unsigned pattern(unsigned salt, size_t word) {
    const unsigned bits = (salt + (unsigned)word) * 0x9e3779b1;
    return bits ^ (bits >> 15);
}

__device__ void check(unsigned char* bytes, size_t len, unsigned salt, unsigned writes,
                      unsigned increase, unsigned long long* mismatches) {
    const size_t first = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
    unsigned* words = reinterpret_cast<unsigned*>(bytes);
    unsigned long long wrong = 0;
#pragma unroll 1
    for (size_t i = first; i < len / 4; i += gridDim.x * (size_t)blockDim.x) {
        const unsigned found = words[i];
        const unsigned differs = found ^ add_bytes(pattern(salt, i), writes * 0x01010101);
        for (int shift = 0; differs && shift < 32; shift += 8) wrong += (differs >> shift & 0xff) != 0;
        if (increase) words[i] = add_bytes(found, 0x01010101);
    }
    if (first < len % 4) {
        unsigned char& last = bytes[len / 4 * 4 + first];
        wrong += last != (unsigned char)((pattern(salt, len / 4) >> 8 * first) + writes);
        if (increase) ++last;
    }
    if (wrong) atomicAdd(mismatches, wrong);
}

struct Expected {
    size_t len;
    unsigned salt, writes;
};

extern "C" __global__ void visit(unsigned char* part, Expected expected, unsigned increase,
                                 unsigned long long* mismatches) {
    check(part, expected.len, expected.salt, expected.writes, increase, mismatches);
}

// A row of blocks takes each part.
extern "C" __global__ void visit_set(unsigned char* const* parts, const Expected* expected,
                                     size_t count, unsigned increase,
                                     unsigned long long* mismatches) {
    for (size_t i = blockIdx.y; i < count; i += gridDim.y)
        check(parts[i], expected[i].len, expected[i].salt, expected[i].writes, increase, mismatches);
}
