/* See panels.h. A narrow panel and its output are [vector][row][LANES]; a wide one is [column][row]. */
#include "panels.h"

#define BROADCAST_SUMS 12 /* + 2 vectors + 1 broadcast = 15 of AVX2's 16 registers; AVX-512 fits twice */
#define TURN_STEPS 4      /* of a broadcast block, between prefetches */
#define TURN_LINES 2      /* enough for 16 rows on a 16-bit cache */
#define OUTPUT_KEYS 64    /* that a narrow panel sums at a time, so that they stay in L1 */

INLINE int column_of(const stored_tile *tile, int vector) {
    return (int)least(vector / 2 * PANEL, tile->last_column) + vector % 2 * LANES;
}

/* ---- Tiles ---- */

void tile_lay_out(stored_tile *tile, arena *memory, const ts_plane *plane, int width, int64_t keys,
                  bool wide) {
    int pairs = (int)ceil_div(width, PANEL), format = plane->format, chunk = plane->chunk;
    bool chunked = is_chunked(plane);
    /* A pair lies within a chunk, or each of its vectors is a chunk. */
    bool straddles = chunked && chunk == LANES && format != TS_FP8;
    bool in_place = chunked ? chunk % PANEL == 0 || straddles : width >= PANEL;
    *tile = (stored_tile){
        .plane = plane,
        .format = format == TS_FP8 && plane->terms ? FINITE_FP8 : format,
        .width = width,
        .pairs = pairs,
        .last_column = (pairs - 1) * PANEL,
        .gap = straddles ? plane->chunk_stride : format_bytes(format, LANES),
    };
    if (in_place && !chunked) tile->last_column = (int)round_up(width, format == TS_INT4 ? 2 : 1) - PANEL;
    if (straddles) tile->last_column = (int)least(tile->last_column, round_up(plane->width, chunk) - PANEL);
    tile->offsets = arena_take(memory, (pairs + 1) * sizeof *tile->offsets);
    tile->rows = arena_take(memory, (keys + KEY_PADDING) * sizeof *tile->rows);
    if (!in_place) {
        tile->staging_stride = round_up(joined_bytes(plane), 4 * PANEL);
        tile->staging = arena_take(memory, keys * tile->staging_stride);
    }
    if (wide) { /* an odd number of cache lines, so that a column's elements fall in different sets */
        tile->decoded_stride = round_up(pairs * PANEL, 16) | 16;
        tile->decoded = arena_take(memory, keys * tile->decoded_stride * sizeof(float));
    }
    if (!memory->base) return;

    if (tile->staging) memset(tile->staging, 0, keys * tile->staging_stride);
    for (int pair = 0; pair <= pairs; pair++) { /* the spare one repeats the last */
        int column = column_of(tile, 2 * pair), piece = chunked && in_place ? column / chunk : 0;
        tile->offsets[pair] = piece * plane->chunk_stride + format_bytes(format, column - piece * chunk);
    }
}

INLINE void decode_tile(int format, const stored_tile *tile, int64_t keys) {
    const int64_t *offsets = tile->offsets;
    int64_t pairs = tile->pairs, last_column = tile->last_column, gap = tile->gap;
    for (int64_t key = 0; key < keys; key++) {
        const uint8_t *row = tile->rows[key];
        float *to = tile->decoded + key * tile->decoded_stride;
        _Pragma("GCC unroll 2") for (int64_t pair = 0; pair < pairs; pair++) {
            vf values[2];
            decode_pair(format, row + offsets[pair], gap, values);
            UNROLL for (int i = 0; i < 2; i++) {
                v_store(to + least(pair * PANEL, last_column) + i * LANES, values[i]);
            }
        }
    }
}

void tile_ready(stored_tile *tile, int64_t keys) {
    for (int64_t key = 0; tile->staging && key < keys; key++) {
        uint8_t *staged = tile->staging + key * tile->staging_stride;
        copy_row(tile->plane, (uint8_t *)tile->rows[key], staged, false);
        tile->rows[key] = staged;
    }
    /* Register tiles run past the last key. They reread it: an unused slot may hold NaN, or not exist. */
    const uint8_t **spare = tile->rows + keys, *last = spare[-1];
    UNROLL for (int i = 0; i < KEY_PADDING; i++) spare[i] = last;
    if (tile->decoded) FOR_FORMAT(tile->format, decode_tile, tile, keys)
}

/* ---- Panels ---- */

static void load_wide(float *panel, panel_shape shape, int width, const float *const *rows, float factor) {
    for (int first = 0; first < shape.lanes; first += LANES) {
        for (int column = 0; column < width; column += LANES) {
            vf block[LANES];
            UNROLL for (int i = 0; i < LANES; i++) {
                block[i] = first + i < shape.rows
                               ? v_load_first(rows[first + i] + column, width - column) * factor
                               : (vf){0};
            }
            v_transpose(block);
            UNROLL for (int i = 0; i < LANES; i++) {
                v_store(panel + (column + i) * shape.lanes + first, block[i]);
            }
        }
    }
}

static void store_wide(const float *output, panel_shape shape, int width, float *const *rows,
                       const float *factors) {
    for (int first = 0; first < shape.rows; first += LANES) {
        for (int column = 0; column < width; column += LANES) {
            vf block[LANES];
            UNROLL for (int i = 0; i < LANES; i++) {
                block[i] = v_load(output + (column + i) * shape.lanes + first);
            }
            v_transpose(block);
            UNROLL for (int i = 0; i < LANES; i++) {
                if (first + i < shape.rows)
                    v_store_first(rows[first + i] + column, block[i] * factors[first + i], width - column);
            }
        }
    }
}

void panel_load(float *panel, panel_shape shape, const stored_tile *tile, const float *const *rows,
                float factor) {
    if (shape.wide) {
        load_wide(panel, shape, tile->width, rows, factor);
        return;
    }
    for (int vector = 0; vector < 2 * tile->pairs; vector++) {
        int column = column_of(tile, vector);
        vi fresh =
            v_lane() + column >= vector / 2 * PANEL; /* columns that an early start repeats count once */
        for (int row = 0; row < shape.lanes; row++, panel += LANES) {
            vf values = row < shape.rows ? v_load_first(rows[row] + column, tile->width - column) : (vf){0};
            v_store(panel, (vf)((vi)(values * factor) & fresh));
        }
    }
}

void panel_store(const float *output, panel_shape shape, const stored_tile *tile, float *const *rows,
                 const float *factors) {
    if (shape.wide) {
        store_wide(output, shape, tile->width, rows, factors);
        return;
    }
    for (int vector = 0; vector < 2 * tile->pairs; vector++, output += shape.lanes * LANES) {
        int column = column_of(tile, vector);
        for (int row = 0; row < shape.rows; row++)
            v_store_first(rows[row] + column, v_load(output + row * LANES) * factors[row],
                          tile->width - column);
    }
}

/* ---- Many rows ---- */

INLINE void broadcast_step(int items, int across, vf sums[][2], const float *scalars, int64_t item_stride,
                           const float *vectors) {
    UNROLL for (int item = 0; item < items; item++) {
        vf scalar = v_splat(scalars[item * item_stride]);
        UNROLL for (int part = 0; part < across; part++) {
            sums[item][part] = v_add_product(sums[item][part], scalar, v_load(vectors + part * LANES));
        }
    }
}

INLINE void broadcast_block(int items, int across, const broadcast_operands *in, int64_t first,
                            prefetch_cursor *ahead) {
    vf sums[BROADCAST_SUMS][2];
    UNROLL for (int item = 0; item < items; item++) sums[item][0] = sums[item][1] = (vf){0};
    const float *scalars = in->scalars + first * in->item_stride, *vectors = in->vectors;
    int64_t steps = in->steps;
    for (; steps >= TURN_STEPS; steps -= TURN_STEPS) {
        UNROLL for (int line = 0; line < TURN_LINES; line++) prefetch_turn(ahead);
        UNROLL for (int i = 0; i < TURN_STEPS; i++, scalars += in->step_stride, vectors += across * LANES) {
            broadcast_step(items, across, sums, scalars, in->item_stride, vectors);
        }
    }
    for (; steps > 0; steps--, scalars += in->step_stride, vectors += across * LANES)
        broadcast_step(items, across, sums, scalars, in->item_stride, vectors);

    float *result = in->result + first * across * LANES;
    UNROLL for (int item = 0; item < items; item++) {
        UNROLL for (int part = 0; part < across; part++) {
            float *to = result + (item * across + part) * LANES;
            vf sum = sums[item][part];
            v_store(to, in->keep ? v_fma(v_load(in->keep + part * LANES), v_load(to), sum) : sum);
        }
    }
}

/* Leftover items go to smaller instances of the same block. */
INLINE void broadcast_items(int across, broadcast_operands in, int64_t items, prefetcher *fetcher) {
    const int whole = LANES == 16 ? BROADCAST_SUMS : BROADCAST_SUMS / across; /* AVX-512 has 32 registers */
    int64_t rest = items % whole, blocks = items / whole + rest / 4 + rest / 2 % 2 + rest % 2;
    prefetch_cursor ahead = prefetch_take(fetcher, blocks * (in.steps / TURN_STEPS) * TURN_LINES);
    int64_t item = 0;
    /* Two blocks of 4 fill the FMA pipes; a block of 6 and one of 2 would not. */
    for (; items - item >= whole && items - item != 8; item += whole)
        broadcast_block(whole, across, &in, item, &ahead);
    for (; items - item >= 4; item += 4) broadcast_block(4, across, &in, item, &ahead);
    for (; items - item >= 2; item += 2) broadcast_block(2, across, &in, item, &ahead);
    if (item < items) broadcast_block(1, across, &in, item, &ahead);
}

void broadcast_product(broadcast_operands in, int64_t items, int lanes, prefetcher *ahead) {
    /* One stride is always 1. Saying so lets the addresses fold into the loads. */
    bool along_rows = in.step_stride == 1;
    broadcast_operands by_step = in, by_item = in;
    by_step.step_stride = by_item.item_stride = 1;
    if (lanes == PANEL && along_rows) broadcast_items(2, by_step, items, ahead);
    else if (lanes == PANEL) broadcast_items(2, by_item, items, ahead);
    else if (along_rows) broadcast_items(1, by_step, items, ahead);
    else broadcast_items(1, by_item, items, ahead);
}

/* ---- Few rows ---- */

/* Lines to ask for while `pairs` pairs are consumed: as many as they fill. */
INLINE int lines_in(int format, int pairs) {
    return (int)ceil_div(format_bytes(format, pairs * PANEL), LINE_BYTES);
}

/* sums is [key][row]; each still has to be summed across its lanes. */
INLINE void dot_block(int format, int rows, const stored_tile *tile, const uint8_t *const *stored,
                      const float *panel, vf result[DOT_SUMS], prefetch_cursor *ahead) {
    const int keys = DOT_SUMS / rows;
    vf sums[DOT_SUMS];
    UNROLL for (int i = 0; i < DOT_SUMS; i++) sums[i] = (vf){0};
    for (int64_t pair = 0; pair < tile->pairs; pair++, panel += rows * PANEL) {
        UNROLL for (int line = 0; line < lines_in(format, keys); line++) prefetch_turn(ahead);
        UNROLL for (int key = 0; key < keys; key += 2) { /* two keys share each load of the query */
            vf values[2][2];
            UNROLL for (int k = 0; k < 2; k++) {
                decode_pair(format, stored[key + k] + tile->offsets[pair], tile->gap, values[k]);
            }
            UNROLL for (int i = 0; i < 2 * rows; i++) {
                vf query = v_load(panel + i * LANES);
                UNROLL for (int k = 0; k < 2; k++) {
                    vf *sum = &sums[(key + k) * rows + i % rows];
                    *sum = v_add_product(*sum, values[k][i / rows], query);
                }
            }
        }
    }
    UNROLL for (int i = 0; i < DOT_SUMS; i++) result[i] = sums[i];
}

INLINE void dot_scores(int format, int rows, const stored_tile *given, int64_t first, int64_t keys,
                       const float *panel, float *scores, bool add, prefetcher *fetcher) {
    const stored_tile tile = *given; /* a copy that stores cannot change */
    const int together = DOT_SUMS / rows;
    prefetch_cursor ahead =
        prefetch_take(fetcher, ceil_div(keys, together) * tile.pairs * lines_in(format, together));
    /* Summing across lanes is a long chain of shuffles. Several blocks wait, so that their chains overlap. */
    for (int64_t key = 0; key < keys;) {
        vf waiting[8 * DOT_SUMS];
        int count = 0;
        for (; key < keys && count < 8 * DOT_SUMS; key += together, count += DOT_SUMS)
            dot_block(format, rows, &tile, tile.rows + first + key, panel, waiting + count, &ahead);
        for (int i = 0; i < count; i += LANES, scores += LANES)
            v_store(scores, add ? v_load(scores) + v_sum_each(waiting + i) : v_sum_each(waiting + i));
    }
}

/* sums is [vector][row]. */
INLINE void weigh_row(int format, int rows, int pairs, vf sums[][4], const uint8_t *row,
                      const int64_t *offsets, int64_t gap, const float *weights) {
    UNROLL for (int pair = 0; pair < pairs; pair++) {
        vf values[2];
        decode_pair(format, row + offsets[pair], gap, values);
        UNROLL for (int r = 0; r < rows; r++) {
            UNROLL for (int i = 0; i < 2; i++) {
                sums[2 * pair + i][r] = v_add_product(sums[2 * pair + i][r], values[i], v_splat(weights[r]));
            }
        }
    }
}

INLINE void weighted_rows(int format, int rows, const stored_tile *tile, int64_t first, int64_t keys,
                          const float *weights, const float *keep, float *output, prefetcher *fetcher) {
    const int together = rows == 4 ? 1 : 2, lines = lines_in(format, 2 * together); /* at most 8 sums */
    const uint8_t *const *stored = tile->rows + first;
    int64_t pairs = tile->pairs, gap = tile->gap;
    prefetch_cursor ahead = prefetch_take(fetcher, keys / 2 * ceil_div(pairs, together) * lines);
    for (int64_t begin = 0; begin < keys; begin += OUTPUT_KEYS, keep = all_ones()) {
        int64_t end = least(begin + OUTPUT_KEYS, keys);
        for (int64_t pair = 0; pair < pairs; pair += together) {
            const int64_t offsets[2] = {tile->offsets[pair], tile->offsets[pair + 1]};
            vf sums[4][4] = {0};
            int64_t key = begin;
            for (; key + 2 <= end; key += 2) {
                UNROLL for (int line = 0; line < lines; line++) prefetch_turn(&ahead);
                UNROLL for (int k = 0; k < 2; k++) {
                    weigh_row(format, rows, together, sums, stored[key + k], offsets, gap,
                              weights + (key + k) * rows);
                }
            }
            if (key < end)
                weigh_row(format, rows, together, sums, stored[key], offsets, gap, weights + key * rows);
            UNROLL for (int i = 0; i < 2 * together * rows; i++) {
                float *to = output + pair * rows * PANEL + i * LANES;
                v_store(to, v_fma(v_splat(keep[i % rows]), v_load(to), sums[i / rows][i % rows]));
            }
        }
    }
}

#define FOR_ROWS(format, rows, body, ...)             \
    if (rows == 1) body(format, 1, __VA_ARGS__);      \
    else if (rows == 2) body(format, 2, __VA_ARGS__); \
    else body(format, 4, __VA_ARGS__)

/* ---- The products ---- */

void score_product(const stored_tile *tile, int64_t first, int64_t keys, panel_shape shape,
                   const float *panel, float *scores, bool add, prefetcher *ahead) {
    if (!shape.wide) {
        FOR_FORMAT(tile->format, FOR_ROWS, shape.lanes, dot_scores, tile, first, keys, panel, scores, add,
                   ahead)
        return;
    }
    broadcast_operands in = {
        .scalars = tile->decoded + first * tile->decoded_stride,
        .item_stride = tile->decoded_stride,
        .step_stride = 1,
        .steps = tile->width,
        .vectors = panel,
        .keep = add ? all_ones() : NULL,
        .result = scores,
    };
    broadcast_product(in, keys, shape.lanes, ahead);
}

void output_product(const stored_tile *tile, int64_t first, int64_t keys, panel_shape shape,
                    const float *scores, const float *keep, float *output, prefetcher *ahead) {
    if (!shape.wide) {
        FOR_FORMAT(tile->format, FOR_ROWS, shape.lanes, weighted_rows, tile, first, keys, scores, keep,
                   output, ahead)
        return;
    }
    broadcast_operands in = {
        .scalars = tile->decoded + first * tile->decoded_stride,
        .item_stride = 1,
        .step_stride = tile->decoded_stride,
        .steps = keys,
        .vectors = scores,
        .keep = keep,
        .result = output,
    };
    broadcast_product(in, tile->width, shape.lanes, ahead);
}
