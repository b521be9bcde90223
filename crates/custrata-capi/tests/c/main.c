/* Usage: PROGRAM CACHE_DIR */
#include "check.h"

#include <dlfcn.h>

const char *cache_dir;

static int (*memset_async)(unsigned long long, unsigned char, size_t, struct CUstream_st *);
static int (*launch_function)(struct CUstream_st *, void (*)(void *), void *);
static int (*push_context)(void *), (*pop_context)(void **);
static int (*pointer_attribute)(void *, int, unsigned long long);
static int (*stream_context)(struct CUstream_st *, void **);

static void load_driver(void) {
    const char *named = getenv("CUSTRATA_DRIVER");
    void *driver = dlopen(named && *named ? named : "libcuda.so.1", RTLD_NOW);
    CHECK(driver != NULL);
    *(void **)&memset_async = dlsym(driver, "cuMemsetD8Async");
    *(void **)&launch_function = dlsym(driver, "cuLaunchHostFunc");
    *(void **)&push_context = dlsym(driver, "cuCtxPushCurrent_v2");
    *(void **)&pop_context = dlsym(driver, "cuCtxPopCurrent_v2");
    *(void **)&stream_context = dlsym(driver, "cuStreamGetCtx");
    *(void **)&pointer_attribute = dlsym(driver, "cuPointerGetAttribute");
    CHECK(pointer_attribute != NULL);
    CHECK(memset_async && launch_function && push_context && pop_context && stream_context);
}

static struct CUstream_st *enter(custrata_stream *stream) {
    struct CUstream_st *raw;
    void *context;
    OK(custrata_stream_raw(stream, &raw));
    CHECK(stream_context(raw, &context) == 0 && push_context(context) == 0);
    return raw;
}

void own_kernel(custrata_stream *stream, void *device, int value, size_t bytes) {
    void *context;
    CHECK(memset_async((uintptr_t)device, (unsigned char)value, bytes, enter(stream)) == 0);
    CHECK(pop_context(&context) == 0);
}

void own_function(custrata_stream *stream, void (*function)(void *), void *argument) {
    void *context;
    CHECK(launch_function(enter(stream), function, argument) == 0 && pop_context(&context) == 0);
}

int is_plain_allocation(const void *device) {
    enum { IS_LEGACY_CUDA_IPC_CAPABLE = 10 };
    int is_plain = 0;
    CHECK(pointer_attribute(&is_plain, IS_LEGACY_CUDA_IPC_CAPABLE, (uintptr_t)device) == 0);
    return is_plain;
}

void check(int holds, const char *code, const char *file, int line) {
    if (!holds) {
        fprintf(stderr, "%s:%d: %s\nlast error: %s\n", file, line, code, custrata_last_error());
        exit(1);
    }
}

void gives(custrata_status wanted, custrata_status got, const char *code, const char *file, int line) {
    if (got != wanted) {
        fprintf(stderr, "%s, not %s\n", custrata_status_name(got), custrata_status_name(wanted));
    }
    check(got == wanted, code, file, line);
}

Gpu start(void) {
    Gpu gpu;
    custrata_options options = {.size = sizeof options};
    options.cache_dir = cache_dir;
    options.streams = 2;
    options.device_pool_limit = options.pinned_pool_limit = options.host_pool_limit = POOL_LIMIT;
    options.device_budget = options.pinned_budget = options.host_budget = DEVICE_BUDGET;
    OK(custrata_runtime_create_with(&options, &gpu.runtime));
    OK(custrata_stream_next(gpu.runtime, &gpu.first));
    OK(custrata_stream_next(gpu.runtime, &gpu.second));
    return gpu;
}

void run(void (*test)(Gpu), const char *name) {
    Gpu gpu = start();
    test(gpu);
    OK(custrata_runtime_destroy(gpu.runtime));
    printf("ok %s\n", name);
    fflush(stdout);
}

custrata_stats stats_of(custrata_runtime *runtime, custrata_tier tier) {
    custrata_stats stats = {.size = sizeof stats};
    OK(custrata_get_stats(runtime, tier, &stats));
    return stats;
}

void *allocate(custrata_stream *stream, custrata_tier tier, size_t bytes) {
    void *pointer;
    OK(custrata_alloc(stream, tier, bytes, &pointer));
    CHECK(pointer != NULL && (uintptr_t)pointer % 256 == 0);
    return pointer;
}

custrata_object *zeros(Gpu gpu, size_t bytes) {
    custrata_object *object;
    OK(custrata_object_create(gpu.runtime, NULL, bytes, &object));
    return object;
}

int all_are(const void *host, int value, size_t bytes) {
    const unsigned char *first = host;
    return *first == value && memcmp(first, first + 1, bytes - 1) == 0;
}

int device_has(custrata_stream *stream, const void *device, int value, size_t bytes) {
    void *host = malloc(bytes);
    OK(custrata_copy_to_host(stream, host, device, bytes));
    int has = all_are(host, value, bytes);
    free(host);
    return has;
}

int main(int count, char **arguments) {
    CHECK(count == 2);
    cache_dir = arguments[1];
    load_driver();
    test_runtimes();
    test_memory();
    test_objects();
    printf("custrata %s passed\n", custrata_version());
    return 0;
}
