/* Shared by every file that is compiled once for each instruction set. */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "simd.h"
#include "threads.h"

/* TARGET(attention) is attention_avx2 in the AVX2 build, so that all builds link into one module. */
#define JOIN_EXPANDED(name, target) name##_##target
#define JOIN(name, target) JOIN_EXPANDED(name, target)
#define TARGET(name) JOIN(name, TS_TARGET)

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t ceil_div(int64_t total, int64_t part) { return (total + part - 1) / part; }
INLINE int64_t round_up(int64_t total, int64_t multiple) { return ceil_div(total, multiple) * multiple; }

/* The entry points have the types that ts_kernels gives them. */
#define ENTRY_POINT(name) __typeof__(*((ts_kernels *)0)->name) TARGET(name)
ENTRY_POINT(attention);
ENTRY_POINT(overflows_cache);
ENTRY_POINT(write_cache);
ENTRY_POINT(read_cache);
ENTRY_POINT(packed_bytes);
ENTRY_POINT(pack_weights);
ENTRY_POINT(unpack_weights);
ENTRY_POINT(activation_row_bytes);
ENTRY_POINT(pack_activations);
ENTRY_POINT(packed_matmul);
ENTRY_POINT(float_matmul);
ENTRY_POINT(rows);
