/* A pool of threads that take tasks in order, and scratch memory for each. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "api.h"

/* Runs one task and returns the tiles that it walked, or OUT_OF_MEMORY. */
typedef int64_t ts_task_function(const void *context, int64_t task);
#define OUT_OF_MEMORY (-1)

/* Returns when all tasks are done: 0, or 1 if one ran out of memory. `trace` may be NULL. */
int ts_run_tasks(ts_task_function *, const void *context, int64_t count, int threads, ts_trace *trace);

/* Each thread keeps one block for its tasks and one for a whole call, so that repeated calls touch no
 * fresh pages. A block is 64-byte aligned, and valid until that thread next asks for it. */
enum { TASK_SCRATCH, CALL_SCRATCH };
void *ts_scratch(int which, size_t bytes);
void ts_trim_scratch(int which);

/* Carves arrays out of one block. Lay everything out once with no base to learn the size, then again. */
typedef struct {
    uint8_t *base;
    size_t used;
} arena;

void *arena_take(arena *, size_t bytes);
bool arena_open(arena *); /* between the two passes; false if memory ran out */
