// Times one other allocator, natively, on the cases that the `pool` suite times ours on.
// Usage: allocators PEER TRACE...   Prints `peer<TAB>case<TAB>value` lines.

#include <algorithm>
#include <barrier>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <memory>
#include <random>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <cuda.h>
#include <cuda_runtime_api.h>

using Clock = std::chrono::steady_clock;
constexpr size_t MIB = 1 << 20;
// A pass is abandoned after this long. The fastest peer needs under two seconds for any of them.
constexpr auto LONGEST_PASS = std::chrono::seconds(5);
// The clock is read once in this many events.
constexpr size_t EVENTS_PER_CHECK = 1 << 16;

struct TooSlow {};

static void check(int status) {
    if (status != 0) throw std::runtime_error("CUDA status " + std::to_string(status));
}

// A `Peer` starts empty, and gives all its memory back when it is destroyed.
#if defined(PEER_PYTORCH)
#include <c10/cuda/CUDACachingAllocator.h>
namespace cache = c10::cuda::CUDACachingAllocator;

struct Peer {
    Peer() {
        cache::init(1);
        cache::resetPeakStats(0);
    }
    ~Peer() {
        cache::setMemoryFraction(1.0, 0);
        cache::emptyCache();
    }
    void* allocate(size_t bytes, cudaStream_t stream) { return cache::raw_alloc_with_stream(bytes, stream); }
    void free(void* block, size_t, cudaStream_t) { cache::raw_delete(block); }
    size_t peak_reserved() { return cache::getDeviceStats(0).reserved_bytes[0].peak; }
    bool limit(size_t bytes) {
        size_t free, total;
        check(cudaMemGetInfo(&free, &total));
        cache::setMemoryFraction(double(bytes) / double(total), 0);
        return true;
    }
};
#elif defined(PEER_RMM)
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>

struct Peer {
    rmm::mr::pool_memory_resource pool{rmm::mr::cuda_memory_resource{}, 0};
    void* allocate(size_t bytes, cudaStream_t stream) { return pool.allocate(cuda::stream_ref{stream}, bytes, 256); }
    void free(void* block, size_t bytes, cudaStream_t stream) { pool.deallocate(cuda::stream_ref{stream}, block, bytes, 256); }
    size_t peak_reserved() { return pool.pool_size(); }
    bool limit(size_t) { return false; }
};
#else
struct Peer {
    CUmemoryPool pool;
    Peer() {
        CUmemPoolProps properties{};
        properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
        check(cuMemPoolCreate(&pool, &properties));
        cuuint64_t keep_all = ~0ULL;
        check(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &keep_all));
    }
    ~Peer() {
        cuCtxSynchronize();
        cuMemPoolDestroy(pool);
    }
    void* allocate(size_t bytes, cudaStream_t stream) {
        CUdeviceptr block;
        check(cuMemAllocFromPoolAsync(&block, bytes, pool, stream));
        return reinterpret_cast<void*>(block);
    }
    void free(void* block, size_t, cudaStream_t stream) { check(cuMemFreeAsync(CUdeviceptr(block), stream)); }
    size_t peak_reserved() {
        cuuint64_t bytes;
        check(cuMemPoolGetAttribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, &bytes));
        return bytes;
    }
    bool limit(size_t) { return false; }
};
#endif

// SplitMix64, drawn as in the testkit's `traces.rs`, so that both sides make the same traces.
struct Random {
    uint64_t state = 1;
    double fraction() {
        uint64_t bits = state += 0x9E3779B97F4A7C15;
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
        return double(bits >> 11) / double(1ULL << 53);
    }
    size_t below(size_t end) { return fraction() * end; }
};

using Streams = std::vector<cudaStream_t>;

struct Trace {
    struct Event { bool allocates; size_t block; };
    std::vector<Event> events;  // Ends by freeing what the program never did.
    std::vector<size_t> sizes;
    std::vector<uint16_t> streams;

    Trace() = default;

    explicit Trace(const char* path) {
        std::ifstream file(path);
        for (std::string line; std::getline(file, line);) {
            if (line[0] == '+') allocate(0, std::stoull(line.substr(1)));
            if (line[0] == '-') events.push_back({false, std::stoull(line.substr(1))});
        }
        finish();
    }

    static Trace random(size_t streams) {
        Trace trace;
        Random random;
        std::vector<size_t> live;
        for (int i = 0; i < 20000; ++i) {
            if (live.size() == 1000) {
                std::swap(live[random.below(1000)], live.back());
                trace.events.push_back({false, live.back()});
                live.pop_back();
            }
            size_t bytes = std::exp2(8 + 12 * random.fraction());
            live.push_back(trace.allocate(random.below(streams), bytes));
        }
        trace.finish();
        return trace;
    }

    Trace interleaved(size_t streams) const {
        Trace trace;
        Random random;
        std::vector<size_t> turns(streams * events.size()), done(streams);
        for (size_t at = 0; at < turns.size(); ++at) turns[at] = at % streams;
        for (size_t last = turns.size() - 1; last > 0; --last) std::swap(turns[last], turns[random.below(last + 1)]);
        std::vector<std::vector<size_t>> blocks(streams);
        for (size_t stream : turns) {
            auto [allocates, block] = events[done[stream]++];
            if (allocates) blocks[stream].push_back(trace.allocate(stream, sizes[block] / streams));
            else trace.events.push_back({false, blocks[stream][block]});
        }
        return trace;
    }

    size_t allocate(size_t stream, size_t bytes) {
        events.push_back({true, sizes.size()});
        sizes.push_back(std::max<size_t>(bytes, 1));
        streams.push_back(stream);
        return sizes.size() - 1;
    }

    void finish() {
        std::vector<bool> live(sizes.size());
        for (auto [allocates, block] : events) live.at(block) = allocates;
        for (size_t block = 0; block < live.size(); ++block)
            if (live[block]) events.push_back({false, block});
    }

    size_t peak_live() const {
        size_t live = 0, peak = 0;
        for (auto [allocates, block] : events) peak = std::max(peak, live += allocates ? sizes[block] : -sizes[block]);
        return peak;
    }

    Trace jittered(std::mt19937_64& random) const {
        Trace changed = *this;
        std::uniform_real_distribution<double> factor(0.99, 1.01);
        for (size_t& size : changed.sizes) size = std::max<size_t>(size * factor(random), 1);
        return changed;
    }

    // Nanoseconds for the whole pass. Blocks reuse the slots of a table that stays in the cache.
    double replay(Peer& peer, const Streams& on) const {
        struct Step { size_t bytes; uint32_t slot; uint16_t stream; bool allocates; };
        std::vector<Step> steps;
        std::vector<uint32_t> slots(sizes.size()), vacant;
        std::vector<void*> blocks;
        for (auto [allocates, block] : events) {
            if (allocates && vacant.empty()) {
                vacant.push_back(blocks.size());
                blocks.push_back(nullptr);
            }
            if (allocates) {
                slots[block] = vacant.back();
                vacant.pop_back();
            } else {
                vacant.push_back(slots[block]);
            }
            steps.push_back({sizes[block], slots[block], streams[block], allocates});
        }
        auto free = [&](const Step& step) { peer.free(std::exchange(blocks[step.slot], nullptr), step.bytes, on[step.stream]); };
        auto step = steps.begin();
        auto start = Clock::now();
        try {
            for (; step != steps.end(); ++step) {
                if ((step - steps.begin()) % EVENTS_PER_CHECK == 0 && Clock::now() - start > LONGEST_PASS) throw TooSlow();
                if (step->allocates) blocks[step->slot] = peer.allocate(step->bytes, on[step->stream]);
                else free(*step);
            }
        } catch (...) {
            for (; step != steps.end(); ++step)
                if (!step->allocates && blocks[step->slot]) free(*step);
            throw;
        }
        return std::chrono::duration<double, std::nano>(Clock::now() - start).count();
    }
};

template <class Sample> double median(int count, Sample sample) {
    std::vector<double> samples;
    for (int i = 0; i < count; ++i) samples.push_back(sample(i));
    std::sort(samples.begin(), samples.end());
    return samples[count / 2];
}

// The median of up to `count` samples of nanoseconds: fewer once they have taken a second.
template <class Sample> double short_median(size_t count, Sample sample) {
    std::vector<double> samples;
    for (double total = 0; samples.size() < count && total < 1e9; total += samples.back()) samples.push_back(sample());
    std::sort(samples.begin(), samples.end());
    return samples[(samples.size() - 1) / 2];
}

static cudaStream_t new_stream() {
    cudaStream_t stream;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return stream;
}

// Nanoseconds for each pair.
static double pairs(Peer& peer, cudaStream_t stream, int count) {
    auto start = Clock::now();
    for (int i = 0; i < count; ++i) peer.free(peer.allocate(MIB, stream), MIB, stream);
    return std::chrono::duration<double, std::nano>(Clock::now() - start).count() / count;
}

static double pairs_a_second(int threads) {
    constexpr int EACH = 10000;
    Peer peer;
    std::barrier line(threads + 1);
    std::vector<std::jthread> workers;
    for (int i = 0; i < threads; ++i) workers.emplace_back([&] {
        check(cudaSetDevice(0));
        cudaStream_t stream = new_stream();
        pairs(peer, stream, 10);
        line.arrive_and_wait();
        pairs(peer, stream, EACH);
        line.arrive_and_wait();
    });
    line.arrive_and_wait();
    auto start = Clock::now();
    line.arrive_and_wait();
    return threads * EACH / std::chrono::duration<double>(Clock::now() - start).count();
}

int main(int count, char** arguments) {
    std::string name = arguments[1];
    auto print = [&](const std::string& what, double value) {
        std::printf("%s\t%s\t%.4f\n", name.c_str(), what.c_str(), value);
        std::fflush(stdout);
    };
    check(cudaSetDevice(0));
    Streams streams(64);
    std::generate(streams.begin(), streams.end(), new_stream);
    {
        Peer peer;
        print("pair_1mib", median(9, [&](int) { return pairs(peer, streams[0], 20000); }));
    }
    print("threads_8", pairs_a_second(8));

    // Only this peer is the baseline for cold passes and for passes under a limit.
    const bool is_expandable = name == "pytorch-expandable";
    auto cold_and_warm = [&](const std::string& stem, const Trace& trace) {
        std::unique_ptr<Peer> peer;
        try {
            print(stem + "/cold", short_median(is_expandable ? 3 : 1, [&] {
                peer.reset();
                peer = std::make_unique<Peer>();
                return trace.replay(*peer, streams);
            }) / 1e6);
            print(stem + "/warm", short_median(5, [&] { return trace.replay(*peer, streams); }) / trace.events.size());
            print(stem + "/reserved", double(peer->peak_reserved()) / trace.peak_live());
        } catch (TooSlow) {
            std::fprintf(stderr, "note: %s is too slow to finish %s\n", name.c_str(), stem.c_str());
        }
    };
    auto on_many_streams = [&](const std::string& kind, auto make) {
        for (size_t count : {4, 16, 64}) cold_and_warm(kind + "-" + std::to_string(count), make(count));
    };
    on_many_streams("random", Trace::random);

    for (int i = 2; i < count; ++i) {
        const Trace trace(arguments[i]);
        const std::string stem = std::filesystem::path(arguments[i]).stem();
        const double events = trace.events.size();
        cold_and_warm(stem, trace);
        if (stem == "resnet50-train") on_many_streams(stem, [&](size_t count) { return trace.interleaved(count); });
        if (!is_expandable) continue;

        std::mt19937_64 random(1);
        for (bool jitter : {false, true}) {
            std::vector<Trace> passes;
            size_t peak = 0;
            for (int pass = 0; pass < 6; ++pass) {
                passes.push_back(jitter ? trace.jittered(random) : trace);
                peak = std::max(peak, passes.back().peak_live());
            }
            const std::string what = stem + (jitter ? "/limited_jitter" : "/limited");
            // Where the peer does not fit, its limit is raised until it does.
            for (double ratio = 1.03; ratio < 2; ratio += 0.01) try {
                Peer peer;
                peer.limit(peak * ratio);
                passes[0].replay(peer, streams);
                print(what, median(5, [&](int pass) { return passes[pass + 1].replay(peer, streams); }) / events);
                print(what + "/limit", ratio);
                break;
            } catch (TooSlow) {
                break;
            } catch (const std::exception&) {
            }
        }
    }
}
