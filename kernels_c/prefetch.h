/* Fetches the next tile from memory while this one is multiplied.
 *
 * Decode is bound by memory, and a core can await only a few dozen cache lines. Asking for a whole tile at
 * once stalls it, so the inner loops ask for a few lines each time round. The lines come from several
 * places in the list at once, because memory serves several streams faster than one.
 */
#pragma once

#include "kernels.h"

#define LINE_BYTES 64
#define STREAMS 4

typedef struct {
    uintptr_t *lines;
    int64_t count, capacity;
    int64_t next, per_stream, per_turn;
} prefetcher;

INLINE void prefetch_lay_out(prefetcher *ahead, arena *memory, int64_t capacity) {
    *ahead = (prefetcher){.capacity = capacity};
    ahead->lines = arena_take(memory, (capacity + STREAMS) * sizeof *ahead->lines);
}

INLINE void prefetch_clear(prefetcher *ahead) { ahead->count = ahead->next = ahead->per_stream = 0; }

INLINE void prefetch_add(prefetcher *ahead, const void *start, int64_t bytes) {
    uintptr_t first = (uintptr_t)start / LINE_BYTES * LINE_BYTES, *to = ahead->lines + ahead->count;
    int64_t count = least(((uintptr_t)start + bytes - first + LINE_BYTES - 1) / LINE_BYTES, ahead->capacity - ahead->count);
    for (int64_t i = 0; i < count; i += STREAMS)
        UNROLL for (int j = 0; j < STREAMS; j++) to[i + j] = first + (i + j) * LINE_BYTES;
    ahead->count += count;
}

/* Spreads the lines over the coming `turns` calls of prefetch_turn. */
INLINE void prefetch_start(prefetcher *ahead, int64_t turns) {
    for (; ahead->count % STREAMS; ahead->count++) ahead->lines[ahead->count] = ahead->lines[0];
    ahead->per_stream = ahead->count / STREAMS;
    ahead->per_turn = (ahead->per_stream << 16) / most(turns, 1) + 1;
}

/* next and per_turn have 16 fractional bits. */
INLINE void prefetch_turn(prefetcher *ahead) {
    int64_t per_stream = ahead->per_stream, line = ahead->next >> 16;
    const uintptr_t *lines = ahead->lines;
    ahead->next += ahead->per_turn;
    for (int64_t end = least(ahead->next >> 16, per_stream); line < end; line++)
        UNROLL for (int stream = 0; stream < STREAMS; stream++)
            __builtin_prefetch((const void *)lines[stream * per_stream + line], 0, 3);
}
