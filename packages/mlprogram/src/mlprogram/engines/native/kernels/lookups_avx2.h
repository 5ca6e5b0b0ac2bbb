// Indices into weights, with AVX2. A part of matrix.h.
//
// Gathers and permutations across the halves of a register are slow on many such processors, so
// these use loads, and shuffles of bytes within each half.

#define EIGHT_BITS_EACH(from) _mm_loadu_si64(from)

// One vector of weights: 4-bit integers, or an 8-bit palette's.
TEMPLATE Vector look_up(const Row *row, const uint8_t *from, Format format) {
    if (format == INT4) {
        int32_t nibbles;
        memcpy(&nibbles, from, 4);
        Bits highest = (Bits)_mm256_set1_epi32(nibbles) << (Bits){28, 24, 20, 16, 12, 8, 4, 0};
        return scaled(to_float(highest >> 28), row->held[0][0]);
    }
    Vector pairs[4];
    uint64_t indices;
    memcpy(&indices, from, 8);
    UNROLLED for (int i = 0; i < 4; i++, indices >>= 16) {
        __asm__("" : "+Q"(indices));  // a register whose two lowest bytes can each be read with no shift
        pairs[i] = _mm256_blend_ps(splat(row->table[indices & 255]), splat(row->table[indices >> 8 & 255]), 0xAA);
    }
    return _mm256_blend_ps(_mm256_blend_ps(pairs[0], pairs[1], 0xCC), _mm256_blend_ps(pairs[2], pairs[3], 0xCC), 0xF0);
}

TEMPLATE Register in_both_halves(const uint8_t *from) {
    return _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)from));
}

// A GROUP of indices of 4 or 6 bits, in a byte each, dealt out for `interleave`.
TEMPLATE Register dealt(const uint8_t *from, Format format) {
    const Bits FOURS = {0, 2, 4, 6, 1, 3, 5, 7};
    if (format == PAL4) {  // a control byte of 0x80 gives 0
        Bits two = (Bits)_mm256_shuffle_epi8(in_both_halves(from), (Register)(FOURS * 0x020002 + (int32_t)0x80018000));
        return (Register)((two | two << 4) & 0x0F0F0F0F);
    }
    const Bits STARTS = {0, 3, 6, 9, 4, 7, 10, 13};  // the second half is loaded from byte 8
    Register bytes = _mm256_loadu2_m128i((const __m128i *)(from + 8), (const __m128i *)from);
    bytes = _mm256_shuffle_epi8(bytes, (Register)(STARTS * 0x01010101 + 0x02010100));
    Bits four = (Bits)_mm256_permutevar8x32_epi32(bytes, (Register)FOURS);
    Bits two = (Bits)_mm256_blend_epi16((Register)four, (Register)(four >> 4), 0xAA);
    return (Register)((two & 0x003F003F) | (two << 2 & 0x3F003F00));
}

TEMPLATE int is_looked_up_by_planes(Format format) { return format == PAL4 || format == PAL6; }

// A shuffle looks among 16 bytes. An index that lies in another 16 is pushed past 0x7F, and gives 0.
TEMPLATE void look_up_planes(Vector weights[4], const Row *row, const uint8_t *from, Format format) {
    const int entries = 1 << bits_of(format);
    const uint8_t *table = (const uint8_t *)(row->table + entries);
    Register indices = dealt(from, format), planes[4] = {0};
    UNROLLED for (int first = 0; first < entries; first += 16) {
        Register within = indices ^ _mm256_set1_epi8(first);
        if (entries > 16) within = _mm256_adds_epu8(within, _mm256_set1_epi8(0x70));
        UNROLLED for (int i = 0; i < 3; i++) planes[i + 1] |= _mm256_shuffle_epi8(in_both_halves(table + i * entries + first), within);
    }
    interleave(weights, planes);
}
