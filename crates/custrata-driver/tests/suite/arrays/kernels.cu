// Kernels that use textures, surfaces and pitched memory.

#define INDEX (blockIdx.x * (size_t)blockDim.x + threadIdx.x)

// How a texture or surface is addressed; `Form` in kernels.rs.
enum Form { LINE, PLANE, VOLUME, LINES, PLANES, LEVELS };

template <typename T>
__device__ void sample(cudaTextureObject_t t, Form form, const float4* at, T* out, size_t len) {
    if (INDEX >= len) return;
    float4 p = at[INDEX];
    switch (form) {
        case LINE: out[INDEX] = tex1D<T>(t, p.x); break;
        case PLANE: out[INDEX] = tex2D<T>(t, p.x, p.y); break;
        case VOLUME: out[INDEX] = tex3D<T>(t, p.x, p.y, p.z); break;
        case LINES: out[INDEX] = tex1DLayered<T>(t, p.x, (int)p.y); break;
        case PLANES: out[INDEX] = tex2DLayered<T>(t, p.x, p.y, (int)p.z); break;
        case LEVELS: out[INDEX] = tex2DLod<T>(t, p.x, p.y, p.z); break;
    }
}

extern "C" __global__ void sample_floats(
    cudaTextureObject_t texture, Form form, const float4* at, float4* out, size_t len) {
    sample(texture, form, at, out, len);
}

extern "C" __global__ void sample_integers(
    cudaTextureObject_t texture, Form form, const float4* at, int4* out, size_t len) {
    sample(texture, form, at, out, len);
}

// Stores `first` plus its index in every element.
extern "C" __global__ void number(
    cudaSurfaceObject_t surface, Form form, ulonglong3 extent, unsigned first) {
    int x = INDEX % extent.x * sizeof(unsigned);
    int y = INDEX / extent.x % extent.y, z = INDEX / extent.x / extent.y;
    if (z >= extent.z) return;
    unsigned value = first + INDEX;
    switch (form) {
        case LINE: surf1Dwrite(value, surface, x); break;
        case VOLUME: surf3Dwrite(value, surface, x, y, z); break;
        case LINES: surf1DLayeredwrite(value, surface, x, z); break;
        case PLANES: surf2DLayeredwrite(value, surface, x, y, z); break;
        default: surf2Dwrite(value, surface, x, y); break;
    }
}

extern "C" __global__ void load(cudaSurfaceObject_t surface, int x, int y, unsigned* out) {
    if (INDEX == 0) *out = surf2Dread<unsigned>(surface, x * sizeof(unsigned), y);
}

extern "C" __global__ void increase_rows(char* rows, size_t pitch, size_t width, size_t height) {
    if (INDEX < width * height) ((unsigned*)(rows + INDEX / width * pitch))[INDEX % width] += 1;
}
