/* Row operations. Each is a choice of stages, which a row passes through in float32 and in this order:
 *
 *   load, dequantise, + residual, the operation itself, * gain, + shift, + added, round, * smoothing,
 * quantise
 *
 * A task that holds only some columns cannot reduce a row. A first call then measures every row, and
 * leaves its statistics and its quantiser's scales in memory.
 */
#include "quantize.h"
#include "vector_math.h"

#define SUM_BLOCK 1024 /* values summed in float32 before they join a float64 total */

/* Some columns of one row. Each array holds whole vectors; what lies past `count` means nothing. */
typedef struct {
    ts_row_call *call;
    int64_t row, outer, inner, first, count;
    float *values, *terms, *spare; /* spare holds twice `count` */
} piece;

#define EACH_VECTOR(i, count) for (int64_t i = 0; i < (count); i += LANES)

INLINE uint8_t *row_of(const piece *part, const ts_operand *operand) {
    return operand->data + part->outer * operand->outer_stride + part->inner * operand->inner_stride;
}

static void fetch(const piece *part, const ts_operand *operand, int64_t first, int64_t count, float *to) {
    const uint8_t *row = row_of(part, operand);
    if (operand->group > 1) {
        for (int64_t done = 0, entry = first / operand->group; done < count; entry++) {
            int64_t end = least(count, (entry + 1) * operand->group - first);
            vf shared = (vf)v_splat_word(row + 4 * entry);
            EACH_VECTOR(i, end - done) v_store(to + done + i, shared);
            done = end;
        }
    } else if (operand->format == TS_INT32) {
        decode_row(TS_F32, row + 4 * first, count, to);
        EACH_VECTOR(i, count) v_store(to + i, v_float((vi)v_load(to + i)));
    } else {
        FOR_FORMAT(operand->format, decode_row, row + format_bytes(operand->format, first), count, to);
    }
}

INLINE void encode_exactly(int format, const float *from, int64_t count, uint8_t *to) {
    int64_t whole = count / LANES * LANES;
    encode_row(format, from, whole, to);
    if (whole < count) {
        uint8_t last[4 * LANES];
        encode(format, v_load(from + whole), last);
        memcpy(to + format_bytes(format, whole), last, format_bytes(format, count - whole));
    }
}

static void store(const piece *part, const ts_operand *operand) {
    uint8_t *to = row_of(part, operand) + format_bytes(operand->format, part->first);
    FOR_FORMAT(operand->format, encode_exactly, part->values, part->count, to);
}

enum { ADD, SUBTRACT, MULTIPLY, MULTIPLY_ONE_PLUS, DIVIDE };

INLINE void combine_vectors(int format, int how, float *values, const uint8_t *terms, int64_t count) {
    EACH_VECTOR(i, count) {
        vf v = v_load(values + i), term = decode(format, terms + format_bytes(format, i));
        if (how == ADD) v += term;
        else if (how == SUBTRACT) v -= term;
        else if (how == DIVIDE) v /= term;
        else v *= how == MULTIPLY ? term : 1.0f + term;
        v_store(values + i, v);
    }
}

/* Does nothing if the call has no such operand. Whole vectors of floats are read where they lie. */
INLINE void combine(const piece *part, int how, const ts_operand *operand) {
    if (!operand->data) return;
    int format = operand->format;
    int64_t whole = operand->group == 1 && format <= TS_BF16 ? part->count / LANES * LANES : 0;
    if (whole) {
        const uint8_t *terms = row_of(part, operand) + format_bytes(format, part->first);
        if (format == TS_F32) combine_vectors(TS_F32, how, part->values, terms, whole);
        else if (format == TS_F16) combine_vectors(TS_F16, how, part->values, terms, whole);
        else combine_vectors(TS_BF16, how, part->values, terms, whole);
    }
    if (whole == part->count) return;
    fetch(part, operand, part->first + whole, part->count - whole, part->terms);
    combine_vectors(TS_F32, how, part->values + whole, (uint8_t *)part->terms, part->count - whole);
}

INLINE void round_values(int format, float *values, int64_t count) {
    EACH_VECTOR(i, count) {
        uint8_t stored[4 * LANES];
        encode(format, v_load(values + i), stored);
        v_store(values + i, decode(format, stored));
    }
}

/* ---- Norms and softmax ---- */

/* The sum of (value - centre), or of its square. Two accumulators hide the latency of adding. */
INLINE double total(float *values, int64_t count, float centre, bool squared) {
    v_store(values + count, v_splat(centre));
    v_store(values + count + LANES, v_splat(centre));
    double sum = 0;
    for (int64_t block = 0; block < count; block += SUM_BLOCK) {
        vf sums[2] = {{0}, {0}};
        for (int64_t i = block, end = least(count, block + SUM_BLOCK); i < end; i += 2 * LANES) {
            UNROLL for (int half = 0; half < 2; half++) {
                vf v = v_load(values + i + half * LANES) - centre;
                sums[half] = squared ? v_fma(v, v, sums[half]) : sums[half] + v;
            }
        }
        sum += v_fold_sum(sums[0] + sums[1], 1)[0];
    }
    return sum;
}

static float largest(float *values, int64_t count) {
    vf top = v_splat(-INFINITY);
    v_store(values + count, top);
    EACH_VECTOR(i, count) top = v_max(top, v_load(values + i));
    return v_fold_max(top, 1)[0];
}

/* A row's statistics are its centre (0, the mean or the maximum) and what it is then multiplied by. */
static void normalize(const piece *part, bool whole_row) {
    const ts_row_call *call = part->call;
    float *values = part->values, own[2];
    float *statistics = call->statistics ? call->statistics + 2 * part->row : own;
    int64_t count = part->count;
    if (call->kind == TS_SOFTMAX) {
        if (whole_row) statistics[0] = largest(values, count);
        float top = statistics[0] == -INFINITY ? 0 : statistics[0]; /* a row that is all masked gives 0 */
        EACH_VECTOR(i, count) v_store(values + i, v_exp(v_load(values + i) - top));
        if (whole_row) {
            double sum = total(values, count, 0, false);
            statistics[1] = sum == 0 ? 0 : (float)(1 / sum);
        }
    } else if (whole_row) {
        statistics[0] = call->kind == TS_LAYER_NORM ? (float)(total(values, count, 0, false) / count) : 0;
        statistics[1] = (float)(1 / sqrt(total(values, count, statistics[0], true) / count + call->eps));
    }
    float centre = call->kind == TS_SOFTMAX ? 0 : statistics[0], factor = statistics[1];
    EACH_VECTOR(i, count) v_store(values + i, (v_load(values + i) - centre) * factor);
}

/* ---- Activations ---- */

INLINE vf v_sigmoid(vf x) {
    vf decay = v_exp(-v_abs(x));
    return v_select(x < 0.0f, decay, v_splat(1.0f)) / (1.0f + decay);
}

/* The normal distribution's, to within 1e-7: formula 7.1.26 of Abramowitz and Stegun. */
INLINE vf v_cumulative(vf x) {
    vf t = 1.0f / v_fma(v_abs(x), v_splat(0.3275911f * 0.70710678f), v_splat(1.0f));
    vf series = v_fma(v_splat(1.061405429f), t, v_splat(-1.453152027f));
    series = v_fma(series, t, v_splat(1.421413741f));
    series = v_fma(series, t, v_splat(-0.284496736f));
    series = v_fma(series, t, v_splat(0.254829592f));
    vf tail = 0.5f * series * t * v_exp(-0.5f * x * x);
    return v_select(x < 0.0f, tail, 1.0f - tail);
}

INLINE vf activated(int function, vf x, float slope) {
    switch (function) {
        case TS_RELU: return v_max((vf){0}, x);
        case TS_GELU: return x * v_cumulative(x);
        case TS_GELU_TANH: return x * v_sigmoid(1.59576912f * x * (1.0f + 0.044715f * x * x));
        case TS_SWISH: return x * v_sigmoid(slope * x);
        default: return v_sigmoid(x);
    }
}

static void activate(const piece *part) {
    float *values = part->values, slope = part->call->slope;
    int function = part->call->variant;
    int64_t count = part->count;
    EACH_VECTOR(i, count) v_store(values + i, activated(function, v_load(values + i), slope));
}

/* ---- RoPE ---- */

/* Lane i gets pairs[2 i + odd]. */
INLINE vf every_other(const float *pairs, int odd) {
    vi index = (2 * v_lane() + odd) & (LANES - 1);
    return v_select(v_lane() < LANES / 2, v_lookup(v_load(pairs), index),
                    v_lookup(v_load(pairs + LANES), index));
}

/* For output columns that lie in one half of a span: what cos multiplies, and with its sign, what sin does.
 */
static void fetch_partners(const piece *part, int64_t first, int64_t count, float *own, float *other) {
    const ts_row_call *call = part->call;
    int64_t half = call->span / 2;
    bool second = first % call->span >= half;
    float *pairs = part->spare, sign = second ? 1 : -1;
    if (call->variant == TS_DEINTERLEAVE) {
        fetch(part, &call->x, 2 * (first % half), 2 * count, pairs);
        EACH_VECTOR(i, count) {
            v_store(own + i, every_other(pairs + 2 * i, second));
            v_store(other + i, sign * every_other(pairs + 2 * i, !second));
        }
        return;
    }
    fetch(part, &call->x, first, count, own);
    if (call->variant == TS_HALVES) {
        fetch(part, &call->x, second ? first - half : first + half, count, other);
        EACH_VECTOR(i, count) v_store(other + i, sign * v_load(other + i));
        return;
    }
    int64_t lead = first & 1, paired = round_up(lead + count, 2);
    vf signs = v_float(2 * (v_lane() & 1) - 1);
    fetch(part, &call->x, first - lead, paired, pairs);
    EACH_VECTOR(i, paired) v_store(pairs + i, signs * v_lookup(v_load(pairs + i), v_lane() ^ 1));
    memcpy(other, pairs + lead, count * sizeof(float));
}

static void load_rotated(const piece *part) {
    const ts_row_call *call = part->call;
    int64_t column = part->first, end = column + part->count, turned = least(end, call->rotated);
    int64_t run = call->variant == TS_ADJACENT ? call->rotated : call->span / 2;
    while (column < turned) {
        int64_t count = least(turned, (column / run + 1) * run) - column;
        float *own = part->values + (column - part->first), *other = part->terms, *table = part->spare;
        fetch_partners(part, column, count, own, other);
        int64_t entry = call->per_pair ? column / call->span * run + column % run : column;
        fetch(part, &call->cos, entry, count, table);
        EACH_VECTOR(i, count) v_store(own + i, v_load(own + i) * v_load(table + i));
        fetch(part, &call->sin, entry, count, table);
        EACH_VECTOR(i, count) v_store(own + i, v_fma(v_load(other + i), v_load(table + i), v_load(own + i)));
        column += count;
    }
    if (column < end) fetch(part, &call->x, column, end - column, part->values + (column - part->first));
}

/* ---- The stages in order ---- */

/* With the scales that the call gives. Returns whether a value was NaN, which no code can stand for. */
static bool divide_into_codes(const piece *part) {
    const ts_row_call *call = part->call;
    float highest = (float)(1 << (call->bits - 1)) - 1, *values = part->values;
    int64_t count = part->count;
    vi invalid = {0};
    combine(part, DIVIDE, &call->out_scale);
    EACH_VECTOR(i, count) {
        vf v = v_load(values + i);
        invalid |= (v != v) & (v_lane() < (int32_t)(count - i));
        v_store(values + i, v_float(saturate(v, -512, 512)));
    }
    combine(part, ADD, &call->out_zero);
    EACH_VECTOR(i, count) v_store(values + i, v_float(saturate(v_load(values + i), -highest - 1, highest)));
    return v_fold_sum(v_float(invalid), 1)[0] != 0;
}

static void run_piece(const piece *part, bool measuring) {
    ts_row_call *call = part->call;
    if (call->kind == TS_ROPE) load_rotated(part);
    else fetch(part, &call->x, part->first, part->count, part->values);
    combine(part, SUBTRACT, &call->zero);
    combine(part, MULTIPLY, &call->scale);
    combine(part, MULTIPLY, &call->channel_scale);
    combine(part, ADD, &call->residual);
    if (call->sum.data && !measuring) store(part, &call->sum);

    if (call->kind == TS_ACTIVATION) activate(part);
    else if (call->kind != TS_COPY && call->kind != TS_ROPE) normalize(part, part->count == call->width);
    combine(part, MULTIPLY, &call->gain);
    combine(part, MULTIPLY_ONE_PLUS, &call->extra_gain);
    combine(part, ADD, &call->shift);
    combine(part, ADD, &call->added);
    if (call->round_to == TS_F16) round_values(TS_F16, part->values, part->count);
    if (call->round_to == TS_BF16) round_values(TS_BF16, part->values, part->count);

    combine(part, MULTIPLY, &call->smoothing);
    if (call->dynamic && part->count == call->width) {
        quantize_row(call->dynamic, part->row, part->values, part->count, call->group, (int8_t *)part->terms);
        if (!measuring) memcpy(row_of(part, &call->out), part->terms, part->count);
    } else if (!measuring) {
        if (call->bits && divide_into_codes(part)) __atomic_store_n(&call->found_nan, 1, __ATOMIC_RELAXED);
        store(part, &call->out);
    }
}

typedef struct {
    const ts_row_plan *plan;
    ts_row_call *call;
} row_job;

static int64_t run_task(const void *context, int64_t index) {
    const row_job *job = context;
    ts_row_call *call = job->call;
    bool measuring = !job->plan->tasks;
    ts_grid_task task = {.row = (int32_t)index, .rows = 1, .columns = call->width};
    if (!measuring) task = job->plan->tasks[index];

    int64_t floats = round_up(task.columns, LANES) + 4 * LANES;
    float *scratch = ts_scratch(TASK_SCRATCH, 4 * floats * sizeof(float));
    if (!scratch) return OUT_OF_MEMORY;
    piece part = {
        .call = call,
        .first = task.column,
        .count = task.columns,
        .values = scratch,
        .terms = scratch + floats,
        .spare = scratch + 2 * floats,
    };
    for (part.row = task.row; part.row < task.row + task.rows; part.row++) {
        part.outer = part.row / call->inner_rows;
        part.inner = part.row % call->inner_rows;
        run_piece(&part, measuring);
    }
    return 1;
}

int TARGET(rows)(const ts_row_plan *plan, ts_row_call *call, ts_trace *trace) {
    row_job job = {plan, call};
    return ts_run_tasks(run_task, &job, plan->task_count, plan->threads, trace);
}
