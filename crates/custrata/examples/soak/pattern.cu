// Writes and checks the pattern that a salt stands for.

#define EACH(i, len)                                                         \
    for (size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x; i < (len); \
         i += gridDim.x * (size_t)blockDim.x)

__device__ unsigned word(unsigned salt, size_t place) {
    const unsigned bits = (salt + (unsigned)place) * 0x9e3779b1;
    return bits ^ (bits >> 15);
}

extern "C" __global__ void write_pattern(unsigned* words, size_t len, unsigned salt) {
    EACH(i, len) words[i] = word(salt, i);
}

extern "C" __global__ void check_pattern(const unsigned* words, size_t len, unsigned salt,
                                         unsigned long long* wrong) {
    EACH(i, len) if (words[i] != word(salt, i)) atomicAdd(wrong, 1);
}
