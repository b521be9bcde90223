// Arithmetic alone, so that its speed follows the number of SMs.
extern "C" __global__ void churn(float* out, unsigned rounds) {
    float x = threadIdx.x, y = blockIdx.x;
    for (unsigned i = 0; i < rounds; i++) x = x * 0.999f + y, y = y * 0.999f + 1.0f;
    if (x < 0) *out = x;
}
