// The kernels that interpreter.py also has for Numba.

constexpr int BLOCK = 256;

extern "C" __global__ void saxpy(const float* x, float* y, int len) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < len) y[i] += 2 * x[i];
}

extern "C" __global__ void reduce(const float* x, float* y, int) {
    __shared__ float tile[BLOCK];
    const int t = threadIdx.x;
    tile[t] = x[blockIdx.x * blockDim.x + t];
    __syncthreads();
    for (int gap = BLOCK / 2; gap > 0; gap /= 2) {
        if (t < gap) tile[t] += tile[t + gap];
        __syncthreads();
    }
    if (t == 0) y[blockIdx.x] = tile[0];
}
