/* y = x . w for plain f32, f16 or bf16 weights, read where they lie.
 *
 * With w stored [n, k] this is attention's score product, with rows of w for keys. With w stored [k, n] it
 * is the output product, with rows of w for values and x for the weights.
 */
#include "panels.h"

#define BLOCK_ROWS 48 /* of w, decoded and prefetched at a time; a multiple of every register tile */

typedef struct {
    const ts_matmul_plan *plan;
    const ts_plane *w;
    bool transposed;
    const float *x;
    int64_t k;
    float *out;
} matmul_call;

typedef struct {
    const matmul_call *call;
    const ts_grid_task *task;
    bool wide, streamed;
    int64_t places; /* the task's columns, padded to whole blocks if streamed */
    int step;       /* rows from one panel to the next */
    int64_t depth;  /* of the largest K tile */
    float *inputs;  /* [panel][input_floats]: x, for the current K tile */
    float *sums;    /* [panel][sum_floats] */
    int64_t input_floats, sum_floats;
    ts_plane planes[2]; /* for a whole K tile, and for the last, which may be narrower */
    stored_tile tiles[2];
    prefetcher ahead;
} workspace;

/* A K tile sees w as a plane of just its own columns; so does a whole task, if w is transposed. */
INLINE ts_plane columns_of(const workspace *work, int64_t k_begin, int64_t depth) {
    const ts_grid_task *task = work->task;
    bool transposed = work->call->transposed;
    ts_plane part = *work->call->w;
    part.codes +=
        task->batch * part.head_stride + format_bytes(part.format, transposed ? task->column : k_begin);
    part.width = part.chunk = transposed ? task->columns : (int32_t)depth;
    return part;
}

static void lay_out(workspace *work, arena *memory) {
    const ts_grid_task *task = work->task;
    int64_t panels = ceil_div(task->rows, work->step);
    panel_shape largest = next_panel(task->rows, work->wide);
    work->input_floats = panel_floats(largest, work->depth);
    work->sum_floats = panel_floats(largest, task->columns + KEY_PADDING);
    work->inputs = arena_take(memory, panels * work->input_floats * sizeof(float));
    work->sums = arena_take(memory, panels * work->sum_floats * sizeof(float));
    int64_t depths[2] = {work->depth, (task->k_end - task->k_begin - 1) % work->depth + 1};
    for (int i = 0; i < 2; i++) {
        work->planes[i] = columns_of(work, task->k_begin, depths[i]);
        tile_lay_out(&work->tiles[i], memory, &work->planes[i], work->planes[i].width, BLOCK_ROWS,
                     work->wide);
    }
    prefetch_lay_out(&work->ahead, memory, BLOCK_ROWS * (work->planes[0].width / 16 + 2));
}

/* One or two rows are bound by memory, which serves long streams best. So where whole rows of w are read,
 * they are cut into DOT_SUMS stretches, and each block takes the next row of every stretch. The CPU's own
 * prefetcher follows these, 10 to 25% faster than if we ask for each line. Returns the `place`-th row. */
INLINE int64_t row_at(const workspace *work, int64_t place) {
    if (!work->streamed) return place;
    return (uint64_t)place % DOT_SUMS * ((uint64_t)work->places / DOT_SUMS) + (uint64_t)place / DOT_SUMS;
}

/* A stretch may end early. The rows past the task's last repeat it, and are not stored. */
INLINE const uint8_t *row_address(const workspace *work, const ts_plane *plane, int64_t k_begin,
                                  int64_t place) {
    const ts_grid_task *task = work->task;
    if (work->call->transposed) return plane_row(plane, 0, 0, k_begin + place);
    return plane_row(plane, 0, 0, task->column + least(row_at(work, place), task->columns - 1));
}

/* Queues `count` rows from `place` on, of the K tile that starts at k_begin. */
static void prefetch_block(workspace *work, int64_t k_begin, int64_t place, int64_t count) {
    if (work->streamed) return;
    int64_t depth = least(work->depth, work->task->k_end - k_begin);
    if (depth > 0) {
        ts_plane plane = columns_of(work, k_begin, depth);
        for (int64_t i = place; i < least(place + count, work->call->transposed ? depth : work->places); i++)
            prefetch_add(&work->ahead, row_address(work, &plane, k_begin, i),
                         format_bytes(plane.format, plane.width));
    }
    prefetch_start(&work->ahead, ceil_div(work->task->rows, work->step));
}

static void load_inputs(const workspace *work, const stored_tile *tile, int64_t k_begin, int64_t depth) {
    const matmul_call *call = work->call;
    const ts_grid_task *task = work->task;
    for (int row = 0; row < task->rows; row += work->step) {
        panel_shape shape = next_panel(task->rows - row, work->wide);
        float *panel = work->inputs + row / work->step * work->input_floats;
        const float *rows[PANEL];
        for (int i = 0; i < shape.rows; i++)
            rows[i] =
                call->x + (task->batch * call->plan->batch_rows + task->row + row + i) * call->k + k_begin;
        if (!call->transposed) {
            panel_load(panel, shape, tile, rows, 1);
            continue;
        }
        for (int64_t k = 0; k < depth; k++)
            for (int i = 0; i < shape.lanes; i++)
                panel[k * shape.lanes + i] = i < shape.rows ? rows[i][k] : 0;
    }
}

static void multiply_k_tile(workspace *work, stored_tile *tile, int64_t k_begin, int64_t depth) {
    const ts_grid_task *task = work->task;
    bool transposed = work->call->transposed;
    int64_t count = transposed ? depth : work->places,
            block_rows = work->wide || transposed ? BLOCK_ROWS : DOT_SUMS;
    load_inputs(work, tile, k_begin, depth);
    for (int64_t block = 0; block < count; block += block_rows) {
        int64_t size = least(block_rows, count - block);
        for (int64_t i = 0; i < size; i++) tile->rows[i] = row_address(work, tile->plane, k_begin, block + i);
        tile_ready(tile, size);
        if (block + size < count) prefetch_block(work, k_begin, block + size, block_rows);
        else prefetch_block(work, k_begin + depth, 0, block_rows);
        for (int row = 0; row < task->rows; row += work->step) {
            panel_shape shape = next_panel(task->rows - row, work->wide);
            float *inputs = work->inputs + row / work->step * work->input_floats;
            float *sums = work->sums + row / work->step * work->sum_floats;
            if (transposed)
                output_product(tile, 0, size, shape, inputs + block * shape.lanes, all_ones(), sums,
                               &work->ahead);
            else score_product(tile, 0, size, shape, inputs, sums + block * shape.lanes, true, &work->ahead);
        }
    }
}

static void store_sums(const workspace *work, const stored_tile *tile) {
    const ts_matmul_plan *plan = work->call->plan;
    const ts_grid_task *task = work->task;
    int64_t first_row = task->split * plan->rows + task->batch * plan->batch_rows + task->row;
    stored_tile columns = {.width = task->columns, .pairs = (int)ceil_div(task->columns, PANEL)};
    for (int row = 0; row < task->rows; row += work->step) {
        panel_shape shape = next_panel(task->rows - row, work->wide);
        const float *sums = work->sums + row / work->step * work->sum_floats;
        float *rows[PANEL];
        for (int i = 0; i < shape.rows; i++)
            rows[i] = work->call->out + (first_row + row + i) * plan->n + task->column;
        if (work->call->transposed || shape.wide) { /* wide scores lie like a wide output */
            panel_store(sums, shape, shape.wide ? &columns : tile, rows, all_ones());
            continue;
        }
        for (int64_t place = 0; place < work->places; place++) {
            int64_t column = row_at(work, place);
            for (int i = 0; i < shape.rows && column < task->columns; i++)
                rows[i][column] = sums[place * shape.lanes + i];
        }
    }
}

static int64_t run_task(const void *context, int64_t index) {
    const matmul_call *call = context;
    const ts_grid_task *task = &call->plan->tasks[index];
    workspace work = {.call = call, .task = task, .wide = task->rows > FEW_ROWS};
    work.streamed = task->rows <= 2 && !call->transposed && call->plan->tile_k >= call->k;
    work.places = round_up(task->columns, work.streamed ? DOT_SUMS : 1);
    work.step = work.wide ? PANEL : 4;
    work.depth = least(call->plan->tile_k, task->k_end - task->k_begin);
    arena memory = {0};
    lay_out(&work, &memory);
    if (!arena_open(&memory)) return OUT_OF_MEMORY;
    lay_out(&work, &memory);

    int64_t walked = 0;
    memset(work.sums, 0, ceil_div(task->rows, work.step) * work.sum_floats * sizeof(float));
    for (int64_t k = task->k_begin; k < task->k_end; k += work.depth, walked++) {
        int64_t depth = least(work.depth, task->k_end - k);
        bool narrower = depth < work.depth;
        work.planes[narrower] = columns_of(&work, k, depth);
        multiply_k_tile(&work, &work.tiles[narrower], k, depth);
    }
    store_sums(&work, &work.tiles[0]);
    return walked;
}

int TARGET(float_matmul)(const ts_matmul_plan *plan, const ts_plane *w, int32_t transposed, const float *x,
                         int64_t k, float *out, ts_trace *trace) {
    matmul_call call = {plan, w, transposed, x, k, out};
    return ts_run_tasks(run_task, &call, plan->task_count, plan->threads, trace);
}
