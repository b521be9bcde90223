// Packs a strided array in C order. Each thread copies words of `width` bytes.

struct Axis {
    long long len, stride;
};

// The innermost axis comes first. Strides are in bytes.
struct Axes {
    Axis at[64];
};

extern "C" __global__ void custrata_gather(const char* from, char* to, long long words,
                                           long long width, long long count, const Axes axes) {
    const long long step = gridDim.x * (long long)blockDim.x;
    for (long long word = blockIdx.x * (long long)blockDim.x + threadIdx.x; word < words; word += step) {
        const char* source = from;
        long long rest = word;
#pragma unroll 1
        for (long long axis = 0; axis < count; ++axis) {
            source += rest % axes.at[axis].len * axes.at[axis].stride;
            rest /= axes.at[axis].len;
        }
        switch (width) {
            case 16: ((uint4*)to)[word] = *(const uint4*)source; break;
            case 8: ((uint2*)to)[word] = *(const uint2*)source; break;
            case 4: ((unsigned*)to)[word] = *(const unsigned*)source; break;
            case 2: ((unsigned short*)to)[word] = *(const unsigned short*)source; break;
            default: to[word] = *source;
        }
    }
}
