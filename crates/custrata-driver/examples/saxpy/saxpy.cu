extern "C" __global__ void saxpy(float a, const float* x, float* y, size_t len) {
    size_t i = blockIdx.x * size_t(blockDim.x) + threadIdx.x;
    if (i < len) y[i] = a * x[i] + y[i];
}
