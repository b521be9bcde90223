// Offers some rows to each query's list of its `k` nearest. Each thread takes a row.
//
// A neighbour is one integer: the bits of its squared distance, which sort as the distance does,
// above its row number. Each list is sorted, and starts with all bits set.

extern "C" __global__ void nearest(const float* __restrict__ data, size_t rows, size_t first_row,
                                   size_t columns, const float* __restrict__ queries, size_t count,
                                   size_t k, unsigned long long* lists) {
    const size_t r = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
    if (r >= rows) return;
    for (size_t query = 0; query < count; ++query) {
        float distance = 0;
        for (size_t c = 0; c < columns; ++c) {
            const float gap = data[r * columns + c] - queries[query * columns + c];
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
