// Products with a weight in its stored form, and convolutions. Sums are fp32.

#include "matrix.h"
#include "tile.h"

typedef struct {
    const Tensor *operands;
    const float *x, *bias;
    Matrix weight;  // [outputs, depth]
    float *y;
    const int64_t *offsets;  // of a convolution's window; NULL for a linear
    size_t positions, groups, outputs, first_row;  // an item has `outputs` of the weight's rows
    size_t task_outputs, task_positions, item_tasks;
} Product;

// The product that a task is part of, in a batch. `task` becomes its number in that.
static Product item_of(const Product *all, size_t *task) {
    Product p = *all;
    size_t item = *task / p.item_tasks;
    p.y += item * p.operands[0].axes[0].stride, p.x += item * p.operands[1].axes[0].stride;
    p.weight.data += item * p.operands[2].axes[0].stride * bits_of(p.weight.format) / 8;
    p.first_row = item % p.groups * p.outputs;
    *task %= p.item_tasks;
    return p;
}

// ---- A few positions: dot products, with each weight read once.

enum { FEW = 12, TASK_BYTES = 1 << 21 };

static void few_positions(const void *job, size_t task) {
    Product p = item_of(job, &task);
    size_t outputs = p.weight.rows, first = task * p.task_outputs, count = least(p.task_outputs, outputs - first);
    dot_products(p.y + first, outputs, p.x, p.positions, &p.weight, first, count);
    for (float *y = p.y; p.bias && y < p.y + p.positions * outputs; y += outputs) {
        size_t i = first;
        for (; i + LANES <= first + count; i += LANES) store(y + i, load(y + i) + load(p.bias + i));
        for (; i < first + count; i++) y[i] += p.bias[i];
    }
}

// ---- Many positions: blocks of x and of the sums stay in the second-level cache.

enum { BLOCK_DEPTH = 256, BLOCK_PANELS = 128 / PANEL, BLOCK_OUTPUTS = 576 };

// panel: [depth, PANEL], from `count` positions of x and zeros after them.
static void pack(const Product *p, float *panel, size_t position, size_t count, size_t from,
                 size_t depth) {
    if (count < PANEL) memset(panel, 0, depth * PANEL * sizeof(float));
    if (!p->offsets) {
        transpose(panel, PANEL, p->x + position * p->weight.depth + from, p->weight.depth, count, depth);
        return;
    }
    const Axis *rows = p->operands[1].axes + 1, *columns = rows + 1;
    const int64_t *offsets = p->offsets + from, step = columns->stride;
    for (size_t done = 0, run; done < count; done += run) {  // a run lies in one row of x
        size_t row = (position + done) / columns->size, column = (position + done) % columns->size;
        const float *corner = p->x + row * rows->stride + column * step;
        run = least(count - done, columns->size - column);
        for (size_t k = 0; k < depth; k++) {
            const float *source = corner + offsets[k];
            float *to = panel + k * PANEL + done;
            if (step != 1) for (size_t i = 0; i < run; i++) to[i] = source[i * step];
            else if (run == PANEL) store(to, load(source)), store(to + LANES, load(source + LANES));
            else copy(to, source, run);
        }
    }
}

// sums: [outputs, PANEL], of which `count` positions go to y.
static void unpack(const Product *p, float *sums, size_t first, size_t outputs, size_t position,
                   size_t count) {
    for (size_t i = 0; p->bias && i < outputs; i++)
        for (float *at = sums + i * PANEL; at < sums + (i + 1) * PANEL; at += LANES)
            store(at, load(at) + p->bias[p->first_row + first + i]);
    if (!p->offsets) {
        transpose(p->y + position * p->weight.rows + first, p->weight.rows, sums, PANEL, outputs, count);
        return;
    }
    for (size_t i = 0; i < outputs; i++) {
        float *to = p->y + (first + i) * p->positions + position, *from = sums + i * PANEL;
        if (count == PANEL) store(to, load(from)), store(to + LANES, load(from + LANES));
        else copy(to, from, count);
    }
}

// Asks for one panel's share of the next strip's weights, so that they come during this strip.
static void ask_ahead(const Matrix *m, size_t first, size_t from, size_t panel, size_t panels) {
    size_t bits = bits_of(m->format);
    for (size_t r = panel; r < TILE_ROWS; r += panels) {
        const uint8_t *row = m->data + (first + r) * m->row_bytes + from * bits / 8;
        for (size_t at = 0; at <= BLOCK_DEPTH * bits / 8; at += LINE) __builtin_prefetch(row + at, 0, 2);
    }
}

static void many_positions(const void *job, size_t task) {
    const Product item = item_of(job, &task), *p = &item;
    const Matrix *weight = &p->weight;
    float x[BLOCK_PANELS][BLOCK_DEPTH * PANEL] ALIGNED;
    float sums[BLOCK_PANELS][BLOCK_OUTPUTS * PANEL] ALIGNED;
    float widened[TILE_ROWS][BLOCK_DEPTH + LANES] ALIGNED;
    if (p->outputs > 1) memset(widened, 0, sizeof widened);  // a last tile reads unused rows
    Strip strip = {widened[0], BLOCK_DEPTH + LANES, 1};

    size_t blocks = pieces(p->positions, p->task_positions);
    size_t position = task % blocks * p->task_positions, first = task / blocks * p->task_outputs;
    size_t positions = least(p->task_positions, p->positions - position);
    size_t outputs = least(p->task_outputs, p->outputs - first), panels = pieces(positions, PANEL);
    size_t row = p->first_row + first;

    for (size_t from = 0; from < weight->depth; from += BLOCK_DEPTH) {
        size_t depth = least(BLOCK_DEPTH, weight->depth - from);
        for (size_t j = 0; j < panels; j++)
            pack(p, x[j], position + j * PANEL, least(PANEL, positions - j * PANEL), from, depth);
        for (size_t i = 0; i < outputs; i += TILE_ROWS) {
            widen(widened[0], strip.row_stride, weight, row + i, least(TILE_ROWS, outputs - i), from, depth);
            for (size_t j = 0; j < panels; j++) {
                if (i + TILE_ROWS < outputs) ask_ahead(weight, row + i + TILE_ROWS, from, j, panels);
                else if (from + depth < weight->depth) ask_ahead(weight, row, from + depth, j, panels);
                float *tile = sums[j] + i * PANEL;
                if (p->outputs == 1) add_tile(tile, strip, x[j], PANEL, depth, 1, 2, !from);  // depthwise
                else if (positions - j * PANEL > LANES) add_tile(tile, strip, x[j], PANEL, depth, TILE_ROWS, 2, !from);
                else add_tile(tile, strip, x[j], PANEL, depth, TILE_ROWS, 1, !from);
            }
        }
    }
    for (size_t j = 0; j < panels; j++)
        unpack(p, sums[j], first, outputs, position + j * PANEL, least(PANEL, positions - j * PANEL));
}

// ---- The two kernels. Operands: y, x, weight: [items, outputs, depth], its tables, and a bias.

static int run(const Instruction *in, Product p) {
    const Tensor *operands = p.operands = in->operands;
    p.y = operands[0].data, p.x = operands[1].data, p.weight = matrix_of(&operands[2], &operands[3]);
    p.bias = operands[4].format ? operands[4].data : NULL;
    size_t items = operands[0].axes[0].size, outputs = p.outputs = p.weight.rows / p.groups, across = 1, down, step;
    size_t threads = items * outputs * p.weight.depth * p.positions < 1 << 15 ? 1 : in->threads;

    int is_few = !p.offsets && p.positions <= FEW;
    if (is_few) {
        down = pieces(outputs * p.weight.row_bytes, TASK_BYTES), step = LINE / sizeof(float);
    } else {
        size_t panels = pieces(p.positions, PANEL);
        across = pieces(panels, BLOCK_PANELS), down = pieces(outputs, BLOCK_OUTPUTS), step = TILE_ROWS;
        p.task_positions = pieces(panels, across) * PANEL;
    }
    if (!down) down = 1;
    while (items * across * down % threads && items * across * down < 8 * threads) down++;  // so that all end together
    p.task_outputs = pieces(pieces(outputs, down), step) * step;
    p.item_tasks = across * pieces(outputs, p.task_outputs);
    share_out(is_few ? few_positions : many_positions, &p, items * p.item_tasks, threads);
    return 0;
}

// x: [items, positions, depth] -> y: [items, positions, outputs].
int multiply(const Instruction *in) { return run(in, (Product){.positions = in->operands[1].axes[1].size, .groups = 1}); }

// x: [items, rows, columns], the first corner of each window -> y: [items, outputs, rows, columns].
// A last operand has the offset of each of a window's `depth` elements from that corner. The one
// setting is the number of groups: an item is one group of channels, with its share of the weight.
int convolve(const Instruction *in) {
    const Axis *y = in->operands[0].axes;
    return run(in, (Product){.positions = y[2].size * y[3].size, .groups = in->settings[0],
                             .offsets = in->operands[5].data});
}
