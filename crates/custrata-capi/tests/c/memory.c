#include "check.h"

static void bytes_pass_through_all_three_pools(Gpu gpu) {
    char *host = allocate(gpu.first, CUSTRATA_TIER_HOST, MIB);
    char *pinned = allocate(gpu.first, CUSTRATA_TIER_PINNED, MIB);
    char *device = allocate(gpu.first, CUSTRATA_TIER_DEVICE, 2 * MIB);
    for (size_t i = 0; i < MIB; i++) host[i] = (char)(i % 101);
    OK(custrata_copy_from_host(gpu.first, device, host, MIB));
    OK(custrata_copy(gpu.second, device + MIB, device + 1, MIB - 1));
    OK(custrata_copy(gpu.first, pinned, device + MIB, MIB - 1));
    OK(custrata_stream_synchronize(gpu.first));
    CHECK(memcmp(pinned, host + 1, MIB - 1) == 0);

    void *blocks[] = {device, pinned, host};
    for (int tier = 0; tier < 3; tier++) {
        custrata_stats stats = stats_of(gpu.runtime, tier);
        CHECK(stats.pool_live_blocks == 1 && stats.pool_requested_bytes == (tier ? MIB : 2 * MIB));
        OK(custrata_free(gpu.first, blocks[tier]));
        OK(custrata_stream_synchronize(gpu.first));
        OK(custrata_stream_synchronize(gpu.second));
        OK(custrata_trim(gpu.runtime, tier));
        stats = stats_of(gpu.runtime, tier);
        CHECK(stats.pool_requested_bytes == 0 && stats.pool_peak_requested_bytes >= MIB);
        CHECK(stats.pool_reserved_bytes < stats.pool_peak_reserved_bytes);
    }
}

static void a_stream_waits_for_the_callers_work_on_another(Gpu gpu) {
    void *device = allocate(gpu.first, CUSTRATA_TIER_DEVICE, MIB);
    own_kernel(gpu.first, device, 7, MIB);
    OK(custrata_stream_wait(gpu.second, gpu.first));
    CHECK(device_has(gpu.second, device, 7, MIB));
}

static void freed_memory_is_reused_behind_the_callers_work(Gpu gpu) {
    /* Each block fills the pool, so the next has to be the same memory. */
    for (int round = 0; round < 8; round++) {
        custrata_stream *stream = round % 2 ? gpu.first : gpu.second;
        void *device = allocate(stream, CUSTRATA_TIER_DEVICE, POOL_LIMIT);
        own_kernel(stream, device, round, PART);
        if (round == 7) CHECK(device_has(stream, device, round, PART));
        OK(custrata_free(round % 3 ? gpu.first : gpu.second, device));
    }
}

static void the_host_may_use_reused_pinned_memory_at_once(Gpu gpu) {
    char *device = allocate(gpu.first, CUSTRATA_TIER_DEVICE, 4 * PART);
    for (size_t i = 0; i < 4; i++) {
        void *pinned = allocate(gpu.first, CUSTRATA_TIER_PINNED, POOL_LIMIT);
        memset(pinned, (int)i, PART);
        OK(custrata_copy(gpu.first, device + i * PART, pinned, PART));
        OK(custrata_free(gpu.first, pinned));
    }
    for (size_t i = 0; i < 4; i++) CHECK(device_has(gpu.first, device + i * PART, (int)i, PART));
}

static void a_copy_from_the_host_waits_for_the_copy_that_fills_it(Gpu gpu) {
    void *source = allocate(gpu.first, CUSTRATA_TIER_DEVICE, PART);
    void *pinned = allocate(gpu.first, CUSTRATA_TIER_PINNED, PART);
    void *target = allocate(gpu.second, CUSTRATA_TIER_DEVICE, PART);
    own_kernel(gpu.first, source, 9, PART);
    OK(custrata_copy(gpu.first, pinned, source, PART));
    OK(custrata_copy_from_host(gpu.second, target, pinned, PART));
    CHECK(device_has(gpu.second, target, 9, PART));
}

static void bad_allocations_and_frees_are_refused(Gpu gpu) {
    const size_t huge[] = {POOL_LIMIT + 1, (size_t)1 << 60, SIZE_MAX / 2, SIZE_MAX};
    void *pointer;
    for (int tier = 0; tier < 3; tier++) {
        for (int i = 0; i < 4; i++) {
            GIVES(CUSTRATA_ERROR_OUT_OF_MEMORY, custrata_alloc(gpu.first, tier, huge[i], &pointer));
        }
        INVALID(custrata_alloc(gpu.first, tier, 0, &pointer));
        INVALID(custrata_alloc(gpu.first, tier, 1, NULL));
        char *block = allocate(gpu.first, tier, 512);
        INVALID(custrata_free(gpu.first, block + 256));
        OK(custrata_free(gpu.first, block));
        INVALID(custrata_free(gpu.first, block));
        CHECK(stats_of(gpu.runtime, tier).pool_live_blocks == 0);
    }
    INVALID(custrata_alloc(gpu.first, CUSTRATA_TIER_DISK, 1, &pointer));
    INVALID(custrata_alloc(gpu.first, -1, 1, &pointer));
    INVALID(custrata_trim(gpu.runtime, CUSTRATA_TIER_DISK));
    INVALID(custrata_free(gpu.first, NULL));
    INVALID(custrata_free(gpu.first, &pointer));
}

static void bad_copies_are_refused(Gpu gpu) {
    custrata_stream *stream = gpu.first;
    char *device = allocate(stream, CUSTRATA_TIER_DEVICE, 100), local[100];
    char *freed = allocate(stream, CUSTRATA_TIER_DEVICE, 100);
    char *host = allocate(stream, CUSTRATA_TIER_HOST, 10);
    OK(custrata_free(stream, freed));
    INVALID(custrata_copy(stream, device, freed, 1));
    INVALID(custrata_copy(stream, NULL, device, 1));
    INVALID(custrata_copy(stream, device, local, 1));
    INVALID(custrata_copy(stream, device, host, 1));
    INVALID(custrata_copy(stream, device + 9, device, 10));
    MENTIONS("overlap");
    INVALID(custrata_copy(stream, device + 9, device, 0));
    INVALID(custrata_copy_from_host(stream, device, NULL, 1));
    INVALID(custrata_copy_from_host(stream, device, freed, 1));
    INVALID(custrata_copy_to_host(stream, NULL, device, 1));
    INVALID(custrata_copy_to_host(stream, device, local, 1));
    INVALID(custrata_copy_to_host(stream, device + 50, device, 1));
    GIVES(CUSTRATA_ERROR_OUT_OF_BOUNDS, custrata_copy_to_host(stream, local, device + 1, 100));
    GIVES(CUSTRATA_ERROR_OUT_OF_BOUNDS, custrata_copy_to_host(stream, host, device, 11));
    GIVES(CUSTRATA_ERROR_OUT_OF_BOUNDS, custrata_copy_from_host(stream, device, host, SIZE_MAX));
}

void test_memory(void) {
    RUN(bytes_pass_through_all_three_pools);
    RUN(a_stream_waits_for_the_callers_work_on_another);
    RUN(freed_memory_is_reused_behind_the_callers_work);
    RUN(the_host_may_use_reused_pinned_memory_at_once);
    RUN(a_copy_from_the_host_waits_for_the_copy_that_fills_it);
    RUN(bad_allocations_and_frees_are_refused);
    RUN(bad_copies_are_refused);
}
