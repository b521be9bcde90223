// Times nvCOMP's ANS, natively, on the weights that the `codec` suite times our float code on.
// Usage: nvcomp WEIGHTS   Prints `peer<TAB>case<TAB>value` lines, for the chunk size that decodes
// fastest. WEIGHTS holds `bf16` values and nothing else.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <fstream>
#include <iterator>
#include <stdexcept>
#include <string>
#include <vector>

#include <cuda.h>
#include <nvcomp/ans.h>

constexpr size_t TOTAL = 1 << 30;

static void check(int status) {
    if (status != 0) throw std::runtime_error("CUDA or nvCOMP status " + std::to_string(status));
}

template <class T>
struct Buffer {
    size_t count;
    CUdeviceptr address;

    explicit Buffer(size_t count) : count(count) { check(cuMemAlloc(&address, count * sizeof(T) + 1)); }
    explicit Buffer(const std::vector<T>& from) : Buffer(from.size()) {
        check(cuMemcpyHtoD(address, from.data(), count * sizeof(T)));
    }
    Buffer(const Buffer&) = delete;
    ~Buffer() { cuMemFree(address); }

    operator T*() const { return reinterpret_cast<T*>(address); }
    std::vector<T> download() const {
        std::vector<T> to(count);
        check(cuMemcpyDtoH(to.data(), address, count * sizeof(T)));
        return to;
    }
};

static std::vector<void*> pieces(const Buffer<char>& buffer, size_t step) {
    std::vector<void*> starts;
    for (size_t at = 0; at < buffer.count; at += step) starts.push_back(static_cast<char*>(buffer) + at);
    return starts;
}

// In GB/s of raw bytes: the median of eleven runs of ten calls each.
template <class Work>
static double rate(Work work) {
    std::vector<double> seconds;
    for (int run = 0; run < 11; ++run) {
        auto start = std::chrono::steady_clock::now();
        for (int call = 0; call < 10; ++call) check(work());
        check(cuCtxSynchronize());
        seconds.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
    std::sort(seconds.begin(), seconds.end());
    return 10 * TOTAL / seconds[5] / 1e9;
}

struct Figures {
    double ratio, encode, decode;
};

static Figures measure(const std::vector<char>& weights, const Buffer<char>& raw, size_t chunk) {
    auto packing = nvcompBatchedANSCompressDefaultOpts;
    auto unpacking = nvcompBatchedANSDecompressDefaultOpts;
    packing.data_type = unpacking.data_type = NVCOMP_TYPE_FLOAT16;
    size_t count = TOTAL / chunk, room, to_pack, to_unpack;
    check(nvcompBatchedANSCompressGetMaxOutputChunkSize(chunk, packing, &room));
    check(nvcompBatchedANSCompressGetTempSize(count, chunk, packing, &to_pack, TOTAL, nullptr));
    check(nvcompBatchedANSDecompressGetTempSize(count, chunk, unpacking, &to_unpack, TOTAL, nullptr));
    room = (room + 255) / 256 * 256;

    Buffer<char> packed(count * room), decoded(TOTAL), scratch(std::max(to_pack, to_unpack));
    Buffer<void*> raws(pieces(raw, chunk)), packeds(pieces(packed, room)), targets(pieces(decoded, chunk));
    Buffer<size_t> raw_sizes(std::vector<size_t>(count, chunk)), packed_sizes(count), decoded_sizes(count);
    Buffer<nvcompStatus_t> statuses(count);
    double encode = rate([&] {
        return nvcompBatchedANSCompressAsync(raws, raw_sizes, chunk, count, scratch, to_pack, packeds,
                                             packed_sizes, packing, statuses, nullptr);
    });
    double decode = rate([&] {
        return nvcompBatchedANSDecompressAsync(packeds, packed_sizes, raw_sizes, decoded_sizes, count,
                                               scratch, to_unpack, targets, unpacking, statuses, nullptr);
    });
    if (decoded.download() != weights) throw std::runtime_error("the weights did not come back");
    double bytes = 0;
    for (size_t size : packed_sizes.download()) bytes += size;
    return {TOTAL / bytes, encode, decode};
}

int main(int count, char** arguments) {
    std::ifstream file(count == 2 ? arguments[1] : "", std::ios::binary);
    std::vector<char> sample{std::istreambuf_iterator<char>(file), {}}, weights;
    if (sample.empty()) throw std::runtime_error("name a file of bf16 weights");
    while (weights.size() < TOTAL) weights.insert(weights.end(), sample.begin(), sample.end());
    weights.resize(TOTAL);

    CUcontext context;
    check(cuInit(0));
    check(cuDevicePrimaryCtxRetain(&context, 0));
    check(cuCtxSetCurrent(context));
    Buffer<char> raw(weights);
    Figures best{};
    for (size_t kib : {64, 256, 1024}) {
        Figures next = measure(weights, raw, kib << 10);
        fprintf(stderr, "nvcomp, chunks of %zu KiB: %.3f to 1, encodes at %.0f GB/s, decodes at %.0f\n", kib,
                next.ratio, next.encode, next.decode);
        if (next.decode > best.decode) best = next;
    }
    printf("nvcomp\tratio\t%f\nnvcomp\tencode-gb-s\t%f\nnvcomp\tdecode-gb-s\t%f\n", best.ratio, best.encode,
           best.decode);
}
