// Notes which SM runs each block. A block lingers, so that blocks spread over all that they may.
extern "C" __global__ void sm_ids(unsigned* ids) {
    unsigned id;
    asm volatile("mov.u32 %0, %smid;" : "=r"(id));
    for (long long start = clock64(); clock64() - start < 20000;) {}
    ids[blockIdx.x] = id;
}
