// Products with a weight that stays as it is stored: fp16, bfloat16 or fp32. Sums are fp32.
//
// A decoder's step is bound by how fast memory gives up its weights, so half the bytes take half
// the time. Widening is exact, and happens in registers or in the first-level cache.

#include "tile.h"

typedef struct {
    const float *x, *bias;
    const void *weight;  // [outputs, depth]
    Format format;
    float *y;
    size_t positions, outputs, depth;
    size_t taps, dilation, x_width, y_width;  // of a convolution; `taps` is 0 for a linear
    size_t task_outputs, task_positions;
} Product;

// ---- A few positions: dot products, with each weight read once.

enum { FEW = 12, DOT_ROWS = LANES == 16 ? 4 : 3, TASK_BYTES = 1 << 17, LINE = 64 };

// Four outputs from `first` on, for `rows` positions from `position` on.
TEMPLATE void dots(const Product *p, size_t first, size_t position, int rows, Format format) {
    size_t depth = p->depth, count = least(4, p->outputs - first), starts[4], k = 0;
    const float *x = p->x + position * depth;
    UNROLLED for (int i = 0; i < 4; i++) starts[i] = (first + least(i, count - 1)) * depth;
    // Rows are too short for the processor to see a stream in them, so later ones are asked for.
    const char *ahead = (const char *)p->weight + starts[0] * bytes_of(format);
    ahead += 4 * depth * bytes_of(format) + 2048;

    Vector sums[DOT_ROWS][4] = {0};
    for (; k + LANES <= depth; k += LANES) {
        UNROLLED for (size_t at = 0; at < 4 * LANES * bytes_of(format); at += LINE, ahead += LINE)
            __builtin_prefetch(ahead, 0, 2);
        UNROLLED for (int i = 0; i < 4; i++) {
            Vector weights = load_widened(p->weight, starts[i] + k, format);
            UNROLLED for (int r = 0; r < rows; r++)
                add_product(&sums[r][i], weights, load(x + r * depth + k));
        }
    }
    UNROLLED for (int r = 0; r < rows; r++) {
        __m128 four = totals(sums[r]);
        float *y = p->y + (position + r) * p->outputs + first;
        if (count == 4 && k == depth) {
            if (p->bias) four += _mm_loadu_ps(p->bias + first);
            _mm_storeu_ps(y, four);
            continue;
        }
        for (size_t i = 0; i < count; i++) {
            y[i] = four[i] + (p->bias ? p->bias[first + i] : 0);
            for (size_t rest = k; rest < depth; rest++)
                y[i] += one_widened(p->weight, starts[i] + rest, format) * x[r * depth + rest];
        }
    }
}

TEMPLATE void dots_of_task(const Product *p, size_t task, Format format) {
    size_t end = least((task + 1) * p->task_outputs, p->outputs);
    for (size_t first = task * p->task_outputs; first < end; first += 4)
        for (size_t position = 0; position < p->positions; position += DOT_ROWS) {
            size_t rows = least(DOT_ROWS, p->positions - position);
            if (rows == 1) dots(p, first, position, 1, format);
            else if (rows == 2) dots(p, first, position, 2, format);
            else if (rows == 3) dots(p, first, position, 3, format);
            else dots(p, first, position, DOT_ROWS, format);
        }
}

static void few_positions(const void *job, size_t task) {
    const Product *p = job;
    if (p->format == FP16) dots_of_task(p, task, FP16);
    else if (p->format == BF16) dots_of_task(p, task, BF16);
    else dots_of_task(p, task, FP32);
}

void dot_products(float *y, const float *x, size_t positions, const float *rows, size_t count,
                  size_t depth) {
    Product p = {x, NULL, rows, FP32, y, positions, count, depth, .task_outputs = count};
    few_positions(&p, 0);
}

// ---- Many positions: blocks of x and of the sums stay in the second-level cache.

enum { BLOCK_DEPTH = 256, BLOCK_PANELS = 128 / PANEL, BLOCK_OUTPUTS = 576 };

// panel: [depth, PANEL], from `count` positions of x and zeros after them.
static void pack(const Product *p, float *panel, size_t position, size_t count, size_t from,
                 size_t depth) {
    if (count < PANEL) memset(panel, 0, depth * PANEL * sizeof(float));
    if (!p->taps) {
        transpose(panel, PANEL, p->x + position * p->depth + from, p->depth, count, depth);
        return;
    }
    size_t channel_size = p->positions / p->y_width * p->x_width;
    for (size_t done = 0, run; done < count; done += run) {  // a run lies in one row of x
        size_t row = (position + done) / p->y_width, column = (position + done) % p->y_width;
        const float *x = p->x + from / p->taps * channel_size + row * p->x_width + column;
        run = least(count - done, p->y_width - column);
        for (size_t k = 0, tap = from % p->taps; k < depth; k++) {
            const float *source = x + tap * p->dilation;
            float *to = panel + k * PANEL + done;
            if (run == PANEL) store(to, load(source)), store(to + LANES, load(source + LANES));
            else memcpy(to, source, run * sizeof(float));
            if (++tap == p->taps) tap = 0, x += channel_size;
        }
    }
}

// sums: [outputs, PANEL], of which `count` positions go to y.
static void unpack(const Product *p, float *sums, size_t first, size_t outputs, size_t position,
                   size_t count) {
    for (size_t i = 0; p->bias && i < outputs; i++)
        for (float *at = sums + i * PANEL; at < sums + (i + 1) * PANEL; at += LANES)
            store(at, load(at) + p->bias[first + i]);
    if (!p->taps) {
        transpose(p->y + position * p->outputs + first, p->outputs, sums, PANEL, outputs, count);
        return;
    }
    for (size_t i = 0; i < outputs; i++) {
        float *to = p->y + (first + i) * p->positions + position, *from = sums + i * PANEL;
        if (count == PANEL) store(to, load(from)), store(to + LANES, load(from + LANES));
        else memcpy(to, from, count * sizeof(float));
    }
}

// Asks for one panel's share of the next strip's weights, so that they come during this strip.
static void ask_ahead(const Product *p, size_t first, size_t from, size_t panel, size_t panels) {
    size_t size = bytes_of(p->format);
    for (size_t r = panel; r < TILE_ROWS; r += panels) {
        const char *row = (const char *)p->weight + ((first + r) * p->depth + from) * size;
        for (size_t at = 0; at <= BLOCK_DEPTH * size; at += LINE) __builtin_prefetch(row + at, 0, 2);
    }
}

static void many_positions(const void *job, size_t task) {
    const Product *p = job;
    float x[BLOCK_PANELS][BLOCK_DEPTH * PANEL] ALIGNED;
    float sums[BLOCK_PANELS][BLOCK_OUTPUTS * PANEL] ALIGNED;
    float widened[TILE_ROWS][BLOCK_DEPTH + LANES] ALIGNED;
    Strip strip = {widened[0], BLOCK_DEPTH + LANES, 1};

    size_t blocks = pieces(p->positions, p->task_positions);
    size_t position = task % blocks * p->task_positions, first = task / blocks * p->task_outputs;
    size_t positions = least(p->task_positions, p->positions - position);
    size_t outputs = least(p->task_outputs, p->outputs - first), panels = pieces(positions, PANEL);

    for (size_t from = 0; from < p->depth; from += BLOCK_DEPTH) {
        size_t depth = least(BLOCK_DEPTH, p->depth - from);
        for (size_t j = 0; j < panels; j++)
            pack(p, x[j], position + j * PANEL, least(PANEL, positions - j * PANEL), from, depth);
        for (size_t i = 0; i < outputs; i += TILE_ROWS) {
            for (size_t r = 0; r < TILE_ROWS; r++) {  // past the end, the last row is repeated
                size_t row = first + least(i + r, outputs - 1);
                widen(widened[r], p->weight, row * p->depth + from, depth, p->format);
            }
            for (size_t j = 0; j < panels; j++) {
                if (i + TILE_ROWS < outputs) ask_ahead(p, first + i + TILE_ROWS, from, j, panels);
                else ask_ahead(p, first, from + BLOCK_DEPTH, j, panels);
                float *tile = sums[j] + i * PANEL;
                if (positions - j * PANEL > LANES) add_tile(tile, strip, x[j], PANEL, depth, TILE_ROWS, 2, !from);
                else add_tile(tile, strip, x[j], PANEL, depth, TILE_ROWS, 1, !from);
            }
        }
    }
    for (size_t j = 0; j < panels; j++)
        unpack(p, sums[j], first, outputs, position + j * PANEL, least(PANEL, positions - j * PANEL));
}

// ---- The two ops. Operands: x, weight, and perhaps a bias. The first setting is the threads.

static Status multiply(const Call *call, Product p, const int64_t *shape, size_t rank) {
    const Tensor *weight = &call->inputs[1], *bias = call->input_count > 2 ? weight + 1 : NULL;
    p.x = call->inputs[0].data, p.weight = weight->data, p.format = weight->format;
    p.outputs = weight->shape[0], p.depth = elements(weight->shape, 1, weight->rank);
    p.bias = bias ? bias->data : NULL;
    if (bias && elements(bias->shape, 0, bias->rank) != p.outputs) return refuse(MISFIT);
    if (!p.positions || !p.outputs || !p.depth) return refuse("an operand is empty");
    Status status = make_result(call, shape, rank, &p.y);
    if (status) return status;

    if (!p.taps && p.positions <= FEW) {
        p.task_outputs = 4 * pieces(TASK_BYTES, 4 * p.depth * bytes_of(p.format));
        return share_out(call, few_positions, &p, pieces(p.outputs, p.task_outputs));
    }
    size_t threads = call->settings[0], panels = pieces(p.positions, PANEL);
    size_t across = pieces(panels, BLOCK_PANELS), down = pieces(p.outputs, BLOCK_OUTPUTS);
    while (across * down % threads && across * down < 8 * threads) down++;  // so that all end together
    p.task_positions = pieces(panels, across) * PANEL;
    p.task_outputs = pieces(pieces(p.outputs, down), TILE_ROWS) * TILE_ROWS;
    return share_out(call, many_positions, &p, across * pieces(p.outputs, p.task_outputs));
}

// x: [..., depth], weight: [outputs, depth] -> [..., outputs].
Status linear(const Call *call) {
    Tensor x = call->inputs[0], weight = call->inputs[1];
    if (!x.rank || x.rank > MOST_AXES || weight.rank != 2 || x.shape[x.rank - 1] != weight.shape[1])
        return refuse(MISFIT);
    int64_t shape[MOST_AXES];
    memcpy(shape, x.shape, x.rank * sizeof *shape);
    shape[x.rank - 1] = weight.shape[0];
    return multiply(call, (Product){.positions = elements(x.shape, 0, x.rank - 1)}, shape, x.rank);
}

// Along the last axis, with no padding or stride. The second setting is the dilation.
// x: [1, channels, ..., width], weight: [outputs, channels, 1..., taps] -> [1, outputs, ..., less].
Status convolve(const Call *call) {
    Tensor x = call->inputs[0], weight = call->inputs[1];
    size_t last = x.rank - 1;
    if (x.rank < 3 || x.rank > MOST_AXES || weight.rank != x.rank || x.shape[0] != 1 ||
        x.shape[1] != weight.shape[1] || elements(weight.shape, 2, last) != 1)
        return refuse(MISFIT);
    int64_t shape[MOST_AXES], taps = weight.shape[last], dilation = call->settings[1];
    memcpy(shape, x.shape, x.rank * sizeof *shape);
    shape[1] = weight.shape[0];
    shape[last] -= dilation * (taps - 1);
    if (shape[last] < 1) return refuse("the kernel is wider than x");
    Product p = {.taps = taps, .dilation = dilation, .positions = elements(shape, 2, x.rank)};
    p.x_width = taps > 1 ? (size_t)x.shape[last] : p.positions;  // one tap never leaves its row
    p.y_width = taps > 1 ? (size_t)shape[last] : p.positions;
    return multiply(call, p, shape, x.rank);
}
