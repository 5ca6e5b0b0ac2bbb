// A whole state between its own fp16 and a caller's fp32.
//
// Most of a cache is often zeros, which take no memory until they are written. So neither function
// writes a block that would not change.

#include "vectors.h"

enum { BLOCK = 1024 };

// `to` holds zeros.
EXPORTED void read_state(float *to, const uint16_t *from, size_t count) {
    static const uint16_t ZEROS[BLOCK];
    for (size_t i = 0, run; (run = least(BLOCK, count - i)); i += run)
        if (memcmp(from + i, ZEROS, 2 * run)) widen_halves(to + i, from + i, run);
}

// Returns the greatest magnitude, which is NaN if any value is.
EXPORTED float write_state(uint16_t *to, const float *from, size_t count) {
    uint16_t halves[BLOCK] ALIGNED = {0}, peak = 0;
    for (size_t i = 0, run; (run = least(BLOCK, count - i)); i += run) {
        narrow_to_halves(halves, from + i, run);
        for (size_t j = 0; j < BLOCK; j++) peak = (halves[j] & 0x7FFF) > peak ? halves[j] & 0x7FFF : peak;
        if (memcmp(to + i, halves, 2 * run)) memcpy(to + i, halves, 2 * run);
    }
    return _cvtsh_ss(peak);
}
