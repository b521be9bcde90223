__constant__ unsigned factors[4];
__device__ unsigned counter = 7;
__device__ float halves[3] = {0.5f, -1.5f};

extern "C" __global__ void scale(unsigned* values, size_t len) {
    size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
    if (i < len) values[i] *= factors[i % 4];
}

extern "C" __global__ void count() { counter += 1; }

extern "C" __global__ void __launch_bounds__(96) narrow(unsigned* out) { *out = blockDim.x; }

// Its shared memory lets few blocks share a multiprocessor, so large ones fill it best.
extern "C" __global__ void tiled(unsigned* out) {
    __shared__ volatile unsigned tile[10240];
    tile[threadIdx.x] = blockDim.x;
    __syncthreads();
    *out = tile[0];
}

// Counts its blocks, and spoils the count unless they all run at once.
extern "C" __global__ void meet(unsigned* arrived) {
    if (threadIdx.x == 0) {
        atomicAdd(arrived, 1);
        long long deadline = clock64() + 4000000000;
        while (atomicAdd(arrived, 0) < gridDim.x) {
            if (clock64() > deadline) atomicOr(arrived, 1u << 31);
        }
    }
}
