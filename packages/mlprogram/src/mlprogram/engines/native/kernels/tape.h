// A tape is a list of instructions in 64-bit words, which `tape/instructions.py` writes:
//
//     instruction: kernel, number of operands, number of settings, operands..., settings...
//     operand:     base, offset, shift, format, rank, (size, stride)...
//
// An operand starts `offset` bytes after the call's address number `base`. If `shift` is not -1, it
// starts further on by the number that lies at that offset in the scratch memory. Strides count
// elements. Every size is checked before it is written down, and every index when it is read.
// The Python side reads the enums' numbers from this file.

#pragma once

#include <stddef.h>
#include <stdint.h>

#define EXPORTED __attribute__((visibility("default")))

// The inputs, outputs and states follow these. A constant's offset is its address.
typedef enum { CONSTANTS, SCRATCH, FIRST_ARGUMENT } Base;

typedef enum { MAP, REDUCE, MULTIPLY, CONVOLVE, GATHER, SURVEY, ATTEND, LOCATE } Kernel;

// WORD is fp32, int32, or a bool as an int32. Those after FP16 are for weights alone.
typedef enum { ABSENT, WORD, FP16, BF16, INT8, INT4, PAL8, PAL6, PAL4 } Format;

typedef enum {
    ADD, SUB, MUL, DIV, MAXIMUM, MINIMUM, POW, LESS, LESS_EQUAL, EQUAL, SELECT,
    ABS, SQRT, EXP, LOG, TANH, SIGMOID, ERF, SIN, COS, FLOOR, ROUND, ROUND_TO_FP16, TO_INT,
    INT_ADD, INT_SUB, INT_MUL, INT_FLOOR_DIV, INT_MAXIMUM, INT_MINIMUM,
    INT_LESS, INT_LESS_EQUAL, INT_EQUAL, TO_FLOAT,
} Operation;

typedef enum { SUM, SUM_OF_SQUARES, GREATEST, LEAST, PEAK, INT_SUM } Reduction;

// A map's operands and the results of its operations are at most MOST_VALUES together.
typedef enum { MOST_VALUES = 32, WIDEST_HEAD = 512 } Limit;

typedef struct {
    int64_t size, stride;
} Axis;

typedef struct {
    void *data;
    Format format;
    size_t rank;
    const Axis *axes;
} Tensor;

// A kernel's result is its first operand.
typedef struct {
    Tensor operands[MOST_VALUES + 1];
    const int64_t *settings;
    size_t operand_count, setting_count, threads;
} Instruction;

// Each returns 0, or 1 for an index that is out of range.
typedef int Run(const Instruction *instruction);
Run map, reduce, multiply, convolve, gather, survey, attend, locate;

// Runs tasks 0 to count - 1 in any order, on up to `threads` threads, and waits for them all.
typedef void Task(const void *job, size_t index);
void share_out(Task *task, const void *job, size_t count, size_t threads);

static inline size_t least(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t pieces(size_t total, size_t piece) { return (total + piece - 1) / piece; }

static inline size_t elements(const Tensor *tensor) {
    size_t count = 1;
    for (size_t i = 0; i < tensor->rank; i++) count *= tensor->axes[i].size;
    return count;
}
