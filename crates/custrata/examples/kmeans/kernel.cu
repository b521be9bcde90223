// One pass of Lloyd's algorithm over some rows. Each warp takes a row at a time.
//
// `totals` holds, for each of the `k` centres, the sum of its rows and then their count; its last
// element is the inertia.

constexpr int WARP = 32;
constexpr size_t LOCAL_TOTALS = 2048;

extern "C" __global__ void assign(const float* __restrict__ data, size_t rows, size_t columns,
                                  const double* __restrict__ centres, size_t k, double* totals) {
    // Where the totals are few, every block would fight over them, so it keeps its own.
    __shared__ double local[LOCAL_TOTALS];
    const size_t len = k * (columns + 1) + 1;
    const bool is_local = len <= LOCAL_TOTALS;
    double* sums = is_local ? local : totals;
    for (size_t i = threadIdx.x; is_local && i < len; i += blockDim.x) local[i] = 0;
    __syncthreads();

    const unsigned lane = threadIdx.x % WARP;
    const size_t warps = gridDim.x * (size_t)blockDim.x / WARP;
    double inertia = 0;
    for (size_t r = (blockIdx.x * (size_t)blockDim.x + threadIdx.x) / WARP; r < rows; r += warps) {
        const float* row = data + r * columns;
        size_t nearest = 0;
        double least = 0;
        for (size_t centre = 0; centre < k; ++centre) {
            double distance = 0;
#pragma unroll 1
            for (size_t c = lane; c < columns; c += WARP) {
                const double gap = row[c] - centres[centre * columns + c];
                distance += gap * gap;
            }
            for (int step = WARP / 2; step > 0; step /= 2) distance += __shfl_xor_sync(~0u, distance, step);
            if (centre == 0 || distance < least) least = distance, nearest = centre;
        }
        for (size_t c = lane; c <= columns; c += WARP)
            atomicAdd(&sums[nearest * (columns + 1) + c], c < columns ? row[c] : 1.0);
        inertia += least;
    }
    if (lane == 0) atomicAdd(&sums[len - 1], inertia);

    __syncthreads();
    for (size_t i = threadIdx.x; is_local && i < len; i += blockDim.x) atomicAdd(&totals[i], local[i]);
}
