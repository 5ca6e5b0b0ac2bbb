// A weight as its package stores it, and the fp32 values that it stands for. Nothing here is an
// approximation: each value has the same bits as in the `numpy` engine.

#pragma once

#include "vectors.h"

#if LANES == 16 && defined(__AVX512VBMI__)
#define HAS_BYTE_TABLES 1  // 64 lookups in a table of bytes are one instruction
#else
#define HAS_BYTE_TABLES 0
#endif

enum { GROUP = 4 * LANES };  // the weights that are decoded together

// Integers have an fp32 scale for each row in `tables`. A palette serves `table_rows` rows. It is
// there in fp32, and then again as planes: all the second bytes, the third, and the fourth. The
// first bytes are 0.
typedef struct {
    const uint8_t *data, *tables;
    Format format;
    size_t rows, depth, row_bytes, table_rows;
} Matrix;

// `held` is what a row's decoding keeps in registers.
typedef struct {
    const uint8_t *bytes;
    const float *table;
    Vector held[12];
} Row;

// Runs a statement that has `format` as a constant.
#define FOR_FORMAT(chosen, statement)                                                   \
    switch (chosen) {                                                                   \
        CASE_OF(WORD, statement) CASE_OF(FP16, statement) CASE_OF(BF16, statement)      \
        CASE_OF(INT8, statement) CASE_OF(INT4, statement) CASE_OF(PAL8, statement)      \
        CASE_OF(PAL6, statement) CASE_OF(PAL4, statement) default: break;               \
    }
#define CASE_OF(name, statement) case name: { const Format format = name; statement; } break;

TEMPLATE size_t bits_of(Format format) {
    if (format <= BF16) return format == WORD ? 32 : 16;
    return format == PAL6 ? 6 : format == INT4 || format == PAL4 ? 4 : 8;
}

// weight: [..., rows, depth]. tables: [tables, ...], or ABSENT.
static inline Matrix matrix_of(const Tensor *weight, const Tensor *tables) {
    const Axis *rows = weight->axes + weight->rank - 2;
    return (Matrix){weight->data, tables->data, weight->format, rows->size, rows[1].size,
                    rows->stride * bits_of(weight->format) / 8,
                    tables->format ? rows->size / tables->axes[0].size : 1};
}

// integers x scale, rounded to fp16 as the package's type demands, by Veltkamp's split. The scale
// has 11 bits, so 8193 times it is exact. The first product then rounds at fp16's last place, ties
// to even, and the second takes 8192 parts away without rounding.
TEMPLATE Vector scaled(Vector integers, float scale) {
    return INTRINSIC(fnmadd_ps)(integers, splat(8192 * scale), integers * (8193 * scale));
}

TEMPLATE Row open_row(const Matrix *m, size_t index, Format format) {
    static const float NIBBLES[] = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};
    Row row = {m->data + index * m->row_bytes};
    if (format <= BF16) return row;
    size_t entries = 1 << bits_of(format), table = m->table_rows == m->rows ? 0 : index / m->table_rows;
    row.table = format <= INT4 ? (const float *)m->tables + index : (const float *)(m->tables + table * 7 * entries);
    if (format == INT8 || (format == INT4 && LANES == 8)) row.held[0] = splat(*row.table);
    else if (entries == 16 && LANES == 16) row.held[0] = format == INT4 ? scaled(load(NIBBLES), *row.table) : load(row.table);
    else if (HAS_BYTE_TABLES)
        UNROLLED for (size_t i = 0; i < 3 * entries / 64; i++) row.held[i] = load(row.table + entries + i * LANES);
    return row;
}

// The four bytes of each weight, from a register for each. The weights come out in fours from each
// 16 bytes in turn, so the indices that were looked up must first be dealt out in fours to suit.
#if HAS_BYTE_TABLES || LANES == 8
TEMPLATE void interleave(Vector weights[4], const Register planes[4]) {
    Register low[2] = {INTRINSIC(unpacklo_epi8)(planes[0], planes[1]), INTRINSIC(unpackhi_epi8)(planes[0], planes[1])};
    Register high[2] = {INTRINSIC(unpacklo_epi8)(planes[2], planes[3]), INTRINSIC(unpackhi_epi8)(planes[2], planes[3])};
    UNROLLED for (int i = 0; i < 2; i++) {
        weights[2 * i] = (Vector)INTRINSIC(unpacklo_epi16)(low[i], high[i]);
        weights[2 * i + 1] = (Vector)INTRINSIC(unpackhi_epi16)(low[i], high[i]);
    }
}
#endif

#if LANES == 16
#include "lookups_avx512.h"
#else
#include "lookups_avx2.h"
#endif

// A GROUP of a row's weights, from column `k`, which is a multiple of 4.
TEMPLATE void decode(Vector weights[4], const Row *row, size_t k, Format format) {
    size_t bits = bits_of(format);
    const uint8_t *from = row->bytes + k * bits / 8;
    if (is_looked_up_by_planes(format)) return look_up_planes(weights, row, from, format);
    UNROLLED for (int i = 0; i < 4; i++, from += LANES * bits / 8) {
        if (format <= FP16) weights[i] = load_as(from, 0, format);
        else if (format == BF16) weights[i] = (Vector)((Bits)INTRINSIC(cvtepu16_epi32)(*(const Halves *)from) << 16);
        else if (format == INT8) weights[i] = scaled(to_float((Bits)INTRINSIC(cvtepi8_epi32)(EIGHT_BITS_EACH(from))), row->held[0][0]);
        else weights[i] = look_up(row, from, format);
    }
}

// The last `count` weights of a row, fewer than a GROUP, from a copy: the file may end after them.
TEMPLATE void decode_rest(Vector weights[4], Row row, size_t k, size_t count, Format format) {
    uint8_t copy[4 * GROUP] = {0};
    memcpy(copy, row.bytes + k * bits_of(format) / 8, pieces(count * bits_of(format), 8));
    row.bytes = copy;
    decode(weights, &row, 0, format);
}

// to: [rows, stride], set to `count` weights of each row from `first` on, from column `from`.
void widen(float *to, size_t stride, const Matrix *m, size_t first, size_t rows, size_t from, size_t count);

// x: [positions, depth] -> y: [positions, stride], the products with `count` rows from `first` on.
void dot_products(float *y, size_t stride, const float *x, size_t positions, const Matrix *m,
                  size_t first, size_t count);
