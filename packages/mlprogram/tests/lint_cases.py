"""For each lint rule, graphs that break it and near misses that must not."""

import numpy as np
from lint_graphs import (
    Graph,
    accumulate,
    ct,
    flexible,
    half,
    listed,
    mb,
    plain_log_softmax,
    plain_norm,
    project,
    ranged,
    scaled_norm,
    spelled_log_softmax,
    state,
    tensor,
    types,
    weights,
)

CASES = {}
FLOAT32 = 65568  # ArrayFeatureType.FLOAT32


def case(rule, *, broken, near):
    CASES[rule] = tuple(each if isinstance(each, list) else [each] for each in (broken, near))


def relu(x):
    return mb.relu(x=x, name="y")


def both(a, b):
    return mb.relu(x=a, name="y"), mb.relu(x=b, name="z")


def stateful(width=32, change=None):
    return Graph(accumulate, [tensor(1, width), state(1, width)], change)


def version(number):
    return lambda spec: setattr(spec, "specificationVersion", number)


def between_products(middle):
    return Graph(lambda x: project(middle(project(x))))


# Loading


def add_sixth_axis(spec):
    (block,) = spec.mlProgram.functions["main"].block_specializations.values()
    type = block.operations[-1].outputs[0].type.tensorType
    type.rank += 1
    type.dimensions.add().constant.size = 1


def widen_state(spec):
    spec.description.state[0].type.stateType.arrayType.dataType = FLOAT32


def loosen_state(spec):
    ranges = spec.description.state[0].type.stateType.arrayType.shapeRange.sizeRanges
    ranges.add(lowerBound=1, upperBound=8)
    ranges.add(lowerBound=32, upperBound=32)


def remove_bound(spec):
    spec.description.input[0].type.multiArrayType.shapeRange.sizeRanges[0].upperBound = -1


def list_one_more(spec):
    spec.description.input[-1].type.multiArrayType.enumeratedShapes.shapes.add(shape=[1, 500])


def palettized(shape, groups, bits=2):
    indices = np.zeros(shape, getattr(types, f"np_uint{bits}_dtype", np.uint8))
    return mb.constexpr_lut_to_dense(indices=indices, lut=weights(*groups, 2**bits, 1))


def conv(weight, **settings):
    return Graph(lambda x: mb.conv(x=x, weight=weight(), **settings), [tensor(1, 4, 1, 64)])


PAIRED = Graph(both, [listed(2, 4), listed(3, 6)])
ONE_LISTED = Graph(both, [listed(2, 4), flexible((1, 3))])
RANGED = Graph(lambda x: project(x), [ranged(1, 8, 32)])

case(
    "load-spec-version",
    broken=[Graph(relu, change=version(8)), stateful(change=version(8))],
    near=stateful(change=version(10)),
)
case(
    "load-rank",
    broken=Graph(relu, [tensor(1, 1, 1, 1, 4)], add_sixth_axis),
    near=[
        Graph(relu, [tensor(1, 1, 1, 1, 4)]),
        conv(lambda: palettized((4, 4, 1, 1), (1, 1, 1, 1))),  # its palette has rank 6
    ],
)
case(
    "load-state-type",
    broken=[stateful(change=widen_state), stateful(change=loosen_state)],
    near=stateful(),
)
case("load-unbounded-range", broken=Graph(relu, [ranged(1, 8, 4)], remove_bound), near=RANGED)
case(
    "load-enumerated-count",
    broken=Graph(relu, [listed(*range(1, 129))], list_one_more),
    near=Graph(relu, [listed(*range(1, 129))]),
)
case(
    "load-enumerated-inputs",
    broken=[Graph(both, PAIRED.inputs, list_one_more), Graph(both, PAIRED.inputs, version(8))],
    near=[PAIRED, Graph(both, ONE_LISTED.inputs, version(8))],
)
case("load-enumerated-pairing", broken=PAIRED, near=ONE_LISTED)
case("load-mixed-shapes", broken=Graph(both, [listed(2, 4), ranged(1, 8, 4)]), near=ONE_LISTED)
case(
    "load-renamed-feature",
    broken=[Graph(lambda x: mb.relu(x=x, name="state")), Graph(lambda x: mb.relu(x=x, name="7"))],
    near=Graph(lambda x: mb.relu(x=x, name="variance")),
)


def return_what_is_written(x, total):
    value = mb.add(x=mb.read_state(input=total), y=x, name="y")
    mb.coreml_update_state(state=total, value=value)
    return value


case(
    "load-state-output",
    broken=Graph(return_what_is_written, stateful().inputs),
    near=[
        stateful(),
        Graph(lambda x, total: mb.coreml_update_state(state=total, value=x), stateful().inputs),
    ],
)

# Ops and weights


def in_fp32(x):
    return mb.cast(x=mb.softmax(x=mb.cast(x=x, dtype="fp32")), dtype="fp16")


def embed(ids):
    return project(mb.gather(x=weights(20000, 2), indices=ids))


def quantized(*blocks):
    data = np.ones((32, 32), np.int8)
    return mb.constexpr_blockwise_shift_scale(data=data, scale=weights(*blocks))


def scaled_palette(*blocks):
    data = palettized((32, 32), (1, 1))
    return mb.constexpr_blockwise_shift_scale(data=data, scale=weights(*blocks))


def with_weight(weight):
    return Graph(lambda x: mb.linear(x=x, weight=weight()))


def masked(combine):
    def body(x):
        return combine(mb.greater(x=x, y=half(0)), mb.less(x=x, y=half(1)))

    return Graph(lambda x: mb.cast(x=body(x), dtype="fp16"))


EMBED = Graph(embed, [tensor(1, 4, dtype=types.int32)])
EDGE_CASTS = Graph(
    lambda x: mb.cast(x=project(mb.cast(x=x, dtype="fp16")), dtype="fp32"),
    [tensor(1, 32, dtype=types.fp32)],
)

case(
    "ane-fp32",
    broken=[between_products(in_fp32), Graph(relu, [tensor(1, 32, dtype=types.fp32)])],
    near=EDGE_CASTS,
)
case(
    "ane-unsupported-op",
    broken=[masked(lambda a, b: mb.logical_and(x=a, y=b)), Graph(lambda x: mb.cumsum(x=x, axis=1))],
    near=masked(lambda a, b: mb.equal(x=mb.cast(x=a, dtype="fp16"), y=mb.cast(x=b, dtype="fp16"))),
)
ARGMAX = Graph(lambda x: mb.reduce_argmax(x=project(x)))
case("ane-edge-op", broken=[EMBED, ARGMAX], near=[between_products(in_fp32), EDGE_CASTS])
case(
    "ane-integer-op",
    broken=between_products(lambda x: mb.cast(x=mb.cast(x=x, dtype="int32"), dtype="fp16")),
    near=[ARGMAX, between_products(lambda x: mb.topk(x=x, k=4)[0])],
)


def indexed(pick):
    def body(x, index):
        return project(pick(project(x), index))

    return Graph(body, [tensor(1, 32), tensor(2, dtype=types.int32)])


case(
    "ane-run-time-index",
    broken=[
        indexed(lambda x, index: mb.gather(x=x, indices=index)),
        indexed(lambda x, index: mb.slice_by_size(x=x, begin=index, size=[1, 8])),
    ],
    near=[EMBED, between_products(lambda x: mb.gather(x=x, indices=[0, 0]))],
)


def pool(op, window, length=16, **options):
    def body(x):
        return op(x=x, kernel_sizes=[window], strides=[window], pad_type="valid", **options)

    return Graph(body, [tensor(1, 1, length)])


def pad(mode, *amounts):
    return Graph(lambda x: mb.pad(x=x, pad=amounts, mode=mode), [tensor(1, 4, 4, 4)])


case(
    "ane-pool-window",
    broken=pool(mb.max_pool, 9),
    near=[pool(mb.max_pool, 8), pool(mb.avg_pool, 9)],
)
case(
    "torch-pool-overhang",
    broken=pool(mb.avg_pool, 3, 7, ceil_mode=True),
    near=[
        pool(mb.avg_pool, 3, 6, ceil_mode=True),
        pool(mb.avg_pool, 3, 7),
        pool(mb.avg_pool, 3, 7, ceil_mode=True, exclude_padding_from_average=True),
    ],
)
case(
    "load-pad-mode",
    broken=[pad("reflect", 1, 0, 0, 0, 0, 0), pad("reflect", 0, 4), pad("replicate", 5, 0)],
    near=[
        pad("constant", 1, 0, 0, 0, 0, 9),
        pad("reflect", 0, 0, 3, 3, 3, 3),
        pad("replicate", 4, 4),
    ],
)
case(
    "ane-chip-dependent-op",
    broken=[
        between_products(lambda x: mb.sin(x=x)),
        between_products(lambda x: mb.gather(x=x, indices=[0, 0])),
    ],
    near=EMBED,
)
case(
    "ane-op-after-argmax",
    broken=Graph(lambda x: mb.add(x=mb.reduce_argmax(x=x), y=1)),
    near=Graph(lambda x: mb.reduce_argmax(x=x)),
)
case(
    "ane-conv-stride",
    broken=[
        conv(lambda: weights(4, 4, 1, 3), strides=[1, 5]),
        conv(lambda: weights(4, 4, 1, 3), dilations=[1, 7]),
        conv(lambda: palettized((4, 4, 1, 3), (1, 1, 1, 1)), strides=[1, 3]),
    ],
    near=[
        conv(lambda: weights(4, 4, 1, 3), strides=[1, 8], dilations=[1, 9]),
        conv(lambda: palettized((4, 4, 1, 3), (1, 1, 1, 1)), strides=[1, 2]),
    ],
)
case(
    "ane-conv-kernel",
    broken=[
        conv(lambda: weights(4, 4, 1, 14)),
        conv(lambda: weights(4, 4, 30, 1), pad_type="same"),
    ],
    near=conv(lambda: weights(4, 4, 29, 13), pad_type="same"),
)
case(
    "ane-block-quantization",
    broken=with_weight(lambda: quantized(32, 2)),
    near=[
        with_weight(lambda: quantized(32, 1)),
        Graph(lambda ids: mb.gather(x=quantized(32, 2), indices=ids), EMBED.inputs),
    ],
)
case(
    "ane-block-palette",
    broken=[
        with_weight(lambda: palettized((32, 32), (32, 2))),
        with_weight(lambda: scaled_palette(32, 2)),
    ],
    near=[
        with_weight(lambda: palettized((32, 32), (4, 1))),
        with_weight(lambda: scaled_palette(32, 1)),
    ],
)
case(
    "ane-three-bits",
    broken=with_weight(lambda: palettized((32, 32), (1, 1), 3)),
    near=with_weight(lambda: palettized((32, 32), (1, 1), 4)),
)

# Sizes


def capped_head(x):
    halves = [project(x, 20000), project(x, 20000)]
    return mb.reduce_argmax(x=mb.tanh(x=mb.concat(values=halves, axis=-1)))


def wide_conv(*weight):
    x = tensor(1, weight[1], 1, 2)
    return Graph(lambda x: mb.conv(x=x, weight=weights(*weight)), [x])


def product(*shape):
    return Graph(lambda a, b: mb.matmul(x=a, y=b), [tensor(*shape), tensor(*shape)])


def cut(end):
    return Graph(
        lambda x: mb.concat(values=[x, mb.slice_by_index(x=x, begin=[0, 0], end=[1, end])], axis=1)
    )


case("ane-range-shape", broken=RANGED, near=Graph(relu, [listed(2, 4)]))
case(
    "ane-axis-limit",
    broken=[
        Graph(relu, [tensor(1, 16385)]),
        Graph(relu, [tensor(1, 1, 16385, 2)]),
        Graph(relu, [listed(4, 16385)]),
        Graph(relu, [tensor(1, 65537, 1, 1)]),
        Graph(lambda x: project(project(x, 16385), 2), [tensor(1, 2)]),
        wide_conv(1, 65537, 1, 1),
        wide_conv(65537, 1, 1, 2),
    ],
    near=[
        Graph(relu, [tensor(1, 16384)]),
        EMBED,
        Graph(lambda x, ids: mb.gather(x=x, indices=ids), [tensor(20000, 2), *EMBED.inputs]),
        Graph(capped_head, [tensor(1, 2)]),
        wide_conv(70000, 1, 1, 1),
        wide_conv(1, 65536, 1, 1),
    ],
)
case("ane-empty-axis", broken=cut(0), near=cut(1))
case("ane-matmul-rank", broken=product(2, 2, 2, 4, 4), near=product(4, 2, 4, 4))
case(
    "ane-padded-feature",
    broken=Graph(relu, [tensor(1, 1536, 1, 1)]),
    near=[Graph(relu, [tensor(1, 1536, 1, 32)]), Graph(relu, [tensor(1)])],
)

# State


def add_states(x, *states):
    for each in states:
        x = mb.coreml_update_state(state=each, value=mb.add(x=mb.read_state(input=each), y=x))
    return mb.relu(x=x)


def sum_rows(x, total):
    return accumulate(mb.reduce_sum(x=project(x), axes=[0], keep_dims=True), total)


def shift(x, cache):
    kept = mb.slice_by_index(x=mb.read_state(input=cache), begin=[1, 0], end=[4, 32])
    shifted = mb.concat(values=[kept, x], axis=0)
    return mb.relu(x=mb.coreml_update_state(state=cache, value=shifted))


def write_pair(x, cache):
    pair = mb.concat(values=[x, x], axis=0)
    updated = mb.slice_update(x=mb.read_state(input=cache), update=pair, begin=[0, 0], end=[2, 32])
    return mb.relu(x=mb.coreml_update_state(state=cache, value=updated))


def tokens(count):
    return [tensor(count, 32), state(1, 32)]


def with_palette(bits, tool="9.0"):
    def body(x, total):
        return accumulate(mb.linear(x=x, weight=palettized((32, 32), (1, 1), bits)), total)

    def stamp(spec):
        metadata = spec.description.metadata.userDefined
        assert metadata["com.github.apple.coremltools.version"] == "9.0"
        metadata["com.github.apple.coremltools.version"] = tool

    return Graph(body, tokens(1), stamp)


case("ane-state-width", broken=stateful(270), near=stateful(256))
case(
    "ane-state-count",
    broken=Graph(
        lambda x, a, b, c: add_states(x, a, b, c), [*tokens(1), state(1, 32), state(1, 32)]
    ),
    near=Graph(lambda x, a, b: add_states(x, a, b), [*tokens(1), state(1, 32)]),
)
case(
    "ane-state-with-range",
    broken=Graph(sum_rows, [ranged(1, 8, 32), state(1, 32)]),
    near=[RANGED, Graph(sum_rows, tokens(8))],
)
case(
    "load-fixed-beside-range",
    broken=Graph(
        lambda x, bias, total: sum_rows(mb.add(x=x, y=bias), total),
        [ranged(1, 8, 32), flexible((1, 32)), state(1, 32)],
    ),
    near=[CASES["ane-state-with-range"][0][0], Graph(both, [flexible((1, 4)), ranged(1, 8, 4)])],
)
case(
    "load-empty-range",
    broken=Graph(relu, [flexible((ct.RangeDim(0, 8, default=1), 4))]),
    near=RANGED,
)
case(
    "ane-state-multifunction",
    broken=Graph(sum_rows, tokens(1), functions=(tokens(8),)),
    near=[
        Graph(sum_rows, tokens(8)),
        Graph(sum_rows, tokens(1), functions=(tokens(1),)),
        Graph(lambda x: project(x), functions=([tensor(8, 32)],)),
    ],
)
case(
    "ane-state-shift",
    broken=Graph(shift, [tensor(1, 32), state(4, 32)]),
    near=Graph(write_pair, [tensor(1, 32), state(4, 32)]),
)
case("ane-state-palette", broken=with_palette(4), near=[with_palette(6), with_palette(4, "8.3.0")])


def write_rows(count, **masks):
    def body(x, position, cache):
        begin = mb.concat(values=[position, [0]], axis=0)
        bounds = {"begin": begin, "end": mb.add(x=begin, y=[count, 32])}
        updated = mb.slice_update(x=mb.read_state(input=cache), update=x, **bounds, **masks)
        return mb.relu(x=mb.coreml_update_state(state=cache, value=updated))

    return Graph(body, [tensor(count, 32), tensor(1, dtype=types.int32), state(4, 32)])


def select_rows(zeros):
    def body(x, cache):
        old = mb.read_state(input=cache)
        value = mb.select(cond=mb.greater(x=x, y=half(0)), a=x, b=old)
        if zeros:
            value = mb.add(x=mb.fill_like(ref_tensor=old, value=half(0)), y=value)
        return mb.relu(x=mb.coreml_update_state(state=cache, value=value))

    return Graph(body, [tensor(4, 32), state(4, 32)])


ONE_ROW, TWO_ROWS = write_rows(1), write_rows(2, begin_mask=[False, True])
BLENDED = select_rows(zeros=True)
case("state-in-place-write", broken=[ONE_ROW, select_rows(zeros=False)], near=[BLENDED, stateful()])
case("state-slice-arguments", broken=ONE_ROW, near=TWO_ROWS)
case("state-block-write", broken=TWO_ROWS, near=[ONE_ROW, *CASES["ane-state-shift"][1]])
case("state-unread-write", broken=CASES["load-state-output"][0], near=CASES["load-state-output"][1])
CASES["state-count"] = CASES["ane-state-count"]

# Numbers


def attend(q, fused):
    if fused:
        return mb.scaled_dot_product_attention(query=q, key=q, value=q)
    return mb.matmul(x=mb.softmax(x=mb.matmul(x=q, y=q, transpose_y=True)), y=q)


def plus(*values):
    return Graph(lambda x: mb.add(x=x, y=np.array(values * 16, half)))


def mean_square(x):
    return mb.reduce_mean(x=mb.square(x=x), axes=[-1])


def shifted_log_sum_exp(x):
    z = mb.sub(x=x, y=mb.reduce_max(x=x, axes=[-1], keep_dims=True))
    return mb.reduce_log_sum_exp(x=z, axes=[-1])


def capped_softplus(cap):
    return Graph(lambda x: mb.softplus(x=mb.minimum(x=x, y=half(cap))))


def top(length):
    return Graph(lambda x: mb.topk(x=x, k=2), [tensor(1, length)])


case(
    "fp16-unscaled-norm",
    broken=[Graph(plain_norm), Graph(lambda x: plain_norm(mb.mul(x=x, y=half(39))))],
    near=[
        Graph(scaled_norm),
        Graph(lambda x: plain_norm(mb.mul(x=x, y=half(1 / 64)))),
        Graph(lambda x: mb.layer_norm(x=x, axes=[-1], epsilon=half(1e-5))),
        Graph(mean_square),
    ],
)
case(
    "fp16-log-softmax",
    broken=Graph(plain_log_softmax),
    near=[Graph(spelled_log_softmax), Graph(plain_log_softmax, [tensor(1, 8, dtype=types.fp32)])],
)
case(
    "fp16-zero-epsilon",
    broken=[
        Graph(lambda x: mb.rsqrt(x=mean_square(x), epsilon=half(1e-12))),
        Graph(lambda x: mb.log(x=mb.add(x=mb.abs(x=x), y=half(1e-9)))),
    ],
    near=[
        Graph(lambda x: mb.rsqrt(x=mean_square(x), epsilon=half(1e-6))),
        Graph(plain_norm),
        Graph(spelled_log_softmax),
    ],
)
case(
    "fp16-infinite-weight",
    broken=[plus(1, np.inf), plus(1, -np.inf), plus(0, np.nan)],
    near=[
        plus(65504, -65504),
        plus(0, -np.inf),
        Graph(lambda x: mb.clip(x=x, alpha=half(0), beta=half(np.inf))),
    ],
)
case("fp16-infinite-mask", broken=plus(0, -np.inf), near=plus(0, -1e4))
case(
    "fp16-fused-attention",
    broken=Graph(lambda q: attend(q, fused=True), [tensor(1, 4, 32)]),
    near=Graph(lambda q: attend(q, fused=False), [tensor(1, 4, 32)]),
)
case(
    "ane-log-sum-exp",
    broken=Graph(lambda x: mb.reduce_log_sum_exp(x=x, axes=[-1])),
    near=Graph(shifted_log_sum_exp),
)
case(
    "ane-softplus",
    broken=[Graph(lambda x: mb.softplus(x=x)), capped_softplus(20)],
    near=capped_softplus(10),
)
case("ane-topk-index", broken=top(65537), near=top(65536))


def norm_over_maximum(epsilon):
    def body(x):
        peak = mb.reduce_max(x=mb.abs(x=x), axes=[-1], keep_dims=True)
        mean = mb.reduce_mean(x=mb.square(x=mb.real_div(x=x, y=peak)), axes=[-1], keep_dims=True)
        root = mb.sqrt(x=mb.add(x=mean, y=epsilon(peak)))
        return mb.real_div(x=x, y=mb.mul(x=root, y=peak), name="y")

    return Graph(body)


def biased_attention(batch, bias=True):
    def body(q):
        scores = mb.mul(x=mb.matmul(x=q, y=q, transpose_y=True), y=half(0.5))
        scores = mb.add(x=scores, y=weights(2, 4, 4)) if bias else scores
        return mb.matmul(x=mb.softmax(x=scores), y=q)

    return Graph(body, [tensor(batch, 2, 4, 8)])


def whole_numbers(product):
    return Graph(lambda x: product(x, np.ones((6, 6), np.int32)), [tensor(3, 6, dtype=types.int32)])


case(
    "torch-norm-epsilon",
    broken=[norm_over_maximum(lambda _: half(1e-5)), Graph(scaled_norm)],
    near=[
        norm_over_maximum(lambda peak: mb.real_div(x=mb.real_div(x=half(1e-5), y=peak), y=peak)),
        Graph(plain_norm),
    ],
)
case(
    "gpu-attention-batch",
    broken=biased_attention(12),
    near=[biased_attention(9), biased_attention(12, bias=False)],
)
case(
    "load-int32-linear",
    broken=whole_numbers(lambda x, w: mb.linear(x=x, weight=w)),
    near=[whole_numbers(lambda x, w: mb.matmul(x=x, y=w)), Graph(lambda x: project(x))],
)
