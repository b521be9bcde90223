// The header as C++, with the static library.
#include <custrata.h>

#include <cstdio>
#include <memory>
#include <numeric>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

// As in cuda.h, which must be able to stand beside ours.
typedef struct CUstream_st *CUstream;

static void check(custrata_status status) {
    if (status != CUSTRATA_OK) {
        throw std::runtime_error(std::string(custrata_status_name(status)) + ": " + custrata_last_error());
    }
}

struct Destroy {
    void operator()(custrata_runtime *runtime) const { custrata_runtime_destroy(runtime); }
};

// Destroyed while the process exits, which must be harmless.
static std::unique_ptr<custrata_runtime, Destroy> runtime;

static void round_trip(int first) {
    std::vector<int> sent(10000), received(sent.size());
    std::iota(sent.begin(), sent.end(), first);
    const size_t bytes = sent.size() * sizeof(int);
    custrata_stream *stream;
    custrata_object *object;
    CUstream raw;
    void *stored, *copy;
    check(custrata_stream_next(runtime.get(), &stream));
    check(custrata_stream_raw(stream, &raw));
    check(custrata_object_create(runtime.get(), sent.data(), bytes, &object));
    check(custrata_object_acquire(object, stream, CUSTRATA_READ, &stored));
    check(custrata_alloc(stream, CUSTRATA_TIER_DEVICE, bytes, &copy));
    check(custrata_copy(stream, copy, stored, bytes));
    check(custrata_object_release(object, stream));
    check(custrata_object_destroy(object));
    check(custrata_copy_to_host(stream, received.data(), copy, bytes));
    check(custrata_free(stream, copy));
    if (received != sent) throw std::runtime_error("the values changed");
}

int main() try {
    custrata_runtime *created;
    check(custrata_runtime_create(nullptr, 2, 0, 0, 0, 0, 0, 0, &created));
    runtime.reset(created);
    std::vector<std::thread> threads;
    for (int i = 0; i < 4; i++) threads.emplace_back(round_trip, i);
    for (auto &thread : threads) thread.join();
    std::puts("passed");
} catch (const std::exception &error) {
    std::puts(error.what());
}
