// x: [outer, length, inner] -> y: [outer, inner], both dense. The setting is the Reduction.

#include <math.h>

#include "vectors.h"

enum { COLUMNS = 8 * LANES, TASK_ELEMENTS = 1 << 15 };

TEMPLATE Vector start_of(Reduction kind) { return splat(kind == GREATEST ? -INFINITY : kind == LEAST ? INFINITY : 0); }

TEMPLATE Vector with(Vector total, Vector x, Reduction kind) {
    if (kind == SUM) return total + x;
    if (kind == SUM_OF_SQUARES) return total + x * x;
    if (kind == INT_SUM) return (Vector)((Bits)total + (Bits)x);
    // As integers, magnitudes keep their order, and NaN is above infinity.
    if (kind == PEAK) return (Vector)INTRINSIC(max_epi32)((Register)total, (Register)magnitude(x));
    return kind == GREATEST ? maximum(x, total) : minimum(x, total);
}

TEMPLATE Vector load_some(const float *from, size_t count, Reduction kind) {
    if (count >= LANES) return load(from);
    Vector some = start_of(kind);
    memcpy(&some, from, count * sizeof(float));
    return some;
}

TEMPLATE void along_row(float *y, const float *x, size_t length, Reduction kind) {
    Reduction merge = kind == SUM_OF_SQUARES ? SUM : kind;
    Vector even = start_of(kind), odd = even;
    size_t i = 0;
    for (; i + 2 * LANES <= length; i += 2 * LANES)
        even = with(even, load(x + i), kind), odd = with(odd, load(x + i + LANES), kind);
    for (; i < length; i += LANES) even = with(even, load_some(x + i, length - i, kind), kind);
    Vector total = with(even, odd, merge);
    UNROLLED for (int half = LANES / 2; half; half /= 2) {
        Vector others;
        UNROLLED for (int lane = 0; lane < LANES; lane++) others[lane] = total[lane ^ half];
        total = with(total, others, merge);
    }
    *y = total[0];
}

TEMPLATE void down_columns(float *y, const float *x, size_t length, size_t stride, size_t count, Reduction kind) {
    Vector totals[COLUMNS / LANES];
    for (size_t i = 0; i < count; i += LANES) totals[i / LANES] = start_of(kind);
    for (; length--; x += stride)
        for (size_t i = 0; i < count; i += LANES) {
            __builtin_prefetch(x + 8 * stride + i);
            totals[i / LANES] = with(totals[i / LANES], load_some(x + i, count - i, kind), kind);
        }
    memcpy(y, totals, count * sizeof(float));
}

// A unit of work is one row, or some COLUMNS.
typedef struct {
    const Instruction *in;
    size_t length, inner, units, task_units;
} Job;

TEMPLATE void reduce_units(const Job *job, size_t task, Reduction kind) {
    size_t across = pieces(job->inner, COLUMNS), end = least((task + 1) * job->task_units, job->units);
    for (size_t unit = task * job->task_units; unit < end; unit++) {
        size_t outer = unit / across, column = unit % across * COLUMNS;
        float *y = (float *)job->in->operands[0].data + outer * job->inner + column;
        const float *x = (float *)job->in->operands[1].data + outer * job->length * job->inner + column;
        if (job->inner == 1) along_row(y, x, job->length, kind);
        else down_columns(y, x, job->length, job->inner, least(COLUMNS, job->inner - column), kind);
    }
}

static void reduce_task(const void *job, size_t task) {
#define CASE(kind) if (((const Job *)job)->in->settings[0] == kind) reduce_units(job, task, kind);
    CASE(SUM) CASE(SUM_OF_SQUARES) CASE(GREATEST) CASE(LEAST) CASE(PEAK) CASE(INT_SUM)
}

int reduce(const Instruction *in) {
    const Axis *axes = in->operands[1].axes;
    size_t length = axes[1].size, inner = axes[2].size;
    Job job = {in, length, inner, axes[0].size * pieces(inner, COLUMNS), pieces(TASK_ELEMENTS, length * least(inner, COLUMNS))};
    share_out(reduce_task, &job, pieces(job.units, job.task_units), in->threads);
    return 0;
}
