#include "check.h"

#include <pthread.h>

#define PARTS 16

static void *acquire(custrata_object *object, custrata_stream *stream, custrata_access access) {
    void *pointer;
    OK(custrata_object_acquire(object, stream, access, &pointer));
    return pointer;
}

static void the_callers_work_survives_eviction_through_every_tier(Gpu gpu) {
    custrata_object *parts[PARTS];
    for (int i = 0; i < PARTS; i++) parts[i] = zeros(gpu, PART);
    for (int pass = 0; pass < 2; pass++) {
        for (int i = 0; i < PARTS; i++) {
            custrata_stream *stream = (i + pass) % 2 ? gpu.first : gpu.second;
            OK(custrata_object_prefetch(parts[(i + 1) % PARTS], stream));
            own_kernel(stream, acquire(parts[i], stream, CUSTRATA_WRITE), i + pass, PART >> pass);
            OK(custrata_object_release(parts[i], stream));
        }
    }
    for (int i = 0; i < PARTS; i++) {
        const char *host = acquire(parts[i], NULL, CUSTRATA_READ);
        CHECK(all_are(host, i + 1, PART / 2) && all_are(host + PART / 2, i, PART / 2));
        OK(custrata_object_release(parts[i], NULL));
    }
    custrata_stats device = stats_of(gpu.runtime, CUSTRATA_TIER_DEVICE);
    CHECK(device.peak_stored_bytes == DEVICE_BUDGET && device.evictions > 0 && device.misses > 0);
    CHECK(stats_of(gpu.runtime, CUSTRATA_TIER_DISK).bytes_in > 0);
}

static void readers_share_and_follow_the_writer(Gpu gpu) {
    custrata_object *object = zeros(gpu, PART);
    own_kernel(gpu.first, acquire(object, gpu.first, CUSTRATA_WRITE), 5, PART);
    OK(custrata_object_release(object, gpu.first));
    void *device = acquire(object, gpu.second, CUSTRATA_READ);
    CHECK(acquire(object, gpu.first, CUSTRATA_READ) == device);
    OK(custrata_object_release(object, gpu.first));
    CHECK(device_has(gpu.second, device, 5, PART));
    CHECK(stats_of(gpu.runtime, CUSTRATA_TIER_DEVICE).hits == 2);
    CHECK(all_are(acquire(object, NULL, CUSTRATA_READ), 5, PART));
}

static void objects_move_on_request(Gpu gpu) {
    custrata_object *object;
    OK(custrata_object_create(gpu.runtime, "data", 4, &object));
    OK(custrata_object_prefetch(object, gpu.first));
    CHECK(stats_of(gpu.runtime, CUSTRATA_TIER_DEVICE).stored_bytes == 4);
    for (int tier = CUSTRATA_TIER_PINNED; tier <= CUSTRATA_TIER_DISK; tier++) {
        OK(custrata_object_evict(object, tier));
        CHECK(stats_of(gpu.runtime, tier - 1).stored_bytes == 0);
        CHECK(stats_of(gpu.runtime, tier).stored_bytes >= 4);
    }
    CHECK(memcmp(acquire(object, NULL, CUSTRATA_READ), "data", 4) == 0);
}

static void a_persisted_object_opens_in_another_runtime(Gpu gpu) {
    const char *key = "../weights/\xc3\xa9";
    custrata_object *object = zeros(gpu, 1000);
    size_t size;
    for (int value = 1; value <= 2; value++) {
        memset(acquire(object, NULL, CUSTRATA_WRITE), value, 1000);
        OK(custrata_object_release(object, NULL));
        OK(custrata_object_persist(object, key));
    }
    OK(custrata_object_destroy(object));

    Gpu later = start();
    OK(custrata_object_open(later.runtime, key, &object));
    OK(custrata_object_size(object, &size));
    OK(custrata_object_remove(later.runtime, key));
    CHECK(size == 1000 && device_has(later.first, acquire(object, later.first, CUSTRATA_READ), 2, size));
    GIVES(CUSTRATA_ERROR_NOT_FOUND, custrata_object_open(later.runtime, key, &object));
    GIVES(CUSTRATA_ERROR_NOT_FOUND, custrata_object_remove(later.runtime, key));
    OK(custrata_runtime_destroy(later.runtime));
}

static void *count_up(void *object) {
    for (int i = 0; i < 200; i++) {
        ++*(int *)acquire(object, NULL, CUSTRATA_WRITE);
        OK(custrata_object_release(object, NULL));
    }
    return NULL;
}

static void *find_it_busy(void *object) {
    void *pointer;
    GIVES(CUSTRATA_ERROR_BUSY,
          custrata_object_acquire(object, NULL, CUSTRATA_READ | CUSTRATA_NO_WAIT, &pointer));
    return NULL;
}

static void writers_on_several_threads_take_turns(Gpu gpu) {
    custrata_object *object = zeros(gpu, sizeof(int));
    pthread_t threads[4];
    for (int i = 0; i < 4; i++) CHECK(pthread_create(&threads[i], NULL, count_up, object) == 0);
    for (int i = 0; i < 4; i++) CHECK(pthread_join(threads[i], NULL) == 0);
    CHECK(*(int *)acquire(object, NULL, CUSTRATA_WRITE) == 800);
    CHECK(pthread_create(threads, NULL, find_it_busy, object) == 0 && pthread_join(*threads, NULL) == 0);
}

static void misuse_of_a_held_object_is_refused(Gpu gpu) {
    custrata_object *object = zeros(gpu, DEVICE_BUDGET);
    void *device = acquire(object, gpu.first, CUSTRATA_WRITE), *pointer;
    GIVES(CUSTRATA_ERROR_BUSY, custrata_object_acquire(object, NULL, CUSTRATA_READ, &pointer));
    GIVES(CUSTRATA_ERROR_BUSY, custrata_object_persist(object, "key"));
    GIVES(CUSTRATA_ERROR_BUSY, custrata_object_evict(object, CUSTRATA_TIER_HOST));
    GIVES(CUSTRATA_ERROR_BUSY, custrata_object_destroy(object));
    GIVES(CUSTRATA_ERROR_OUT_OF_MEMORY,
          custrata_object_acquire(zeros(gpu, 1), gpu.first, CUSTRATA_READ, &pointer));
    INVALID(custrata_free(gpu.first, device));
    INVALID(custrata_object_create(gpu.runtime, device, 1, &(custrata_object *){NULL}));
    INVALID(custrata_object_release(object, gpu.second));
    INVALID(custrata_object_release(object, NULL));
    OK(custrata_object_release(object, gpu.first));
    INVALID(custrata_object_release(object, gpu.first));
    INVALID(custrata_copy_from_host(gpu.first, device, "x", 1));

    device = acquire(object, gpu.first, CUSTRATA_READ);
    INVALID(custrata_copy_from_host(gpu.first, device, "x", 1));
    MENTIONS("CUSTRATA_WRITE");
    GIVES(CUSTRATA_ERROR_BUSY, custrata_object_acquire(object, gpu.first, CUSTRATA_WRITE, &pointer));
}

static void bad_sizes_keys_and_flags_are_refused(Gpu gpu) {
    custrata_object *object = zeros(gpu, 1), *out;
    void *pointer;
    INVALID(custrata_object_create(gpu.runtime, NULL, 0, &out));
    INVALID(custrata_object_create(gpu.runtime, NULL, 1, NULL));
    INVALID(custrata_object_create(gpu.runtime, "x", SIZE_MAX, &out));
    GIVES(CUSTRATA_ERROR_OUT_OF_MEMORY, custrata_object_create(gpu.runtime, NULL, SIZE_MAX, &out));
    for (int i = 0; i < 2; i++) {
        GIVES(CUSTRATA_ERROR_OUT_OF_MEMORY,
              custrata_object_acquire(zeros(gpu, SIZE_MAX / 2), i ? gpu.first : NULL, CUSTRATA_READ, &pointer));
        const char *key = i ? "\xc3(" : NULL;
        INVALID(custrata_object_persist(object, key));
        INVALID(custrata_object_open(gpu.runtime, key, &out));
        INVALID(custrata_object_remove(gpu.runtime, key));
    }
    INVALID(custrata_object_acquire(object, NULL, 0, &pointer));
    INVALID(custrata_object_acquire(object, NULL, CUSTRATA_READ | 8, &pointer));
    INVALID(custrata_object_acquire(object, NULL, CUSTRATA_READ, NULL));
    INVALID(custrata_object_size(object, NULL));
    INVALID(custrata_object_evict(object, 9));
    OK(custrata_object_destroy(object));
}

void test_objects(void) {
    RUN(the_callers_work_survives_eviction_through_every_tier);
    RUN(readers_share_and_follow_the_writer);
    RUN(objects_move_on_request);
    RUN(a_persisted_object_opens_in_another_runtime);
    RUN(writers_on_several_threads_take_turns);
    RUN(misuse_of_a_held_object_is_refused);
    RUN(bad_sizes_keys_and_flags_are_refused);
}
