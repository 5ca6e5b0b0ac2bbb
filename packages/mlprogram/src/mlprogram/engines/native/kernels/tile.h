// The innermost loop of every large product: a tile of sums that stays in registers.

#pragma once

#include "vectors.h"

// 24 of AVX-512's 32 registers, or 12 of AVX2's 16.
#define TILE_ROWS (LANES * 3 / 4)
#define PANEL (2 * LANES)

// Where a tile's left factor lies. Its entries are read one by one, so any layout will do.
typedef struct {
    const float *data;
    size_t row_stride, depth_stride;
} Strip;

// sums: [rows, PANEL] += strip: [rows, depth] times panel: [depth, PANEL].
// Only the first `vectors` vectors of each of the panel's rows are used.
TEMPLATE void add_tile(float *sums, Strip strip, const float *panel, size_t panel_stride,
                       size_t depth, int rows, int vectors, int is_first) {
    Vector tile[TILE_ROWS][2];
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++)
            tile[r][v] = is_first ? splat(0) : load(sums + r * PANEL + v * LANES);
    _Pragma("GCC unroll 4") for (size_t k = 0; k < depth; k++, panel += panel_stride) {
        Vector right[2] = {load(panel), load(panel + LANES)};
        UNROLLED for (int r = 0; r < rows; r++) {
            Vector left = splat(strip.data[r * strip.row_stride + k * strip.depth_stride]);
            UNROLLED for (int v = 0; v < vectors; v++) add_product(&tile[r][v], left, right[v]);
        }
    }
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) store(sums + r * PANEL + v * LANES, tile[r][v]);
}

// `add_tile`, for any number of rows.
TEMPLATE void add_tiles(float *sums, Strip strip, size_t rows, const float *panel,
                        size_t panel_stride, size_t depth, size_t vectors) {
    for (size_t done; rows; rows -= done, sums += done * PANEL, strip.data += done * strip.row_stride) {
        done = rows >= TILE_ROWS ? TILE_ROWS : rows >= 4 ? 4 : 1;
#define CASE(r, v) if (done == r && vectors == v) add_tile(sums, strip, panel, panel_stride, depth, r, v, 0);
        CASE(TILE_ROWS, 2) CASE(4, 2) CASE(1, 2) CASE(TILE_ROWS, 1) CASE(4, 1) CASE(1, 1)
    }
}
