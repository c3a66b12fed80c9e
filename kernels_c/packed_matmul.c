/* y = x . w for quantised weights: W8A8 and W4A8 in integers, W8A16 and W4A16 in floats.
 *
 *   for each K tile
 *     for each panel of output columns
 *       for each block of rows           a register tile of rows x 2 vectors
 *         for each run of steps          that share a scale; its sum is scaled once
 *
 * With one scale for each column, integer sums stay integers until the last tile, so they are exact.
 */
#include "packed.h"
#include "panels.h"

#define MAX_EXACT_INPUTS 131071 /* 128 * 128 times one more overflows int32 */
#define MAX_RUN_STEPS 8192

typedef struct {
    const ts_matmul_plan *plan;
    const ts_packed *w;
    const uint8_t *x;
    const float *x_scale;
    void *out;
} matmul_call;

/* One panel's share of one K tile. */
typedef struct {
    const uint8_t *codes;      /* the panel's first step */
    const float *scale, *zero; /* [group][PANEL] */
    int64_t begin, end, group_steps;
    const uint8_t *x; /* the task's first row */
    int64_t x_stride, sums_offset;
    float *totals; /* [row][PANEL]; int32 if `whole` */
    bool whole;
    const uint8_t *next; /* the codes that are multiplied after these */
} panel_tile;

/* Input `k` of a step, for one vector of columns, as the stored code. */
INLINE vf code_at(int bits, const uint8_t *step, int part, int k) {
    if (bits == 4) return v_float((vi)((vu)v_load(step + part * 4 * LANES) >> (k % 4 * 8 + k / 4 * 4)) & 15);
    const int field = 32 / DOT_DEPTH;
    vu lanes = (vu)v_load_dot(step + (k - k % DOT_DEPTH) * PANEL + part * LANES * DOT_DEPTH);
    vu topmost = lanes << (32 - (k % DOT_DEPTH + 1) * field);
    return v_float(DOT_BIAS ? (vi)(topmost >> (32 - field)) : (vi)topmost >> (32 - field));
}

INLINE vf stored_zero(int bits, const panel_tile *tile, int64_t at) {
    return tile->zero ? v_load(tile->zero + at) + (float)code_bias(bits) : v_splat((float)code_bias(bits));
}

/* Asks for one step's worth of the next tile, taking its lines from STREAMS places in turn. */
INLINE void prefetch_step(int bits, const panel_tile *tile, int64_t step) {
    int64_t done = step - tile->begin, part = (tile->end - tile->begin + STREAMS - 1) / STREAMS;
    const uint8_t *from =
        tile->next + ((done & (STREAMS - 1)) * part + (uint64_t)done / STREAMS) * step_bytes(bits);
    UNROLL for (int line = 0; line < step_bytes(bits); line += LINE_BYTES) __builtin_prefetch(from + line);
}

INLINE void integer_step(int bits, int rows, vi sums[][2], const uint8_t *codes, const uint8_t *x,
                         int64_t stride) {
    const int depth = bits == 4 ? 4 : DOT_DEPTH;
    UNROLL for (int k = 0; k < STEP; k += depth) {
        vi w[2];
        UNROLL for (int part = 0; part < 2; part++) {
            if (bits == 4) w[part] = (vi)((vu)v_load(codes + part * 4 * LANES) >> k) & 0x0f0f0f0f;
            else w[part] = v_load_dot(codes + k * PANEL + part * LANES * DOT_DEPTH);
        }
        UNROLL for (int row = 0; row < rows; row++) {
            vi inputs = v_splat_word(x + row * stride + k * input_bytes(bits, true));
            UNROLL for (int part = 0; part < 2; part++) {
                sums[row][part] = (bits == 4 ? v_nibble_dot : v_dot)(sums[row][part], w[part], inputs);
            }
        }
    }
}

INLINE void integer_run(int bits, int rows, const panel_tile *tile, int64_t first_row, int64_t group,
                        int64_t begin, int64_t end) {
    const uint8_t *x = tile->x + first_row * tile->x_stride;
    vi sums[6][2];
    UNROLL for (int row = 0; row < rows; row++) sums[row][0] = sums[row][1] = (vi){0};
    for (int64_t step = begin; step < end; step++) {
        if (first_row == 0) prefetch_step(bits, tile, step); /* asking again would only crowd L1 */
        integer_step(bits, rows, sums, tile->codes + step * step_bytes(bits),
                     x + step * STEP * input_bytes(bits, true), tile->x_stride);
    }
    UNROLL for (int row = 0; row < rows; row++) {
        const uint32_t *running = (const uint32_t *)(x + row * tile->x_stride + tile->sums_offset);
        uint32_t x_sum = running[end] - running[begin];
        UNROLL for (int part = 0; part < 2; part++) {
            float *total = tile->totals + (first_row + row) * PANEL + part * LANES;
            int64_t at = group * PANEL + part * LANES;
            vu sum =
                (vu)(bits == 4 ? v_nibble_total(sums[row][part]) : sums[row][part]) - code_bias(bits) * x_sum;
            if (tile->whole) {
                v_store(total, (vf)((vu)v_load(total) + sum));
                continue;
            }
            vf value = v_float((vi)sum);
            if (tile->zero) value = v_fma(v_load(tile->zero + at), v_splat(-(float)(int32_t)x_sum), value);
            v_store(total, v_fma(value, v_load(tile->scale + at), v_load(total)));
        }
    }
}

/* Float activations and few rows: the weights are decoded inside the load. */
INLINE void float_run(int bits, int rows, const panel_tile *tile, int64_t first_row, int64_t group,
                      int64_t begin, int64_t end) {
    const int chains = rows < 2 ? 2 : 1; /* one row alone would wait for each FMA's result */
    vf sums[6][2], zero[2];
    UNROLL for (int part = 0; part < 2; part++) {
        zero[part] = stored_zero(bits, tile, group * PANEL + part * LANES);
        UNROLL for (int i = 0; i < rows * chains; i++) sums[i][part] = (vf){0};
    }
    for (int64_t step = begin; step < end; step++) {
        prefetch_step(bits, tile, step);
        UNROLL for (int k = 0; k < STEP; k++) {
            UNROLL for (int part = 0; part < 2; part++) {
                vf weight = code_at(bits, tile->codes + step * step_bytes(bits), part, k) - zero[part];
                UNROLL for (int row = 0; row < rows; row++) {
                    const float *x = (const float *)(tile->x + (first_row + row) * tile->x_stride);
                    vf *sum = &sums[row + k % chains][part];
                    *sum = v_add_product(*sum, weight, v_splat(x[step * STEP + k]));
                }
            }
        }
    }
    UNROLL for (int i = 0; i < rows * chains; i++) {
        UNROLL for (int part = 0; part < 2; part++) {
            float *total = tile->totals + (first_row + i / chains) * PANEL + part * LANES;
            v_store(total,
                    v_fma(sums[i][part], v_load(tile->scale + group * PANEL + part * LANES), v_load(total)));
        }
    }
}

INLINE void multiply_block(int bits, bool integer, int rows, const panel_tile *given, int64_t first_row) {
    const panel_tile tile = *given; /* a copy that stores to the totals cannot change */
    const int64_t longest = integer && bits == 4 ? NIBBLE_RUN / STEP : MAX_RUN_STEPS;
    int64_t group = tile.begin / tile.group_steps, group_end = (group + 1) * tile.group_steps;
    for (int64_t begin = tile.begin, end; begin < tile.end; begin = end) {
        end = least(least(tile.end, group_end), begin + longest);
        if (integer) integer_run(bits, rows, &tile, first_row, group, begin, end);
        else float_run(bits, rows, &tile, first_row, group, begin, end);
        if (end == group_end) group++, group_end += tile.group_steps;
    }
}

/* Leftover rows go to smaller instances of the same block. 8-bit integers keep 12 sums, 2 weights, an input
 * and a product in AVX2's 16 registers; the others need more for decoding, and keep 8 sums. */
INLINE void multiply_rows(int bits, bool integer, const panel_tile *tile, int64_t rows) {
    int64_t row = 0;
    for (; integer && bits == 8 && rows - row >= 6 && rows - row != 8; row += 6)
        multiply_block(bits, integer, 6, tile, row);
    for (; rows - row >= 4; row += 4) multiply_block(bits, integer, 4, tile, row);
    if (rows - row == 3) multiply_block(bits, integer, 3, tile, row);
    if (rows - row == 2) multiply_block(bits, integer, 2, tile, row);
    if (rows - row == 1) multiply_block(bits, integer, 1, tile, row);
}

/* Float activations and many rows: the weights are dequantised once, to decoded[input][PANEL]. */
INLINE void multiply_decoded(int bits, const panel_tile *tile, int64_t rows, float *decoded) {
    for (int64_t step = tile->begin; step < tile->end; step++) {
        prefetch_step(bits, tile, step);
        UNROLL for (int part = 0; part < 2; part++) {
            int64_t at = step / tile->group_steps * PANEL + part * LANES;
            vf zero = stored_zero(bits, tile, at), scale = v_load(tile->scale + at);
            UNROLL for (int k = 0; k < STEP; k++) {
                v_store(decoded + ((step - tile->begin) * STEP + k) * PANEL + part * LANES,
                        (code_at(bits, tile->codes + step * step_bytes(bits), part, k) - zero) * scale);
            }
        }
    }
    broadcast_operands in = {
        .scalars = (const float *)tile->x + tile->begin * STEP,
        .item_stride = tile->x_stride / sizeof(float),
        .step_stride = 1,
        .steps = (tile->end - tile->begin) * STEP,
        .vectors = decoded,
        .keep = all_ones(),
        .result = tile->totals,
    };
    broadcast_product(in, rows, PANEL, NULL);
}

static void multiply_tile(int bits, bool integer, const panel_tile *tile, int64_t rows, float *decoded) {
    if (decoded && bits == 8) multiply_decoded(8, tile, rows, decoded);
    else if (decoded) multiply_decoded(4, tile, rows, decoded);
    else if (integer && bits == 8) multiply_rows(8, true, tile, rows);
    else if (integer) multiply_rows(4, true, tile, rows);
    else if (bits == 8) multiply_rows(8, false, tile, rows);
    else multiply_rows(4, false, tile, rows);
}

/* A whole panel was computed; only the task's own columns are stored. */
static void store_panel(const matmul_call *call, const ts_grid_task *task, int64_t panel, const float *totals,
                        bool whole) {
    const ts_matmul_plan *plan = call->plan;
    const float *scale =
        call->w->scale + (task->batch * panel_count(call->w) + panel) * group_count(call->w) * PANEL;
    int64_t begin = most(task->column, panel * PANEL),
            end = least(task->column + task->columns, (panel + 1) * PANEL);
    for (int64_t row = 0; row < task->rows; row++) {
        int64_t x_row = task->batch * plan->batch_rows + task->row + row;
        float values[PANEL];
        for (int lane = 0; lane < PANEL; lane += LANES) {
            vf total = v_load(totals + row * PANEL + lane);
            if (whole && !plan->exact) total = v_float((vi)total);
            if (call->x_scale) total *= call->x_scale[x_row];
            v_store(values + lane, whole && !plan->exact ? total * v_load(scale + lane) : total);
        }
        float *out = (float *)call->out + (task->split * plan->rows + x_row) * plan->n;
        if (end - begin == PANEL) memcpy(out + begin, values, sizeof values);
        else memcpy(out + begin, values + begin % PANEL, (end - begin) * sizeof(float));
    }
}

static int64_t run_task(const void *context, int64_t index) {
    const matmul_call *call = context;
    const ts_matmul_plan *plan = call->plan;
    const ts_grid_task *task = &plan->tasks[index];
    const ts_packed *w = call->w;
    int64_t first_panel = task->column / PANEL,
            panels = (task->column + task->columns - 1) / PANEL + 1 - first_panel;
    int64_t tile_k = least(plan->tile_k, task->k_end - task->k_begin), walked = 0;
    size_t total_bytes = panels * task->rows * PANEL * sizeof(float);
    float *totals, *decoded = NULL;
    arena memory = {0};
    for (int pass = 0; pass < 2; pass++) {
        if (pass && !arena_open(&memory)) return OUT_OF_MEMORY;
        totals = arena_take(&memory, total_bytes);
        if (!plan->integer_x && task->rows > FEW_ROWS)
            decoded = arena_take(&memory, (step_at(w, tile_k) + 2) * STEP * PANEL * sizeof(float));
    }
    memset(totals, 0, total_bytes);

    panel_tile tile = {
        .group_steps = group_steps(w),
        .x_stride = TARGET(activation_row_bytes)(w, plan->integer_x),
        .sums_offset = running_sums_offset(w),
        .whole =
            plan->exact || (plan->integer_x && group_count(w) == 1 && !w->zero && w->k <= MAX_EXACT_INPUTS),
    };
    tile.x = call->x + (task->batch * plan->batch_rows + task->row) * tile.x_stride;
    int64_t base = task->batch * panel_count(w) + first_panel, terms = group_count(w) * PANEL;
    int64_t panel_bytes = step_count(w) * step_bytes(w->bits);
    const uint8_t *codes = panel_codes(w, base);
    for (int64_t k = task->k_begin; k < task->k_end; k += tile_k, walked++) {
        tile.begin = step_at(w, k);
        tile.end = step_at(w, least(k + tile_k, task->k_end));
        for (int64_t panel = 0; panel < panels; panel++) {
            /* After the last panel comes the next K tile, and after that most likely the next task. */
            bool wraps = panel + 1 == panels && k + tile_k < task->k_end;
            int64_t next_panel = wraps ? 0 : panel + 1;
            int64_t next_step = wraps ? tile.end : next_panel < panels ? tile.begin : 0;
            tile.codes = codes + panel * panel_bytes;
            tile.next = codes + next_panel * panel_bytes + next_step * step_bytes(w->bits);
            tile.scale = w->scale + (base + panel) * terms;
            tile.zero = w->zero ? w->zero + (base + panel) * terms : NULL;
            tile.totals = totals + panel * task->rows * PANEL;
            multiply_tile(w->bits, plan->integer_x, &tile, task->rows, decoded);
        }
    }
    for (int64_t panel = 0; panel < panels; panel++)
        store_panel(call, task, first_panel + panel, totals + panel * task->rows * PANEL, tile.whole);
    return walked;
}

int TARGET(packed_matmul)(const ts_matmul_plan *plan, const ts_packed *w, const uint8_t *x,
                          const float *x_scale, void *out, ts_trace *trace) {
    matmul_call call = {plan, w, x, x_scale, out};
    return ts_run_tasks(run_task, &call, plan->task_count, plan->threads, trace);
}
