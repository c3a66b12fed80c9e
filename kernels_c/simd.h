/* The vocabulary in which every kernel is written, and the only file that knows instruction sets.
 *
 * Plain arithmetic uses the vector types of GCC and Clang. Each instruction set supplies the rest:
 *
 *   v_fma(a, b, c)             a * b + c
 *   v_add_product(sum, a, b)   the same, for a sum that should stay in its register
 *   v_max(a, b), v_min(a, b)   a NaN in b comes through; one in a may not
 *   v_sqrt, v_round            the latter to the nearest integer, ties to even
 *   v_lookup(v, index)         lane i of the result is v[index[i]]; with 16 lanes, v[index[i] & 15]
 *   v_evens(a, b), v_odds      every other lane of a, then of b
 *   v_from_half, v_to_half     float16 bits
 *   v_load_i8, v_load_i8_pair  one byte into each 32-bit lane, or each 16-bit one
 *   v_load_high                16 bits into the high half of each lane
 *   v_sum_each(v[LANES])       lane i of the result is the sum of v[i]
 *   v_transpose(v[LANES])      in place
 *
 * and for integer matmul, where a 32-bit lane holds several consecutive inputs of one output column:
 *
 *   DOT_DEPTH, dot_input       8-bit inputs in a lane, and the type of each once loaded
 *   DOT_BIAS                   added to stored weights, where the instruction wants them unsigned
 *   v_load_dot, v_dot          loads LANES * DOT_DEPTH weights; sum + the dot product in each lane, exact
 *   v_nibble_dot               the same for four weights of 0..15 and four int8 inputs in a lane. Its sum
 *   v_nibble_total               may be narrow: it holds NIBBLE_RUN inputs, and v_nibble_total widens it
 */
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

/* With literal arguments this is C's stand-in for a template: branches fold, and arrays stay in registers. */
#define INLINE static inline __attribute__((always_inline))
#if defined(__SANITIZE_ADDRESS__)
#define UNROLL /* the checks get in its way */
#elif defined(__clang__)
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif

#if defined(TS_AVX512) || defined(TS_AVX512BW)
#define LANES 16
#elif defined(TS_AVX2)
#define LANES 8
#else
#define LANES 4
#endif
#define PANEL (2 * LANES)

typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));
typedef uint16_t vhalf __attribute__((vector_size(2 * LANES)));
typedef uint16_t vpair __attribute__((vector_size(4 * LANES))); /* two vhalf */
typedef int8_t vbyte __attribute__((vector_size(LANES)));

/* Loads and stores need no alignment. */
typedef float vf_anywhere __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef uint16_t vhalf_anywhere __attribute__((vector_size(2 * LANES), aligned(1), may_alias));
typedef int8_t vbyte_anywhere __attribute__((vector_size(LANES), aligned(1), may_alias));
INLINE vf v_load(const void *from) { return *(const vf_anywhere *)from; }
INLINE void v_store(void *to, vf v) { *(vf_anywhere *)to = v; }
INLINE vhalf v_load_half(const void *from) { return *(const vhalf_anywhere *)from; }
INLINE void v_store_half(void *to, vhalf v) { *(vhalf_anywhere *)to = v; }

INLINE vf v_splat(float x) { return x - (vf){0}; } /* unlike adding, subtracting 0 compiles to nothing */
INLINE vi v_splat_word(const void *from) {
    int32_t word;
    memcpy(&word, from, 4);
    return word + (vi){0};
}
INLINE vi v_lane(void) {
    static const int32_t lanes[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (vi)v_load(lanes);
}
INLINE vf v_select(vi mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }
INLINE vf v_abs(vf v) { return (vf)((vi)v & 0x7fffffff); }
INLINE vf v_with_sign(vf magnitude, vf sign) { return (vf)((vu)magnitude | ((vu)sign & 0x80000000u)); }
INLINE vf v_float(vi v) { return __builtin_convertvector(v, vf); }

#if defined(TS_AVX512) || defined(TS_AVX512BW) /* ------------------------------ with and without VNNI */
#include <immintrin.h>

INLINE vf v_fma(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vf v_max(vf a, vf b) { return _mm512_max_ps(a, b); }
INLINE vf v_min(vf a, vf b) { return _mm512_min_ps(a, b); }
INLINE vf v_sqrt(vf v) { return _mm512_sqrt_ps(v); }
INLINE vi v_round(vf v) { return (vi)_mm512_cvtps_epi32(v); }
INLINE vf v_lookup(vf v, vi index) { return _mm512_permutexvar_ps((__m512i)index, v); }
INLINE vf v_from_half(vhalf v) { return _mm512_cvtph_ps((__m256i)v); }
INLINE vhalf v_to_half(vf v) { return (vhalf)_mm512_cvtps_ph(v, 0); }
INLINE vi v_load_i8(const void *from) { return (vi)_mm512_cvtepi8_epi32(_mm_loadu_si128(from)); }
INLINE vpair v_load_i8_pair(const void *from) {
    return (vpair)_mm512_cvtepi8_epi16((__m256i)v_load_half(from));
}
INLINE vf v_load_high(const void *from) {
    return (vf)((vu)_mm512_cvtepu16_epi32((__m256i)v_load_half(from)) << 16);
}
INLINE vf v_lookup_pair(vf a, vf b, vi index) { return _mm512_permutex2var_ps(a, (__m512i)index, b); }
INLINE vf v_evens(vf a, vf b) { return v_lookup_pair(a, b, 2 * v_lane()); }
INLINE vf v_odds(vf a, vf b) { return v_lookup_pair(a, b, 2 * v_lane() + 1); }

#ifdef TS_AVX512
#define ISA_NAME "avx512"
#define DOT_DEPTH 4
#define DOT_BIAS 128
#define NIBBLE_RUN 65536
typedef int8_t dot_input;
INLINE vi v_load_dot(const void *from) { return (vi)v_load(from); }
INLINE vi v_dot(vi sum, vi w, vi x) { return (vi)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)w, (__m512i)x); }
INLINE vi v_nibble_dot(vi sum, vi w, vi x) { return v_dot(sum, w, x); }
INLINE vi v_nibble_total(vi sum) { return sum; }
#else /* Integers go as in AVX2, below. */
#define ISA_NAME "avx512bw"
#define DOT_DEPTH 2
#define DOT_BIAS 0
#define NIBBLE_RUN 32
typedef int16_t dot_input;
INLINE vi v_load_dot(const void *from) { return (vi)v_load_i8_pair(from); }
INLINE vi v_kept(vi sum) { /* stops GCC from regrouping the additions, which spills the products */
#ifdef __AVX512F__
    __asm__ volatile("" : "+v"(sum));
#endif
    return sum;
}
INLINE vi v_dot(vi sum, vi w, vi x) {
    return v_kept((vi)((vu)sum + (vu)_mm512_madd_epi16((__m512i)w, (__m512i)x)));
}
INLINE vi v_nibble_dot(vi sum, vi w, vi x) {
    return v_kept((vi)((vpair)sum + (vpair)_mm512_maddubs_epi16((__m512i)w, (__m512i)x)));
}
INLINE vi v_nibble_total(vi sum) { return (vi)_mm512_madd_epi16((__m512i)sum, _mm512_set1_epi16(1)); }
#endif

#elif defined(TS_AVX2) /* ---------------------------------------------------------- with FMA and F16C */
#include <immintrin.h>
#define ISA_NAME "avx2"

INLINE vf v_fma(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
/* A register tile needs 15 of the 16 registers. Left to itself, GCC reorders and copies the sums until one
 * spills, so whatever adds to a sum is assembly, which stays in place and in order. */
INLINE vf v_add_product(vf sum, vf a, vf b) {
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}
INLINE vf v_max(vf a, vf b) { return _mm256_max_ps(a, b); }
INLINE vf v_min(vf a, vf b) { return _mm256_min_ps(a, b); }
INLINE vf v_sqrt(vf v) { return _mm256_sqrt_ps(v); }
INLINE vi v_round(vf v) { return (vi)_mm256_cvtps_epi32(v); }
INLINE vf v_lookup(vf v, vi index) { return _mm256_permutevar8x32_ps(v, (__m256i)index); }
INLINE vf v_from_half(vhalf v) { return _mm256_cvtph_ps((__m128i)v); }
INLINE vhalf v_to_half(vf v) { return (vhalf)_mm256_cvtps_ph(v, 0); }
INLINE vi v_load_i8(const void *from) { return (vi)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)); }
INLINE vpair v_load_i8_pair(const void *from) { return (vpair)_mm256_cvtepi8_epi16(_mm_loadu_si128(from)); }
INLINE vf v_load_high(const void *from) {
    vi bytes = v_lane() * 0x02020000 + 0x01008080; /* two zeros (0x80), then bytes 2i and 2i + 1 */
    return (vf)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(from)), (__m256i)bytes);
}

INLINE vf v_evens(vf a, vf b) {
    return v_lookup(_mm256_shuffle_ps(a, b, 0x88), (vi){0, 1, 4, 5, 2, 3, 6, 7});
}
INLINE vf v_odds(vf a, vf b) { return v_lookup(_mm256_shuffle_ps(a, b, 0xdd), (vi){0, 1, 4, 5, 2, 3, 6, 7}); }

/* Shuffles are cheap only inside each 128-bit half, so these two cross between halves once, at the end. */
INLINE vf v_sum_neighbours(vf a, vf b) { return _mm256_blend_ps(a, b, 0xcc) + _mm256_shuffle_ps(a, b, 0x4e); }
INLINE vf v_sum_four(const vf v[4]) {
    vf a = v_sum_neighbours(v[0], v[1]), b = v_sum_neighbours(v[2], v[3]);
    return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xdd);
}
INLINE vf v_sum_each(const vf v[LANES]) {
    vf first = v_sum_four(v), last = v_sum_four(v + 4);
    return _mm256_blend_ps(first, last, 0xf0) + _mm256_permute2f128_ps(first, last, 0x21);
}
INLINE void v_transpose(vf v[LANES]) {
    vf t[LANES];
    UNROLL for (int i = 0; i < LANES; i += 4) {
        vf low = _mm256_unpacklo_ps(v[i], v[i + 1]), next_low = _mm256_unpacklo_ps(v[i + 2], v[i + 3]);
        vf high = _mm256_unpackhi_ps(v[i], v[i + 1]), next_high = _mm256_unpackhi_ps(v[i + 2], v[i + 3]);
        t[i] = _mm256_shuffle_ps(low, next_low, 0x44);
        t[i + 1] = _mm256_shuffle_ps(low, next_low, 0xee);
        t[i + 2] = _mm256_shuffle_ps(high, next_high, 0x44);
        t[i + 3] = _mm256_shuffle_ps(high, next_high, 0xee);
    }
    UNROLL for (int i = 0; i < 4; i++) {
        v[i] = _mm256_permute2f128_ps(t[i], t[i + 4], 0x20);
        v[i + 4] = _mm256_permute2f128_ps(t[i], t[i + 4], 0x31);
    }
}

/* The byte multiply-add saturates at 16 bits, and its sign-transfer form cannot negate -128. So 8-bit
 * weights are widened to 16 bits first. Nibbles can use it: 16 products of 15 * 128 fit. */
#define DOT_DEPTH 2
#define DOT_BIAS 0
#define NIBBLE_RUN 32
typedef int16_t dot_input;
INLINE vi v_load_dot(const void *from) { return (vi)v_load_i8_pair(from); }
INLINE vi v_dot(vi sum, vi w, vi x) {
    __asm__ volatile("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16((__m256i)w, (__m256i)x)));
    return sum;
}
INLINE vi v_nibble_dot(vi sum, vi w, vi x) {
    __asm__ volatile("vpaddw %1, %0, %0" : "+x"(sum) : "x"(_mm256_maddubs_epi16((__m256i)w, (__m256i)x)));
    return sum;
}
INLINE vi v_nibble_total(vi sum) { return (vi)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1)); }

#elif defined(TS_NEON) /* ---------------------------------------------------------- with dot products */
#include <arm_neon.h>
#define ISA_NAME "neon"

INLINE vf v_fma(vf a, vf b, vf c) { return (vf)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
INLINE vf v_max(vf a, vf b) { return (vf)vmaxq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE vf v_min(vf a, vf b) { return (vf)vminq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE vf v_sqrt(vf v) { return (vf)vsqrtq_f32((float32x4_t)v); }
INLINE vi v_round(vf v) { return (vi)vcvtnq_s32_f32((float32x4_t)v); }
INLINE vf v_lookup(vf v, vi index) {
    return (vf)vqtbl1q_u8((uint8x16_t)v, (uint8x16_t)(index * 0x04040404 + 0x03020100));
}
INLINE vf v_from_half(vhalf v) { return (vf)vcvt_f32_f16((float16x4_t)v); }
INLINE vhalf v_to_half(vf v) { return (vhalf)vcvt_f16_f32((float32x4_t)v); }
INLINE vi v_load_i8(const void *from) {
    return (vi)vmovl_s16(vget_low_s16(vmovl_s8(vget_low_s8((int8x16_t)v_splat_word(from)))));
}
INLINE vpair v_load_i8_pair(const void *from) { return (vpair)vmovl_s8(vld1_s8(from)); }
INLINE vf v_load_high(const void *from) { return (vf)vshll_n_u16((uint16x4_t)v_load_half(from), 16); }
INLINE vf v_evens(vf a, vf b) { return (vf)vuzp1q_f32((float32x4_t)a, (float32x4_t)b); }
INLINE vf v_odds(vf a, vf b) { return (vf)vuzp2q_f32((float32x4_t)a, (float32x4_t)b); }

#define DOT_DEPTH 4
#define DOT_BIAS 0
#define NIBBLE_RUN 65536
typedef int8_t dot_input;
INLINE vi v_load_dot(const void *from) { return (vi)v_load(from); }
INLINE vi v_dot(vi sum, vi w, vi x) { return (vi)vdotq_s32((int32x4_t)sum, (int8x16_t)w, (int8x16_t)x); }
INLINE vi v_nibble_dot(vi sum, vi w, vi x) { return v_dot(sum, w, x); }
INLINE vi v_nibble_total(vi sum) { return sum; }

#else /* -------------------------------------------------------------------------- any other CPU */
#define ISA_NAME "portable"

INLINE vf v_fma(vf a, vf b, vf c) { return a * b + c; }
INLINE vf v_max(vf a, vf b) { return v_select(a > b, a, b); }
INLINE vf v_min(vf a, vf b) { return v_select(a < b, a, b); }
INLINE vf v_sqrt(vf v) { return (vf){sqrtf(v[0]), sqrtf(v[1]), sqrtf(v[2]), sqrtf(v[3])}; }
/* Adding 1.5 * 2^23 leaves the rounded integer in the low bits. Good below 2^22. */
INLINE vi v_round(vf v) { return (vi)((vu)(v + 0x1.8p23f) - 0x4b400000u); }
INLINE vf v_lookup(vf v, vi index) { return (vf){v[index[0]], v[index[1]], v[index[2]], v[index[3]]}; }
INLINE vi v_load_i8(const void *from) { return __builtin_convertvector(*(const vbyte_anywhere *)from, vi); }
INLINE vpair v_load_i8_pair(const void *from) {
    typedef int8_t bytes __attribute__((vector_size(2 * LANES)));
    return __builtin_convertvector((bytes)v_load_half(from), vpair);
}
INLINE vf v_load_high(const void *from) { return (vf)(__builtin_convertvector(v_load_half(from), vu) << 16); }
INLINE vf v_evens(vf a, vf b) { return (vf){a[0], a[2], b[0], b[2]}; }
INLINE vf v_odds(vf a, vf b) { return (vf){a[1], a[3], b[1], b[3]}; }
INLINE vf v_from_half(vhalf v) {
    vu bits = __builtin_convertvector(v, vu);
    vi magnitude = (vi)bits & 0x7fff;
    vi normal = (magnitude << 13) + ((127 - 15) << 23);
    vf value = v_select(magnitude < 0x400, v_float(magnitude) * 0x1p-24f, (vf)normal);
    return v_with_sign((vf)((vi)value | ((magnitude >= 0x7c00) & 0x7f800000)), (vf)(bits << 16));
}
INLINE vhalf v_to_half(vf v) {
    vf magnitude = v_min(v_splat(65536.0f), v_abs(v));
    vu bits = (vu)magnitude;
    vu normal = (bits - ((127 - 15) << 23) + 0xfff + ((bits >> 13) & 1)) >> 13;
    vu code = (vu)v_select(magnitude < 0x1p-14f, (vf)v_round(magnitude * 0x1p24f), (vf)normal);
    code = (vu)v_select(v != v, (vf)(0x7e00 + (vu){0}), (vf)code);
    return __builtin_convertvector(code | (((vu)v >> 16) & 0x8000), vhalf);
}

#define DOT_DEPTH 4
#define DOT_BIAS 0
#define NIBBLE_RUN 65536
typedef int8_t dot_input;
typedef int16_t vshort __attribute__((vector_size(4 * LANES)));
INLINE vi v_load_dot(const void *from) { return (vi)v_load(from); }
INLINE vshort v_even_bytes(vi v) { return (vshort)((vpair)v << 8) >> 8; }
INLINE vu v_add_halves(vshort v) { return (vu)(((vi)((vu)v << 16) >> 16) + ((vi)v >> 16)); }
INLINE vi v_dot(vi sum, vi w, vi x) { /* one product of two bytes fits 16 bits; the sum of two may not */
    vshort even = v_even_bytes(w) * v_even_bytes(x), odd = ((vshort)w >> 8) * ((vshort)x >> 8);
    return (vi)((vu)sum + v_add_halves(even) + v_add_halves(odd));
}
INLINE vi v_nibble_dot(vi sum, vi w, vi x) { return v_dot(sum, w, x); }
INLINE vi v_nibble_total(vi sum) { return sum; }
#endif

#ifndef TS_AVX2
INLINE vf v_add_product(vf sum, vf a, vf b) { return v_fma(a, b, sum); }
INLINE vf v_sum_each(const vf v[LANES]) {
    vf t[LANES];
    UNROLL for (int i = 0; i < LANES; i++) t[i] = v[i];
    UNROLL for (int round = 1; round <= __builtin_ctz(LANES); round++) {
        UNROLL for (int i = 0; i < LANES >> round; i++) {
            t[i] = v_evens(t[2 * i], t[2 * i + 1]) + v_odds(t[2 * i], t[2 * i + 1]);
        }
    }
    return t[0];
}
INLINE void v_transpose(vf v[LANES]) {
    UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++) {
        vf t[LANES];
        UNROLL for (int i = 0; i < LANES / 2; i++) {
            t[i] = v_evens(v[2 * i], v[2 * i + 1]);
            t[i + LANES / 2] = v_odds(v[2 * i], v[2 * i + 1]);
        }
        UNROLL for (int i = 0; i < LANES; i++) v[i] = t[i];
    }
}
#endif

INLINE void v_from_halves(vpair v, vf values[2]) {
    union {
        vpair whole;
        vhalf halves[2];
    } parts = {v};
    values[0] = v_from_half(parts.halves[0]);
#if defined(TS_AVX2) && !defined(__clang__)
    __asm__("" : "+m"(parts)); /* through memory, since a shuffle would compete with the FMAs */
#endif
    values[1] = v_from_half(parts.halves[1]);
}

/* The one way to handle a ragged edge: the first `count` lanes, with zeros in the rest. */
INLINE vf v_load_first(const void *from, int64_t count) {
    if (count >= LANES) return v_load(from);
    float lanes[LANES] = {0};
    if (count > 0) memcpy(lanes, from, 4 * count);
    return v_load(lanes);
}
INLINE void v_store_first(void *to, vf v, int64_t count) {
    if (count >= LANES) {
        v_store(to, v);
    } else if (count > 0) {
        float lanes[LANES];
        v_store(lanes, v);
        memcpy(to, lanes, 4 * count);
    }
}

/* Combine all lanes that are equal modulo `period`, a power of two. Each ends up holding its result. */
INLINE vf v_fold_max(vf v, int period) {
    for (int step = period; step < LANES; step *= 2) v = v_max(v, v_lookup(v, v_lane() ^ step));
    return v;
}
INLINE vf v_fold_sum(vf v, int period) {
    for (int step = period; step < LANES; step *= 2) v += v_lookup(v, v_lane() ^ step);
    return v;
}
