/* Turns a row of floats into signed codes with a scale, and perhaps a zero point, for each group. */
#pragma once

#include "formats.h"

/* `codes` has LANES spare bytes. A group with a value that is not finite gets a NaN scale. */
static inline void quantize_row(const ts_quantizer *how, int64_t row, const float *values, int64_t width,
                                int64_t group, int8_t *codes) {
    float highest = (float)(1 << (how->bits - 1)) - 1, lowest = -highest - 1;
    for (int64_t first = 0, at = row * ceil_div(width, group); first < width; first += group, at++) {
        int64_t count = least(group, width - first);
        float gain = 0;
        if (!how->given) {
            value_range range = range_of(values + first, count);
            if (how->symmetric) {
                gain = symmetric_gain(range, highest);
                how->scale[at] = 1 / gain;
            } else { /* 0 stays in range, so that the zero point is a code */
                if (range.lowest > 0) range.lowest = 0;
                if (range.highest < 0) range.highest = 0;
                how->scale[at] = asymmetric_scale(range, highest - lowest, 1e-35f);
                how->zero[at] = lowest - rintf(range.lowest / how->scale[at]);
            }
        }
        float scale = how->scale[at], zero = how->zero ? how->zero[at] : 0;
        for (int64_t i = first; i < first + count; i += LANES) {
            vf v = v_load_first(values + i, width - i);
            vf steps = v_float(saturate(gain ? v * gain : v / scale, lowest - zero, highest - zero));
            encode(TS_INT8, steps + zero, (uint8_t *)codes + i);
        }
    }
}
