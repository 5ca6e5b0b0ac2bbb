// Functions of each lane, to within a few steps of fp32. NaN and infinity go as they do in NumPy.

#pragma once

#include <math.h>

#include "vectors.h"

// A sum with this is a whole number, which its low bits hold.
static const float ROUNDER = 0x1.8p23f;

TEMPLATE Vector two_to_the(Bits power) { return (Vector)((power + 127) << 23); }

// e^x is 2^twos times 1 + the result.
TEMPLATE Vector split_exponential(Vector x, Bits *twos) {
    const float LN2_HIGH = 0.693359375f, LN2_LOW = -2.12194440e-4f;
    static const float SERIES[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1};
    Vector shifted = x * (float)M_LOG2E + ROUNDER, whole = shifted - ROUNDER;
    Vector rest = x - whole * LN2_HIGH - whole * LN2_LOW, sum = splat(1 / 5040.f);
    UNROLLED for (int i = 0; i < 6; i++) sum = sum * rest + SERIES[i];
    *twos = (Bits)shifted - (Bits)splat(ROUNDER);
    return sum * rest;
}

TEMPLATE Vector exponential(Vector x) {
    Bits twos;
    Vector rest = split_exponential(lesser(splat(89), greater(splat(-104), x)), &twos);
    return (1 + rest) * two_to_the(twos >> 1) * two_to_the(twos - (twos >> 1));
}

// e^x for x <= 0, and 0 below e^-60: a sum cannot see those, and subnormals are slow.
TEMPLATE Vector share(Vector x) {
    Bits twos;
    Vector rest = split_exponential(greater(splat(-61), x), &twos);
    return choose(x < -60.0f, splat(0), (1 + rest) * two_to_the(twos));
}

TEMPLATE Vector hyperbolic_tangent(Vector x) {
    Bits twos;
    Vector rest = split_exponential(lesser(splat(20), 2 * magnitude(x)), &twos);
    Vector less_one = two_to_the(twos) * rest + (two_to_the(twos) - 1);
    return (Vector)((Bits)(less_one / (less_one + 2)) | ((Bits)x & INT32_MIN));
}

// The same fit as in `ops/activation.py`.
TEMPLATE Vector error_function(Vector x) {
    static const float FIT[] = {-5.66848772e-06f, 8.76374037e-05f, -6.19784868e-04f,
                                -1.91830552e-04f, 1.02769056e-01f, 1.12837927e+00f};
    x = lesser(splat(5), greater(splat(-5), x));
    Vector sum = splat(1.41852898e-07f);
    UNROLLED for (int i = 0; i < 6; i++) sum = sum * (x * x) + FIT[i];
    return hyperbolic_tangent(sum * x);
}

// The sine, or with `is_cosine` that of a quarter turn more.
TEMPLATE Vector sine(Vector x, int is_cosine) {
    static const float PI[] = {0x1.921fb6p1f, -0x1.777a5cp-24f, -0x1.ee59dap-49f};
    static const float SERIES[] = {-1 / 39916800.f, 1 / 362880.f, -1 / 5040.f, 1 / 120.f, -1 / 6.f};
    Vector shifted = x * (float)M_1_PI + 0.5f * is_cosine + ROUNDER, rest = x;
    Vector half_turns = shifted - ROUNDER - 0.5f * is_cosine, y = splat(1 / 6227020800.f);
    UNROLLED for (int i = 0; i < 3; i++) rest = INTRINSIC(fnmadd_ps)(half_turns, splat(PI[i]), rest);
    UNROLLED for (int i = 0; i < 5; i++) y = y * (rest * rest) + SERIES[i];
    y = (Vector)((Bits)(rest + y * (rest * rest) * rest) ^ (Bits)shifted << 31);

    Bits is_far = magnitude(x) > 1e6f;  // too far out to count the turns in fp32
    if (_mm256_movemask_ps(folded(to_float(is_far))))
        for (int i = 0; i < LANES; i++) y[i] = is_cosine ? cosf(x[i]) : sinf(x[i]);
    return y;
}
