// The 16-bit kernels are a separate module, so that the driver compiles them only if they are used.

#include "builtins.cuh"

// A float of 16 bits. It is computed as a float and rounded to the nearest, with ties to even.
template <class Format>
struct Narrow {
    unsigned short bits;

    Narrow() = default;
    __device__ explicit Narrow(double value) : bits(Format::round(value)) {}
    __device__ explicit operator double() const { return Format::widen(bits); }
    __device__ void operator+=(Narrow other) {
        bits = Format::round(Format::widen(bits) + Format::widen(other.bits));
    }
    __device__ Narrow operator+(Narrow other) const { return other += *this, other; }
};

struct Half {
    static __device__ float widen(unsigned short bits) {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
        return value;
    }
    static __device__ unsigned short round(float value) {
        unsigned short bits;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
        return bits;
    }
};

// The upper half of a float. Instructions for it need compute capability 8.0.
struct Brain {
    static __device__ float widen(unsigned short bits) { return __uint_as_float((unsigned)bits << 16); }
    static __device__ unsigned short round(float value) {
        const unsigned bits = __float_as_uint(value);
        return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
};

KERNELS(f16, Narrow<Half>, double)
KERNELS(bf16, Narrow<Brain>, double)
