// Rounding to fp16, for features and states. The interpreter calls it, not the runtime.

#include "vectors.h"

// Ties go to even, and what is too large becomes infinite.
EXPORTED void round_to_fp16(float *to, const float *from, size_t count) {
    size_t i = 0;
    for (; i + LANES <= count; i += LANES)
        store(to + i, INTRINSIC(cvtph_ps)(INTRINSIC(cvtps_ph)(load(from + i), _MM_FROUND_TO_NEAREST_INT)));
    for (; i < count; i++) to[i] = _cvtsh_ss(_cvtss_sh(from[i], _MM_FROUND_TO_NEAREST_INT));
}
