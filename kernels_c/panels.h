/* The two products of attention, which are also those of a float matmul with w stored either way round:
 *
 *   scores [key][row]   = tile [key][column] . panel [row][column]
 *   output [row][column] = scores [key][row] . tile [key][column]
 *
 * A tile is some stored rows (keys, values or weights). A panel is a few float rows (queries or x).
 * Each product has two bodies:
 *
 *   Few rows.  Memory is the limit. A vector runs along the columns, and the tile is decoded inside the
 *              load. A panel has 1, 2 or 4 rows.
 *   Many rows. Arithmetic is the limit. The tile is decoded once; then a vector runs along the panel's
 *              LANES or 2 * LANES rows, and each element of the tile is broadcast against it.
 *
 * Scores are [key][row] in both, so whatever happens between the products is written once.
 */
#pragma once

#include "planes.h"
#include "prefetch.h"

#define FEW_ROWS 12                      /* up to here, padding to a wide panel costs more than it saves */
#define DOT_SUMS (LANES > 8 ? LANES : 8) /* keys * rows in registers: two FMA pipes of latency 4 need 8 */
#define KEY_PADDING 16                   /* arrays over keys have this many spare entries */

typedef struct {
    const ts_plane *plane;
    int format, width;
    /* Rows are read a pair of vectors at a time. If one does not end on a whole pair, its last pair starts
     * early, at last_column. Rows too short for that, or cut into chunks smaller than a vector, are first
     * copied to `staging`. */
    int pairs, last_column;
    int64_t *offsets,
        gap; /* bytes from the start of a row to each pair, and from its first vector to its second */
    uint8_t *staging;
    int64_t staging_stride;
    const uint8_t **rows; /* [key] */
    float *decoded;       /* [key][decoded_stride], for many rows */
    int64_t decoded_stride;
} stored_tile;

typedef struct {
    int rows, lanes; /* lanes is rows, padded */
    bool wide;
} panel_shape;

/* The first panel of the `rows` that remain. */
INLINE panel_shape next_panel(int64_t rows, bool wide) {
    int lanes = wide ? (rows > LANES ? PANEL : LANES) : (rows > 2 ? 4 : (int)rows);
    return (panel_shape){(int)least(rows, lanes), lanes, wide};
}

/* Floats in a panel's copy of its rows, or in its output. */
INLINE int64_t panel_floats(panel_shape shape, int64_t width) {
    return shape.lanes * round_up(width, 4 * LANES);
}

#define tile_lay_out TARGET(tile_lay_out)
#define tile_ready TARGET(tile_ready)
#define panel_load TARGET(panel_load)
#define panel_store TARGET(panel_store)
#define score_product TARGET(score_product)
#define output_product TARGET(output_product)
#define broadcast_product TARGET(broadcast_product)

/* The first `width` columns of up to `keys` rows. For `wide` panels, room for them as floats too. */
void tile_lay_out(stored_tile *, arena *, const ts_plane *, int width, int64_t keys, bool wide);
/* Call when rows[0..keys) are set. Pads them, stages them if need be, and decodes them if there is room. */
void tile_ready(stored_tile *, int64_t keys);

/* Copies rows[shape.rows], times `factor`, into the order in which score_product reads them. */
void panel_load(float *panel, panel_shape, const stored_tile *, const float *const *rows, float factor);
/* Copies the result of output_product to rows[shape.rows], each times its factor. */
void panel_store(const float *output, panel_shape, const stored_tile *, float *const *rows,
                 const float *factors);

/* Both cover `keys` rows of the tile, from `first`. With `add`, scores are added to what is there.
 * output becomes keep[row] * output + the product. Each takes one share from the prefetcher. */
void score_product(const stored_tile *, int64_t first, int64_t keys, panel_shape, const float *panel,
                   float *scores, bool add, prefetcher *);
void output_product(const stored_tile *, int64_t first, int64_t keys, panel_shape, const float *scores,
                    const float *keep, float *output, prefetcher *);

/* result[item][lane] = keep[lane] * result + the sum over steps of scalars[item][step] * vectors[step][lane].
 * A NULL keep overwrites. Strides are in floats, and one of them is 1. */
typedef struct {
    const float *scalars, *vectors, *keep;
    int64_t item_stride, step_stride, steps;
    float *result;
} broadcast_operands;
void broadcast_product(broadcast_operands, int64_t items, int lanes, prefetcher *);

INLINE const float *all_ones(void) {
    static const float ones[32] = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1,
                                   1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
    return ones;
}
