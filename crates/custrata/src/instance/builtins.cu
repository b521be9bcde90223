#include "builtins.cuh"

// Wrapping arithmetic is the same for signed integers.
KERNELS(u32, unsigned, unsigned)
KERNELS(f32, float, double)
KERNELS(f64, double, double)
