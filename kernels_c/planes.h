/* Addresses within a ts_plane. All offsets are 64-bit: a large cache passes 2^31 bytes. */
#pragma once

#include "formats.h"

INLINE uint8_t *plane_row(const ts_plane *plane, int64_t page, int64_t head, int64_t row) {
    return plane->codes + page * plane->page_stride + head * plane->head_stride + row * plane->row_stride;
}

INLINE float *plane_terms(const ts_plane *plane, int64_t page, int64_t head, int64_t row) {
    return plane->token_terms + ((page * plane->heads + head) * plane->page_size + row) * plane->terms;
}

INLINE bool is_chunked(const ts_plane *plane) { return plane->chunk < plane->width; }

/* The bytes of a row that has one or more whole chunks, laid end to end. */
INLINE int64_t joined_bytes(const ts_plane *plane) {
    return format_bytes(plane->format,
                        is_chunked(plane) ? round_up(plane->width, plane->chunk) : plane->width);
}

INLINE void copy_pieces(uint8_t *to, int64_t to_stride, const uint8_t *from, int64_t from_stride,
                        int64_t pieces, int64_t bytes) {
    for (int64_t i = 0; i < pieces; i++) memcpy(to + i * to_stride, from + i * from_stride, bytes);
}

/* Copies a row between its place in the plane and a buffer of joined_bytes. */
static inline void copy_row(const ts_plane *plane, uint8_t *stored, uint8_t *joined, bool store) {
    int64_t pieces = ceil_div(plane->width, plane->chunk);
    int64_t bytes = format_bytes(plane->format, least(plane->chunk, plane->width));
    uint8_t *to = store ? stored : joined, *from = store ? joined : stored;
    int64_t to_stride = store ? plane->chunk_stride : bytes,
            from_stride = store ? bytes : plane->chunk_stride;
    switch (bytes) { /* the usual sizes become single moves */
        case 2: copy_pieces(to, to_stride, from, from_stride, pieces, 2); break;
        case 16: copy_pieces(to, to_stride, from, from_stride, pieces, 16); break;
        case 32: copy_pieces(to, to_stride, from, from_stride, pieces, 32); break;
        default: copy_pieces(to, to_stride, from, from_stride, pieces, bytes); break;
    }
}
