#include "../../../include/custrata.cuh"

static __device__ void spin(unsigned cycles) {
    for (const long long start = clock64(); clock64() - start < cycles;) {}
}

// Each block stamps its region, lingers, and reports how many words still have its stamp.
extern "C" __global__ void stamp_regions(custrata::TeamScratch scratch, unsigned words, unsigned* kept) {
    const custrata::TeamRegion region(scratch);
    volatile unsigned* mine = region.as<unsigned>();
    for (unsigned i = threadIdx.x; i < words; i += blockDim.x) mine[i] = blockIdx.x;
    spin(5000);
    for (unsigned i = threadIdx.x; i < words; i += blockDim.x) {
        if (mine[i] == blockIdx.x) atomicAdd(kept + blockIdx.x, 1);
    }
}

// Copies a state whose length only the launch knows.
CUSTRATA_KERNEL(echo, unsigned, (unsigned* out, size_t len), (out, len)) {
    const size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
    if (i < len) out[i] = (&state)[i];
}

struct Table {
    unsigned* out;
    unsigned words[254];
};

// Takes nothing but its state.
CUSTRATA_KERNEL(echo_table, Table, (), ()) {
    state.out[threadIdx.x] = state.words[threadIdx.x];
}
