/* What comes before each of the kernels that kernels.py compiles. */

#include <math.h>
#include <stdint.h>

#ifdef __AVX512F__
enum { LANES = 16 };
#else
enum { LANES = 8 };
#endif

typedef float vector __attribute__((vector_size(4 * LANES)));
typedef union { float value; uint32_t bits; } word;

/* exp(x) for x <= 0, as 2^k exp(r). Unlike libm's, it can be vectorised. */
static inline float exponential(float x) {
    x = x < -60 ? -60 : x; /* less would add nothing, and would lead to subnormal numbers, which are slow */
    float k = rintf(x * 1.44269504f), r = x - k * 0.693147181f;
    float series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
    return series * (word){.bits = (uint32_t)((int32_t)k + 127) << 23}.value;
}
