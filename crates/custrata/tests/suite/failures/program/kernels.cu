#include "../../../../include/custrata.cuh"

__device__ unsigned counter = 7;

extern "C" __global__ void count() { counter += 1; }

extern "C" __global__ void double_texel(cudaTextureObject_t from, cudaSurfaceObject_t to) {
    surf2Dwrite(2 * tex2D<unsigned>(from, 0.5f, 0.5f), to, 0, 0);
}

CUSTRATA_KERNEL(first_word, unsigned, (unsigned* out), (out)) { *out = state; }
