// Stands in for attention: it reads every page so far and makes the next. A change to any one word
// of the pages changes the result.
extern "C" __global__ void attend(const unsigned* const* pages, size_t count, unsigned token,
                                  unsigned* next, size_t words) {
    size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
    if (i >= words) return;
    unsigned state = 0;
    for (size_t page = 0; page < count; ++page) state = state * 31 + pages[page][i];
    next[i] = state ^ token;
}
