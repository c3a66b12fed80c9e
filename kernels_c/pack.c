/* Quantises weights and activations, and stores them in the order that packed.h describes. */
#include "packed.h"
#include "quantize.h"

#define TASK_VALUES 16384 /* of activations, so that a short call stays on one thread */

typedef struct {
    const ts_packed *w;
    const ts_quantizer *quantizer;
    const uint8_t *source;
    int format;
    int64_t rows, task_rows;
    uint8_t *packed;
} packing;

typedef struct {
    float *values;
    int8_t *codes, *padded;
} row_buffers;

static bool take_buffers(row_buffers *buffers, const ts_packed *w, int padded_rows) {
    arena memory = {0};
    for (int pass = 0; pass < 2; pass++) {
        if (pass && !arena_open(&memory)) return false;
        buffers->values = arena_take(&memory, round_up(w->k, LANES) * sizeof(float));
        buffers->codes = arena_take(&memory, w->k + LANES);
        buffers->padded = arena_take(&memory, padded_rows * step_count(w) * STEP + PANEL);
    }
    return true;
}

static void pad_groups(const ts_packed *w, const void *from, int item_bytes, void *to) {
    int64_t group = w->group % STEP ? w->group : w->k, padded = group_steps(w) * STEP;
    int64_t total = step_count(w) * STEP;
    for (int64_t k = 0, at = 0; k < w->k; k += group, at += padded) {
        int64_t count = least(group, w->k - k), end = k + count == w->k ? total : at + padded;
        memcpy((uint8_t *)to + at * item_bytes, (const uint8_t *)from + k * item_bytes, count * item_bytes);
        memset((uint8_t *)to + (at + count) * item_bytes, 0, (end - at - count) * item_bytes);
    }
}

/* One row of the source as padded codes, quantised in groups of `group` unless it holds codes already. */
static void row_codes(const packing *job, const row_buffers *buffers, int64_t row, int64_t group,
                      int8_t *padded) {
    int64_t k = job->w->k;
    const uint8_t *source = job->source + row * format_bytes(job->format, k);
    if (job->format != TS_INT8) {
        FOR_FORMAT(job->format, decode_row, source, k, buffers->values)
        quantize_row(job->quantizer, row, buffers->values, k, group, buffers->codes);
        source = (const uint8_t *)buffers->codes;
    }
    pad_groups(job->w, source, 1, padded);
}

/* ---- Weights ---- */

int64_t TARGET(packed_bytes)(const ts_packed *w) {
    return panel_count(w) * step_count(w) * step_bytes(w->bits);
}

/* Moves one column's step between 8 consecutive codes and its place in a panel's step. */
INLINE void move_step(int bits, bool pack, int8_t *codes, uint8_t *step, int column) {
    const uint64_t each = 0x0101010101010101, nibbles = 0x0f0f0f0f;
    uint64_t word = 0;
    if (pack) memcpy(&word, codes, STEP);
    if (bits == 8) {
        if (pack) word ^= DOT_BIAS * each;
        UNROLL for (int k = 0; k < STEP; k += DOT_DEPTH) {
            uint8_t *lane = step + k * PANEL + column * DOT_DEPTH, *part = (uint8_t *)&word + k;
            memcpy(pack ? lane : part, pack ? part : lane, DOT_DEPTH);
        }
        word ^= DOT_BIAS * each;
        if (!pack) memcpy(codes, &word, STEP);
    } else if (pack) {
        uint32_t lane = (uint32_t)((word & nibbles) | ((word >> 32) & nibbles) << 4) ^ 0x88888888;
        memcpy(step + 4 * column, &lane, 4);
    } else {
        for (int k = 0; k < STEP; k++) codes[k] = ((step[4 * column + k % 4] >> (k / 4 * 4)) & 15) - 8;
    }
}

INLINE void move_panel(int bits, bool pack, const ts_packed *w, int64_t panel, int8_t *padded) {
    int64_t steps = step_count(w);
    uint8_t *stored = panel_codes(w, panel);
    /* A column at a time over a short stretch: the rows of `padded` often share their cache sets. */
    for (int64_t first = 0; first < steps; first += 32)
        for (int column = 0; column < PANEL; column++)
            for (int64_t step = first; step < least(first + 32, steps); step++)
                move_step(bits, pack, padded + (column * steps + step) * STEP,
                          stored + step * step_bytes(bits), column);
}

static int64_t pack_panel(const void *context, int64_t panel) {
    const packing *job = context;
    const ts_packed *w = job->w;
    row_buffers buffers;
    if (!take_buffers(&buffers, w, PANEL)) return OUT_OF_MEMORY;
    int64_t batch = panel / panel_count(w), first = panel % panel_count(w) * PANEL,
            width = step_count(w) * STEP;
    for (int column = 0; column < PANEL; column++) {
        int8_t *padded = buffers.padded + column * width;
        if (first + column < w->n) row_codes(job, &buffers, batch * w->n + first + column, w->group, padded);
        else memset(padded, 0, width);
    }
    if (w->bits == 8) move_panel(8, true, w, panel, buffers.padded);
    else move_panel(4, true, w, panel, buffers.padded);
    return 0;
}

int TARGET(pack_weights)(const ts_packed *w, const ts_quantizer *quantizer, const uint8_t *weights,
                         int32_t format, int32_t batch, int32_t threads) {
    packing job = {.w = w, .quantizer = quantizer, .source = weights, .format = format};
    return ts_run_tasks(pack_panel, &job, batch * panel_count(w), threads, NULL);
}

int TARGET(unpack_weights)(const ts_packed *w, int32_t batch, int8_t *codes) {
    row_buffers buffers;
    if (!take_buffers(&buffers, w, PANEL)) return 1;
    for (int64_t panel = 0; panel < batch * panel_count(w); panel++) {
        if (w->bits == 8) move_panel(8, false, w, panel, buffers.padded);
        else move_panel(4, false, w, panel, buffers.padded);
        for (int column = 0; column < least(PANEL, w->n - panel % panel_count(w) * PANEL);
             column++, codes += w->k)
            for (int64_t k = 0; k < w->k; k += w->group)
                memcpy(codes + k, buffers.padded + (column * step_count(w) + step_at(w, k)) * STEP,
                       least(w->group, w->k - k));
    }
    return 0;
}

/* ---- Activations ---- */

int64_t TARGET(activation_row_bytes)(const ts_packed *w, int32_t integer) {
    int64_t bytes =
        step_count(w) * STEP * input_bytes(w->bits, integer) + (integer ? 4 * (step_count(w) + 1) : 0);
    return round_up(bytes, 64) | 64; /* an odd number of cache lines, so that rows fall in different sets */
}

static void store_integer_row(const ts_packed *w, const int8_t *restrict codes, uint8_t *restrict to) {
    uint32_t *sums = (uint32_t *)(to + running_sums_offset(w)), sum = 0;
    int64_t steps = step_count(w);
    for (int64_t step = 0; step < steps; step++) {
        sums[step] = sum;
        UNROLL for (int k = 0; k < STEP; k++) sum += codes[step * STEP + k];
    }
    sums[steps] = sum;
    if (input_bytes(w->bits, true) == 1) {
        memcpy(to, codes, steps * STEP);
        return;
    }
    for (int64_t k = 0; k < steps * STEP; k += PANEL)
        v_store_first(to + 2 * k, (vf)v_load_i8_pair(codes + k), (steps * STEP - k) / 2);
}

static int64_t pack_rows(const void *context, int64_t task) {
    const packing *job = context;
    const ts_packed *w = job->w;
    bool integer = job->quantizer || job->format == TS_INT8;
    row_buffers buffers;
    if (!take_buffers(&buffers, w, 1)) return OUT_OF_MEMORY;
    for (int64_t row = task * job->task_rows; row < least(job->rows, (task + 1) * job->task_rows); row++) {
        uint8_t *to = job->packed + row * TARGET(activation_row_bytes)(w, integer);
        if (integer) {
            row_codes(job, &buffers, row, w->k, buffers.padded);
            store_integer_row(w, buffers.padded, to);
        } else {
            pad_groups(w, job->source + row * w->k * sizeof(float), sizeof(float), to);
        }
    }
    return 0;
}

int TARGET(pack_activations)(const ts_packed *w, const ts_quantizer *quantizer, const uint8_t *x,
                             int32_t format, int64_t rows, uint8_t *packed, int32_t threads) {
    packing job = {w, quantizer, x, format, rows, ceil_div(TASK_VALUES, w->k), packed};
    return ts_run_tasks(pack_rows, &job, ceil_div(rows, job.task_rows), threads, NULL);
}
