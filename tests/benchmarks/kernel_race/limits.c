/* The fastest that one thread can read memory and multiply, in the kernels' own vocabulary.
 * Each function returns the bytes or operations that it got through. */
#include "simd.h"

#define SUMS 12
#define ROUNDS 2000000
volatile int32_t sink, zero;

double read_memory(const uint8_t *from, int64_t bytes, int streams) {
    int64_t part = bytes / streams / 64 * 64;
    vi seen = {0};
    for (int64_t at = 0; at < part; at += 64) {
        for (int stream = 0; stream < streams; stream++) {
            __builtin_prefetch(from + stream * part + at + 1024);
            seen |= (vi)v_load(from + stream * part + at);
        }
    }
    sink |= seen[0];
    return (double)part * streams;
}

/* Each product feeds on its own sum, or the compiler would lift it out of the loop. */
#define PEAK(name, type, depth, step)                                             \
    double name(void *unused) {                                                   \
        type sums[SUMS], x = (type)(zero + (vi){0});                              \
        UNROLL for (int i = 0; i < SUMS; i++) sums[i] = (type)(zero + (vi){0});   \
        for (int round = 0; round < ROUNDS; round++)                              \
            UNROLL for (int i = 0; i < SUMS; i++) sums[i] = step;                 \
        UNROLL for (int i = 0; i < SUMS; i++) sink |= ((vi)sums[i])[0];           \
        return 2.0 * ROUNDS * SUMS * LANES * depth;                               \
    }
PEAK(f32, vf, 1, v_fma(sums[i], x, x))
PEAK(int8, vi, DOT_DEPTH, v_dot(sums[i], sums[i], x))
PEAK(int4, vi, 4, v_nibble_dot(sums[i], sums[i], x))
