/* See panels.h. A narrow panel and its output are [vector][row][LANES]; a wide one is [column][row]. */
#include "panels.h"

#define BROADCAST_SUMS 12 /* + 2 vectors + 1 broadcast = 15 of AVX2's 16 registers */
#define OUTPUT_KEYS 32    /* that a narrow panel sums at a time: they must stay in L1 at any stride */

INLINE int column_of(const stored_tile *tile, int vector) { return (int)least(vector * LANES, tile->last_column); }

/* Vectors of each row of a narrow panel's output that are summed together. */
INLINE int output_vectors(int rows) { return rows == 4 ? 2 : 4; }

/* ---- Tiles ---- */

void tile_lay_out(stored_tile *tile, arena *memory, const ts_plane *plane, int width, int64_t keys, bool wide) {
    int vectors = (int)ceil_div(width, LANES), format = plane->format;
    bool chunked = is_chunked(plane);
    bool in_place = chunked ? plane->chunk % LANES == 0 : width >= LANES;
    *tile = (stored_tile){.plane = plane, .width = width, .vectors = vectors, .last_column = (vectors - 1) * LANES};
    if (in_place && !chunked) tile->last_column = (int)round_up(width, format == TS_INT4 ? 2 : 1) - LANES;
    tile->offsets = arena_take(memory, round_up(vectors, 4) * sizeof *tile->offsets);
    tile->rows = arena_take(memory, (keys + KEY_PADDING) * sizeof *tile->rows);
    if (!in_place) {
        tile->staging_stride = round_up(joined_bytes(plane), 4 * LANES);
        tile->staging = arena_take(memory, keys * tile->staging_stride);
    }
    if (wide) { /* an odd number of cache lines, so that a column's elements fall in different sets */
        tile->decoded_stride = round_up(vectors * LANES, 16) | 16;
        tile->decoded = arena_take(memory, keys * tile->decoded_stride * sizeof(float));
    }
    if (!memory->base) return;

    if (tile->staging) memset(tile->staging, 0, keys * tile->staging_stride);
    for (int vector = 0; vector < round_up(vectors, 4); vector++) {
        int column = column_of(tile, vector), chunk = chunked && in_place ? column / plane->chunk : 0;
        tile->offsets[vector] = chunk * plane->chunk_stride + format_bytes(format, column - chunk * plane->chunk);
    }
}

INLINE void decode_tile(int format, const stored_tile *tile, int64_t keys) {
    const int64_t *offsets = tile->offsets;
    int last = tile->vectors - 1, last_column = tile->last_column;
    for (int64_t key = 0; key < keys; key++) {
        const uint8_t *row = tile->rows[key];
        float *to = tile->decoded + key * tile->decoded_stride;
        _Pragma("GCC unroll 4") for (int vector = 0; vector < last; vector++)
            v_store(to + vector * LANES, decode(format, row + offsets[vector]));
        v_store(to + last_column, decode(format, row + offsets[last]));
    }
}

void tile_ready(stored_tile *tile, int64_t keys) {
    for (int64_t key = 0; tile->staging && key < keys; key++) {
        uint8_t *staged = tile->staging + key * tile->staging_stride;
        copy_row(tile->plane, (uint8_t *)tile->rows[key], staged, false);
        tile->rows[key] = staged;
    }
    /* Register tiles run past the last key. They reread it: an unused slot may hold NaN, or not exist. */
    for (int spare = 0; spare < KEY_PADDING; spare++) tile->rows[keys + spare] = tile->rows[keys - 1];
    if (tile->decoded) FOR_FORMAT(tile->plane->format, decode_tile, tile, keys)
}

/* ---- Panels ---- */

void panel_load(float *panel, panel_shape shape, const stored_tile *tile, const float *const *rows, float factor) {
    for (int vector = 0; vector < tile->vectors; vector++) {
        int column = shape.wide ? vector * LANES : column_of(tile, vector);
        vi fresh = v_lane() + column >= vector * LANES; /* columns that an early start repeats count once */
        for (int first = 0; first < shape.lanes; first += LANES) {
            vf block[LANES];
            UNROLL for (int i = 0; i < LANES; i++) {
                block[i] = (vf){0};
                if (first + i >= shape.rows) continue;
                block[i] = (vf)((vi)(v_load_first(rows[first + i] + column, tile->width - column) * factor) & fresh);
            }
            if (shape.wide) v_transpose(block);
            UNROLL for (int i = 0; i < LANES; i++) {
                if (shape.wide) v_store(panel + (column + i) * shape.lanes + first, block[i]);
                else if (i < shape.lanes) v_store(panel + (vector * shape.lanes + i) * LANES, block[i]);
            }
        }
    }
}

void panel_store(const float *output, panel_shape shape, const stored_tile *tile, float *const *rows,
                 const float *factors) {
    for (int first = 0; first < shape.rows; first += LANES) {
        for (int vector = 0; vector < tile->vectors; vector++) {
            int column = shape.wide ? vector * LANES : column_of(tile, vector);
            vf block[LANES];
            UNROLL for (int i = 0; i < LANES; i++) {
                if (shape.wide) block[i] = v_load(output + (column + i) * shape.lanes + first);
                else block[i] = v_load(output + (vector * shape.lanes + i % shape.lanes) * LANES);
            }
            if (shape.wide) v_transpose(block);
            UNROLL for (int i = 0; i < LANES; i++)
                if (first + i < shape.rows)
                    v_store_first(rows[first + i] + column, block[i] * factors[first + i], tile->width - column);
        }
    }
}

/* ---- Many rows ---- */

INLINE void broadcast_block(int items, int across, const broadcast_operands *in, int64_t first) {
    vf sums[BROADCAST_SUMS][2];
    UNROLL for (int item = 0; item < items; item++) sums[item][0] = sums[item][1] = (vf){0};
    const float *scalars = in->scalars + first * in->item_stride, *vectors = in->vectors;
    int64_t item_stride = in->item_stride, step_stride = in->step_stride;
    _Pragma("GCC unroll 2") for (int64_t step = in->steps; step > 0; step--) {
        UNROLL for (int item = 0; item < items; item++) {
            vf scalar = v_splat(scalars[item * item_stride]);
            UNROLL for (int part = 0; part < across; part++)
                sums[item][part] = v_fma(scalar, v_load(vectors + part * LANES), sums[item][part]);
        }
        scalars += step_stride;
        vectors += across * LANES;
    }
    float *result = in->result + first * across * LANES;
    const float *keep = in->keep;
    UNROLL for (int item = 0; item < items; item++) {
        UNROLL for (int part = 0; part < across; part++) {
            float *to = result + (item * across + part) * LANES;
            v_store(to, keep ? v_fma(v_load(keep + part * LANES), v_load(to), sums[item][part]) : sums[item][part]);
        }
    }
}

/* Leftover items go to smaller instances of the same block. */
INLINE void broadcast_items(int across, const broadcast_operands *in, int64_t items, prefetcher *ahead) {
    const int whole = BROADCAST_SUMS / across;
    int64_t item = 0;
    /* Two blocks of 4 fill the FMA pipes; a block of 6 and one of 2 would not. */
    for (; items - item >= whole && items - item != 8; item += whole) {
        prefetch_turn(ahead);
        broadcast_block(whole, across, in, item);
    }
    for (; items - item >= 4; item += 4) broadcast_block(4, across, in, item);
    for (; items - item >= 2; item += 2) broadcast_block(2, across, in, item);
    if (item < items) broadcast_block(1, across, in, item);
}

void broadcast_product(broadcast_operands in, int64_t items, int lanes, prefetcher *ahead) {
    if (lanes == PANEL) broadcast_items(2, &in, items, ahead);
    else broadcast_items(1, &in, items, ahead);
}

/* ---- Few rows ---- */

INLINE void dot_scores(int format, int rows, const stored_tile *tile, int64_t first, int64_t keys,
                       const float *panel, float *scores, bool add, prefetcher *ahead) {
    const int together = DOT_SUMS / rows;
    const int64_t *offsets = tile->offsets;
    int vectors = tile->vectors;
    for (int64_t key = 0; key < keys; key += together) {
        prefetch_turn(ahead);
        const uint8_t *const *stored = tile->rows + first + key;
        vf sums[DOT_SUMS]; /* [key][row] */
        UNROLL for (int i = 0; i < DOT_SUMS; i++) sums[i] = (vf){0};
        _Pragma("GCC unroll 2") for (int vector = 0; vector < vectors; vector++) {
            const float *query = panel + vector * rows * LANES;
            UNROLL for (int k = 0; k < together; k++) {
                vf decoded = decode(format, stored[k] + offsets[vector]);
                UNROLL for (int row = 0; row < rows; row++)
                    sums[k * rows + row] = v_fma(decoded, v_load(query + row * LANES), sums[k * rows + row]);
            }
        }
        UNROLL for (int i = 0; i < DOT_SUMS; i += LANES) {
            float *to = scores + key * rows + i;
            v_store(to, add ? v_load(to) + v_sum_each(sums + i) : v_sum_each(sums + i));
        }
    }
}

INLINE void weighted_rows(int format, int rows, const stored_tile *tile, int64_t first, int64_t keys,
                          const float *weights, const float *keep, float *output, prefetcher *ahead) {
    const int together = output_vectors(rows);
    const uint8_t *const *stored = tile->rows + first;
    for (int vector = 0; vector < tile->vectors; vector += together) {
        prefetch_turn(ahead);
        vf sums[4][4]; /* [vector][row]; at most 8 are used */
        int64_t offsets[4];
        UNROLL for (int v = 0; v < together; v++) {
            offsets[v] = tile->offsets[vector + v];
            UNROLL for (int row = 0; row < rows; row++) sums[v][row] = (vf){0};
        }
        _Pragma("GCC unroll 2") for (int64_t key = 0; key < keys; key++) {
            UNROLL for (int v = 0; v < together; v++) {
                vf decoded = decode(format, stored[key] + offsets[v]);
                UNROLL for (int row = 0; row < rows; row++)
                    sums[v][row] = v_fma(decoded, v_splat(weights[key * rows + row]), sums[v][row]);
            }
        }
        UNROLL for (int v = 0; v < together; v++) {
            UNROLL for (int row = 0; row < rows; row++) {
                float *to = output + ((vector + v) * rows + row) * LANES;
                v_store(to, v_fma(v_splat(keep[row]), v_load(to), sums[v][row]));
            }
        }
    }
}

#define FOR_ROWS(format, rows, body, ...)            \
    if (rows == 1) body(format, 1, __VA_ARGS__);      \
    else if (rows == 2) body(format, 2, __VA_ARGS__); \
    else body(format, 4, __VA_ARGS__)

/* ---- The products ---- */

void score_product(const stored_tile *tile, int64_t first, int64_t keys, panel_shape shape, const float *panel,
                   float *scores, bool add, prefetcher *ahead) {
    if (!shape.wide) {
        FOR_FORMAT(tile->plane->format, FOR_ROWS, shape.lanes, dot_scores, tile, first, keys, panel, scores, add, ahead)
        return;
    }
    broadcast_operands in = {
        .scalars = tile->decoded + first * tile->decoded_stride, .item_stride = tile->decoded_stride,
        .step_stride = 1, .steps = tile->width, .vectors = panel,
        .keep = add ? all_ones() : NULL, .result = scores,
    };
    broadcast_product(in, keys, shape.lanes, ahead);
}

void output_product(const stored_tile *tile, int64_t first, int64_t keys, panel_shape shape, const float *scores,
                    const float *keep, float *output, prefetcher *ahead) {
    if (!shape.wide) {
        for (int64_t key = 0; key < keys; key += OUTPUT_KEYS, keep = all_ones())
            FOR_FORMAT(tile->plane->format, FOR_ROWS, shape.lanes, weighted_rows, tile, first + key,
                       least(OUTPUT_KEYS, keys - key), scores + key * shape.lanes, keep, output, ahead)
        return;
    }
    broadcast_operands in = {
        .scalars = tile->decoded + first * tile->decoded_stride, .item_stride = 1,
        .step_stride = tile->decoded_stride, .steps = keys, .vectors = scores,
        .keep = keep, .result = output,
    };
    broadcast_product(in, tile->width, shape.lanes, ahead);
}

int64_t product_turns(const stored_tile *tile, int64_t keys, panel_shape shape, bool output) {
    if (shape.wide) return most((output ? tile->width : keys) * shape.lanes / (BROADCAST_SUMS * LANES) - 1, 0);
    if (output) return ceil_div(keys, OUTPUT_KEYS) * ceil_div(tile->vectors, output_vectors(shape.lanes));
    return ceil_div(keys * shape.lanes, DOT_SUMS);
}
