/* The order in which quantised weights and their activations are stored for packed_matmul.c.
 *
 * Each group of inputs is padded with zeros to whole steps of 8, so that a step has one scale.
 * Weights are [batch][panel][step]; a panel is PANEL output columns, each with its own 32-bit lane:
 *
 *   8 bits: a step is [8 / DOT_DEPTH][column][DOT_DEPTH] bytes, each code + DOT_BIAS.
 *   4 bits: a step is [column][4] bytes, each code + 8. Inputs 0-3 are the low halves, 4-7 the high.
 *
 * A row of activations is its padded inputs. Integer ones are followed by their running sum at the start of
 * each step, from which the bias and zero point of any range of steps can be taken back out.
 */
#pragma once

#include "formats.h"

#define STEP 8

INLINE int64_t group_count(const ts_packed *w) { return ceil_div(w->k, w->group); }
INLINE int64_t group_steps(const ts_packed *w) { return ceil_div(w->group, STEP); }
INLINE int64_t step_count(const ts_packed *w) { return group_count(w) * group_steps(w); }
INLINE int64_t panel_count(const ts_packed *w) { return ceil_div(w->n, PANEL); }
INLINE int step_bytes(int bits) { return PANEL * bits; }
INLINE int code_bias(int bits) { return bits == 4 ? 8 : DOT_BIAS; }

/* The first step that starts at or after input `k`. A tile's edges are rounded up with it. */
INLINE int64_t step_at(const ts_packed *w, int64_t k) {
    return k / w->group * group_steps(w) + ceil_div(k % w->group, STEP);
}

/* `panel` counts over all batches. */
INLINE uint8_t *panel_codes(const ts_packed *w, int64_t panel) {
    return w->codes + panel * step_count(w) * step_bytes(w->bits);
}

INLINE int input_bytes(int bits, bool integer) { return !integer ? 4 : bits == 4 ? 1 : sizeof(dot_input); }
INLINE int64_t running_sums_offset(const ts_packed *w) {
    return step_count(w) * STEP * input_bytes(w->bits, true);
}
