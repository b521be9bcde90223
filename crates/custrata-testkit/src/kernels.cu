// Kernels for tests.

#define EACH(i, len)                                                         \
    for (size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x; i < (len); \
         i += gridDim.x * (size_t)blockDim.x)

extern "C" __global__ void empty(const void*, const void*, void*) {}

extern "C" __global__ void add(const unsigned* a, const unsigned* b, unsigned* sum, size_t len) {
    EACH(i, len) sum[i] = a[i] + b[i];
}

extern "C" __global__ void increase(unsigned* values, size_t len, unsigned by) {
    EACH(i, len) values[i] += by;
}

// Copies from the buffer whose address is stored at `pointer`.
extern "C" __global__ void gather(const unsigned* const* pointer, unsigned* to, size_t len) {
    EACH(i, len) to[i] = (*pointer)[i];
}

// Adds each of `count` pages of `len` values to the page at the same place in `sums`.
extern "C" __global__ void add_pages(const unsigned* const* pages, unsigned* const* sums,
                                     size_t count, size_t len) {
    EACH(i, count * len) sums[i / len][i % len] += pages[i / len][i % len];
}

// Writes the grid's and the block's extents.
extern "C" __global__ void shape(unsigned* out) {
    unsigned extents[] = {gridDim.x, gridDim.y, gridDim.z, blockDim.x, blockDim.y, blockDim.z};
    for (int i = 0; i < 6; ++i) out[i] = extents[i];
}

// Passes `words` through the end of the dynamic shared memory, beside 16 static bytes.
extern "C" __global__ void through_shared(unsigned* out, unsigned words) {
    __shared__ volatile unsigned fixed[4];
    extern __shared__ volatile unsigned dynamic[];
    fixed[words % 4] = words;
    dynamic[words - 1] = fixed[words % 4];
    *out = dynamic[words - 1];
}

extern "C" __global__ void spin(unsigned long long nanoseconds) {
    unsigned long long start, now;
    asm volatile("mov.u64 %0, %globaltimer;" : "=l"(start));
    do asm volatile("mov.u64 %0, %globaltimer;" : "=l"(now));
    while (now - start < nanoseconds);
}

extern "C" __global__ void trap() { __trap(); }
