// nvrtc: --gpu-architecture=compute_70 -lineinfo
// The guide's kernel with a race.
#line 1 "/reverse.cu"
extern "C" __global__ void reverse(unsigned* values) {
    __shared__ unsigned tile[64];
    tile[threadIdx.x] = values[threadIdx.x];
    // __syncthreads() is missing here.
    values[threadIdx.x] = tile[63 - threadIdx.x];
}
