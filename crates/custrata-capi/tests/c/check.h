/* What the C tests share. They run on whichever driver the library loads. */
#ifndef CHECK_H
#define CHECK_H

#define _POSIX_C_SOURCE 200809L

#include <custrata.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)

#define CHECK(condition) check(condition, #condition, __FILE__, __LINE__)
#define GIVES(status, call) gives(status, call, #call, __FILE__, __LINE__)
#define OK(call) GIVES(CUSTRATA_OK, call)
#define INVALID(call) GIVES(CUSTRATA_ERROR_INVALID_ARGUMENT, call)
#define BAD_HANDLE(call) GIVES(CUSTRATA_ERROR_INVALID_HANDLE, call)
#define MENTIONS(text) CHECK(strstr(custrata_last_error(), text) != NULL)
#define RUN(test) run(test, #test)

/* A runtime with two streams and a disk tier, which each test gets afresh. */
typedef struct {
    custrata_runtime *runtime;
    custrata_stream *first, *second;
} Gpu;

#define PART (64 * KIB)
#define DEVICE_BUDGET (4 * PART)
#define POOL_LIMIT (16 * MIB)

extern const char *cache_dir;

void check(int holds, const char *code, const char *file, int line);
void gives(custrata_status wanted, custrata_status got, const char *code, const char *file, int line);
void run(void (*test)(Gpu), const char *name);

Gpu start(void);
custrata_stats stats_of(custrata_runtime *runtime, custrata_tier tier);
void *allocate(custrata_stream *stream, custrata_tier tier, size_t bytes);
custrata_object *zeros(Gpu gpu, size_t bytes);
int is_plain_allocation(const void *device);
int all_are(const void *host, int value, size_t bytes);
int device_has(custrata_stream *stream, const void *device, int value, size_t bytes);
/* Work that custrata does not see, as a user's kernel is: the driver's memset on the raw stream. */
void own_kernel(custrata_stream *stream, void *device, int value, size_t bytes);
/* The same, as a function on the host. */
void own_function(custrata_stream *stream, void (*function)(void *), void *argument);

void test_runtimes(void);
void test_memory(void);
void test_objects(void);

#endif
