// Gives kernels their read-only state and their team scratch. It includes nothing, so it suits
// NVRTC and nvcc alike, from CUDA 11.7 and compute capability 6.0.
#ifndef CUSTRATA_CUH
#define CUSTRATA_CUH

// Holds the state of a launch by the constant route. The module's kernels use it one at a time.
// Define CUSTRATA_NO_STATE before including this header to leave its 32 KiB out.
#ifndef CUSTRATA_NO_STATE
__constant__ __align__(256) unsigned char custrata_state[32768];
#endif

namespace custrata {

// What `TeamScratch::argument` passes.
struct TeamScratch {
    unsigned char* memory;
    unsigned* locks;
    unsigned long long region_bytes;
    unsigned long long regions;
};

// A region of team scratch that this block alone has until the end of the scope. Like
// `__syncthreads()`, both ends must be reached by every thread of the block.
class TeamRegion {
public:
    __device__ explicit TeamRegion(const TeamScratch& scratch) : scratch_(scratch) {
        __shared__ unsigned taken;
        if (is_first_thread()) {
            const unsigned regions = (unsigned)scratch.regions;
            unsigned region = (blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z)) % regions;
            // Every block that holds a region is running, so this loop ends.
            while (atomicCAS(scratch.locks + region, 0u, 1u) != 0) {
                region = region + 1 < regions ? region + 1 : 0;
            }
            __threadfence();
            taken = region;
        }
        __syncthreads();
        index_ = taken;
        __syncthreads();
    }

    __device__ ~TeamRegion() {
        __syncthreads();
        if (is_first_thread()) {
            __threadfence();
            atomicExch(scratch_.locks + index_, 0u);
        }
    }

    TeamRegion(const TeamRegion&) = delete;
    TeamRegion& operator=(const TeamRegion&) = delete;

    // Aligned to 128 bytes. It holds whatever the last block left there.
    template <class T>
    __device__ T* as() const {
        return reinterpret_cast<T*>(scratch_.memory + index_ * scratch_.region_bytes);
    }

    __device__ unsigned index() const { return index_; }

private:
    __device__ static bool is_first_thread() { return (threadIdx.x | threadIdx.y | threadIdx.z) == 0; }

    TeamScratch scratch_;
    unsigned index_;
};

namespace detail {

// A state as an argument: 512 bytes, or a larger one's size in steps of 16, up to 3 KiB.
template <class State>
struct __align__(16) Argument {
    unsigned char bytes[sizeof(State) > 512 && sizeof(State) <= 3072 ? sizeof(State) : 512];
};

template <class State>
__device__ __forceinline__ const State& state_at(const void* bytes) {
    static_assert(alignof(State) <= 16, "a state may be aligned to at most 16 bytes");
    return *static_cast<const State*>(bytes);
}

}  // namespace detail
}  // namespace custrata

#define CUSTRATA_DETAIL_MORE(...) , ##__VA_ARGS__

// Older GPUs lack the annotation, so there the compiler may copy the argument for each thread.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
#define CUSTRATA_DETAIL_IN_PLACE
#else
#define CUSTRATA_DETAIL_IN_PLACE __grid_constant__
#endif

// Defines a kernel for `StateKernel`, whose body sees `const State& state`:
//
//     CUSTRATA_KERNEL(scale, Factors, (float* values, size_t len), (values, len)) { ... }
//
// It compiles the body once for each route that the state can take, so that each reads it with
// its own instructions.
#define CUSTRATA_KERNEL(name, State, parameters, arguments)                                        \
    static __device__ __forceinline__ void name(const State& CUSTRATA_DETAIL_MORE parameters);     \
    extern "C" __global__ void name##_argument(                                                    \
        const CUSTRATA_DETAIL_IN_PLACE custrata::detail::Argument<State> state                     \
            CUSTRATA_DETAIL_MORE parameters) {                                                     \
        name(custrata::detail::state_at<State>(state.bytes) CUSTRATA_DETAIL_MORE arguments);       \
    }                                                                                              \
    extern "C" __global__ void name##_constant parameters {                                        \
        name(custrata::detail::state_at<State>(custrata_state) CUSTRATA_DETAIL_MORE arguments);    \
    }                                                                                              \
    extern "C" __global__ void name##_global(                                                      \
        const void* __restrict__ state CUSTRATA_DETAIL_MORE parameters) {                          \
        name(custrata::detail::state_at<State>(state) CUSTRATA_DETAIL_MORE arguments);             \
    }                                                                                              \
    static __device__ __forceinline__ void name(const State& state CUSTRATA_DETAIL_MORE parameters)

#endif
