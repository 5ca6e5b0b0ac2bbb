// Reading a matrix by rows: to widen them, to look them up, or to multiply a few positions by them.
//
// A decoder's step is bound by how fast memory gives up its weights. So each is read once, in its
// stored form, and becomes fp32 in a register or in the first-level cache.

#include "matrix.h"
#if LANES == 8
#include "integers_avx2.h"
#endif

// Weights are asked for this many bytes ahead, since the processor's own guesses stop at the end of
// each page. The compiler is given WEIGHT_LOCALITY, which says what caches they go to.
enum { AHEAD = 4096 };

TEMPLATE void widen_row(float *to, const Matrix *m, size_t index, size_t from, size_t count, Format format) {
    Row row = open_row(m, index, format);
    Vector weights[4];
    size_t k = 0;
    for (; k + GROUP <= count; k += GROUP) {
        decode(weights, &row, from + k, format);
        UNROLLED for (int i = 0; i < 4; i++) store(to + k + i * LANES, weights[i]);
    }
    if (k == count) return;
    Vector rest[4];
    decode_rest(rest, row, from + k, count - k, format);
    memcpy(to + k, rest, (count - k) * sizeof(float));
}

void widen(float *to, size_t stride, const Matrix *m, size_t first, size_t rows, size_t from, size_t count) {
    FOR_FORMAT(m->format, for (size_t r = 0; r < rows; r++) widen_row(to + r * stride, m, first + r, from, count, format))
}

// y: [outer, indices, depth], table: [outer x rows, depth] and its tables, indices. Setting: rows.
int gather(const Instruction *in) {
    Matrix table = matrix_of(&in->operands[1], &in->operands[2]);
    const int32_t *indices = in->operands[3].data;
    float *y = in->operands[0].data;
    int64_t rows = in->settings[0];
    for (size_t first = 0; first < table.rows; first += rows)
        for (size_t i = 0; i < elements(&in->operands[3]); i++, y += table.depth) {
            if (indices[i] < -rows || indices[i] >= rows) return 1;
            widen(y, 0, &table, first + indices[i] + (indices[i] < 0 ? rows : 0), 1, 0, table.depth);
        }
    return 0;
}

// ---- Dot products, over the whole GROUPs of four rows. Past `last`, that row is repeated.

TEMPLATE void one_position(__m128 *y, const float *x, const Matrix *m, size_t first, size_t last, Format format) {
    // Rows that go together share their loads of x, but each needs registers for its table.
    const int together = format == PAL8 || format == PAL6 ? 1 : LANES == 16 ? 4 : 2, chains = together == 1 ? 4 : 2;
    const size_t step = together * GROUP * bits_of(format) / 8;
    Vector of_rows[4];
    for (int r = 0; r < 4; r += together) {
        Row rows[4];
        Vector sums[4][4] = {0};
        UNROLLED for (int j = 0; j < together; j++) rows[j] = open_row(m, least(first + r + j, last), format);
        const uint8_t *ahead = rows[together - 1].bytes + AHEAD;
        for (size_t k = 0; k + GROUP <= m->depth; k += GROUP, ahead += step) {
            UNROLLED for (size_t at = 0; at < step; at += LINE) __builtin_prefetch(ahead + at, 0, WEIGHT_LOCALITY);
            Vector inputs[4], weights[4];
            UNROLLED for (int i = 0; i < 4; i++) inputs[i] = load(x + k + i * LANES);
            UNROLLED for (int j = 0; j < together; j++) {
                decode(weights, rows + j, k, format);
                UNROLLED for (int i = 0; i < 4; i++) sums[j][i % chains] += weights[i] * inputs[i];
            }
        }
        UNROLLED for (int j = 0; j < together; j++)
            of_rows[r + j] = chains == 2 ? sums[j][0] + sums[j][1] : (sums[j][0] + sums[j][1]) + (sums[j][2] + sums[j][3]);
    }
    *y = totals(of_rows);
}

// Up to four positions, as a short run of guesses has. Weights go from memory to the products
// without a pass through a buffer, so that the two overlap. Past `positions`, the last is repeated.
TEMPLATE void four_positions(__m128 *y, const float *x, size_t positions, const Matrix *m,
                             size_t first, size_t last, Format format) {
    const int together = format == PAL8 || format == PAL6 ? 1 : 2;
    const size_t step = together * GROUP * bits_of(format) / 8;
    const float *inputs[4];
    Vector of_rows[4][4];  // by position, then by row
    UNROLLED for (int p = 0; p < 4; p++) inputs[p] = x + least(p, positions - 1) * m->depth;
    for (int r = 0; r < 4; r += together) {
        Row rows[2];
        Vector sums[2][4] = {0};
        UNROLLED for (int j = 0; j < together; j++) rows[j] = open_row(m, least(first + r + j, last), format);
        const uint8_t *ahead = rows[together - 1].bytes + AHEAD;
        for (size_t k = 0; k + GROUP <= m->depth; k += GROUP, ahead += step) {
            UNROLLED for (size_t at = 0; at < step; at += LINE) __builtin_prefetch(ahead + at, 0, WEIGHT_LOCALITY);
            Vector weights[2][4];
            UNROLLED for (int j = 0; j < together; j++) decode(weights[j], rows + j, k, format);
            UNROLLED for (int i = 0; i < 4; i++)
                UNROLLED for (int p = 0; p < 4; p++) {
                    Vector input = load(inputs[p] + k + i * LANES);
                    UNROLLED for (int j = 0; j < together; j++) sums[j][p] += weights[j][i] * input;
                }
        }
        UNROLLED for (int j = 0; j < together; j++)
            UNROLLED for (int p = 0; p < 4; p++) of_rows[p][r + j] = sums[j][p];
    }
    for (size_t p = 0; p < positions; p++) y[p] = totals(of_rows[p]);
}

enum { TOGETHER = LANES == 16 ? 4 : 3, WIDENED = 1024 };

// Adds the products of four rows of fp32 or fp16, for up to TOGETHER positions.
TEMPLATE void add_positions(__m128 *y, const float *x, size_t x_stride, int positions,
                            const void *rows[4], size_t depth, const uint8_t **ahead, size_t step, Format format) {
    Vector sums[TOGETHER][4] = {0};
    for (size_t k = 0; k < depth; k += LANES, *ahead += step) {
        __builtin_prefetch(*ahead, 0, WEIGHT_LOCALITY), __builtin_prefetch(*ahead + step / 2, 0, WEIGHT_LOCALITY);
        UNROLLED for (int r = 0; r < 4; r++) {
            Vector weights = load_as(rows[r], k, format);
            UNROLLED for (int p = 0; p < positions; p++) add_product(&sums[p][r], weights, load(x + p * x_stride + k));
        }
    }
    UNROLLED for (int p = 0; p < positions; p++) y[p] += totals(sums[p]);
}

TEMPLATE void several_positions(__m128 *y, const float *x, size_t positions, const Matrix *m,
                                size_t first, size_t last, Format format) {
    float buffer[4][WIDENED + LANES] ALIGNED;
    size_t whole = m->depth / GROUP * GROUP;
    size_t step = pieces(4 * LANES * bits_of(m->format) / 8, pieces(positions, TOGETHER));
    const uint8_t *ahead = m->data + (first + 4) * m->row_bytes + AHEAD / 2;
    for (size_t p = 0; p < positions; p++) y[p] = _mm_setzero_ps();
    for (size_t k = 0; k < whole; k += WIDENED) {
        size_t depth = least(WIDENED, whole - k);
        const void *rows[4];
        if (format != m->format) widen(buffer[0], WIDENED + LANES, m, first, least(4, last + 1 - first), k, depth);
        UNROLLED for (int r = 0; r < 4; r++) {
            size_t row = least(first + r, last);
            rows[r] = format != m->format ? (void *)buffer[row - first] : m->data + row * m->row_bytes + k * bytes_of(format);
        }
        for (size_t p = 0; p < positions; p += TOGETHER) {
#define CASE(count) if (least(TOGETHER, positions - p) == count) \
    add_positions(y + p, x + p * m->depth + k, m->depth, count, rows, depth, &ahead, step, format);
            CASE(1) else CASE(2) else CASE(3) else CASE(TOGETHER)
        }
    }
}

static float dot(const float *a, const float *b, size_t count) {
    Vector sums[4] = {0};
    size_t k = 0;
    for (; k + LANES <= count; k += LANES) sums[0] += load(a + k) * load(b + k);
    float total = totals(sums)[0];
    for (; k < count; k++) total += a[k] * b[k];
    return total;
}

void dot_products(float *y, size_t stride, const float *x, size_t positions, const Matrix *m,
                  size_t first, size_t count) {
#if LANES == 8
    if (suits_integers(m, positions)) return integer_products(y, x, m, first, count, AHEAD);
#endif
    size_t last = first + count - 1, whole = m->depth / GROUP * GROUP;
    __m128 sums[positions];
    for (; first <= last; first += 4, y += 4) {
        if (positions == 1) FOR_FORMAT(m->format, one_position(sums, x, m, first, last, format))
        else if (LANES == 16 && positions <= 4) FOR_FORMAT(m->format, four_positions(sums, x, positions, m, first, last, format))
        else if (m->format == FP16) several_positions(sums, x, positions, m, first, last, FP16);
        else several_positions(sums, x, positions, m, first, last, WORD);

        size_t rows = least(4, last + 1 - first);
        for (size_t p = 0; p < positions; p++)
            if (rows == 4) _mm_storeu_ps(y + p * stride, sums[p]);
            else memcpy(y + p * stride, sums + p, rows * sizeof(float));
        if (whole == m->depth) continue;
        float rest[4][GROUP];
        widen(rest[0], GROUP, m, first, rows, whole, m->depth - whole);
        for (size_t p = 0; p < positions; p++)
            for (size_t r = 0; r < rows; r++) y[p * stride + r] += dot(rest[r], x + p * m->depth + whole, m->depth - whole);
    }
}
