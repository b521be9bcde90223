// Turns a file's numbers into float32, and finds the first that is not finite.

__device__ float load(const void* from, size_t i, unsigned kind, unsigned size) {
    if (kind == 'f') {
        if (size == 4) return ((const float*)from)[i];
        if (size == 8) return ((const double*)from)[i];
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(((const unsigned short*)from)[i]));
        return value;
    }
    const unsigned long long bits = size == 1   ? ((const unsigned char*)from)[i]
                                    : size == 2 ? ((const unsigned short*)from)[i]
                                    : size == 4 ? ((const unsigned*)from)[i]
                                                : ((const unsigned long long*)from)[i];
    const unsigned spare = 64 - 8 * size;
    return kind == 'i' ? (float)((long long)(bits << spare) >> spare) : (float)bits;
}

// `kind` is NumPy's letter: 'f', 'i' or 'u'. `first` is the place of `from` in the whole matrix.
extern "C" __global__ void to_floats(const void* from, unsigned kind, unsigned size, size_t len,
                                     size_t first, float* to, unsigned long long* first_bad) {
    const size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
    if (i >= len) return;
    to[i] = load(from, i, kind, size);
    if (!isfinite(to[i])) atomicMin(first_bad, first + i);
}
