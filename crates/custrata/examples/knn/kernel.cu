// Offers some rows to each query's list of its `k` nearest. Each thread takes a row.
//
// A neighbour is one integer: the bits of its squared distance, which sort as the distance does,
// above its row number. Each list is sorted, and starts with all bits set.

// The type of the matrix's elements: NumPy's letter ('f', 'i' or 'u'), and their size in bytes.
struct Format {
    unsigned kind, size;
};

__device__ float load(const void* from, size_t i, Format format) {
    if (format.kind == 'f' && format.size == 4) return ((const float*)from)[i];
    const unsigned long long bits = format.size == 1   ? ((const unsigned char*)from)[i]
                                    : format.size == 2 ? ((const unsigned short*)from)[i]
                                    : format.size == 4 ? ((const unsigned*)from)[i]
                                                       : ((const unsigned long long*)from)[i];
    const unsigned unused_bits = 64 - 8 * format.size;
    if (format.kind == 'u') return bits;
    if (format.kind == 'i') return (long long)(bits << unused_bits) >> unused_bits;
    if (format.size == 8) return __longlong_as_double(bits);
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)bits));
    return value;
}

// `first_bad` gets the lowest index in the whole matrix of an element that is not finite.
extern "C" __global__ void nearest(const void* __restrict__ data, Format format, size_t rows,
                                   size_t first_row, size_t columns,
                                   const void* __restrict__ queries, size_t count, size_t k,
                                   unsigned long long* lists, unsigned long long* first_bad) {
    const size_t r = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
    if (r >= rows) return;
    for (size_t query = 0; query < count; ++query) {
        float distance = 0;
#pragma unroll 1
        for (size_t c = 0; c < columns; ++c) {
            const float value = load(data, r * columns + c, format);
            if (!isfinite(value)) atomicMin(first_bad, (first_row + r) * columns + c);
            const float gap = value - load(queries, query * columns + c, format);
            distance = fmaf(gap, gap, distance);
        }
        unsigned long long* list = lists + query * k;
        unsigned long long offered = (unsigned long long)__float_as_uint(distance) << 32 | (first_row + r);
        if (offered > *(volatile unsigned long long*)&list[k - 1]) continue;
        // Each place keeps the smaller and passes the larger on, so no lock is needed.
#pragma unroll 1
        for (size_t place = 0; place < k; ++place) offered = max(offered, atomicMin(&list[place], offered));
    }
}
