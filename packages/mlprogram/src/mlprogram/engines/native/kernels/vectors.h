// One vector type over AVX2 and AVX-512, and the few things that C's operators cannot do to it.

#pragma once

#include <immintrin.h>
#include <string.h>

#include "tape.h"

#ifdef __AVX512F__
#define LANES 16
#define INTRINSIC(name) _mm512_##name
#else
#define LANES 8
#define INTRINSIC(name) _mm256_##name
#endif

// A function that is compiled once for each constant it is called with, its loops unrolled.
#define TEMPLATE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define ALIGNED __attribute__((aligned(64)))

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Bits __attribute__((vector_size(4 * LANES)));
typedef long long Register __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef long long Halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

enum { LINE = 64 };  // bytes, in a cache

TEMPLATE Vector splat(float value) { return INTRINSIC(set1_ps)(value); }
TEMPLATE Vector load(const float *from) { return *(const Vector *)from; }
TEMPLATE void store(float *to, Vector values) { *(Vector *)to = values; }
TEMPLATE Vector greater(Vector a, Vector b) { return INTRINSIC(max_ps)(a, b); }  // b, if a is NaN
TEMPLATE Vector lesser(Vector a, Vector b) { return INTRINSIC(min_ps)(a, b); }
TEMPLATE Vector choose(Bits is_a, Vector a, Vector b) { return (Vector)((is_a & (Bits)a) | (~is_a & (Bits)b)); }
TEMPLATE Vector magnitude(Vector x) { return (Vector)((Bits)x & INT32_MAX); }
TEMPLATE Vector to_float(Bits x) { return __builtin_convertvector(x, Vector); }
TEMPLATE Vector widened(Halves x) { return INTRINSIC(cvtph_ps)(x); }
TEMPLATE Halves narrowed(Vector x) { return INTRINSIC(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT); }

// Quicker than memcpy for a short row. It touches nothing past `count`.
TEMPLATE void copy(float *to, const float *from, size_t count) {
    for (; count >= LANES; count -= LANES, to += LANES, from += LANES) store(to, load(from));
#if LANES == 16
    _mm512_mask_storeu_ps(to, (1 << count) - 1, _mm512_maskz_loadu_ps((1 << count) - 1, from));
#else  // AVX2's masked store is slow on AMD's processors
    if (count >= 4) memcpy(to, from, 16), memcpy(to + count - 4, from + count - 4, 16);
    else if (count) to[0] = from[0], to[count / 2] = from[count / 2], to[count - 1] = from[count - 1];
#endif
}

// As NumPy's: NaN if either is.
TEMPLATE Vector maximum(Vector a, Vector b) { return choose(a != a, a, greater(a, b)); }
TEMPLATE Vector minimum(Vector a, Vector b) { return choose(a != a, a, lesser(a, b)); }

// In place and in order. Left to itself, GCC loads every factor first, and spills the sums.
TEMPLATE void add_product(Vector *sum, Vector a, Vector b) {
    Vector total = *sum;
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
    *sum = total;
}

// These four are for a tensor that is not a weight: fp32 or fp16.
TEMPLATE size_t bytes_of(Format format) { return format == WORD ? 4 : 2; }

TEMPLATE Vector load_as(const void *from, size_t at, Format format) {
    return format == WORD ? load((const float *)from + at) : widened(*(const Halves *)((const uint16_t *)from + at));
}

static inline void widen_halves(float *to, const uint16_t *from, size_t count) {
    size_t i = 0;
    for (; i + LANES <= count; i += LANES) store(to + i, load_as(from, i, FP16));
    for (; i < count; i++) to[i] = _cvtsh_ss(from[i]);
}

// Ties go to even, and what is too large becomes infinite.
static inline void narrow_to_halves(uint16_t *to, const float *from, size_t count) {
    size_t i = 0;
    for (; i + LANES <= count; i += LANES) *(Halves *)(to + i) = narrowed(load(from + i));
    for (; i < count; i++) to[i] = _cvtss_sh(from[i], _MM_FROUND_TO_NEAREST_INT);
}

TEMPLATE __m256 folded(Vector values) {
#if LANES == 16
    return _mm512_castps512_ps256(values) + (__m256)_mm512_extractf64x4_pd((__m512d)values, 1);
#else
    return values;
#endif
}

// The sum of each of four vectors.
TEMPLATE __m128 totals(const Vector four[4]) {
    __m256 sums = _mm256_hadd_ps(_mm256_hadd_ps(folded(four[0]), folded(four[1])),
                                 _mm256_hadd_ps(folded(four[2]), folded(four[3])));
    return _mm256_castps256_ps128(sums) + _mm256_extractf128_ps(sums, 1);
}

// from: [rows, columns] -> to: [columns, rows]. A stride is the distance between two rows.
static inline void transpose(float *to, size_t to_stride, const float *from, size_t from_stride,
                             size_t rows, size_t columns) {
    size_t whole_rows = rows / 8 * 8, whole_columns = columns / 4 * 4;
    for (size_t r = 0; r < whole_rows; r += 8)
        for (size_t c = 0; c < whole_columns; c += 4) {
            const float *corner = from + r * from_stride + c;
            __m256 v[4];  // rows i and i + 4, side by side
            UNROLLED for (int i = 0; i < 4; i++)
                v[i] = _mm256_loadu2_m128(corner + (i + 4) * from_stride, corner + i * from_stride);
            __m256 low[2] = {_mm256_unpacklo_ps(v[0], v[1]), _mm256_unpacklo_ps(v[2], v[3])};
            __m256 high[2] = {_mm256_unpackhi_ps(v[0], v[1]), _mm256_unpackhi_ps(v[2], v[3])};
            float *out = to + c * to_stride + r;
            _mm256_storeu_ps(out, _mm256_shuffle_ps(low[0], low[1], 0x44));
            _mm256_storeu_ps(out + to_stride, _mm256_shuffle_ps(low[0], low[1], 0xEE));
            _mm256_storeu_ps(out + 2 * to_stride, _mm256_shuffle_ps(high[0], high[1], 0x44));
            _mm256_storeu_ps(out + 3 * to_stride, _mm256_shuffle_ps(high[0], high[1], 0xEE));
        }
    for (size_t r = 0; r < rows; r++)
        for (size_t c = r < whole_rows ? whole_columns : 0; c < columns; c++)
            to[c * to_stride + r] = from[r * from_stride + c];
}
