// Indices into weights, with AVX-512. A part of matrix.h.

#define EIGHT_BITS_EACH(from) _mm_loadu_si128((const __m128i *)(from))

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

// A permutation looks in one vector of a table. Each further bit of the index chooses between two.
TEMPLATE Vector permuted(const Vector *table, Bits indices, int bits) {
    Vector found[4];
    UNROLLED for (int i = 0; i < (1 << bits) / LANES; i++) found[i] = _mm512_permutexvar_ps((Register)indices, table[i]);
    UNROLLED for (int bit = 4; bit < bits; bit++)
        UNROLLED for (int i = 0; i < 1 << (bits - bit - 1); i++)
            found[i] = choose(indices << (31 - bit) < 0, found[2 * i + 1], found[2 * i]);
    return found[0];
}

// One vector of weights.
TEMPLATE Vector look_up(const Row *row, const uint8_t *from, Format format) {
    if (format == PAL8) return _mm512_i32gather_ps(_mm512_cvtepu8_epi32(EIGHT_BITS_EACH(from)), row->table, 4);
    if (format == PAL6) return permuted((const Vector *)row->table, unpacked(from, 6), 6);
    return permuted(row->held, unpacked(from, 4), 4);
}

TEMPLATE int is_looked_up_by_planes(Format format) { return HAS_BYTE_TABLES && (format == PAL8 || format == PAL6); }

TEMPLATE void look_up_planes(Vector weights[4], const Row *row, const uint8_t *from, Format format) {
#if HAS_BYTE_TABLES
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
    interleave(weights, planes);
#endif
}
