// Fill, add and sum. Each walks its buffer in 16-byte packs, from the first aligned address, and
// takes the few elements at either end one by one.

constexpr int THREADS = 512;

template <class T>
struct __align__(16) Pack {
    static constexpr int LEN = 16 / sizeof(T);
    T at[LEN];
};

// Splits a buffer into `head` elements before the first aligned address, `packs` whole packs, and a
// tail. `loose` counts the elements of the head and the tail together.
template <class T>
struct Layout {
    size_t head, packs, loose;

    __device__ Layout(const T* start, size_t len) {
        head = min(len, (size_t)(-(size_t)start % 16 / sizeof(T)));
        packs = (len - head) / Pack<T>::LEN;
        loose = len - packs * Pack<T>::LEN;
    }

    __device__ size_t pack_start(size_t n) const { return head + n * Pack<T>::LEN; }
    __device__ size_t loose_index(size_t n) const { return n < head ? n : n + packs * Pack<T>::LEN; }
};

static __device__ size_t first() { return (size_t)blockIdx.x * THREADS + threadIdx.x; }
static __device__ size_t stride() { return (size_t)gridDim.x * THREADS; }

template <class T>
static __device__ Pack<T> load_aligned(const T* from) {
    return *reinterpret_cast<const Pack<T>*>(from);
}

// An input may be aligned differently from the output. The cache then merges its narrow loads.
template <class T>
static __device__ Pack<T> load(const T* from) {
    Pack<T> pack;
    for (int i = 0; i < Pack<T>::LEN; i++) pack.at[i] = from[i];
    return pack;
}

// The compiler would split a plain assignment into narrower stores.
template <class T>
static __device__ void store(T* to, const Pack<T>& pack) {
    uint4 words;
    memcpy(&words, &pack, sizeof words);
    __stwb(reinterpret_cast<uint4*>(to), words);
}

template <class T>
static __device__ void fill(T* out, size_t len, T value) {
    const Layout<T> layout(out, len);
    Pack<T> pack;
    for (T& element : pack.at) element = value;
#pragma unroll 1
    for (size_t n = first(); n < layout.packs; n += stride()) store(out + layout.pack_start(n), pack);
    if (first() < layout.loose) out[layout.loose_index(first())] = value;
}

// `out` may be `a`.
template <class T>
static __device__ void add(const T* a, const T* b, T* out, size_t len) {
    const Layout<T> layout(out, len);
    const bool aligned = ((size_t)(a + layout.head) | (size_t)(b + layout.head)) % 16 == 0;
#pragma unroll 1
    for (size_t n = first(); n < layout.packs; n += stride()) {
        const size_t at = layout.pack_start(n);
        Pack<T> x, y;
        if (aligned) {
            x = load_aligned(a + at), y = load_aligned(b + at);
        } else {
            x = load(a + at), y = load(b + at);
        }
        for (int i = 0; i < Pack<T>::LEN; i++) x.at[i] += y.at[i];
        store(out + at, x);
    }
    if (first() < layout.loose) {
        const size_t at = layout.loose_index(first());
        out[at] = a[at] + b[at];
    }
}

// The block's total, in thread 0.
template <class Total>
static __device__ Total across_block(Total total) {
    __shared__ Total of_warps[THREADS / 32];
    for (int gap = 16; gap > 0; gap /= 2) total += __shfl_down_sync(~0u, total, gap);
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = total;
    __syncthreads();
    if (threadIdx.x == 0) {
        for (int warp = 1; warp < THREADS / 32; warp++) total += of_warps[warp];
    }
    return total;
}

// The last block to finish adds up all blocks' totals, in a fixed order. `finished` wraps to 0.
template <class T, class Total>
static __device__ void sum(const T* values, size_t len, volatile Total* totals, unsigned* finished, T* out) {
    const Layout<T> layout(values, len);
    Total total = first() < layout.loose ? (Total)values[layout.loose_index(first())] : 0;
#pragma unroll 2
    for (size_t n = first(); n < layout.packs; n += stride()) {
        const Pack<T> pack = load_aligned(values + layout.pack_start(n));
        for (T value : pack.at) total += (Total)value;
    }
    total = across_block(total);

    bool last = false;
    if (threadIdx.x == 0) {
        totals[blockIdx.x] = total;
        __threadfence();
        last = atomicInc(finished, gridDim.x - 1) == gridDim.x - 1;
        __threadfence();
    }
    if (!__syncthreads_or(last)) return;
    total = 0;
#pragma unroll 1
    for (unsigned block = threadIdx.x; block < gridDim.x; block += THREADS) total += totals[block];
    total = across_block(total);
    if (threadIdx.x == 0) *out = (T)total;
}

#define KERNEL extern "C" __global__ __launch_bounds__(THREADS) void
#define KERNELS(name, T, Total)                                                                    \
    KERNEL custrata_fill_##name(T* out, size_t len, T value) { fill(out, len, value); }            \
    KERNEL custrata_add_##name(const T* a, const T* b, T* out, size_t len) { add(a, b, out, len); } \
    KERNEL custrata_sum_##name(const T* values, size_t len, Total* totals, unsigned* finished,     \
                               T* out) {                                                           \
        sum(values, len, totals, finished, out);                                                   \
    }
