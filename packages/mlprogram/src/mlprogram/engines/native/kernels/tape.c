// Plays a tape.

#include "tape.h"

static Run *const KERNELS[] = {
    [MAP] = map,       [REDUCE] = reduce, [MULTIPLY] = multiply, [CONVOLVE] = convolve,
    [GATHER] = gather, [SURVEY] = survey, [ATTEND] = attend,     [LOCATE] = locate,
};

// From the word at `*place` to `end`, or to an instruction that fails. `*place` is left there.
EXPORTED void play(const int64_t *tape, int64_t *place, int64_t end, const uintptr_t *bases,
                   size_t threads) {
    Instruction next = {.threads = threads};
    while (*place < end) {
        const int64_t *word = tape + *place;
        Run *kernel = KERNELS[*word++];
        next.operand_count = *word++, next.setting_count = *word++;
        for (size_t i = 0; i < next.operand_count; i++, word += 5 + 2 * word[4]) {
            uintptr_t address = bases[word[0]] + word[1];
            if (word[2] >= 0) address += *(int64_t *)(bases[SCRATCH] + word[2]);
            next.operands[i] = (Tensor){(void *)address, word[3], word[4], (const Axis *)(word + 5)};
        }
        next.settings = word;
        if (kernel(&next)) return;
        *place = word + next.setting_count - tape;
    }
}

// Where a slice of a known length begins on one axis, as a shift in bytes.
// Operands: the shift, an earlier shift to add or ABSENT, the slice's begin, and its end or ABSENT.
// Settings: the axis's size, its stride in bytes, and the length.
int locate(const Instruction *in) {
    const Tensor *earlier = &in->operands[1], *limit = &in->operands[3];
    int64_t size = in->settings[0], stride = in->settings[1], length = in->settings[2];
    int64_t begin = *(int32_t *)in->operands[2].data;
    if (begin < 0) begin += size;
    int64_t end = limit->format ? *(int32_t *)limit->data : begin + length;
    if (end < 0) end += size;
    if (begin < 0 || end > size || end - begin != length) return 1;
    *(int64_t *)in->operands[0].data = begin * stride + (earlier->format ? *(int64_t *)earlier->data : 0);
    return 0;
}
