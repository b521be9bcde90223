// Measures, encodes and decodes a table of objects. A warp takes one block of an object.

#include "warp.cuh"
#include "format.cuh"
#include "floats.cuh"
#include "integers.cuh"

#define WARPS 4u
#define THREADS (WARPS * WARP)
#define KERNEL extern "C" __global__ __launch_bounds__(THREADS) void

struct Job {
    u8* raw;
    u64 raw_bytes;
    u8* packed;
    u64 packed_bytes;
    // The number of blocks in the earlier jobs of the launch.
    u32 first_block;
    u32 type;

    INLINE u64 body_bytes() const { return raw_bytes / GRANULE * GRANULE; }
    INLINE u32 tail_bytes() const { return raw_bytes % GRANULE; }
    INLINE u32 blocks() const { return (body_bytes() + BLOCK_BYTES - 1) / BLOCK_BYTES; }
    INLINE u8* block(u32 index) const { return raw + (u64)index * BLOCK_BYTES; }
    INLINE u32 block_bytes(u32 index) const {
        return min(body_bytes() - (u64)index * BLOCK_BYTES, (u64)BLOCK_BYTES);
    }
    INLINE Entry* entries() const { return (Entry*)(packed + HEADER_BYTES); }
    INLINE u32 tail_start() const { return HEADER_BYTES + blocks() * ENTRY_BYTES; }
    INLINE u32 payloads_start() const { return tail_start() + round_up(tail_bytes(), 8); }
};

// What planning finds out about a job.
struct Savings {
    u64 is_promising, bytes;
};

INLINE u32 warp() { return threadIdx.x / WARP; }

// The first job comes as parameters, so that a launch for one object needs no table uploaded.
struct Jobs {
    Job first;
    const Job* others;
    u32 count;

    INLINE Job operator[](u32 index) const {
        Job job = first;
        if (index) job = others[index - 1];
        __builtin_assume(__isGlobal(job.raw));
        __builtin_assume(__isGlobal(job.packed));
        return job;
    }
};

#define JOB_PARAMETERS                                                       \
    u8 *raw_0, u64 raw_bytes_0, u8 *packed_0, u64 packed_bytes_0, uint2 last_0, \
        const Job *others, u32 count
#define JOBS Jobs{{raw_0, raw_bytes_0, packed_0, packed_bytes_0, last_0.x, last_0.y}, others, count}

// A warp's share of a launch.
struct Task {
    Job job;
    u32 job_index, block;

    INLINE Task(Jobs jobs) {
        u32 overall = blockIdx.x * WARPS + warp();
        job_index = 0;
#pragma unroll 1
        for (u32 left = jobs.count; left > 1; left -= left / 2)
            if (jobs.others[job_index + left / 2 - 1].first_block <= overall) job_index += left / 2;
        job = jobs[job_index];
        block = overall - job.first_block;
    }

    INLINE bool exists() const { return block < job.blocks(); }
    INLINE u8* raw() const { return job.block(block); }
    INLINE u32 bytes() const { return job.block_bytes(block); }
};

// Asks for a range at once, so that the loops over it wait only for the cache.
INLINE void prefetch(const u8* from, u32 bytes) {
#pragma unroll 1
    for (u32 at = lane() * 128; at < bytes; at += WARP * 128)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(from + at)));
}

INLINE bool is_repeated(const u8* raw, u32 bytes, u64 value) {
#pragma unroll 1
    for (u32 at = lane() * 16; at < round_up(bytes, ROW_BYTES); at += ROW_BYTES) {
        ulonglong2 pair = *(const ulonglong2*)(raw + min(at, bytes - 16));
        if (__any_sync(ALL_LANES, pair.x != value || pair.y != value)) return false;
    }
    return true;
}

// The smallest form of a block. Its `start` is the payload's length, in the same units.
__device__ __noinline__ Entry choose(const u8* raw, u32 type, u32 bytes) {
    __shared__ __align__(16) u32 counts[WARPS][256];
    __builtin_assume(__isGlobal(raw));
    prefetch(raw, bytes);
    u64 first = *(const u64*)raw;
    if (is_repeated(raw, bytes, first)) return Entry::of(REPEATED, first, 0);
    Entry entry = Entry::of(STORED, 0, 0);
    if (is_float(type)) entry = choose_floats(raw, type, bytes, counts[warp()]);
    if (is_integer(type)) entry = FOR_INTEGER_TYPE(type, choose(raw, type, bytes));
    u32 payload = payload_bytes(entry, type, bytes);
    if (payload >= bytes) entry = Entry::of(STORED, 0, 0);
    entry.start = min(payload, bytes) / 8;
    return entry;
}

INLINE u32 saved_in(Job job, u32 block) {
    u32 bytes = job.block_bytes(block);
    return bytes - choose(job.block(block), job.type, bytes).start * 8;
}

// Planning, step 1, with a thread block for each job. It must match `is_promising` in `plan.rs`.
KERNEL custrata_sample(JOB_PARAMETERS, Savings* savings) {
    __shared__ u32 saved_by[WARPS];
    Job job = JOBS[blockIdx.x];
    u32 blocks = job.blocks(), samples = min(blocks, min(max(blocks / 16, 4u), 32u)), saved = 0;
#pragma unroll 1
    for (u32 i = warp(); i < samples; i += WARPS)
        saved += saved_in(job, (2 * i + 1) * blocks / (2 * samples));
    if (lane() == 0) saved_by[warp()] = saved;
    __syncthreads();
    if (threadIdx.x) return;
    for (u32 i = 1; i < WARPS; ++i) saved += saved_by[i];
    savings[blockIdx.x] = {saved * 32 >= samples * job.block_bytes(0), 0};
}

// Planning, step 2.
KERNEL custrata_measure(JOB_PARAMETERS, Savings* savings) {
    Task task(JOBS);
    if (!task.exists() || !savings[task.job_index].is_promising) return;
    u32 saved = saved_in(task.job, task.block);
    if (lane() == 0) atomicAdd(&savings[task.job_index].bytes, (u64)saved);
}

// Encoding, step 1: writes the entries, with lengths in place of starts.
KERNEL custrata_choose(JOB_PARAMETERS) {
    Task task(JOBS);
    if (!task.exists()) return;
    Entry entry = choose(task.raw(), task.job.type, task.bytes());
    if (lane() == 0) task.job.entries()[task.block] = entry;
}

// Encoding, step 2, with a thread block for each job: turns the lengths into starts, and writes
// the header and the tail. If the lengths are not the plan's, it writes only zeros.
KERNEL custrata_place(JOB_PARAMETERS) {
    __shared__ u64 sums[WARPS];
    Job job = JOBS[blockIdx.x];
    u32 share = (job.blocks() + THREADS - 1) / THREADS;
    u32 first = threadIdx.x * share, end = min(first + share, job.blocks());
    u64 own = 0;
#pragma unroll 8
    for (u32 i = first; i < end; ++i) own += job.entries()[i].start;
    u64 sum = prefix_sum(own);
    if (lane() == WARP - 1) sums[warp()] = sum;
    __syncthreads();
    u64 total = job.payloads_start() / 8, start = total + sum - own;
    for (u32 i = 0; i < WARPS; ++i) {
        total += sums[i];
        if (i < warp()) start += sums[i];
    }
    if (total * 8 != job.packed_bytes) {
#pragma unroll 1
        for (u64 i = threadIdx.x; i < job.packed_bytes / 8; i += THREADS) ((u64*)job.packed)[i] = 0;
        return;
    }
#pragma unroll 8
    for (u32 i = first; i < end; ++i) {
        u32 length = job.entries()[i].start;
        job.entries()[i].start = start;
        start += length;
    }
    if (threadIdx.x == 0) *(ulonglong2*)job.packed = {MAGIC | (u64)job.type << 32, job.raw_bytes};
    if (u32 i = threadIdx.x; i < round_up(job.tail_bytes(), 8))
        job.packed[job.tail_start() + i] = i < job.tail_bytes() ? job.raw[job.body_bytes() + i] : 0;
}

// Encoding, step 3. Where it writes depends on the entries alone.
KERNEL custrata_encode(JOB_PARAMETERS) {
    __shared__ __align__(16) u8 escapes[WARPS][2][BLOCK_BYTES / 2 + SLACK];
    Task task(JOBS);
    if (!task.exists() || *(const u32*)task.job.packed != MAGIC) return;
    Entry entry = task.job.entries()[task.block];
    if (entry.tag() == REPEATED) return;
    const u8* raw = task.raw();
    u8* payload = task.job.packed + (u64)entry.start * 8;
    u32 type = task.job.type, bytes = task.bytes();
    prefetch(raw, bytes);
    if (entry.tag() == STORED) warp_copy(raw, payload, bytes);
    else if (is_integer(type)) FOR_INTEGER_TYPE(type, encode(entry, raw, bytes, payload));
    else encode_floats(entry, type, raw, bytes, payload, escapes[warp()][0], escapes[warp()][1]);
}

// The caller has checked that the packed bytes reach as far as the payloads' start. Nothing in them
// is trusted: a block that cannot be decoded becomes zeros.
KERNEL custrata_decode(JOB_PARAMETERS) {
    __shared__ __align__(16) u8 even[WARPS][MOST_ESCAPES + SLACK];
    __shared__ __align__(16) u8 odd[WARPS][MOST_SECOND_ESCAPES + SLACK];
    Task task(JOBS);
    if (!task.exists()) return;
    const Job& job = task.job;
    ulonglong2 header = *(const ulonglong2*)job.packed;
    Entry entry = job.entries()[task.block];
#pragma unroll 1
    for (u32 i = lane(); task.block == 0 && i < job.tail_bytes(); i += WARP)
        job.raw[job.body_bytes() + i] = job.packed[job.tail_start() + i];

    u8* raw = task.raw();
    u32 type = header.x >> 32, bytes = task.bytes(), length = payload_bytes(entry, type, bytes);
    u64 start = (u64)entry.start * 8;
    bool is_sound = (u32)header.x == MAGIC && header.y == job.raw_bytes && is_valid(entry, type) &&
                    start + length <= job.packed_bytes;
    if (!is_sound || entry.tag() == REPEATED) {
        u64 value = is_sound ? entry.base() : 0;
#pragma unroll 4
        for (u32 at = lane() * 16; at < bytes; at += ROW_BYTES)
            *(ulonglong2*)(raw + at) = {value, value};
        return;
    }
    const u8* payload = job.packed + start;
    prefetch(payload, length);
    if (entry.tag() == STORED) warp_copy(payload, raw, bytes);
    else if (is_integer(type)) FOR_INTEGER_TYPE(type, decode(entry, type, payload, raw, bytes));
    else decode_floats(entry, type, payload, raw, bytes, even[warp()], odd[warp()]);
}
