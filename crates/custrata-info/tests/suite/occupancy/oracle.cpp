// Prints what the toolkit's occupancy calculator answers for seeded cases. To remake oracle.tsv:
//
//   c++ -O2 -I "$CUDA_HOME/include" oracle.cpp -o /tmp/oracle && /tmp/oracle 40 > oracle.tsv
//
// It needs CUDA 13's cuda_occupancy.h, which the nvidia-cuda-runtime wheel also has. The argument
// is the number of cases for each architecture.
#include <cuda_occupancy.h>

#include <cstdio>
#include <cstdlib>
#include <random>

// What the calculator expects to be told by a device.
struct Sm {
    int major, minor, threads, shared_kib;
};

const Sm SMS[] = {
    {7, 0, 2048, 96},   {7, 2, 2048, 96},   {7, 5, 1024, 64},   {8, 0, 2048, 164},
    {8, 6, 1536, 100},  {8, 7, 1536, 164},  {8, 8, 1536, 100},  {8, 9, 1536, 100},
    {9, 0, 2048, 228},  {10, 0, 2048, 228}, {10, 1, 1536, 228}, {10, 3, 2048, 228},
    {11, 0, 1536, 228}, {12, 0, 1536, 100}, {12, 1, 1536, 100},
};

std::mt19937 generator;

int below(int end) { return generator() % end; }

// Up to `most`, and often much less, so that each resource limits in some cases.
int skewed(int most) { return below((most >> below(4)) + 1); }

void check(cudaOccError status) {
    if (status != CUDA_OCC_SUCCESS) {
        std::fprintf(stderr, "the calculator failed with %d\n", status);
        std::exit(1);
    }
}

cudaOccDeviceProp describe(Sm sm) {
    cudaOccDeviceProp device;
    device.computeMajor = sm.major;
    device.computeMinor = sm.minor;
    device.numSms = 1;
    device.warpSize = 32;
    device.maxThreadsPerBlock = 1024;
    device.maxThreadsPerMultiprocessor = sm.threads;
    device.regsPerBlock = device.regsPerMultiprocessor = 65536;
    device.sharedMemPerBlock = 48 << 10;
    device.sharedMemPerMultiprocessor = sm.shared_kib << 10;
    device.reservedSharedMemPerBlock = sm.major >= 8 ? 1024 : 0;
    device.sharedMemPerBlockOptin = (sm.shared_kib << 10) - device.reservedSharedMemPerBlock;
    return device;
}

// Mostly within a byte of a size at which one block fewer fits.
int shared_bytes(const cudaOccDeviceProp& device) {
    int whole = device.sharedMemPerMultiprocessor;
    switch (below(4)) {
        case 0: return 0;
        case 1: return skewed(whole + 2048);
        default:
            int edge = whole / (1 + skewed(33)) / 128 * 128 - device.reservedSharedMemPerBlock;
            return edge + below(3) - 1;
    }
}

void print_case(const cudaOccDeviceProp& device) {
    int threads = 1 + skewed(1056);
    int shared = shared_bytes(device);
    int per_thread = below(4) ? 0 : skewed(128);
    cudaOccFuncAttributes kernel;
    kernel.numRegs = skewed(264);
    kernel.maxThreadsPerBlock = below(4) ? 1024 : 1 + below(1024);
    kernel.numBlockBarriers = 1;
    kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN;
    kernel.maxDynamicSharedSizeBytes = device.sharedMemPerBlockOptin;
    auto dynamic = [&](int threads) { return size_t(shared + per_thread * threads); };

    cudaOccDeviceState state;
    cudaOccResult found;
    int grid, best;
    check(cudaOccMaxActiveBlocksPerMultiprocessor(&found, &device, &kernel, &state, threads,
                                                  dynamic(threads)));
    check(cudaOccMaxPotentialOccupancyBlockSizeVariableSMem(&grid, &best, &device, &kernel, &state,
                                                            dynamic));
    for (int cell : {device.computeMajor, device.computeMinor, kernel.numRegs, threads, shared,
                     per_thread, kernel.maxThreadsPerBlock, found.activeBlocksPerMultiprocessor,
                     found.blockLimitWarps, found.blockLimitBlocks, found.blockLimitRegs,
                     found.blockLimitSharedMem, int(found.limitingFactors)}) {
        cell == INT_MAX ? std::printf("-\t") : std::printf("%d\t", cell);
    }
    std::printf("%d\n", best);
}

int main(int count, char** arguments) {
    int cases = count == 2 ? std::atoi(arguments[1]) : 0;
    if (cases <= 0) {
        std::fprintf(stderr, "usage: oracle CASES\n");
        return 2;
    }
    std::puts("major\tminor\tregisters\tthreads\tshared\tper_thread\tmost_threads\tblocks\t"
              "by_warps\tby_blocks\tby_registers\tby_shared\tlimiters\tbest");
    for (Sm sm : SMS) {
        for (int i = 0; i < cases; i++) print_case(describe(sm));
    }
}
