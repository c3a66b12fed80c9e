/* Paged attention with online softmax: the driver.
 *
 * A task is one query tile, for some KV heads, over one split of the keys:
 *
 *   for each KV tile
 *     for each KV head
 *       for each panel of query rows
 *         scores = Q . K;  weights = exp(scores - maximum);  output = keep * output + weights . V
 *
 * Its memory is one KV tile and one query tile, whatever the lengths. Everything is summed in an order that
 * the plan fixes, so the bits do not depend on which thread ran what.
 */
#include <stdatomic.h>
#include <stdlib.h>

#include "softmax.h"

#define STREAM_BYTES 4096    /* that a prefetched stretch should reach */
#define FETCHED_BYTES 131072 /* that are prefetched at once, at most: a quarter of a small L2 */

typedef struct {
    const attention_call *call;
    const ts_attention_task *task;
    query_panel *panels; /* [head][panel] */
    int panel_count;     /* for each head */
    stored_tile keys, rope, values;
    float *key_terms[2], *value_terms[2]; /* [key]: scales, offsets */
    float *scores;
    kv_tile tiles[2]; /* this one and the next */
    prefetcher ahead;
    int fetched_heads; /* prefetched together */
} workspace;

static void lay_out(workspace *work, arena *memory) {
    const ts_cache *cache = work->call->cache;
    const ts_attention_task *task = work->task;
    int64_t keys = most(least(work->call->plan->tile_kv, task->key_end - task->key_begin), 1);
    bool wide = task->rows > FEW_ROWS, shared = cache->values_are_keys;
    tile_lay_out(&work->keys, memory, &cache->keys, cache->keys.width, keys, wide);
    if (cache->rope.width) tile_lay_out(&work->rope, memory, &cache->rope, cache->rope.width, keys, wide);
    tile_lay_out(&work->values, memory, shared ? &cache->keys : &cache->values, cache->values.width, keys,
                 wide && !shared);
    for (int i = 0; i < 2; i++) {
        work->key_terms[i] = arena_take(memory, (keys + KEY_PADDING) * sizeof(float));
        work->value_terms[i] = arena_take(memory, (keys + KEY_PADDING) * sizeof(float));
        kv_tile_lay_out(&work->tiles[i], memory, keys);
    }
    work->scores = arena_take(memory, (keys + KEY_PADDING) * PANEL * sizeof(float));
    int64_t row_bytes =
        format_bytes(cache->keys.format, cache->keys.width + cache->values.width) + 4 * cache->rope.width;
    /* Memory is slow to start a stream, so where one head's share of a page is short, its neighbours come
     * too. */
    int64_t stretch = most(llabs(cache->keys.head_stride), 1);
    work->fetched_heads =
        (int)most(least(least(STREAM_BYTES / stretch, FETCHED_BYTES / (keys * row_bytes)), task->heads), 1);
    prefetch_lay_out(&work->ahead, memory, work->fetched_heads * keys * (2 * row_bytes / LINE_BYTES + 6));

    work->panel_count = (int)ceil_div(task->rows, wide ? PANEL : 4);
    work->panels = arena_take(memory, (size_t)task->heads * work->panel_count * sizeof(query_panel));
    for (int64_t i = 0; i < (int64_t)task->heads * work->panel_count; i++) {
        int first_row = (int)(i % work->panel_count) * (wide ? PANEL : 4);
        query_panel sizing, *panel = memory->base ? &work->panels[i] : &sizing;
        panel->first_row = first_row;
        panel->shape = next_panel(task->rows - first_row, wide);
        panel->query = arena_take(memory, panel_floats(panel->shape, cache->keys.width) * sizeof(float));
        panel->rope_query = arena_take(memory, panel_floats(panel->shape, cache->rope.width) * sizeof(float));
        panel->output = arena_take(memory, panel_floats(panel->shape, cache->values.width) * sizeof(float));
    }
}

/* A row of a task is one query head of one token. */
typedef struct {
    int64_t token, head;
} query_row;

static query_row row_of(const attention_call *call, const ts_attention_task *task, int head, int row) {
    int index = task->row + row;
    return (query_row){index / call->group, (task->head + head) * call->group + index % call->group};
}

static float sum_of(const float *values, int count) {
    vf sum = {0};
    for (int i = 0; i < count; i += LANES) sum += v_load_first(values + i, count - i);
    return v_fold_sum(sum, 1)[0];
}

static void start_panel(const workspace *work, query_panel *panel, int head) {
    const attention_call *call = work->call;
    const ts_cache *cache = call->cache;
    const ts_score_options *options = call->options;
    const float *queries[PANEL], *ropes[PANEL];
    panel_shape shape = panel->shape;
    panel->any_begin = panel->all_end = INFINITY;
    panel->any_end = panel->all_begin = 0;
    for (int lane = 0; lane < most(shape.lanes, LANES); lane++) {
        /* Padding repeats the last row, and a narrow panel's rows repeat along the vector. */
        query_row row = row_of(call, work->task, head,
                               panel->first_row + (int)least(lane & (shape.lanes - 1), shape.rows - 1));
        ts_token token = call->plan->tokens[row.token];
        int64_t at = (int64_t)token.source * call->plan->heads + row.head;
        queries[lane] = call->q + at * (cache->keys.width + cache->rope.width);
        ropes[lane] = queries[lane] + cache->keys.width;
        float begin = panel->key_begin[lane] = (float)token.key_begin,
              end = panel->key_end[lane] = (float)token.key_end;
        if (begin < panel->any_begin) panel->any_begin = begin;
        if (begin > panel->all_begin) panel->all_begin = begin;
        if (end > panel->any_end) panel->any_end = end;
        if (end < panel->all_end) panel->all_end = end;
        panel->maximum[lane] = -INFINITY;
        panel->sum[lane] = panel->offset_sum[lane] = 0;
        panel->query_sum[lane] =
            cache->keys.terms > 1 ? call->scale * sum_of(queries[lane], cache->keys.width) : 0;
        if (!options) continue;
        panel->position[lane] = (float)token.position;
        panel->slope[lane] = options->slopes ? options->slopes[at] : 0;
        panel->shift[lane] = options->shift ? options->shift[at] : 0;
        if (options->bias) panel->bias[lane] = bias_row(options, token.source, row.head);
        /* A sink is a first key with no value, which only one of a token's tasks may count. */
        if (options->sinks && work->task->split == 0 && row.token < call->plan->own_tokens) {
            panel->maximum[lane] = options->sinks[at];
            panel->sum[lane] = lane < shape.lanes && options->sinks[at] != -INFINITY;
        }
    }
    panel_load(panel->query, shape, &work->keys, queries, call->scale * decode_gain(cache->keys.format));
    if (cache->rope.width) panel_load(panel->rope_query, shape, &work->rope, ropes, call->scale);
    memset(panel->output, 0, panel_floats(shape, cache->values.width) * sizeof(float));
}

static void attend_panel(workspace *work, query_panel *panel, const kv_tile *tile,
                         const stored_tile *values) {
    const ts_cache *cache = work->call->cache;
    const ts_score_options *options = work->call->options;
    /* On the causal diagonal and at a window's edge, a panel needs only part of the tile. */
    int64_t first = 0, end = tile->keys;
    while (first < end && tile->positions[first] < panel->any_begin) first++;
    while (first < end && tile->positions[end - 1] >= panel->any_end) end--;
    if (first == end) return;
    int64_t keys = end - first;
    const float *positions = tile->positions + first;
    float *scores = work->scores;
    bool padded = keys * panel->shape.lanes % LANES;
    bool partly_seen = padded || positions[0] < panel->all_begin || positions[keys - 1] >= panel->all_end;

    score_product(&work->keys, first, keys, panel->shape, panel->query, scores, false, &work->ahead);
    if (cache->keys.terms) {
        const float *offsets = cache->keys.terms > 1 ? work->key_terms[1] + first : NULL;
        FOR_STRIPS(strip, panel, scores, keys)
            dequantize_scores(strip, panel, work->key_terms[0] + first, offsets);
    }
    if (cache->rope.width)
        score_product(&work->rope, first, keys, panel->shape, panel->rope_query, scores, true, NULL);
    if (options) {
        FOR_STRIPS(strip, panel, scores, keys) change_scores(strip, panel, options, positions);
        if (options->bias) add_bias(scores, keys, panel, options, positions);
    }
    FOR_STRIPS(strip, panel, scores, keys) {
        if (partly_seen) mask_scores(strip, panel, positions);
        update_softmax(strip, panel);
        const float *offsets = cache->values.terms > 1 ? work->value_terms[1] + first : NULL;
        if (cache->values.terms) dequantize_weights(strip, panel, work->value_terms[0] + first, offsets);
    }
    output_product(values, first, keys, panel->shape, scores, panel->keep, panel->output, &work->ahead);
}

/* Queues what follows the heads that start at `head`: the tile's next heads, or the next tile's first. */
static void prefetch_following(workspace *work, const kv_tile *tile, const kv_tile *next, int head) {
    const ts_cache *cache = work->call->cache;
    const ts_attention_task *task = work->task;
    int64_t current = least(work->fetched_heads, task->heads - head);
    head += work->fetched_heads;
    if (head >= task->heads) tile = next, head = 0;
    if (tile) {
        int heads = (int)least(work->fetched_heads, task->heads - head);
        prefetch_rows(&work->ahead, &cache->keys, tile, task->head + head, heads);
        if (cache->rope.width) prefetch_rows(&work->ahead, &cache->rope, tile, task->head + head, heads);
        if (!cache->values_are_keys)
            prefetch_rows(&work->ahead, &cache->values, tile, task->head + head, heads);
    }
    prefetch_start(&work->ahead, 2 * work->panel_count * current);
}

static void attend_head(workspace *work, const kv_tile *tile, int head) {
    const ts_cache *cache = work->call->cache;
    int kv_head = work->task->head + head;
    gather_rows(&work->keys, work->key_terms, tile, kv_head);
    if (cache->rope.width) gather_rows(&work->rope, NULL, tile, kv_head);
    gather_rows(&work->values, work->value_terms, tile, kv_head);
    stored_tile values = work->values;
    if (!values.decoded) { /* MLA's values were decoded as keys */
        values.decoded = work->keys.decoded;
        values.decoded_stride = work->keys.decoded_stride;
    }
    for (int i = 0; i < work->panel_count; i++)
        attend_panel(work, &work->panels[(int64_t)head * work->panel_count + i], tile, &values);
}

static float *partial_row(const attention_call *call, const ts_attention_task *task, int split, int head,
                          int row) {
    int64_t index =
        call->plan->merge_rows[task->merge] + ((int64_t)head * task->rows + row) * task->splits + split;
    return call->partials + index * (call->cache->values.width + 2);
}

/* Divides by the sum. A row that saw no key has a sum of 0, and gives 0 with an LSE of -inf. */
static void finish_panel(const workspace *work, const query_panel *panel, int head) {
    const attention_call *call = work->call;
    const ts_attention_task *task = work->task;
    int width = call->cache->values.width;
    float *rows[PANEL], factors[PANEL], offsets[PANEL], sums[PANEL];
    for (int lane = 0; lane < panel->shape.lanes; lane += LANES) {
        v_store(sums + lane, v_fold_sum(v_load(panel->sum + lane), panel->shape.lanes));
        v_store(offsets + lane, v_fold_sum(v_load(panel->offset_sum + lane), panel->shape.lanes));
    }
    for (int i = 0; i < panel->shape.rows; i++) {
        float inverse = sums[i] == 0 ? 0 : 1 / sums[i];
        factors[i] = inverse * decode_gain(call->cache->values.format);
        offsets[i] *= inverse;
        if (task->merge >= 0) {
            rows[i] = partial_row(call, task, task->split, head, panel->first_row + i);
            rows[i][width] = panel->maximum[i];
            rows[i][width + 1] = sums[i];
        } else {
            query_row row = row_of(call, task, head, panel->first_row + i);
            int64_t at = row.token * call->plan->heads + row.head;
            rows[i] = call->out + at * width;
            if (call->lse) call->lse[at] = panel->maximum[i] + logf(sums[i]);
        }
    }
    panel_store(panel->output, panel->shape, &work->values, rows, factors);
    for (int i = 0; call->cache->values.terms > 1 && i < panel->shape.rows; i++)
        for (int column = 0; column < width; column++) rows[i][column] += offsets[i];
}

/* Joins one row's splits, always in the order of their keys. */
static void merge_row(const attention_call *call, const ts_attention_task *task, int head, int index) {
    int64_t width = call->cache->values.width, stride = width + 2;
    float *first = partial_row(call, task, 0, head, index), *end = first + task->splits * stride;
    float maximum = -INFINITY;
    double sum = 0;
    for (float *split = first; split < end; split += stride)
        if (split[width] > maximum) maximum = split[width];
    for (float *split = first; split < end; split += stride) {
        if (split[width + 1] != 0) split[width + 1] *= expf(split[width] - maximum);
        sum += split[width + 1];
    }
    query_row row = row_of(call, task, head, index);
    int64_t at = row.token * call->plan->heads + row.head;
    if (call->lse) call->lse[at] = maximum + logf((float)sum);
    float inverse = sum == 0 ? 0 : (float)(1 / sum);
    for (int64_t column = 0; column < width; column += LANES) {
        vf total = {0};
        for (float *split = first; split < end; split += stride)
            total = v_fma(v_splat(split[width + 1]), v_load_first(split + column, width - column), total);
        v_store_first(call->out + at * width + column, total * inverse, width - column);
    }
}

static int64_t run_task(const void *context, int64_t index) {
    const attention_call *call = context;
    const ts_attention_task *task = &call->plan->tasks[index];
    workspace work = {.call = call, .task = task};
    arena memory = {0};
    lay_out(&work, &memory);
    if (!arena_open(&memory)) return OUT_OF_MEMORY;
    lay_out(&work, &memory);

    int64_t panels = (int64_t)task->heads * work.panel_count, walked = 0;
    for (int64_t i = 0; i < panels; i++) start_panel(&work, &work.panels[i], (int)(i / work.panel_count));
    for (bool more = find_kv_tile(&work.tiles[0], call, task, task->key_begin); more; walked++) {
        kv_tile *tile = &work.tiles[walked % 2], *next = &work.tiles[1 - walked % 2];
        more = find_kv_tile(next, call, task, tile->end);
        for (int head = 0; tile->keys && head < task->heads; head++) {
            if (head % work.fetched_heads == 0) prefetch_following(&work, tile, more ? next : NULL, head);
            attend_head(&work, tile, head);
        }
    }
    for (int64_t i = 0; i < panels; i++) finish_panel(&work, &work.panels[i], (int)(i / work.panel_count));

    /* Whichever split finishes last merges them all. */
    if (task->merge >= 0 && atomic_fetch_add(&call->finished[task->merge], 1) == task->splits - 1)
        for (int head = 0; head < task->heads; head++)
            for (int row = 0; row < task->rows; row++) merge_row(call, task, head, row);
    return walked;
}

int TARGET(attention)(const ts_attention_plan *plan, const ts_cache *cache, const ts_score_options *options,
                      const float *q, float scale, const int32_t *table, int64_t table_width, float *out,
                      float *lse, ts_trace *trace) {
    attention_call call = {plan,  cache,       options, q,   scale,
                           table, table_width, out,     lse, .group = plan->heads / cache->keys.heads};
    if (plan->merges) {
        size_t counters = round_up(plan->merges * sizeof *call.finished, 64);
        size_t partials = plan->merge_rows[plan->merges] * (cache->values.width + 2) * sizeof(float);
        uint8_t *block = ts_scratch(CALL_SCRATCH, counters + partials);
        if (!block) return 1;
        call.finished = memset(block, 0, counters);
        call.partials = (float *)(block + counters);
    }
    int failed = ts_run_tasks(run_task, &call, plan->task_count, plan->threads, trace);
    ts_trim_scratch(CALL_SCRATCH);
    return failed;
}
