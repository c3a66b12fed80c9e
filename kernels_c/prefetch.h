/* Fetches the next tile from memory while this one is multiplied.
 *
 * Decode is bound by memory, and a core can await only a few dozen cache lines. Asking for a whole tile at
 * once stalls it, so the innermost loops ask for a line or two each time round. The lines come from STREAMS
 * places in turn, because memory serves several streams faster than one.
 */
#pragma once

#include "kernels.h"

#define LINE_BYTES 64
#define STREAMS 4
#define MAX_PREFETCH_LINES (1 << 14) /* more would not stay in L2 */

typedef struct {
    uintptr_t start;
    int64_t lines;
} memory_span;

/* Positions in `lines` have 16 fractional bits, so that a loop can take fewer lines than it has turns. */
typedef struct {
    const uintptr_t *lines;
    uint32_t at, step;
} prefetch_cursor;

typedef struct {
    memory_span *spans;
    uintptr_t *lines;
    int64_t span_count, line_count, capacity;
    uint32_t at, end, share;
} prefetcher;

INLINE void prefetch_lay_out(prefetcher *ahead, arena *memory, int64_t lines) {
    *ahead = (prefetcher){.capacity = least(lines, MAX_PREFETCH_LINES)};
    ahead->spans = arena_take(memory, (ahead->capacity + 1) * sizeof *ahead->spans);
    ahead->lines = arena_take(memory, (ahead->capacity + STREAMS) * sizeof *ahead->lines);
}

INLINE void prefetch_add(prefetcher *ahead, const void *start, int64_t bytes) {
    uintptr_t first = (uintptr_t)start / LINE_BYTES, last = ((uintptr_t)start + bytes - 1) / LINE_BYTES;
    int64_t lines = least(last - first + 1, ahead->capacity - ahead->line_count);
    ahead->spans[ahead->span_count] = (memory_span){first * LINE_BYTES, lines};
    ahead->span_count += lines > 0;
    ahead->line_count += lines;
}

/* Turns the spans added since the last call into a list of lines, of which each of the coming `loops`
 * takes an equal share. Stream s runs through the s-th part of the spans. */
static inline void prefetch_start(prefetcher *ahead, int64_t loops) {
    typedef uintptr_t addresses __attribute__((vector_size(STREAMS * sizeof(uintptr_t))));
    int64_t length = ceil_div(ahead->line_count, STREAMS), skipped = 0, left[STREAMS];
    ahead->spans[ahead->span_count] =
        (memory_span){(uintptr_t)ahead->lines, INT32_MAX}; /* fills the last part */
    const memory_span *spans[STREAMS], *span = ahead->spans;
    uintptr_t next[STREAMS];
    UNROLL for (int s = 0; s < STREAMS; s++) {
        for (; skipped + span->lines <= s * length; span++) skipped += span->lines;
        spans[s] = span;
        next[s] = span->start + (s * length - skipped) * LINE_BYTES;
        left[s] = span->lines - (s * length - skipped);
    }
    for (addresses *to = (addresses *)ahead->lines, *end = to + length; to < end;) {
        int64_t run = end - to;
        UNROLL for (int s = 0; s < STREAMS; s++) run = least(run, left[s]);
        addresses lines = {next[0], next[1], next[2], next[3]};
        _Pragma("GCC unroll 4") for (int64_t i = 0; i < run; i++, lines += LINE_BYTES) *to++ = lines;
        UNROLL for (int s = 0; s < STREAMS; s++) {
            next[s] += run * LINE_BYTES;
            if ((left[s] -= run) == 0) next[s] = (++spans[s])->start, left[s] = spans[s]->lines;
        }
    }
    ahead->span_count = ahead->line_count = ahead->at = 0;
    ahead->end = (uint32_t)(length * STREAMS) << 16;
    ahead->share = ahead->end / (uint32_t)loops;
}

/* The next share, spread over at most `turns` calls of prefetch_turn. `ahead` may be NULL. */
INLINE prefetch_cursor prefetch_take(prefetcher *ahead, int64_t turns) {
    static const uintptr_t nothing[1] = {(uintptr_t)nothing};
    if (!ahead || ahead->at >= ahead->end || ahead->end - ahead->at < ahead->share)
        return (prefetch_cursor){nothing, 0, 0};
    prefetch_cursor cursor = {ahead->lines, ahead->at, (uint32_t)(ahead->share / most(turns, 1))};
    ahead->at += ahead->share;
    return cursor;
}

INLINE void prefetch_turn(prefetch_cursor *cursor) {
    __builtin_prefetch((const void *)cursor->lines[cursor->at >> 16]);
    cursor->at += cursor->step;
}
