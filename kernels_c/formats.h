/* One decoder and one encoder for each storage format. No other file knows what their bits mean. */
#pragma once

#include "kernels.h"

/* fp8 under a scale for each token. That scale carries any NaN, so the codes can be decoded more cheaply. */
enum { FINITE_FP8 = TS_INT4 + 1 };

INLINE int format_bits(int format) {
    return format == TS_F32 ? 32 : format == TS_F16 || format == TS_BF16 ? 16 : format == TS_INT4 ? 4 : 8;
}
INLINE int64_t format_bytes(int format, int64_t columns) {
    return (uint64_t)(columns * format_bits(format) + 7) / 8;
}

/* Calls function(format, ...) with the format as a literal, so that each gets its own copy of the loop. */
#define FOR_FORMAT(format, function, ...)                    \
    switch (format) {                                        \
        case TS_F32: function(TS_F32, __VA_ARGS__); break;   \
        case TS_F16: function(TS_F16, __VA_ARGS__); break;   \
        case TS_BF16: function(TS_BF16, __VA_ARGS__); break; \
        case TS_FP8: function(TS_FP8, __VA_ARGS__); break;   \
        case TS_INT8: function(TS_INT8, __VA_ARGS__); break; \
        case TS_INT4: function(TS_INT4, __VA_ARGS__); break; \
        default: function(FINITE_FP8, __VA_ARGS__); break;   \
    }

/* e4m3 moved into a float16's fields is its value / 256, subnormals included. Callers multiply by
 * decode_gain once, outside their loops. */
INLINE float decode_gain(int format) { return format == TS_FP8 ? 256.0f : 1.0f; }

INLINE void decode_fp8(bool finite, const uint8_t *from, vf values[2]) {
    /* Bit 14, the exponent's top bit, now holds a copy of the sign. It must become 0, or 1 for NaN, whose
     * seven bits are all ones and so are the only ones to carry into it. */
    vpair bits = v_load_i8_pair(from) << 7;
    v_from_halves(finite ? bits & 0xbfff : bits ^ ((bits + 0x80) & 0x4000), values);
}

INLINE vf decode_int4(const uint8_t *from) {
    uint32_t words[2] = {0};
    memcpy(words, from, LANES / 2);
    vu word = words[0] + (vu){0};
    if (LANES > 8) word = (vu)v_select(v_lane() < 8, (vf)word, (vf)(words[1] + (vu){0}));
    vi codes = (vi)(word >> (vu)(4 * (v_lane() & 7)));
    /* With 16 lanes, a lookup reads just the low four bits of its index, and converts them in one go. */
    return LANES == 16 ? v_lookup(v_float(v_lane()), codes) : v_float(codes & 15);
}

/* LANES codes as floats, before any scale. fp8 comes only in pairs. */
INLINE vf decode(int format, const uint8_t *from) {
    switch (format) {
        case TS_F32: return v_load(from);
        case TS_F16: return v_from_half(v_load_half(from));
        case TS_BF16: return v_load_high(from);
        case TS_INT8: return v_float(v_load_i8(from));
        default: return decode_int4(from);
    }
}

/* The second vector lies `gap` bytes after the first, which for fp8 must be right behind it. */
INLINE void decode_pair(int format, const uint8_t *from, int64_t gap, vf values[2]) {
    if (format == TS_FP8 || format == FINITE_FP8) {
        decode_fp8(format == FINITE_FP8, from, values);
    } else {
        values[0] = decode(format, from);
        values[1] = decode(format, from + gap);
    }
}

/* Drops the low bits of a float, rounding to nearest with ties to even. */
INLINE vu round_off(vf v, int dropped) {
    vu bits = (vu)v;
    return (bits + ((1u << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) >> dropped;
}

INLINE vi saturate(vf v, float lowest, float highest) {
    return v_round(v_min(v_splat(highest), v_max(v_splat(lowest), v)));
}

INLINE vi encode_fp8(vf v) {
    vf magnitude = v_min(v_splat(448.0f), v_abs(v));
    vu normal = round_off(magnitude, 20) - ((127 - 7) << 3);
    vi code = (vi)v_select(magnitude < 0x1p-6f, (vf)v_round(magnitude * 0x1p9f), (vf)normal);
    return ((code | (v != v)) & 0x7f) | (vi)(((vu)v >> 24) & 0x80);
}

/* Stores LANES values, already divided by their scale. Quantised formats saturate. */
INLINE void encode(int format, vf v, uint8_t *to) {
    if (format == TS_F32) {
        v_store(to, v);
    } else if (format == TS_F16) {
        v_store_half(to, v_to_half(v));
    } else if (format == TS_BF16) {
        vf rounded = v_select(v != v, (vf)(0x7fc0 + (vu){0}), (vf)round_off(v, 16));
        v_store_half(to, __builtin_convertvector((vu)rounded, vhalf));
    } else if (format == TS_INT4) {
        vi codes = saturate(v, 0, 15);
        UNROLL for (int i = 0; i < LANES / 2; i++) to[i] = (codes[2 * i] & 15) | (codes[2 * i + 1] & 15) << 4;
    } else {
        vi codes = format == TS_FP8 ? encode_fp8(v) : saturate(v, -128, 127);
        *(vbyte_anywhere *)to = __builtin_convertvector(__builtin_convertvector(codes, vhalf), vbyte);
    }
}

/* `to` gets whole vectors: zeros follow the last column. Exactly the row's bytes are read. */
INLINE void decode_row(int format, const uint8_t *from, int64_t width, float *to) {
    vf values[2];
    int64_t column = 0;
    for (; column + PANEL <= width; column += PANEL) {
        decode_pair(format, from + format_bytes(format, column), format_bytes(format, LANES), values);
        UNROLL for (int i = 0; i < 2; i++) v_store(to + column + i * LANES, values[i]);
    }
    if (column < width) {
        uint8_t last[4 * PANEL] = {0};
        memcpy(last, from + format_bytes(format, column), format_bytes(format, width - column));
        decode_pair(format, last, format_bytes(format, LANES), values);
        for (int i = 0; column + i * LANES < width; i++) v_store(to + column + i * LANES, values[i]);
    }
}

/* Both hold whole vectors. */
INLINE void encode_row(int format, const float *from, int64_t width, uint8_t *to) {
    for (int64_t column = 0; column < width; column += LANES)
        encode(format, v_load(from + column), to + format_bytes(format, column));
}

typedef struct {
    float lowest, highest; /* both NaN if any value is not finite */
} value_range;

INLINE value_range range_of(const float *values, int64_t count) {
    vf first = v_splat(values[0]), lowest = first, highest = first;
    vi finite = ~(vi){0};
    for (int64_t i = 0; i < count; i += LANES) {
        vf v = v_select(v_lane() < (int32_t)(count - i), v_load_first(values + i, count - i), first);
        lowest = v_min(lowest, v);
        highest = v_max(highest, v);
        finite &= v_abs(v) < INFINITY;
    }
    float poison = v_fold_sum((vf)(~finite & (vi)v_splat(NAN)), 1)[0];
    return (value_range){poison - v_fold_max(-lowest, 1)[0], poison + v_fold_max(highest, 1)[0]};
}

/* What maps the largest magnitude onto `top`. The floor keeps an all-zero row from giving 0 * inf. */
INLINE float symmetric_gain(value_range range, float top) {
    float largest = -range.lowest > range.highest ? -range.lowest : range.highest;
    return top / (largest < 1e-35f ? 1e-35f : largest);
}

/* The scale that spreads a range over `steps` steps. */
INLINE float asymmetric_scale(value_range range, float steps, float floor) {
    float scale = (float)(((double)range.highest - range.lowest) / steps);
    return scale < floor ? floor : scale;
}
