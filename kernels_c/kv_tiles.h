/* Walks the KV tiles of an attention task: which keys each holds, and where the block table puts them. */
#pragma once

#include "panels.h"

typedef struct {
    const ts_attention_plan *plan;
    const ts_cache *cache;
    const ts_score_options *options; /* NULL when there are none */
    const float *q;
    float scale;
    const int32_t *table;
    int64_t table_width;
    float *out, *lse;
    float *partials;       /* [partial row][V width + 2]: a split's output, maximum and sum */
    _Atomic int *finished; /* [merge]: splits done so far */
    int group;             /* query heads for each KV head */
} attention_call;

/* Keys that lie on consecutive rows of one page. */
typedef struct {
    int32_t page, row, keys;
} key_run;

typedef struct {
    int64_t end; /* where the next tile starts */
    int keys, run_count;
    float *positions; /* [key]; floats, to compare with and subtract from in vectors */
    key_run *runs;
} kv_tile;

INLINE void kv_tile_lay_out(kv_tile *tile, arena *memory, int64_t keys) {
    tile->positions = arena_take(memory, (keys + 2 * KEY_PADDING) * sizeof(float));
    tile->runs = arena_take(memory, keys * sizeof(key_run));
}

/* The explicit bias of one query row, to be indexed by bias_column. */
INLINE const float *bias_row(const ts_score_options *options, int64_t source, int64_t head) {
    int64_t row = options->bias_rows ? options->bias_rows[source] : source;
    return options->bias + row * options->bias_token_stride + head * options->bias_head_stride;
}

INLINE int64_t bias_column(const ts_score_options *options, int64_t position) {
    return options->bias_columns ? options->bias_columns[position] : position;
}

/* Whether any row of the task sees a key. One that none sees is left out, so it may hold anything. */
static bool is_seen(const attention_call *call, const ts_attention_task *task, int64_t position) {
    const ts_score_options *options = call->options;
    int64_t heads = options->bias_head_stride ? call->plan->heads : 1;
    for (int64_t i = task->row / call->group; i <= (task->row + task->rows - 1) / call->group; i++) {
        ts_token token = call->plan->tokens[i];
        if (position < token.key_begin || position >= token.key_end) continue;
        if (!options->bias) return true;
        for (int64_t head = 0; head < heads; head++)
            if (bias_row(options, token.source, head)[bias_column(options, position)] != -INFINITY)
                return true;
    }
    return false;
}

static void add_keys(kv_tile *tile, const int32_t *pages, int page_size, int32_t position, int32_t count) {
    for (int i = 0; i < count; i += LANES)
        v_store(tile->positions + tile->keys + i, v_float(v_lane() + (position + i)));
    tile->keys += count;
    for (int32_t entry = position / page_size, row = position % page_size; count > 0; entry++, row = 0) {
        key_run run = {pages[entry], row, (int32_t)least(count, page_size - row)};
        key_run *end = tile->runs + tile->run_count;
        if (tile->run_count && end[-1].page == run.page && end[-1].row + end[-1].keys == row)
            end[-1].keys += run.keys;
        else tile->runs[tile->run_count++] = run;
        count -= run.keys;
    }
}

/* Fills in the first tile from key `begin` on that the plan visits. False if there is none. */
static bool find_kv_tile(kv_tile *tile, const attention_call *call, const ts_attention_task *task,
                         int64_t begin) {
    const ts_attention_plan *plan = call->plan;
    const ts_score_options *options = call->options;
    const uint8_t *visited = plan->visited ? plan->visited + (int64_t)task->tile * plan->cells : NULL;
    int64_t size = plan->tile_kv;
    for (;; begin = tile->end) {
        if (begin >= task->key_end) return false;
        tile->end = least(begin - (begin - task->origin) % size + size, task->key_end);
        if (!visited || visited[begin / size] || visited[(tile->end - 1) / size]) break;
    }

    const int32_t *pages = call->table + task->sequence * call->table_width;
    int page_size = call->cache->keys.page_size;
    tile->keys = tile->run_count = 0;
    if (options && (options->indices || options->bias)) {
        int64_t source = plan->tokens[task->row / call->group].source;
        for (int64_t i = begin; i < tile->end; i++) {
            int32_t position =
                options->indices ? options->indices[source * options->index_count + i] : (int32_t)i;
            if (is_seen(call, task, position)) add_keys(tile, pages, page_size, position, 1);
        }
    } else {
        add_keys(tile, pages, page_size, (int32_t)begin, (int32_t)(tile->end - begin));
    }
    for (int spare = 0; spare < KEY_PADDING; spare++) tile->positions[tile->keys + spare] = -1; /* unseen */
    return true;
}

INLINE void copy_terms(const ts_plane *plane, const float *from, int count, float *const terms[2],
                       int64_t key) {
    float *scales = terms[0] + key, *offsets = terms[1] + key;
    int i = 0;
    if (plane->terms == 1) {
        for (; i + LANES <= count; i += LANES) v_store(scales + i, v_load(from + i));
        for (; i < count; i++) scales[i] = from[i];
        return;
    }
    for (; i + LANES <= count; i += LANES) {
        vf first = v_load(from + 2 * i), second = v_load(from + 2 * i + LANES);
        v_store(scales + i, v_evens(first, second));
        v_store(offsets + i, v_odds(first, second));
    }
    for (; i < count; i++) scales[i] = from[2 * i], offsets[i] = from[2 * i + 1];
}

/* Points `stored` at one head's rows of the tile, and copies their scales and offsets to terms[0] and [1]. */
static void gather_rows(stored_tile *stored, float *const terms[2], const kv_tile *tile, int head) {
    const ts_plane *plane = stored->plane;
    int64_t key = 0, stride = plane->row_stride;
    for (const key_run *run = tile->runs; run < tile->runs + tile->run_count; key += run->keys, run++) {
        /* Four at a time; the next run, or the padding, overwrites the excess. */
        typedef uintptr_t addresses __attribute__((vector_size(4 * sizeof(uintptr_t)), aligned(8)));
        addresses rows =
            (uintptr_t)plane_row(plane, run->page, head, run->row) + (addresses){0, 1, 2, 3} * stride;
        addresses *to = (addresses *)(stored->rows + key);
        for (int rest = run->keys; rest > 0; rest -= 4, rows += 4 * stride) *to++ = rows;
        if (plane->terms)
            copy_terms(plane, plane_terms(plane, run->page, head, run->row), run->keys, terms, key);
    }
    for (int term = 0; term < plane->terms; term++) v_store(terms[term] + key, (vf){0});
    tile_ready(stored, key);
}

/* Queues the tile's rows of `heads` heads, in as few spans as their layout allows. */
static void prefetch_rows(prefetcher *ahead, const ts_plane *plane, const kv_tile *tile, int head,
                          int heads) {
    int chunks = is_chunked(plane) ? (plane->width + plane->chunk - 1) / plane->chunk : 1;
    int64_t chunk_bytes = format_bytes(plane->format, chunks > 1 ? plane->chunk : plane->width);
    for (const key_run *run = tile->runs; run < tile->runs + tile->run_count; run++) {
        int64_t bytes = chunk_bytes, rows = run->keys, pieces = chunks, blocks = heads;
        if (plane->row_stride == bytes) bytes *= rows, rows = 1;
        if (plane->chunk_stride == bytes) bytes *= pieces, pieces = 1;
        if (plane->head_stride == bytes) bytes *= blocks, blocks = 1;
        const uint8_t *first = plane_row(plane, run->page, head, run->row);
        for (int64_t block = 0; block < blocks; block++, first += plane->head_stride)
            for (int64_t piece = 0; piece < pieces; piece++)
                for (int64_t row = 0; row < rows; row++)
                    prefetch_add(ahead, first + piece * plane->chunk_stride + row * plane->row_stride, bytes);
        if (!plane->terms) continue;
        int joined = run->keys == plane->page_size ? heads : 1;
        for (int i = 0; i < heads; i += joined)
            prefetch_add(ahead, plane_terms(plane, run->page, head + i, run->row),
                         4 * plane->terms * run->keys * joined);
    }
}
