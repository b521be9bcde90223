// nvrtc: --gpu-architecture=compute_90

__device__ __forceinline__ void report_cluster(unsigned* out) {
    asm("mov.u32 %0, %%cluster_nctaid.x;" : "=r"(out[0]));
    asm("mov.u32 %0, %%cluster_nctaid.y;" : "=r"(out[1]));
    asm("mov.u32 %0, %%cluster_nctaid.z;" : "=r"(out[2]));
    out[3] = gridDim.x;
}

extern "C" __global__ void any_cluster(unsigned* out) { report_cluster(out); }

extern "C" __global__ void __cluster_dims__(4, 1, 1) fixed_cluster(unsigned* out) {
    report_cluster(out);
}

// Lets its successor start at once, and writes late.
extern "C" __global__ void chained(unsigned* value, unsigned digit) {
    asm volatile("griddepcontrol.launch_dependents;");
    asm volatile("griddepcontrol.wait;" ::: "memory");
    unsigned before = *value;
    __nanosleep(500000);
    *value = before * 10 + digit;
}

struct alignas(64) TensorMap {
    unsigned long long opaque[16];
};

// Copies the tile of 2 rows of 4 words at (x, y) to the origin of another tensor.
extern "C" __global__ void move_tile(const __grid_constant__ TensorMap from,
                                     const __grid_constant__ TensorMap to, int x, int y) {
    __shared__ alignas(128) unsigned words[8];
    __shared__ unsigned long long arrival;
    unsigned tile = __cvta_generic_to_shared(words), barrier = __cvta_generic_to_shared(&arrival);
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier) : "memory");
    asm volatile("fence.proxy.async;" ::: "memory");
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], 32;" ::"r"(barrier) : "memory");
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3}], [%4];" ::"r"(tile), "l"(&from), "r"(x), "r"(y), "r"(barrier)
        : "memory");
    long long deadline = clock64() + 4000000000;
    for (unsigned done = 0; !done && clock64() < deadline;) {
        asm volatile(
            "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
            : "=r"(done) : "r"(barrier) : "memory");
    }
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %1}], [%2];"
                 ::"l"(&to), "r"(0), "r"(tile) : "memory");
    asm volatile("cp.async.bulk.commit_group;");
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}
