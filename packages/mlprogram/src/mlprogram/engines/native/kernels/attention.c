// softmax(queries x keys + mask) x values, a block of keys at a time, so no scores reach memory.
//
// Each query keeps its greatest score so far, and its sums are scaled down when that grows.
// The mask is added to finished scores: a sum that began at -10,000 would round at every term.
//
// Masked keys at either end are not read, if they provably cannot change the result: every key and
// value is finite, and no score could climb out from under the mask.

#include <float.h>

#include "functions.h"
#include "matrix.h"
#include "tile.h"

enum { BLOCK_KEYS = 96, FEW = 8, FEW_TOGETHER = 4 };

// Of a row of the mask: keys `first` to `end` hold all its entries that are near the greatest, and
// the others are lower than that by at least `gap`.
typedef struct {
    int32_t first, end;
    float gap;
} Span;

// mask: [rows, keys] -> a Span for each row.
int survey(const Instruction *in) {
    const float NEAR = 1000, *mask = in->operands[1].data;
    Span *span = in->operands[0].data;
    int32_t keys = in->operands[1].axes[1].size;
    for (int64_t row = 0; row < in->operands[1].axes[0].size; row++, mask += keys, span++) {
        float top = -INFINITY, rest = -INFINITY;
        for (int32_t i = 0; i < keys; i++) top = mask[i] > top ? mask[i] : top;
        int32_t first = 0, end = keys;
        for (; mask[first] < top - NEAR; first++) rest = mask[first] > rest ? mask[first] : rest;
        for (; mask[end - 1] < top - NEAR; end--) rest = mask[end - 1] > rest ? mask[end - 1] : rest;
        *span = (Span){first, end, top - rest - fabsf(top) * 0x1p-20f};  // a score rounds at the mask's size
    }
    return 0;
}

// One head's part of an operand [heads, positions, channels]. One of the two strides is 1.
typedef struct {
    void *data;
    Format format;
    size_t channels, position_stride, channel_stride;
} Rows;

// Some queries of one head, and the keys from `from` to `end` that they need.
typedef struct {
    Rows y, queries, keys, values;
    const float *mask;
    size_t first, count, from, end, key_count, mask_rows;
} Group;

static Rows rows_of(const Tensor *tensor, size_t head, size_t position) {
    const Axis *axes = tensor->axes;
    char *data = (char *)tensor->data + (head * axes[0].stride + position * axes[1].stride) * bytes_of(tensor->format);
    return (Rows){data, tensor->format, axes[2].size, axes[1].stride, axes[2].stride};
}

static Group group_of(const Instruction *in, size_t task, size_t together) {
    const Tensor *t = in->operands;
    size_t queries = t[1].axes[1].size, keys = t[2].axes[1].size, groups = pieces(queries, together);
    size_t head = task / groups, first = task % groups * together;
    return (Group){rows_of(t, head, first), rows_of(t + 1, head, first), rows_of(t + 2, head, 0), rows_of(t + 3, head, 0),
                   t[4].format ? t[4].data : NULL, first, least(together, queries - first), 0, keys, keys,
                   t[4].format ? t[4].axes[0].size : 1};
}

static float number_in(const Tensor *scalar) {
    return scalar->format == WORD ? *(float *)scalar->data : _cvtsh_ss(*(uint16_t *)scalar->data);
}

// `weights` has each query's sum of magnitudes. Times the keys' peak, that bounds its scores.
static void leave_out_masked_keys(Group *g, const Instruction *in, const float *weights) {
    if (!g->mask) return;
    const Span *spans = in->operands[5].data;
    float key_peak = number_in(&in->operands[6]);
    if (!isfinite(number_in(&in->operands[7]))) return;
    size_t from = g->key_count, end = 0;
    for (size_t r = 0; r < g->count; r++) {
        Span span = spans[(g->first + r) % g->mask_rows];
        if (!(2.01f * weights[r] * key_peak + 60 < span.gap)) return;
        from = least(from, span.first), end = (size_t)span.end > end ? (size_t)span.end : end;
    }
    g->from = from, g->end = end;
}

// ---- A few queries, as in a decoder's step: each one's scores lie side by side.

// Turns one query's `count` scores into shares. Returns what its earlier sums must be scaled by.
static float soften_row(float *scores, const float *mask, size_t count, float *greatest, float *total) {
    size_t i = 0, padded = pieces(count, LANES) * LANES;
    for (; mask && i + LANES <= count; i += LANES) store(scores + i, load(scores + i) + load(mask + i));
    for (; i < padded; i++) scores[i] = i >= count ? -INFINITY : scores[i] + (mask ? mask[i] : 0);

    Vector top = splat(*greatest), sum = splat(0);
    for (i = 0; i < padded; i += LANES) top = greater(load(scores + i), top);
    float before = *greatest, now = before;
    for (i = 0; i < LANES; i++) now = top[i] > now ? top[i] : now;
    for (i = 0; i < padded; i += LANES) {
        Vector each = share(load(scores + i) - now);
        store(scores + i, each), sum += each;
    }
    float scale = share(splat(before - now))[0];
    *greatest = now, *total = *total * scale + totals((Vector[4]){sum})[0];
    return scale;
}

// y: [rows, channels] = y x scales + shares: [rows, count] x the values from `from` on.
TEMPLATE void mix_values(const Group *g, int rows, const float *scales, const float *shares,
                         size_t from, size_t count, Format format) {
    size_t stride = g->values.position_stride;
    for (size_t channel = 0; channel < g->y.channels; channel += PANEL) {
        float *y = (float *)g->y.data + channel;
        Vector sums[FEW_TOGETHER][2] = {0};
        for (size_t key = 0; key < count; key++)
            UNROLLED for (int v = 0; v < 2; v++) {
                Vector values = load_as(g->values.data, (from + key) * stride + channel + v * LANES, format);
                UNROLLED for (int r = 0; r < rows; r++) sums[r][v] += shares[r * BLOCK_KEYS + key] * values;
            }
        UNROLLED for (int r = 0; r < rows; r++, y += g->y.position_stride)
            UNROLLED for (int v = 0; v < 2; v++)
                store(y + v * LANES, load(y + v * LANES) * scales[r] + sums[r][v]);
    }
}

static void few_queries(const void *job, size_t task) {
    Group g = group_of(job, task, FEW_TOGETHER);
    size_t depth = g.queries.channels, value_bytes = g.values.position_stride * bytes_of(g.values.format);
    float queries[FEW_TOGETHER * WIDEST_HEAD] ALIGNED, scores[FEW_TOGETHER][BLOCK_KEYS] ALIGNED;
    float weights[FEW_TOGETHER], greatest[FEW_TOGETHER], total[FEW_TOGETHER], scales[FEW_TOGETHER];
    for (size_t r = 0; r < g.count; r++) {
        Vector sum = splat(0);
        for (size_t i = 0; i < depth; i += LANES) {
            Vector query = load((float *)g.queries.data + r * g.queries.position_stride + i);
            store(queries + r * depth + i, query), sum += magnitude(query);
        }
        weights[r] = totals((Vector[4]){sum})[0], greatest[r] = -FLT_MAX, total[r] = 0;
        memset((float *)g.y.data + r * g.y.position_stride, 0, g.y.channels * sizeof(float));
    }
    leave_out_masked_keys(&g, job, weights);

    Matrix keys = {g.keys.data, NULL, g.keys.format, g.key_count, depth, g.keys.position_stride * bytes_of(g.keys.format)};
    for (size_t from = g.from; from < g.end; from += BLOCK_KEYS) {
        size_t count = least(BLOCK_KEYS, g.end - from);
        dot_products(scores[0], BLOCK_KEYS, queries, g.count, &keys, from, count);
        for (size_t at = 0; at < count * value_bytes; at += LINE)
            __builtin_prefetch((char *)g.values.data + from * value_bytes + at, 0, 2);
        for (size_t r = 0; r < g.count; r++) {
            const float *mask = g.mask ? g.mask + (g.first + r) % g.mask_rows * g.key_count + from : NULL;
            scales[r] = soften_row(scores[r], mask, count, greatest + r, total + r);
        }
#define MIX(rows, kind) if (g.count == rows && g.values.format == kind) mix_values(&g, rows, scales, scores[0], from, count, kind);
        MIX(1, FP16) MIX(2, FP16) MIX(3, FP16) MIX(4, FP16) MIX(1, WORD) MIX(2, WORD) MIX(3, WORD) MIX(4, WORD)
    }
    for (size_t r = 0; r < g.count; r++) {
        float *y = (float *)g.y.data + r * g.y.position_stride;
        for (size_t i = 0; i < g.y.channels; i += LANES) store(y + i, load(y + i) / total[r]);
    }
}

// ---- A panel of queries, side by side, so that the softmax never looks across a vector.

// `count` positions of keys or values from `from` on, as [positions, channels] in fp32.
static Strip block_of(const Rows *rows, size_t from, size_t count, float *room) {
    size_t start = from * rows->position_stride;
    if (rows->format == WORD) return (Strip){(float *)rows->data + start, rows->position_stride, rows->channel_stride};
    int by_position = rows->channel_stride == 1;
    size_t runs = by_position ? count : rows->channels, run = by_position ? rows->channels : count;
    size_t stride = by_position ? rows->position_stride : rows->channel_stride;
    for (size_t i = 0; i < runs; i++) widen_halves(room + i * run, (uint16_t *)rows->data + start + i * stride, run);
    return by_position ? (Strip){room, run, 1} : (Strip){room, 1, run};
}

// mask: [keys, PANEL], set to the group's entries from key `from` on.
static void gather_mask(const Group *g, float *mask, size_t from, size_t keys) {
    if (!g->mask || g->count < PANEL) memset(mask, 0, keys * PANEL * sizeof(float));
    if (g->mask && g->mask_rows == 1) {
        for (size_t i = 0; i < keys * PANEL; i += LANES) store(mask + i, splat(g->mask[from + i / PANEL]));
        return;
    }
    for (size_t done = 0, run; g->mask && done < g->count; done += run) {
        size_t row = (g->first + done) % g->mask_rows;
        run = least(g->count - done, g->mask_rows - row);
        transpose(mask + done, PANEL, g->mask + row * g->key_count + from, g->key_count, run, keys);
    }
}

// For one vector of queries. scores: [keys, PANEL] become shares, and sums: [width, PANEL] shrink.
static void soften_columns(float *scores, const float *mask, size_t keys, float *sums, size_t width,
                           Vector *greatest, Vector *total) {
    Vector top = *greatest;
    for (size_t i = 0; i < keys; i++) {
        Vector each = load(scores + i * PANEL) + load(mask + i * PANEL);
        store(scores + i * PANEL, each), top = greater(each, top);
    }
    Vector scale = share(*greatest - top), sum = splat(0);
    for (size_t i = 0; i < keys; i++) {
        Vector each = share(load(scores + i * PANEL) - top);
        store(scores + i * PANEL, each), sum += each;
    }
    for (size_t i = 0; i < width; i++) store(sums + i * PANEL, load(sums + i * PANEL) * scale);
    *greatest = top, *total = *total * scale + sum;
}

static void panel_of_queries(const void *job, size_t task) {
    Group g = group_of(job, task, PANEL);
    size_t vectors = pieces(g.count, LANES), depth = g.queries.channels, width = g.y.channels;
    float queries[WIDEST_HEAD * PANEL] ALIGNED, sums[WIDEST_HEAD * PANEL] ALIGNED, room[BLOCK_KEYS * WIDEST_HEAD] ALIGNED;
    float scores[BLOCK_KEYS * PANEL] ALIGNED, mask[BLOCK_KEYS * PANEL] ALIGNED;
    Vector greatest[2] = {splat(-FLT_MAX), splat(-FLT_MAX)}, total[2] = {0}, weights[2] = {0};

    memset(sums, 0, width * PANEL * sizeof(float));
    memset(queries, 0, depth * PANEL * sizeof(float));
    if (g.queries.channel_stride == 1) transpose(queries, PANEL, g.queries.data, g.queries.position_stride, g.count, depth);
    else for (size_t i = 0; i < depth; i++)
        memcpy(queries + i * PANEL, (float *)g.queries.data + i * g.queries.channel_stride, g.count * sizeof(float));
    for (size_t i = 0; i < 2 * depth; i++) weights[i % 2] += magnitude(load(queries + i * LANES));
    leave_out_masked_keys(&g, job, (float *)weights);

    for (size_t from = g.from; from < g.end; from += BLOCK_KEYS) {
        size_t count = least(BLOCK_KEYS, g.end - from);
        memset(scores, 0, count * PANEL * sizeof(float));
        add_tiles(scores, block_of(&g.keys, from, count, room), count, queries, PANEL, depth, vectors);
        gather_mask(&g, mask, from, count);
        for (size_t v = 0; v < vectors; v++)
            soften_columns(scores + v * LANES, mask + v * LANES, count, sums + v * LANES, width, greatest + v, total + v);
        Strip values = block_of(&g.values, from, count, room);
        add_tiles(sums, (Strip){values.data, values.depth_stride, values.row_stride}, width, scores, PANEL, count, vectors);
    }

    for (float *row = sums; row < sums + width * PANEL; row += PANEL)
        for (size_t v = 0; v < vectors; v++) store(row + v * LANES, load(row + v * LANES) / total[v]);
    if (g.y.channel_stride == 1) transpose(g.y.data, g.y.position_stride, sums, PANEL, width, g.count);
    else for (size_t i = 0; i < width; i++)
        memcpy((float *)g.y.data + i * g.y.channel_stride, sums + i * PANEL, g.count * sizeof(float));
}

// Operands: y: [heads, M, width], queries: [heads, M, depth], keys: [heads, N, depth] and values:
// [heads, N, width], which may be fp16. Then ABSENT, or a mask [rows, N] whose rows repeat down the
// queries, its spans, and bounds on the magnitudes of the keys and of the values.
int attend(const Instruction *in) {
    const Tensor *t = in->operands;
    size_t heads = t[1].axes[0].size, queries = t[1].axes[1].size;
    int is_few = queries <= FEW && t[1].axes[2].size % LANES == 0 && t[3].axes[2].size % PANEL == 0;
    for (int i = 0; i < 4; i++) is_few &= t[i].axes[2].stride == 1;
    share_out(is_few ? few_queries : panel_of_queries, in, heads * pieces(queries, is_few ? FEW_TOGETHER : PANEL), in->threads);
    return 0;
}
