/* What happens between attention's two products: scores are changed and masked, then become weights.
 *
 * Scores are [key][row]. A vector holds some rows of one key, or for a narrow panel all rows of several
 * keys. Either way a lane always belongs to the same row, so each row's state is kept by lane.
 */
#pragma once

#include "kv_tiles.h"
#include "vector_math.h"

typedef struct {
    float maximum[PANEL];
    float sum[PANEL];        /* of exp(score - maximum); a row's lanes each hold a share */
    float offset_sum[PANEL]; /* the same, with each term times its value's offset */
    float keep[PANEL];       /* what the last tile multiplied everything older by */
    float query_sum[PANEL];  /* what a key's offset is multiplied by */
    float position[PANEL], key_begin[PANEL], key_end[PANEL], slope[PANEL], shift[PANEL];
    const float *bias[PANEL];
    float *query, *rope_query, *output;
    panel_shape shape;
    int first_row;
    float any_begin, any_end; /* some row sees the keys in this range */
    float all_begin, all_end; /* every row does */
} query_panel;

/* The vectors of a panel's scores that hold the same lanes. */
typedef struct {
    float *scores;
    int64_t keys, step; /* step is the keys in a vector */
    int lanes, lane;    /* of the panel; the first that these vectors hold */
} score_strip;

INLINE float *strip_at(score_strip strip, int64_t key) {
    return strip.scores + key * strip.lanes + strip.lane;
}

/* For the vector that starts at `key`, each lane's entry of an array over keys. */
INLINE vf per_key(score_strip strip, const float *array, int64_t key) {
    if (strip.step == 1) return v_splat(array[key]);
    return v_lookup(v_load(array + key), v_lane() >> __builtin_ctz(strip.lanes));
}

#define FOR_STRIPS(strip, panel, scores, keys)                                                           \
    for (score_strip strip = {scores, keys, most(LANES / panel->shape.lanes, 1), panel->shape.lanes, 0}; \
         strip.lane < strip.lanes; strip.lane += LANES)
#define FOR_KEYS(key, strip) for (int64_t key = 0; key < strip.keys; key += strip.step)

/* q . (code * scale + offset) = (q . code) * scale + sum(q) * offset */
INLINE void dequantize_scores(score_strip strip, const query_panel *panel, const float *scales,
                              const float *offsets) {
    vf query_sum = v_load(panel->query_sum + strip.lane);
    FOR_KEYS(key, strip) {
        vf score = v_load(strip_at(strip, key)) * per_key(strip, scales, key);
        v_store(strip_at(strip, key),
                offsets ? v_fma(query_sum, per_key(strip, offsets, key), score) : score);
    }
}

/* Masking comes after this: tanh would turn -inf back into a finite score. */
INLINE void change_scores(score_strip strip, const query_panel *panel, const ts_score_options *options,
                          const float *positions) {
    vf shift = v_load(panel->shift + strip.lane), slope = v_load(panel->slope + strip.lane);
    vf position = v_load(panel->position + strip.lane);
    vf lowest = v_splat(options->lowest), highest = v_splat(options->highest);
    float softcap = options->softcap, inverse_softcap = softcap ? 1 / softcap : 0;
    FOR_KEYS(key, strip) {
        vf score = v_min(highest, v_max(lowest, v_load(strip_at(strip, key)) + shift));
        if (softcap) score = softcap * v_tanh(score * inverse_softcap);
        if (options->alibi) {
            vf distance = per_key(strip, positions, key) - position;
            if (options->alibi == TS_ALIBI_SQRT) distance = v_with_sign(v_sqrt(v_abs(distance)), distance);
            score = v_fma(slope, distance, score);
        }
        v_store(strip_at(strip, key), score);
    }
}

INLINE void add_bias(float *scores, int64_t keys, const query_panel *panel, const ts_score_options *options,
                     const float *positions) {
    for (int64_t key = 0; key < keys; key++) {
        int64_t column = bias_column(options, (int64_t)positions[key]);
        float *score = scores + key * panel->shape.lanes;
        for (int row = 0; row < panel->shape.rows; row++) {
            float bias = panel->bias[row][column];
            score[row] = bias == -INFINITY ? bias : score[row] + bias;
        }
    }
}

INLINE void mask_scores(score_strip strip, const query_panel *panel, const float *positions) {
    vf begin = v_load(panel->key_begin + strip.lane), end = v_load(panel->key_end + strip.lane);
    FOR_KEYS(key, strip) {
        vf position = per_key(strip, positions, key);
        vi seen = (position >= begin) & (position < end);
        v_store(strip_at(strip, key), v_select(seen, v_load(strip_at(strip, key)), v_splat(-INFINITY)));
    }
}

/* One step of online softmax. Scores become exp(score - the new maximum). */
INLINE void update_softmax(score_strip strip, query_panel *panel) {
    vf old_maximum = v_load(panel->maximum + strip.lane), maximum = old_maximum;
    FOR_KEYS(key, strip) maximum = v_max(maximum, v_load(strip_at(strip, key)));
    maximum = v_fold_max(maximum, strip.lanes);
    /* A row that has seen no key yet has a maximum of -inf, and -inf minus -inf is NaN. */
    vf reference = v_select(maximum == -INFINITY, (vf){0}, maximum), sum = {0};
    FOR_KEYS(key, strip) {
        vf weight = v_exp(v_load(strip_at(strip, key)) - reference);
        v_store(strip_at(strip, key), weight);
        sum += weight;
    }
    vf keep = v_exp(old_maximum - reference);
    v_store(panel->maximum + strip.lane, maximum);
    v_store(panel->keep + strip.lane, keep);
    v_store(panel->sum + strip.lane, v_fma(keep, v_load(panel->sum + strip.lane), sum));
}

/* weight * (code * scale + offset) = (weight * scale) * code + weight * offset */
INLINE void dequantize_weights(score_strip strip, query_panel *panel, const float *scales,
                               const float *offsets) {
    vf offset_sum = {0};
    FOR_KEYS(key, strip) {
        vf weight = v_load(strip_at(strip, key));
        if (offsets) offset_sum = v_fma(weight, per_key(strip, offsets, key), offset_sum);
        v_store(strip_at(strip, key), weight * per_key(strip, scales, key));
    }
    float *total = panel->offset_sum + strip.lane;
    v_store(total, v_fma(v_load(panel->keep + strip.lane), v_load(total), offset_sum));
}
