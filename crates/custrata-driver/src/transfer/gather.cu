// Carries out a table of copies. The simulator finds the kernel by name, and copies by itself.

struct Copy {
    const char* from;
    char* to;
    size_t bytes;
};

#define WARP 32u
// A read across the link takes over a microsecond, so each thread starts several before it waits.
#define LOADS 8u

// Copies every `parts`th run of words, starting at run `part`. Part 0 also takes the odd bytes at
// either end. Both addresses are equally far from a multiple of the word's size.
template <class Word>
__device__ void move(Copy copy, unsigned part, unsigned parts, unsigned lane) {
    unsigned bytes = copy.bytes;
    unsigned head = min(bytes, (unsigned)(-(size_t)copy.to % sizeof(Word)));
    unsigned words = (bytes - head) / sizeof(Word);
    unsigned tail = head + words * sizeof(Word);
    if (part == 0 && lane < head) copy.to[lane] = copy.from[lane];
    if (part == 0 && tail + lane < bytes) copy.to[tail + lane] = copy.from[tail + lane];

    const Word* from = (const Word*)(copy.from + head);
    Word* to = (Word*)(copy.to + head);
#pragma unroll 1
    for (unsigned i = part * LOADS * WARP + lane; i < words; i += parts * LOADS * WARP) {
        Word held[LOADS];
#pragma unroll
        for (unsigned k = 0; k < LOADS; ++k)
            if (i + k * WARP < words) held[k] = from[i + k * WARP];
#pragma unroll
        for (unsigned k = 0; k < LOADS; ++k)
            if (i + k * WARP < words) to[i + k * WARP] = held[k];
    }
}

// `parts` warps share each copy. Blocks are whole warps.
extern "C" __global__ void custrata_copy_batch(const Copy* copies, unsigned count, unsigned parts) {
    unsigned thread = blockIdx.x * blockDim.x + threadIdx.x, lane = thread % WARP;
    for (unsigned i = thread / WARP; i < count * parts; i += gridDim.x * blockDim.x / WARP) {
        Copy copy = copies[i / parts];
        size_t skew = (size_t)copy.from ^ (size_t)copy.to;
        if (skew % 16 == 0) move<uint4>(copy, i % parts, parts, lane);
        else if (skew % 4 == 0) move<unsigned>(copy, i % parts, parts, lane);
        else move<char>(copy, i % parts, parts, lane);
    }
}
