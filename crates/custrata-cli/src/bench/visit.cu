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

// What a word, or a byte after the last one, adds to the checksum. Any change of it alters that.
__device__ unsigned long long weigh(unsigned value, unsigned salt, size_t place) {
    return (value + 1ull) * (pattern(salt, place) | 1);
}

__device__ void add_up(unsigned char* bytes, size_t len, unsigned salt, unsigned writes,
                       unsigned increase, unsigned long long* checksum) {
    const size_t first = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
    unsigned* words = reinterpret_cast<unsigned*>(bytes);
    unsigned long long sum = 0;
#pragma unroll 1
    for (size_t i = first; i < len / 4; i += gridDim.x * (size_t)blockDim.x) {
        const unsigned found = words[i];
        sum += weigh(add_bytes(found, (-writes & 0xff) * 0x01010101), salt, i);
        if (increase) words[i] = add_bytes(found, 0x01010101);
    }
    if (first < len % 4) {
        unsigned char& last = bytes[len / 4 * 4 + first];
        sum += weigh((unsigned char)(last - writes), salt, len / 4 + first);
        if (increase) ++last;
    }
    for (int step = 16; step; step /= 2) sum += __shfl_down_sync(0xffffffff, sum, step);
    if (threadIdx.x % 32 == 0) atomicAdd(checksum, sum);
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

__device__ void visit_part(unsigned char* part, Expected it, unsigned increase, Totals* totals) {
    if (it.has_pattern) check(part, it.len, it.salt, it.writes, increase, &totals->mismatches);
    else add_up(part, it.len, it.salt, it.writes, increase, &totals->checksum);
}

extern "C" __global__ void visit(unsigned char* part, Expected expected, unsigned increase,
                                 Totals* totals) {
    visit_part(part, expected, increase, totals);
}

// A row of blocks takes each part.
extern "C" __global__ void visit_set(unsigned char* const* parts, const Expected* expected,
                                     size_t count, unsigned increase, Totals* totals) {
    for (size_t i = blockIdx.y; i < count; i += gridDim.y)
        visit_part(parts[i], expected[i], increase, totals);
}
