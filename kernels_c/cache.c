/* Writes rows into a KV cache by slot, quantising them on the way, and reads them back. */
#include <stdatomic.h>

#include "planes.h"

#define READ_TOKENS 64 /* in one task */

typedef struct {
    const ts_plane *plane;
    const int64_t *slots;
    int64_t count, stride;
    uint8_t *rows;
    int format, parts;
    atomic_int *overflowed;
} transfer;

/* One row as floats and as codes, each with room for whole vectors and chunks, and zeroed. */
static bool row_buffers(const ts_plane *plane, float **values, uint8_t **codes) {
    size_t bytes = 4 * round_up(2 * plane->width, LANES);
    *values = ts_scratch(TASK_SCRATCH, 2 * bytes);
    if (!*values) return false;
    *codes = (uint8_t *)memset(*values, 0, 2 * bytes) + bytes;
    return true;
}

/* Turns values into unrounded codes, and stores the terms that undo it. */
static void scale_by_token(const ts_plane *plane, float *values, float *terms) {
    value_range range = range_of(values, plane->width);
    if (plane->terms == 1) {
        float gain = symmetric_gain(range, plane->format == TS_FP8 ? 448 : 127);
        for (int i = 0; i < plane->width; i += LANES) v_store(values + i, v_load(values + i) * gain);
        terms[0] = 1 / gain;
        return;
    }
    bool nibbles = plane->format == TS_INT4;
    float scale = asymmetric_scale(range, nibbles ? 15 : 255, 1e-10f), first_code = nibbles ? 0 : -128;
    for (int i = 0; i < plane->width; i += LANES)
        v_store(values + i, (v_load(values + i) - range.lowest) / scale + first_code);
    terms[0] = scale;
    terms[1] = range.lowest - first_code * scale;
}

static void scale_by_channel(const ts_plane *plane, int64_t head, float *values) {
    for (int i = 0; i < plane->width; i += LANES) {
        int64_t at = head * plane->width + i, rest = plane->width - i;
        vf v = v_load(values + i);
        if (plane->channel_offset) v -= v_load_first(plane->channel_offset + at, rest);
        v_store_first(values + i, v / v_load_first(plane->channel_scale + at, rest), rest);
    }
}

static bool overflows_f16(const float *values, int width) {
    vf largest = {0};
    for (int i = 0; i < width; i += LANES) {
        vf magnitude = v_abs(v_load(values + i));
        largest = v_max(largest, (vf)((vi)magnitude & (magnitude < INFINITY)));
    }
    return v_fold_max(largest, 1)[0] >= 65520.0f;
}

static int64_t check_part(const void *context, int64_t part) {
    const transfer *job = context;
    const ts_plane *plane = job->plane;
    float *values;
    uint8_t *codes;
    if (!row_buffers(plane, &values, &codes)) return OUT_OF_MEMORY;
    for (int64_t token = job->count * part / job->parts; token < job->count * (part + 1) / job->parts;
         token++) {
        for (int64_t head = 0; head < plane->heads && job->slots[token] >= 0; head++) {
            const uint8_t *source = job->rows + (token * plane->heads + head) * job->stride;
            FOR_FORMAT(job->format, decode_row, source, plane->width, values)
            if (overflows_f16(values, plane->width)) *job->overflowed = 1;
        }
    }
    return 0;
}

/* Returns 2 if so, and 1 if memory ran out. */
int TARGET(overflows_cache)(const ts_plane *plane, const int64_t *slots, int64_t count, const uint8_t *rows,
                            int32_t format, int64_t stride, int32_t threads) {
    if (plane->format != TS_F16 || format == TS_F16) return 0;
    atomic_int overflowed = 0;
    transfer job = {plane, slots, count, stride, (uint8_t *)rows, format, threads, &overflowed};
    return ts_run_tasks(check_part, &job, threads, threads, NULL) ? 1 : 2 * overflowed;
}

/* A task takes the pages that are `part` modulo `parts`, so that the last write to a slot always wins. */
static int64_t write_part(const void *context, int64_t part) {
    const transfer *job = context;
    const ts_plane *plane = job->plane;
    float *values;
    uint8_t *codes;
    if (!row_buffers(plane, &values, &codes)) return OUT_OF_MEMORY;
    bool verbatim =
        job->format == plane->format && joined_bytes(plane) == format_bytes(job->format, plane->width);
    for (int64_t token = 0; token < job->count; token++) {
        int64_t slot = job->slots[token], page = slot / plane->page_size, row = slot % plane->page_size;
        if (slot < 0 || page % job->parts != part) continue;
        for (int64_t head = 0; head < plane->heads; head++) {
            uint8_t *source = job->rows + (token * plane->heads + head) * job->stride;
            if (!verbatim) {
                FOR_FORMAT(job->format, decode_row, source, plane->width, values)
                if (plane->terms) scale_by_token(plane, values, plane_terms(plane, page, head, row));
                if (plane->channel_scale) scale_by_channel(plane, head, values);
                FOR_FORMAT(plane->format, encode_row, values, plane->width, codes)
            }
            copy_row(plane, plane_row(plane, page, head, row), verbatim ? source : codes, true);
        }
    }
    return 0;
}

int TARGET(write_cache)(const ts_plane *plane, const int64_t *slots, int64_t count, const uint8_t *rows,
                        int32_t format, int64_t stride, int32_t threads) {
    transfer job = {plane, slots, count, stride, (uint8_t *)rows, format, threads, NULL};
    return ts_run_tasks(write_part, &job, threads, threads, NULL);
}

static void read_row(const ts_plane *plane, int64_t slot, int64_t head, float *values, uint8_t *codes,
                     float *to) {
    int64_t page = slot / plane->page_size, row = slot % plane->page_size;
    copy_row(plane, plane_row(plane, page, head, row), codes, false);
    FOR_FORMAT(plane->format, decode_row, codes, plane->width, values)
    const float *terms = plane->terms ? plane_terms(plane, page, head, row) : NULL;
    for (int i = 0; i < plane->width; i += LANES) {
        int64_t at = head * plane->width + i, rest = plane->width - i;
        vf v = v_load(values + i) * decode_gain(plane->format);
        if (plane->terms > 0) v *= terms[0];
        if (plane->terms > 1) v += terms[1];
        if (plane->channel_scale) v *= v_load_first(plane->channel_scale + at, rest);
        if (plane->channel_offset) v += v_load_first(plane->channel_offset + at, rest);
        v_store_first(to + i, v, rest);
    }
}

static int64_t read_tokens(const void *context, int64_t task) {
    const transfer *job = context;
    const ts_plane *plane = job->plane;
    float *values;
    uint8_t *codes;
    if (!row_buffers(plane, &values, &codes)) return OUT_OF_MEMORY;
    for (int64_t token = task * READ_TOKENS; token < least(job->count, (task + 1) * READ_TOKENS); token++) {
        for (int64_t head = 0; head < plane->heads; head++) {
            float *to = (float *)(job->rows + (token * plane->heads + head) * job->stride);
            if (job->slots[token] < 0) memset(to, 0, 4 * plane->width);
            else read_row(plane, job->slots[token], head, values, codes, to);
        }
    }
    return 0;
}

int TARGET(read_cache)(const ts_plane *plane, const int64_t *slots, int64_t count, float *rows,
                       int64_t stride, int32_t threads) {
    transfer job = {
        .plane = plane, .slots = slots, .count = count, .stride = stride, .rows = (uint8_t *)rows};
    return ts_run_tasks(read_tokens, &job, ceil_div(count, READ_TOKENS), threads, NULL);
}
