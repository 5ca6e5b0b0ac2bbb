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
    if (format == INT8) row.held[0] = splat(*row.table);
    else if (entries == 16)
        UNROLLED for (size_t i = 0; i < 16 / LANES; i++)
            row.held[i] = format == INT4 ? scaled(load(NIBBLES + i * LANES), *row.table) : load(row.table + i * LANES);
    else if (HAS_BYTE_TABLES)
        UNROLLED for (size_t i = 0; i < 3 * entries / 64; i++) row.held[i] = load(row.table + entries + i * LANES);
    return row;
}

// A vector of indices of 4 or 6 bits, the first in the lowest. Higher bits of a lane are junk.
TEMPLATE Bits unpacked(const uint8_t *from, size_t bits) {
    Bits lanes, words = {0}, shifts = {0};
    UNROLLED for (int i = 0; i < LANES; i++) lanes[i] = i;
#if HAS_BYTE_TABLES
    if (bits == 4) return (Bits)_mm512_multishift_epi64_epi8((Register)(4 * lanes), _mm512_broadcastq_epi64(_mm_loadu_si64(from)));
#endif
    // Four lanes share a word. Every other word ends at its last index, so none reads past them.
    UNROLLED for (int i = 0; i < LANES; i += bits == 4 ? 8 : 4) {
        int32_t word, start = i / 8 * bits + (i & 4 ? bits - 4 : 0);
        memcpy(&word, from + start, 4);
        words = (Bits)choose(lanes >= i, (Vector)INTRINSIC(set1_epi32)(word), (Vector)words);
        shifts = (Bits)choose(lanes >= i, (Vector)(lanes * (int)bits - 8 * start), (Vector)shifts);
    }
    return words >> shifts;
}

#if LANES == 16
#define EIGHT_BITS_EACH(from) _mm_loadu_si128((const __m128i *)(from))
#define GATHERED(table, indices) _mm512_i32gather_ps((Register)(indices), table, 4)
#define PERMUTED(table, indices) _mm512_permutexvar_ps((Register)(indices), table)
#define BY_SIGN(signs, a, b) choose((signs) < 0, a, b)
#else
#define EIGHT_BITS_EACH(from) _mm_loadu_si64(from)
#define GATHERED(table, indices) _mm256_i32gather_ps(table, (Register)(indices), 4)
#define PERMUTED(table, indices) _mm256_permutevar8x32_ps(table, (Register)(indices))
#define BY_SIGN(signs, a, b) _mm256_blendv_ps(b, a, (Vector)(signs))
#endif

// A permutation looks in one vector of a table. Each further bit of the index chooses between two.
TEMPLATE Vector looked_up(const Vector *table, Bits indices, int bits) {
    const int count = (1 << bits) / LANES, lane_bits = __builtin_ctz(LANES);
    Vector found[64 / LANES];
    UNROLLED for (int i = 0; i < count; i++) found[i] = PERMUTED(table[i], indices);
    UNROLLED for (int bit = lane_bits; bit < bits; bit++)
        UNROLLED for (int i = 0; i < 1 << (bits - bit - 1); i++)
            found[i] = BY_SIGN(indices << (31 - bit), found[2 * i + 1], found[2 * i]);
    return found[0];
}

#if HAS_BYTE_TABLES
// Looks up 64 weights a plane at a time, and interleaves the planes. That takes four from each
// quarter of a register, so the indices are first dealt out in fours to suit.
TEMPLATE void look_up_bytes(Vector weights[4], const Row *row, const uint8_t *from, Format format) {
    const Bits FOURS = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    const Register *table = (const Register *)row->held;
    Register planes[4] = {0};
    if (format == PAL6) {
        Register sixes = _mm512_permutexvar_epi8((Register)(FOURS * 0x030303 + 0x020100), _mm512_maskz_loadu_epi32(0xFFF, from));
        Register indices = _mm512_multishift_epi64_epi8(_mm512_set1_epi64(0x322C2620120C0600), sixes);
        UNROLLED for (int i = 0; i < 3; i++) planes[i + 1] = _mm512_permutexvar_epi8(indices, table[i]);
    } else {
        Register indices = _mm512_permutexvar_epi32((Register)FOURS, *(const Register *)from);
        __mmask64 is_high = _mm512_movepi8_mask(indices);
        UNROLLED for (int i = 1; i < 4; i++, table += 4)  // a lane keeps its index until its turn
            planes[i] = _mm512_mask2_permutex2var_epi8(
                table[2], _mm512_mask2_permutex2var_epi8(table[0], indices, _knot_mask64(is_high), table[1]), is_high, table[3]);
    }
    Register low[2] = {_mm512_unpacklo_epi8(planes[0], planes[1]), _mm512_unpackhi_epi8(planes[0], planes[1])};
    Register high[2] = {_mm512_unpacklo_epi8(planes[2], planes[3]), _mm512_unpackhi_epi8(planes[2], planes[3])};
    UNROLLED for (int i = 0; i < 2; i++) {
        weights[2 * i] = (Vector)_mm512_unpacklo_epi16(low[i], high[i]);
        weights[2 * i + 1] = (Vector)_mm512_unpackhi_epi16(low[i], high[i]);
    }
}
#endif

// A GROUP of a row's weights, from column `k`, which is a multiple of 4.
TEMPLATE void decode(Vector weights[4], const Row *row, size_t k, Format format) {
    size_t bits = bits_of(format);
    const uint8_t *from = row->bytes + k * bits / 8;
#if HAS_BYTE_TABLES
    if (format == PAL8 || format == PAL6) return look_up_bytes(weights, row, from, format);
#endif
    UNROLLED for (int i = 0; i < 4; i++, from += LANES * bits / 8) {
        if (format <= FP16) weights[i] = load_as(from, 0, format);
        else if (format == BF16) weights[i] = (Vector)((Bits)INTRINSIC(cvtepu16_epi32)(*(const Halves *)from) << 16);
        else if (format == INT8) weights[i] = scaled(to_float((Bits)INTRINSIC(cvtepi8_epi32)(EIGHT_BITS_EACH(from))), row->held[0][0]);
        else if (format == PAL8) weights[i] = GATHERED(row->table, INTRINSIC(cvtepu8_epi32)(EIGHT_BITS_EACH(from)));
        else if (format == PAL6) weights[i] = looked_up((const Vector *)row->table, unpacked(from, 6), 6);
        else weights[i] = looked_up(row->held, unpacked(from, 4), 4);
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
