#include "check.h"

#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>
#include <time.h>

static void each_argument_of_create_sets_its_own_limit(Gpu gpu) {
    static const char *const names[] = {"device_soft_limit", "pinned_soft_limit", "host_soft_limit"};
    custrata_runtime *runtime;
    custrata_stream *streams[4];
    OK(custrata_runtime_create(NULL, 3, 8 * MIB, 16 * MIB, 24 * MIB, MIB, MIB, MIB, &runtime));
    for (int i = 0; i < 4; i++) OK(custrata_stream_next(runtime, &streams[i]));
    CHECK(streams[0] != streams[1] && streams[0] != streams[2] && streams[0] == streams[3]);
    for (int tier = 0; tier < 3; tier++) {
        CHECK(stats_of(runtime, tier).budget == 7 * MIB * (size_t)(tier + 1));
    }
    OK(custrata_runtime_destroy(runtime));

    for (int tier = 0; tier < 3; tier++) {
        size_t soft[3] = {0};
        soft[tier] = 2 * MIB;
        runtime = gpu.runtime;
        INVALID(custrata_runtime_create(NULL, 0, MIB, MIB, MIB, soft[0], soft[1], soft[2], &runtime));
        MENTIONS(names[tier]);
        CHECK(runtime == NULL);
    }
}

static void bad_settings_are_refused(Gpu gpu) {
    custrata_options options = {.size = sizeof options, .device = SIZE_MAX};
    custrata_runtime **out = &gpu.runtime;
    INVALID(custrata_runtime_create(NULL, 0, 0, 0, 0, 0, 0, 0, NULL));
    INVALID(custrata_runtime_create(NULL, SIZE_MAX, 0, 0, 0, 0, 0, 0, out));
    INVALID(custrata_runtime_create("", 0, 0, 0, 0, 0, 0, 0, out));
    INVALID(custrata_runtime_create("\xff", 0, 0, 0, 0, 0, 0, 0, out));
    MENTIONS("UTF-8");
    GIVES(CUSTRATA_ERROR_IO, custrata_runtime_create("/dev/null/cache", 0, 0, 0, 0, 0, 0, 0, out));
    GIVES(CUSTRATA_ERROR_NOT_FOUND, custrata_runtime_create_with(&options, out));
    INVALID(custrata_runtime_create_with(NULL, out));
}

static void the_largest_limits_work(Gpu gpu) {
    const size_t all = SIZE_MAX;
    OK(custrata_runtime_create(NULL, 0, all, all, all, all, all, all, &gpu.runtime));
    OK(custrata_stream_next(gpu.runtime, &gpu.first));
    for (int tier = 0; tier < 3; tier++) allocate(gpu.first, tier, 1);
    OK(custrata_runtime_destroy(gpu.runtime));
}

static void options_of_older_and_newer_headers_work(Gpu gpu) {
    struct { custrata_options known; size_t later; } newer = {{.size = sizeof newer}, 0};
    newer.known.device_budget = MIB;
    OK(custrata_runtime_create_with(&newer.known, &gpu.runtime));
    CHECK(stats_of(gpu.runtime, CUSTRATA_TIER_DEVICE).budget == MIB);
    OK(custrata_runtime_destroy(gpu.runtime));

    custrata_options text = {.size = sizeof text, .host_budget = 5};
    text.settings = "host_budget = 2MiB\r\n\ndevice_budget=100%\nvirtual_memory=off";
    OK(custrata_runtime_create_with(&text, &gpu.runtime));
    CHECK(stats_of(gpu.runtime, CUSTRATA_TIER_HOST).budget == 2 * MIB);
    CHECK(stats_of(gpu.runtime, CUSTRATA_TIER_DEVICE).budget > 100 * MIB);
    OK(custrata_runtime_destroy(gpu.runtime));
    const char *mistakes[] = {"device_budget", "device_bugdet=1", "streams=2,host_budget=1"};
    for (int i = 0; i < 3; i++) {
        text.settings = mistakes[i];
        INVALID(custrata_runtime_create_with(&text, &gpu.runtime));
    }

    newer.later = 1;
    GIVES(CUSTRATA_ERROR_UNSUPPORTED, custrata_runtime_create_with(&newer.known, &gpu.runtime));

    newer.known.size = offsetof(custrata_options, device_budget);
    OK(custrata_runtime_create_with(&newer.known, &gpu.runtime));
    CHECK(stats_of(gpu.runtime, CUSTRATA_TIER_DEVICE).budget > MIB);
    OK(custrata_runtime_destroy(gpu.runtime));

    const size_t sizes[] = {0, 4, 20, SIZE_MAX - 7};
    for (int i = 0; i < 4; i++) {
        newer.known.size = sizes[i];
        INVALID(custrata_runtime_create_with(&newer.known, &gpu.runtime));
    }
}

static void virtual_memory_can_be_turned_off(Gpu gpu) {
    custrata_options options = {.size = sizeof options, .no_virtual_memory = 1};
    CHECK(!is_plain_allocation(allocate(gpu.first, CUSTRATA_TIER_DEVICE, 1)));
    OK(custrata_runtime_create_with(&options, &gpu.runtime));
    OK(custrata_stream_next(gpu.runtime, &gpu.first));
    CHECK(is_plain_allocation(allocate(gpu.first, CUSTRATA_TIER_DEVICE, 1)));
    OK(custrata_runtime_destroy(gpu.runtime));
}

static void stats_of_older_and_newer_headers_work(Gpu gpu) {
    struct { custrata_stats known; uint64_t later; } newer = {{.size = sizeof newer}, 9};
    allocate(gpu.first, CUSTRATA_TIER_DEVICE, 1000);
    OK(custrata_get_stats(gpu.runtime, CUSTRATA_TIER_DEVICE, &newer.known));
    CHECK(newer.known.size == sizeof newer.known && newer.later == 0);
    CHECK(newer.known.budget == DEVICE_BUDGET);

    custrata_stats older = {.size = offsetof(custrata_stats, budget), .budget = 9};
    OK(custrata_get_stats(gpu.runtime, CUSTRATA_TIER_DEVICE, &older));
    CHECK(older.pool_requested_bytes == 1000 && older.budget == 9);

    INVALID(custrata_get_stats(gpu.runtime, 4, &older));
    INVALID(custrata_get_stats(gpu.runtime, CUSTRATA_TIER_DEVICE, NULL));
    older.size = 0;
    INVALID(custrata_get_stats(gpu.runtime, CUSTRATA_TIER_DEVICE, &older));
}

/* Every function that takes a handle refuses this one. */
static void refused_everywhere(Gpu gpu, void *bad) {
    custrata_stats stats = {.size = sizeof stats};
    struct CUstream_st *raw;
    custrata_object *object;
    custrata_stream *stream;
    void *pointer;
    size_t size;
    BAD_HANDLE(custrata_runtime_destroy(bad));
    BAD_HANDLE(custrata_stream_next(bad, &stream));
    BAD_HANDLE(custrata_stream_raw(bad, &raw));
    BAD_HANDLE(custrata_stream_wait(bad, gpu.first));
    BAD_HANDLE(custrata_stream_wait(gpu.first, bad));
    BAD_HANDLE(custrata_stream_synchronize(bad));
    BAD_HANDLE(custrata_alloc(bad, CUSTRATA_TIER_DEVICE, 1, &pointer));
    BAD_HANDLE(custrata_free(bad, &size));
    BAD_HANDLE(custrata_trim(bad, CUSTRATA_TIER_DEVICE));
    BAD_HANDLE(custrata_copy(bad, &size, &size, 1));
    BAD_HANDLE(custrata_copy_from_host(bad, &size, &size, 1));
    BAD_HANDLE(custrata_copy_to_host(bad, &size, &size, 1));
    BAD_HANDLE(custrata_object_create(bad, NULL, 1, &object));
    BAD_HANDLE(custrata_object_destroy(bad));
    BAD_HANDLE(custrata_object_size(bad, &size));
    BAD_HANDLE(custrata_object_acquire(bad, NULL, CUSTRATA_READ, &pointer));
    BAD_HANDLE(custrata_object_release(bad, NULL));
    BAD_HANDLE(custrata_object_prefetch(bad, gpu.first));
    BAD_HANDLE(custrata_object_prefetch(zeros(gpu, 1), bad));
    BAD_HANDLE(custrata_object_evict(bad, CUSTRATA_TIER_HOST));
    BAD_HANDLE(custrata_object_persist(bad, "key"));
    BAD_HANDLE(custrata_object_open(bad, "key", &object));
    BAD_HANDLE(custrata_object_remove(bad, "key"));
    BAD_HANDLE(custrata_get_stats(bad, CUSTRATA_TIER_DEVICE, &stats));
}

static void null_stale_and_foreign_handles_are_refused(Gpu gpu) {
    Gpu gone = start();
    custrata_object *orphan = zeros(gone, PART), *destroyed = zeros(gpu, 1);
    void *pointer;
    BAD_HANDLE(custrata_object_acquire(orphan, gpu.first, CUSTRATA_READ, &pointer));
    MENTIONS("different runtimes");
    OK(custrata_object_acquire(orphan, gone.first, CUSTRATA_WRITE, &pointer));
    own_kernel(gone.first, pointer, 1, PART);
    OK(custrata_runtime_destroy(gone.runtime));
    OK(custrata_object_destroy(destroyed));

    void *bad[] = {NULL, &gpu, (void *)1, gone.runtime, gone.first, orphan, destroyed};
    for (int i = 0; i < 7; i++) refused_everywhere(gpu, bad[i]);
    BAD_HANDLE(custrata_runtime_destroy((custrata_runtime *)gpu.first));
    MENTIONS("another type");
    BAD_HANDLE(custrata_object_destroy((custrata_object *)gpu.runtime));
    BAD_HANDLE(custrata_stream_synchronize((custrata_stream *)zeros(gpu, 1)));
    OK(custrata_stream_synchronize(gpu.first));
}

static void *fail_elsewhere(void *unused) {
    CHECK(*custrata_last_error() == 0);
    BAD_HANDLE(custrata_object_destroy(NULL));
    MENTIONS("the object is null");
    return unused;
}

static void each_thread_has_its_own_last_error(Gpu gpu) {
    pthread_t thread;
    INVALID(custrata_stream_raw(gpu.first, NULL));
    CHECK(pthread_create(&thread, NULL, fail_elsewhere, NULL) == 0 && pthread_join(thread, NULL) == 0);
    OK(custrata_stream_synchronize(gpu.first));
    MENTIONS("`raw` is null");
}

static void a_forked_child_is_refused(Gpu gpu) {
    int status;
    pid_t child = fork();
    if (child == 0) _exit(custrata_runtime_destroy(gpu.runtime));
    CHECK(waitpid(child, &status, 0) == child && WIFEXITED(status));
    GIVES(CUSTRATA_ERROR_SHUT_DOWN, WEXITSTATUS(status));
}

static void use_late(void *object) {
    size_t bytes;
    nanosleep(&(struct timespec){.tv_nsec = 40 * 1000 * 1000}, NULL);
    OK(custrata_object_size(object, &bytes));
}

static void nothing_is_destroyed_before_the_callers_work_is_done(Gpu gpu) {
    own_function(gpu.first, use_late, zeros(gpu, PART));
}

void test_runtimes(void) {
    RUN(nothing_is_destroyed_before_the_callers_work_is_done);
    RUN(each_argument_of_create_sets_its_own_limit);
    RUN(bad_settings_are_refused);
    RUN(the_largest_limits_work);
    RUN(options_of_older_and_newer_headers_work);
    RUN(virtual_memory_can_be_turned_off);
    RUN(stats_of_older_and_newer_headers_work);
    RUN(null_stale_and_foreign_handles_are_refused);
    RUN(each_thread_has_its_own_last_error);
    RUN(a_forked_child_is_refused);
}
