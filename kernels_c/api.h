/* What Python sees of the kernels. This file is also cffi's cdef, so it has no #include.
 *
 * C trusts every argument: lib/tilescope/kernels validates them. C decides no tiling either: it runs the
 * tasks of a plan. Strides are in bytes unless they say otherwise. A kernel returns 0, or 1 if it ran out
 * of memory.
 */

enum { TS_F32, TS_F16, TS_BF16, TS_FP8, TS_INT8, TS_INT4, TS_INT32 }; /* only row operations read TS_INT32 */
enum { TS_NO_ALIBI, TS_ALIBI_LINEAR, TS_ALIBI_SQRT };

/* What one task did. Times come from a monotonic clock. */
typedef struct {
    int64_t thread, start_ns, end_ns, tiles;
} ts_trace;

/* Rows of one format. A row is stored in chunks of `chunk` columns; ND has one chunk, NZ many. */
typedef struct {
    uint8_t *codes;
    int64_t page_stride, head_stride, row_stride, chunk_stride;
    int32_t format, width, chunk, heads, page_size;
    int32_t terms;      /* for each token and head: 0, 1 (a scale) or 2 (a scale and an offset) */
    float *token_terms; /* [page, head, row, terms] */
    /* [head, width] or NULL. Attention ignores them: Python folds them into q and the output. */
    const float *channel_scale, *channel_offset;
} ts_plane;

/* ---- Attention ---- */

typedef struct {
    int32_t source; /* its token in q, and in the mask */
    int32_t position, key_begin, key_end;
} ts_token;

/* Rows count token * group + head within the group, over all tokens. */
typedef struct {
    int32_t tile, sequence, head, heads, row, rows;
    int32_t key_begin, key_end, origin; /* KV tiles start at origin + a multiple of tile_kv */
    int32_t split, splits, merge;
} ts_attention_task;

/* The tasks of a call, and all else that stays the same while its shapes do. */
typedef struct {
    const ts_token *tokens;
    const ts_attention_task *tasks;
    const int64_t *merge_rows; /* [merges + 1]: where each merge's partial rows start */
    const uint8_t *visited;    /* [query tile, cells] or NULL: see AttentionPlan.visited */
    int32_t task_count, merges, cells, heads, tile_kv, threads;
    int32_t own_tokens; /* tokens from here on are copies that read a shared prefix */
} ts_attention_plan;

/* Arrays of [token, head] are indexed by a token's source. Unused ones are NULL. */
typedef struct {
    float softcap; /* 0 for none */
    float lowest, highest;
    int32_t alibi;
    const float *slopes, *sinks; /* [token, head] */
    const float *shift;          /* [token, head], added to a score before anything else */
    const float *bias;           /* -inf hides a key; strides are in floats */
    int64_t bias_token_stride, bias_head_stride;
    const int32_t *bias_rows, *bias_columns; /* [token] and [key] -> index into bias; NULL is identity */
    const int32_t *indices;                  /* [token, index_count]: the keys of each token */
    int64_t index_count;
} ts_score_options;

typedef struct {
    ts_plane keys, rope, values; /* rope.width is 0 unless MLA keeps those columns apart */
    int32_t values_are_keys;     /* MLA: values is keys, with a smaller width */
} ts_cache;

/* ---- Matmul ---- */

typedef struct {
    int32_t batch, row, rows, column, columns, k_begin, k_end, split;
} ts_grid_task;

/* Floats become codes: round(value / scale) + zero, saturated. */
typedef struct {
    int32_t bits, symmetric;
    int32_t given; /* scale and zero are inputs, not outputs */
    float *scale;  /* [row, group] */
    float *zero;   /* the same; NULL if symmetric */
} ts_quantizer;

/* Quantised weights in the order that one instruction set reads them. See packed.h. */
typedef struct {
    uint8_t *codes;
    const float *scale, *zero; /* [batch, panel, group, column]; zero may be NULL */
    int32_t bits, n, k, group;
} ts_packed;

typedef struct {
    const ts_grid_task *tasks;
    int32_t task_count, tile_k, threads;
    int32_t n;
    int64_t rows; /* of x, in all */
    /* Rows of x from one batch to the next. With 0, a task's batch only picks its weights: it is an expert.
     */
    int64_t batch_rows;
    int32_t integer_x; /* packed activations are int8 codes, not floats */
    int32_t exact;     /* out is int32, with no scales */
} ts_matmul_plan;

/* ---- Row operations ---- */

enum { TS_COPY, TS_RMS_NORM, TS_LAYER_NORM, TS_SOFTMAX, TS_ROPE, TS_ACTIVATION };
enum { TS_RELU, TS_GELU, TS_GELU_TANH, TS_SWISH, TS_SIGMOID };
enum { TS_HALVES, TS_ADJACENT, TS_DEINTERLEAVE };

/* Rows of [outer, inner, entries]; a stride of 0 repeats them. `data` is NULL if the operand is not used. */
typedef struct {
    uint8_t *data;
    int64_t outer_stride, inner_stride;
    int32_t format, group; /* columns that share an entry; above 1, the format is TS_F32 */
} ts_operand;

/* rows.c gives the order in which the operands are used. */
typedef struct {
    ts_operand x, zero, scale, channel_scale, residual, cos, sin, gain, extra_gain, shift, added;
    ts_operand smoothing, out_scale, out_zero;
    ts_operand sum, out;         /* written: x + residual, and the result */
    const ts_quantizer *dynamic; /* or NULL; it fills the arrays that out_scale and out_zero read */
    float *statistics;           /* [row, 2] if tasks cut the rows of a norm or a softmax; else NULL */
    int32_t inner_rows, width, kind;
    int32_t variant;       /* the activation, or RoPE's pairing */
    int32_t rotated, span; /* RoPE turns this many columns, and partners lie in one span of them */
    int32_t per_pair;      /* cos and sin have an entry for each pair, not each column; never TS_ADJACENT */
    int32_t round_to, bits, group; /* bits is 0 unless the result is codes */
    int32_t found_nan;             /* written: a NaN was to become a code */
    float eps, slope;
} ts_row_call;

typedef struct {
    const ts_grid_task *tasks; /* NULL measures task_count whole rows, and writes no result */
    int32_t task_count, threads;
} ts_row_plan;

typedef struct {
    const char *name;
    int32_t panel; /* columns of packed weights that lie together */

    /* q [token, head, width] and out [token, head, V width] are contiguous; lse is [token, head]. */
    int (*attention)(const ts_attention_plan *, const ts_cache *, const ts_score_options *, const float *q,
                     float scale, const int32_t *table, int64_t table_width, float *out, float *lse,
                     ts_trace *);

    /* rows are [count, head, width] with the given stride between heads. A write is refused whole or not at
     * all, so overflows_cache first says whether f16 would store a finite value as infinity. */
    int (*overflows_cache)(const ts_plane *, const int64_t *slots, int64_t count, const uint8_t *rows,
                           int32_t format, int64_t stride, int32_t threads);
    int (*write_cache)(const ts_plane *, const int64_t *slots, int64_t count, const uint8_t *rows,
                       int32_t format, int64_t stride, int32_t threads);
    int (*read_cache)(const ts_plane *, const int64_t *slots, int64_t count, float *rows, int64_t stride,
                      int32_t threads);

    /* weights [batch, n, k] are floats, or TS_INT8 codes. */
    int64_t (*packed_bytes)(const ts_packed *);
    int (*pack_weights)(const ts_packed *, const ts_quantizer *, const uint8_t *weights, int32_t format,
                        int32_t batch, int32_t threads);
    int (*unpack_weights)(const ts_packed *, int32_t batch, int8_t *codes);

    /* x [rows, k] is TS_F32 or TS_INT8. With a quantizer, floats become codes. */
    int64_t (*activation_row_bytes)(const ts_packed *, int32_t integer_x);
    int (*pack_activations)(const ts_packed *, const ts_quantizer *, const uint8_t *x, int32_t format,
                            int64_t rows, uint8_t *packed, int32_t threads);

    /* out is [split, batch, m, n]. x_scale is [batch, m] or NULL. */
    int (*packed_matmul)(const ts_matmul_plan *, const ts_packed *, const uint8_t *x, const float *x_scale,
                         void *out, ts_trace *);
    /* A batch of w is a head of the plane. Its rows are w's [n, k], or with `transposed` [k, n]. */
    int (*float_matmul)(const ts_matmul_plan *, const ts_plane *w, int32_t transposed, const float *x,
                        int64_t k, float *out, ts_trace *);

    int (*rows)(const ts_row_plan *, ts_row_call *, ts_trace *);
} ts_kernels;

/* The builds that this CPU can run, fastest first; NULL past the last. */
const ts_kernels *ts_supported(int index);
