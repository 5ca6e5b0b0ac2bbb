// One position times a 4-bit palette's rows, in 16-bit integers. A part of matrix.c.
//
// AVX2 looks up only bytes, and putting fp32 weights together from them takes longer than reading
// them from memory. So here, and nowhere else, a kernel rounds: the palette and each strip of x keep
// 15 bits of their largest value. fp16, which a device computes in, has 11.

#pragma once

#include "matrix.h"

// A lane sums 8 products for each strip, and 8 x 16383 x 16383 still fits an int32. With a bit less,
// a trained model's KL from NumPy passes 1e-5.
enum { STRIP = 64, LARGEST = 16383, DEEPEST = 1 << 15 };

static inline int suits_integers(const Matrix *m, size_t positions) {
    return positions == 1 && m->format == PAL4 && m->depth && m->depth % STRIP == 0 && m->depth <= DEEPEST;
}

// What one step of the integers stands for. It is not finite if a value is not, nor is the product.
static inline float step_for(const float *values, size_t count) {
    Vector peaks = {0};
    for (size_t i = 0; i < count; i += LANES) peaks = maximum(peaks, magnitude(load(values + i)));
    float peak = 0x1p-100f;
    for (int i = 0; i < LANES; i++)
        if (peaks[i] > peak || peaks[i] != peaks[i]) peak = peaks[i];  // a NaN stays
    return peak / LARGEST;
}

static inline int16_t nearest(float value) { return _mm_cvtss_si32(_mm_set_ss(value)); }

// In the order in which a STRIP's weights come out: the low nibbles' and then the high ones', and of
// each the first eight bytes of both halves of a register, and then the last eight.
static inline void round_strip(int16_t *to, const float *x, float inverse) {
    UNROLLED for (int part = 0; part < 8; part++)
        UNROLLED for (int i = 0; i < 8; i++) {
            int byte = (part & 1) * 16 + (part & 2) * 4 + i;
            *to++ = nearest(x[2 * byte + part / 4] * inverse);
        }
}

typedef struct {
    const float *source;
    Register low_bytes, high_bytes;
    float step;
} Palette;

// The step is a power of two, which leaves all but the smallest entries of an fp16 palette exact.
static inline Palette round_palette(const float *table) {
    float step = step_for(table, 16);
    if (__builtin_isfinite(step)) {
        union { float value; uint32_t bits; } power = {step};
        power.bits = (power.bits + 0x7fffff) & ~0x7fffff;
        step = power.value;
    }
    uint8_t low[16], high[16];
    for (int i = 0; i < 16; i++) {
        int16_t entry = nearest(table[i] / step);
        low[i] = entry, high[i] = entry >> 8;
    }
    return (Palette){table, in_both_halves(low), in_both_halves(high), step};
}

TEMPLATE Bits strip_product(const uint8_t *from, const Palette *palette, const Register *x) {
    Register pairs = *(const Register *)from, nibble = _mm256_set1_epi8(15);
    Register indices[2] = {pairs & nibble, _mm256_srli_epi16(pairs, 4) & nibble};
    Bits sum = {0};
    UNROLLED for (int i = 0; i < 2; i++) {
        Register low = _mm256_shuffle_epi8(palette->low_bytes, indices[i]);
        Register high = _mm256_shuffle_epi8(palette->high_bytes, indices[i]);
        sum += (Bits)_mm256_madd_epi16(_mm256_unpacklo_epi8(low, high), x[2 * i]);
        sum += (Bits)_mm256_madd_epi16(_mm256_unpackhi_epi8(low, high), x[2 * i + 1]);
    }
    return sum;
}

// `ahead` is how many bytes early to ask for weights.
static void integer_products(float *y, const float *x, const Matrix *m, size_t first, size_t count, size_t ahead) {
    const size_t depth = m->depth;
    int16_t rounded[depth] ALIGNED;
    float steps[depth / STRIP];
    for (size_t k = 0; k < depth; k += STRIP) {
        steps[k / STRIP] = step_for(x + k, STRIP);
        round_strip(rounded + k, x + k, 1 / steps[k / STRIP]);
    }
    Palette palette = {0};
    for (size_t r = 0; r < count; r++) {
        Row row = open_row(m, first + r, PAL4);
        if (row.table != palette.source) palette = round_palette(row.table);
        Vector sums[4] = {0};
        for (size_t k = 0; k < depth; k += STRIP) {
            const uint8_t *from = row.bytes + k / 2;
            __builtin_prefetch(from + ahead, 0, WEIGHT_LOCALITY);
            sums[0] += to_float(strip_product(from, &palette, (const Register *)(rounded + k))) * steps[k / STRIP];
        }
        y[r] = totals(sums)[0] * palette.step;
    }
}
