// A run of elementwise operations in one pass, a chunk at a time, so that no value between them
// leaves the first-level cache. With no operations it is a copy, from any strides to any others.

#include "functions.h"

enum { CHUNK = 512, TASK_CHUNKS = 32 };

// The address of an element, by its place in row-major order. `*run` is cut to those in its row.
static char *find(const Tensor *tensor, size_t place, size_t *run) {
    const Axis *axis = tensor->axes + tensor->rank - 1;
    ptrdiff_t offset = 0;
    *run = least(*run, axis->size - (tensor->rank > 1 ? place % axis->size : place));
    for (; axis > tensor->axes; place /= axis->size, axis--) offset += place % axis->size * axis->stride;
    return (char *)tensor->data + (offset + (ptrdiff_t)place * axis->stride) * (ptrdiff_t)bytes_of(tensor->format);
}

static ptrdiff_t step_of(const Tensor *tensor) { return tensor->axes[tensor->rank - 1].stride; }

// The chunk's place in the tensor itself, if it lies there in whole vectors of fp32.
static float *in_place(const Tensor *tensor, size_t start, size_t count) {
    if (tensor->format != WORD || step_of(tensor) != 1 || count % LANES) return NULL;
    size_t run = count;
    float *at = (float *)find(tensor, start, &run);
    return run == count ? at : NULL;
}

// `to` has room for a vector more. Lanes past the end are set to 0.
static float *fetch(float *to, const Tensor *tensor, size_t start, size_t count) {
    ptrdiff_t step = step_of(tensor);
    for (size_t done = 0, run; (run = count - done); done += run) {
        const void *from = find(tensor, start + done, &run);
        float *at = to + done;
        if (tensor->format == FP16 && step == 1) widen_halves(at, from, run);
        else if (tensor->format == FP16) for (size_t i = 0; i < run; i++) at[i] = _cvtsh_ss(((const uint16_t *)from)[(ptrdiff_t)i * step]);
        else if (step == 1) copy(at, from, run);
        else if (step == 0) for (size_t i = 0; i < run; i += LANES) store(at + i, splat(*(const float *)from));
        else for (size_t i = 0; i < run; i++) at[i] = ((const float *)from)[(ptrdiff_t)i * step];
    }
    if (count % LANES) store(to + count, splat(0));
    return to;
}

static void put(const Tensor *tensor, const float *from, size_t start, size_t count) {
    ptrdiff_t step = step_of(tensor);
    for (size_t done = 0, run; (run = count - done); done += run) {
        void *to = find(tensor, start + done, &run);
        const float *at = from + done;
        if (tensor->format == FP16 && step == 1) narrow_to_halves(to, at, run);
        else if (tensor->format == FP16) for (size_t i = 0; i < run; i++) narrow_to_halves((uint16_t *)to + (ptrdiff_t)i * step, at + i, 1);
        else if (step == 1) copy(to, at, run);
        else for (size_t i = 0; i < run; i++) ((float *)to)[(ptrdiff_t)i * step] = at[i];
    }
}

static int32_t floor_quotient(int64_t a, int64_t b) { return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0; }

#if LANES == 16
#define ROUNDED(x, direction) _mm512_roundscale_ps(x, direction)
#else
#define ROUNDED(x, direction) _mm256_round_ps(x, direction)
#endif

// `a` and `b` are the first two operands, and `m` and `n` are the same as integers.
#define EACH(name, statement)                                      \
    case name:                                                     \
        for (size_t i = 0; i < count; i += LANES) {                \
            Vector a = load(first + i), b = load(second + i), y;   \
            Bits m = (Bits)a, n = (Bits)b;                         \
            (void)m, (void)n;                                      \
            statement;                                             \
            store(to + i, y);                                      \
        }                                                          \
        break;
#define VECTORS(name, value) EACH(name, y = (Vector)(value))
#define LANE_BY_LANE(name, statement) EACH(name, y = a; for (int l = 0; l < LANES; l++) statement)

static void apply(Operation operation, float *to, const float *first, const float *second,
                  const float *third, size_t count) {
    switch (operation) {
        VECTORS(ADD, a + b)
        VECTORS(SUB, a - b)
        VECTORS(MUL, a * b)
        VECTORS(DIV, a / b)
        VECTORS(MAXIMUM, maximum(a, b))
        VECTORS(MINIMUM, minimum(a, b))
        VECTORS(LESS, -(a < b))
        VECTORS(LESS_EQUAL, -(a <= b))
        VECTORS(EQUAL, -(a == b))
        VECTORS(SELECT, choose(m != 0, b, load(third + i)))
        VECTORS(ABS, magnitude(a))
        VECTORS(SQRT, INTRINSIC(sqrt_ps)(a))
        VECTORS(EXP, exponential(a))
        VECTORS(TANH, hyperbolic_tangent(a))
        VECTORS(SIGMOID, 1 / (1 + exponential(-a)))
        VECTORS(ERF, error_function(a))
        VECTORS(SIN, sine(a, 0))
        VECTORS(COS, sine(a, 1))
        VECTORS(FLOOR, ROUNDED(a, _MM_FROUND_TO_NEG_INF))
        VECTORS(ROUND, ROUNDED(a, _MM_FROUND_TO_NEAREST_INT))
        VECTORS(ROUND_TO_FP16, widened(narrowed(a)))
        VECTORS(TO_INT, INTRINSIC(cvttps_epi32)(a))
        VECTORS(TO_FLOAT, to_float(m))
        VECTORS(INT_ADD, m + n)
        VECTORS(INT_SUB, m - n)
        VECTORS(INT_MUL, m * n)
        VECTORS(INT_MAXIMUM, choose(m > n, a, b))
        VECTORS(INT_MINIMUM, choose(m < n, a, b))
        VECTORS(INT_LESS, -(m < n))
        VECTORS(INT_LESS_EQUAL, -(m <= n))
        VECTORS(INT_EQUAL, -(m == n))
        LANE_BY_LANE(POW, y[l] = powf(a[l], b[l]))
        LANE_BY_LANE(LOG, y[l] = logf(a[l]))
        LANE_BY_LANE(INT_FLOOR_DIV, (m[l] = floor_quotient(m[l], n[l]), y = (Vector)m))
    }
}

static void map_chunks(const void *job, size_t task) {
    const Instruction *in = job;
    const Tensor *result = in->operands, *operands = result + 1;
    size_t total = elements(result), first = task * TASK_CHUNKS * CHUNK;
    float room[MOST_VALUES][CHUNK + LANES] ALIGNED, *values[MOST_VALUES];
    for (size_t start = first; start < least(total, first + TASK_CHUNKS * CHUNK); start += CHUNK) {
        size_t count = least(CHUNK, total - start), next = 0;
        for (; next < in->operand_count - 1; next++) {
            const Tensor *operand = operands + next;
            if (start > first && operand->rank == 1 && !step_of(operand)) continue;  // one number
            values[next] = in_place(operand, start, count) ?: fetch(room[next], operand, start, count);
        }
        float *target = in->setting_count ? in_place(result, start, count) : NULL;
        const int64_t *end = in->settings + in->setting_count;
        for (const int64_t *step = in->settings; step < end; step += 4, next++) {
            values[next] = step + 4 == end && target ? target : room[next];
            apply(step[0], values[next], values[step[1]], values[step[2]], values[step[3]], count);
        }
        if (!target) put(result, values[next - 1], start, count);
    }
}

// All operands have as many elements as the result. They are the first values, and each operation
// adds one, of which the last is the result. Settings: for each, itself and three values' numbers.
int map(const Instruction *in) {
    share_out(map_chunks, in, pieces(elements(in->operands), TASK_CHUNKS * CHUNK), in->threads);
    return 0;
}
