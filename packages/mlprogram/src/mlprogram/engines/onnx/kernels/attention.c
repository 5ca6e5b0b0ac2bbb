// softmax(queries x keys + mask) x values, a block of keys at a time, so no scores reach memory.
//
// Each query keeps its greatest score so far, and its sums are scaled down when that grows.
// A masked key is computed like any other, so a NaN spreads as it would through separate ops.
// The mask is added to finished scores: a sum that began at -10,000 would round at every term.

#include <float.h>
#include <math.h>

#include "tile.h"

enum { WIDEST = 512, BLOCK_KEYS = 240, FEW = 8, FEW_TOGETHER = 4 };

typedef struct {
    const float *queries, *keys, *values, *mask;
    float *y;
    size_t query_count, key_count, depth, width, mask_rows;
} Heads;

static Heads one_head(const Heads *all, size_t head) {
    Heads h = *all;
    h.queries += head * h.query_count * h.depth, h.keys += head * h.key_count * h.depth;
    h.values += head * h.key_count * h.width, h.y += head * h.query_count * h.width;
    return h;
}

// e^x for x <= 0, and 0 below e^-60: a sum cannot see those, and subnormals are slow.
TEMPLATE Vector share(Vector x) {
    const float ROUNDER = 0x1.8p23f, LN2_HIGH = 0.693359375f, LN2_LOW = -2.12194440e-4f;
    Bits is_negligible = x < -60.0f;
    x = (Vector)((Bits)x & ~is_negligible);
    Vector shifted = x * (float)M_LOG2E + ROUNDER, twos = shifted - ROUNDER;
    Vector rest = x - twos * LN2_HIGH - twos * LN2_LOW, series = splat(1);
    UNROLLED for (int power = 7; power; power--) series = 1 + series * (rest * (1.0f / power));
    return (Vector)((Bits)(series * (Vector)(((Bits)shifted + 127) << 23)) & ~is_negligible);
}

// ---- A few queries, as in a decoder's step: each one's scores lie side by side.

// Turns one query's `count` scores into shares. Returns what its earlier sums must be scaled by.
static float soften_row(float *shares, const float *scores, const float *mask, size_t count,
                        float *greatest, float *total) {
    size_t i = 0, padded = pieces(count, LANES) * LANES;
    memcpy(shares, scores, count * sizeof(float));
    for (; mask && i + LANES <= count; i += LANES) store(shares + i, load(shares + i) + load(mask + i));
    for (; i < padded; i++) shares[i] = i >= count ? -INFINITY : shares[i] + (mask ? mask[i] : 0);

    Vector top = splat(*greatest), sum = splat(0);
    for (i = 0; i < padded; i += LANES) top = greater(load(shares + i), top);
    float before = *greatest;
    for (i = 0; i < LANES; i++) *greatest = top[i] > *greatest ? top[i] : *greatest;
    for (i = 0; i < padded; i += LANES) {
        Vector each = share(load(shares + i) - *greatest);
        store(shares + i, each), sum += each;
    }
    float scale = share(splat(before - *greatest))[0];
    *total = *total * scale + totals((Vector[4]){sum})[0];
    return scale;
}

static void few_queries(const void *job, size_t task) {
    size_t groups = pieces(((const Heads *)job)->query_count, FEW_TOGETHER);
    Heads h = one_head(job, task / groups);
    size_t first = task % groups * FEW_TOGETHER, rows = least(FEW_TOGETHER, h.query_count - first);
    size_t panels = h.width / PANEL;
    float scores[FEW_TOGETHER * BLOCK_KEYS], shares[FEW_TOGETHER][BLOCK_KEYS] ALIGNED;
    float sums[WIDEST / PANEL][FEW_TOGETHER][PANEL] ALIGNED, greatest[FEW_TOGETHER], total[FEW_TOGETHER];
    memset(sums, 0, panels * sizeof *sums);
    for (size_t r = 0; r < rows; r++) greatest[r] = -FLT_MAX, total[r] = 0;

    for (size_t from = 0; from < h.key_count; from += BLOCK_KEYS) {
        size_t count = least(BLOCK_KEYS, h.key_count - from);
        dot_products(scores, h.queries + first * h.depth, rows, h.keys + from * h.depth, count, h.depth);
        for (size_t r = 0; r < rows; r++) {
            const float *mask = h.mask ? h.mask + (first + r) % h.mask_rows * h.key_count + from : NULL;
            float scale = soften_row(shares[r], scores + r * count, mask, count, greatest + r, total + r);
            for (size_t j = 0; j < panels; j++)
                for (size_t i = 0; i < PANEL; i++) sums[j][r][i] *= scale;
        }
        for (size_t key = 0; key < count; key += 16) {  // short runs, so that memory is read in order
            Strip strip = {shares[0] + key, BLOCK_KEYS, 1};
            const float *values = h.values + (from + key) * h.width;
            for (size_t j = 0; j < panels; j++)
                add_tiles(sums[j][0], strip, rows, values + j * PANEL, h.width, least(16, count - key), 2);
        }
    }
    for (size_t r = 0; r < rows; r++)
        for (size_t i = 0; i < h.width; i += LANES)
            store(h.y + (first + r) * h.width + i, load(&sums[i / PANEL][r][i % PANEL]) / total[r]);
}

// ---- A panel of queries, side by side, so that the softmax never looks across a vector.

// mask: [keys, PANEL], set to the entries for `rows` queries from `first` on.
static void gather_mask(const Heads *h, float *mask, size_t first, size_t rows, size_t from, size_t keys) {
    if (!h->mask || rows < PANEL) memset(mask, 0, keys * PANEL * sizeof(float));
    if (h->mask_rows == 1) {
        for (size_t i = 0; i < keys * PANEL; i += LANES) store(mask + i, splat(h->mask[from + i / PANEL]));
        return;
    }
    for (size_t done = 0, run; h->mask && done < rows; done += run) {
        size_t row = (first + done) % h->mask_rows;
        run = least(rows - done, h->mask_rows - row);
        transpose(mask + done, PANEL, h->mask + row * h->key_count + from, h->key_count, run, keys);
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

TEMPLATE void panel_of_queries(const Heads *all, size_t task, int is_channels_first) {
    size_t groups = pieces(all->query_count, PANEL);
    Heads h = one_head(all, task / groups);
    size_t first = task % groups * PANEL, rows = least(PANEL, h.query_count - first);
    size_t vectors = pieces(rows, LANES);
    float queries[WIDEST * PANEL] ALIGNED, sums[WIDEST * PANEL] ALIGNED;
    float scores[BLOCK_KEYS * PANEL] ALIGNED, mask[BLOCK_KEYS * PANEL] ALIGNED;
    Vector greatest[2] = {splat(-FLT_MAX), splat(-FLT_MAX)}, total[2] = {0};

    memset(sums, 0, h.width * PANEL * sizeof(float));
    memset(queries, 0, h.depth * PANEL * sizeof(float));
    if (!is_channels_first) transpose(queries, PANEL, h.queries + first * h.depth, h.depth, rows, h.depth);
    for (size_t i = 0; is_channels_first && i < h.depth; i++)
        memcpy(queries + i * PANEL, h.queries + i * h.query_count + first, rows * sizeof(float));

    for (size_t from = 0; from < h.key_count; from += BLOCK_KEYS) {
        size_t count = least(BLOCK_KEYS, h.key_count - from);
        Strip keys = {h.keys + from * h.depth, h.depth, 1}, values = {h.values + from * h.width, 1, h.width};
        if (is_channels_first)
            keys = (Strip){h.keys + from, 1, h.key_count}, values = (Strip){h.values + from, h.key_count, 1};
        memset(scores, 0, count * PANEL * sizeof(float));
        add_tiles(scores, keys, count, queries, PANEL, h.depth, vectors);
        gather_mask(&h, mask, first, rows, from, count);
        for (size_t v = 0; v < vectors; v++)
            soften_columns(scores + v * LANES, mask + v * LANES, count, sums + v * LANES, h.width,
                           greatest + v, total + v);
        add_tiles(sums, values, h.width, scores, PANEL, count, vectors);
    }

    for (float *row = sums; row < sums + h.width * PANEL; row += PANEL)
        for (size_t v = 0; v < vectors; v++) store(row + v * LANES, load(row + v * LANES) / total[v]);
    if (!is_channels_first) transpose(h.y + first * h.width, h.width, sums, PANEL, h.width, rows);
    for (size_t i = 0; is_channels_first && i < h.width; i++)
        memcpy(h.y + i * h.query_count + first, sums + i * PANEL, rows * sizeof(float));
}

static void positions_first(const void *job, size_t task) { panel_of_queries(job, task, 0); }
static void channels_first(const void *job, size_t task) { panel_of_queries(job, task, 1); }

// queries: [..., M, depth], keys: [..., N, depth], values: [..., N, width] -> [..., M, width],
// or all four with their last two axes swapped, if the second setting is 1.
// The mask, if any, is [1..., 1, N] or [1..., M / repeats, N]. The third setting is `repeats`.
Status attend(const Call *call) {
    Tensor q = call->inputs[0], k = call->inputs[1], v = call->inputs[2];
    size_t rank = q.rank, is_channels_first = call->settings[1], repeats = call->settings[2];
    if (rank < 2 || rank > MOST_AXES || k.rank != rank || v.rank != rank) return refuse(MISFIT);
    size_t position = rank - 2 + is_channels_first, channel = rank - 1 - is_channels_first;
    size_t leading = (rank - 2) * sizeof *q.shape, heads = elements(q.shape, 0, rank - 2);
    Heads h = {q.data, k.data, v.data, .query_count = q.shape[position], .key_count = k.shape[position],
               .depth = q.shape[channel], .width = v.shape[channel]};
    if (memcmp(q.shape, k.shape, leading) || memcmp(q.shape, v.shape, leading) || !h.key_count ||
        k.shape[channel] != q.shape[channel] || v.shape[position] != k.shape[position] ||
        h.depth > WIDEST || h.width > WIDEST)
        return refuse(MISFIT);
    if (call->input_count > 3) {
        Tensor mask = call->inputs[3];
        if (!mask.rank || mask.shape[mask.rank - 1] != k.shape[position]) return refuse(MISFIT);
        h.mask = mask.data, h.mask_rows = elements(mask.shape, 0, mask.rank - 1);
        if (h.mask_rows != 1 && h.mask_rows * repeats != h.query_count) return refuse(MISFIT);
    }

    int64_t shape[MOST_AXES];
    memcpy(shape, q.shape, rank * sizeof *shape);
    shape[channel] = h.width;
    Status status = make_result(call, shape, rank, &h.y);
    if (status) return status;
    if (!is_channels_first && h.query_count <= FEW && h.width % PANEL == 0)
        return share_out(call, few_queries, &h, heads * pieces(h.query_count, FEW_TOGETHER));
    Task *task = is_channels_first ? channels_first : positions_first;
    return share_out(call, task, &h, heads * pieces(h.query_count, PANEL));
}
