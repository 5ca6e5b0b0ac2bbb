"""Each translation, held to `numpy`: at any shape, and on NaN and inf."""

import logging
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tiny_programs import ct, mb, noise, save, symbol, tensor

import mlprogram
from mlprogram.engines.native import kernels
from mlprogram.engines.native.tape import fallback
from mlprogram.engines.native.tape.instructions import Recording
from mlprogram.engines.native.tape.translations import TRANSLATIONS

pytestmark = pytest.mark.skipif(
    not kernels.instruction_sets(), reason="platform: needs x86-64 Linux, AVX2"
)

WIDTH = 24


def weights(*shape):
    return noise(*shape, seed=sum(shape))


def unary(name, **options):
    return lambda x, y: getattr(mb, name)(x=x, **options)


def positive(name, **options):
    return lambda x, y: getattr(mb, name)(x=mb.abs(x=x), **options)


def binary(name):
    return lambda x, y: getattr(mb, name)(x=x, y=y)


def comparison(name):
    def build(x, y):
        truth = getattr(mb, name)(x=mb.round(x=x), y=mb.round(x=y))
        return mb.cast(x=truth, dtype="fp32")

    return build


def computed(name, **options):
    """The op takes a value that is still to be computed, and not an input."""
    return lambda x, y: getattr(mb, name)(x=mb.add(x=x, y=y), **options)


def swapped(x):
    return mb.transpose(x=x, perm=[0, -1, 1])


def one_item(x, y):
    return mb.expand_dims(x=mb.sub(x=x, y=y), axes=[0])


def convolution(*kernel, items=2, **options):
    def build(x, y):
        x = swapped(x) if len(kernel) == 1 else mb.stack(values=[swapped(x), swapped(y)], axis=2)
        x = mb.slice_by_size(x=x, begin=[0] * x.rank, size=[items, *[-1] * (x.rank - 1)])
        weight = weights(6, WIDTH // options.get("groups", 1), *kernel).astype(np.float16)
        return mb.conv(x=x, weight=weight, bias=np.float16(weights(6)), **options)

    return build


def attention(mask):
    def build(x, y):
        scores = mb.matmul(x=x, y=x, transpose_y=True)
        return mb.scaled_dot_product_attention(query=x, key=y, value=y, attn_mask=mask(scores))

    return build


def masked_attention(x, y):
    """Heads folded into rows, and scores far below their row's greatest."""
    keys = weights(6, WIDTH)
    scores = mb.matmul(x=x, y=keys, transpose_y=True)
    hidden = mb.mul(x=mb.cast(x=mb.less(x=scores, y=0.0), dtype="fp32"), y=-1e4)
    shares = mb.softmax(x=mb.add(x=scores, y=hidden))
    return mb.matmul(x=mb.reshape(x=shares, shape=[-1, 6]), y=keys)


def channels_first_attention(x, y, items=2, swapped=swapped):
    keys, queries = swapped(x), mb.concat(values=[swapped(y), swapped(x)], axis=2)
    scores = mb.matmul(x=keys, y=queries, transpose_x=True)
    mask = mb.reduce_sum(x=y, axes=[2], keep_dims=True)
    mask = mb.slice_by_size(x=mask, begin=[0, 0, 0], size=[items, -1, -1])
    return mb.matmul(x=swapped(y), y=mb.softmax(x=mb.add(x=scores, y=mask), axis=1))


def spelled_out_attention(mask, heads=None):
    """Five queries and keys. With `heads`, that many share the keys, and the mask is for each."""

    def build(x, y):
        queries, keys, values = (
            mb.matmul(x=weights(2, rows, WIDTH) / 8, y=mb.matmul(x=a, y=b, transpose_x=True))
            for rows, a, b in (((heads or 1) * 5, x, y), (5, y, x), (5, x, x))
        )
        scores = mb.matmul(x=mb.mul(x=queries, y=0.01), y=keys, transpose_y=True)
        if heads:
            scores = mb.reshape(x=scores, shape=[2, heads, 5, 5])
        shares = mb.softmax(x=mb.add(x=scores, y=weights(*mask)))
        return mb.matmul(x=mb.reshape(x=shares, shape=[2, -1, 5]) if heads else shares, y=values)

    return build


def lookup(x, y):
    """Index arithmetic, ending in indices of both signs."""
    flags = mb.cast(x=mb.greater(x=x, y=y), dtype="int32")
    index = mb.sub(x=mb.mul(x=mb.add(x=flags, y=np.arange(WIDTH, dtype=np.int32)), y=2), y=30)
    index = mb.minimum(x=mb.maximum(x=index, y=-9), y=8)
    index = mb.select(cond=mb.not_equal(x=index, y=4), a=index, b=flags)
    return mb.gather(x=weights(3, 9), indices=mb.concat(values=[index, flags], axis=1), axis=1)


def logic(x, y):
    flags = mb.logical_or(x=mb.less(x=x, y=y), y=mb.greater(x=x, y=1.0))
    flags = mb.logical_and(x=flags, y=mb.logical_not(x=mb.less(x=y, y=-1.0)))
    truth = mb.cast(x=mb.less(x=x, y=y), dtype="int32")
    numbers = mb.select(cond=flags, a=mb.sub(x=truth, y=np.arange(-9, 15, dtype=np.int32)), b=7)
    return mb.add(x=mb.floor_div(x=numbers, y=np.int32([[[-4]], [[3]]])), y=1)


SIMPLE = "abs ceil cos erf exp floor relu round sigmoid sign silu sin square tanh".split()  # noqa: SIM905
COMPARISONS = ["equal", "greater", "greater_equal", "less", "less_equal", "not_equal"]
GELUS = ["EXACT", "TANH_APPROXIMATION", "SIGMOID_APPROXIMATION"]
REDUCTIONS = [name for name in TRANSLATIONS if name.startswith("reduce_")]
NORM = {"gamma": weights(WIDTH), "beta": weights(WIDTH) + 1, "epsilon": 0.1}

# x and y are [2, rows, WIDTH].
CASES = {
    **{name: unary(name) for name in SIMPLE},
    **{name: positive(name, epsilon=0.01) for name in ["inverse", "log", "rsqrt"]},
    **{name: binary(name) for name in ["add", "maximum", "minimum", "mul", "real_div", "sub"]},
    **{name: comparison(name) for name in COMPARISONS},
    **{f"gelu_{mode.lower()}": unary("gelu", mode=mode) for mode in GELUS},
    **{f"{name}_last": unary(name, axes=[-1], keep_dims=True) for name in REDUCTIONS},
    **{f"{name}_middle": unary(name, axes=[1]) for name in REDUCTIONS},
    **{f"{name}_all": unary(name) for name in REDUCTIONS},
    "max_of_one_item": lambda x, y: mb.reduce_max(x=one_item(x, y), axes=[1], keep_dims=True),
    "mean_of_one_item": lambda x, y: mb.reduce_mean(x=one_item(x, y), axes=[1]),
    "sqrt": positive("sqrt"),
    "pow": positive("pow", y=1.5),
    "clip": unary("clip", alpha=-0.5, beta=0.25),
    "threshold": unary("threshold", alpha=0.5),
    "leaky_relu": unary("leaky_relu", alpha=0.3),
    "softmax": unary("softmax"),
    "softmax_middle": unary("softmax", axis=1),
    "select": lambda x, y: mb.select(cond=mb.less(x=x, y=y), a=x, b=weights(WIDTH)),
    "casts": lambda x, y: mb.cast(x=mb.cast(x=mb.add(x=x, y=y), dtype="fp16"), dtype="fp32"),
    "layer_norm": unary("layer_norm", axes=[-1], **NORM),
    "layer_norm_bare": unary("layer_norm", axes=[2]),
    "layer_norm_middle": lambda x, y: mb.layer_norm(x=swapped(x), axes=[1], **NORM),
    "linear": unary("linear", weight=weights(7, WIDTH), bias=weights(7)),
    "linear_of_one_row": lambda x, y: mb.linear(
        x=mb.reduce_sum(x=x, axes=[0, 1]), weight=weights(7, WIDTH), bias=weights(7)
    ),
    "linear_of_many_rows": lambda x, y: mb.linear(
        x=mb.tile(x=x, reps=[70, 1, 1]), weight=weights(7, WIDTH), bias=weights(7)
    ),
    "linear_of_two_flexible_axes": lambda x, y: mb.linear(
        x=mb.add(x=mb.expand_dims(x=x, axes=[1]), y=mb.expand_dims(x=y, axes=[2])),
        weight=weights(7, WIDTH),
    ),
    "matmul": unary("matmul", y=weights(WIDTH, 7)),
    "matmul_by_rows": unary("matmul", y=weights(7, WIDTH), transpose_y=True),
    "matmul_transposing_x": lambda x, y: mb.matmul(x=x, y=y, transpose_x=True),
    "matmul_of_transposes": lambda x, y: mb.matmul(x=swapped(x), y=swapped(y), transpose_y=True),
    "attention": attention(lambda scores: None),
    "attention_with_scores": attention(lambda scores: scores),
    "attention_with_flags": attention(lambda scores: mb.greater(x=scores, y=0.0)),
    "masked_attention": masked_attention,
    "channels_first_attention": channels_first_attention,
    "attention_with_one_mask": spelled_out_attention((5, 5)),
    "attention_with_a_mask_for_each_item": spelled_out_attention((2, 5, 5)),
    "attention_with_a_mask_of_queries": spelled_out_attention((5, 1)),
    "folded_attention": spelled_out_attention((1, 1, 5, 5), heads=3),
    "folded_attention_with_a_mask_for_each_head": spelled_out_attention((3, 1, 5), heads=3),
    "channels_first_attention_with_one_mask": partial(
        channels_first_attention, items=1, swapped=lambda x: mb.mul(x=swapped(x), y=0.5)
    ),
    "lookup": lookup,
    "logic": logic,
    "slice_update": lambda x, y: mb.relu(
        x=mb.slice_update(
            x=x, update=weights(1, 2, 8), begin=[1, 0, 1], end=[2, 2, 24], stride=[1, 1, 3]
        )
    ),
    "conv_1x1": convolution(1, 1),
    "conv_same": convolution(4, pad_type="same_lower", dilations=[3]),
    "conv_of_one_item": convolution(1, 3, items=1, pad_type="custom", pad=[1, 0, 2, 3]),
    "conv_same_of_one_item": convolution(4, items=1, pad_type="same", dilations=[2]),
    "conv_custom": convolution(2, 3, pad_type="custom", pad=[0, 1, 2, 3], strides=[1, 2], groups=2),
    "concat": lambda x, y: mb.concat(values=[x, y, x], axis=-2),
    "interleave": lambda x, y: mb.concat(values=[x, y], axis=-2, interleave=True),
    "stack": lambda x, y: mb.stack(values=[x, y], axis=-1),
    "pad": unary("pad", pad=[1, 2, 3, 0], constant_val=0.5),
    "identity": computed("identity"),
    "reshape": computed("reshape", shape=[2, -1, 4]),
    "reshape_at_the_call": lambda x, y: mb.reshape(x=swapped(x), shape=mb.shape(x=y)),
    "split": lambda x, y: mb.sub(
        x=(parts := mb.split(x=mb.add(x=x, y=y), num_splits=3, axis=-1))[2], y=parts[0]
    ),
    "squeeze": lambda x, y: mb.squeeze(
        x=mb.expand_dims(x=mb.add(x=x, y=y), axes=[0, -1]), axes=[0, 1]
    ),
    "slice": computed(
        "slice_by_index",
        begin=[-1, 1, -20],
        end=[0, 0, 99],
        stride=[1, 1, 3],
        end_mask=[False, True, False],
        squeeze_mask=[True, False, False],
    ),
    "slice_by_size": computed("slice_by_size", begin=[1, 0, 5], size=[1, -1, 4]),
}


@pytest.fixture(scope="module", params=["fixed", "flexible"])
def package(request, tmp_path_factory):
    """It has an output for each case."""

    def build(x, y):
        return [mb.identity(x=case(x, y), name=f"{name}_y") for name, case in CASES.items()]

    rows, options = 5, {}
    if request.param == "flexible":
        rows, shape = symbol(), (2, ct.RangeDim(2, 9), WIDTH)
        options = {"inputs": [ct.TensorType(name, shape) for name in "xy"]}
    specs = [tensor(2, rows, WIDTH) for _ in "xy"]
    return save(tmp_path_factory.mktemp("cases"), build, *specs, **options)


@pytest.fixture(scope="module")
def engines(package):
    return [mlprogram.load(package, engine=engine) for engine in ("numpy", "native")]


@pytest.fixture(autouse=True)
def _nothing_falls_back(caplog):
    caplog.set_level(logging.DEBUG, "mlprogram")
    yield
    assert not [each for each in caplog.get_records("call") if each.name.startswith("mlprogram")]


def test_the_cases_cover_every_translation(engines):
    used = {step.op.type for step in engines[1]._plan.steps}
    assert used >= TRANSLATIONS.keys()


def test_a_tape_leaves_few_ops_to_numpy_and_fuses_attention_with_one_mask(package, monkeypatch):
    left, attended, emit = set(), [], Recording.emit
    leave = fallback.leave_to_numpy
    monkeypatch.setattr(fallback, "leave_to_numpy", lambda *a: left.add(a[1].op.type) or leave(*a))
    monkeypatch.setattr(Recording, "emit", lambda *a: attended.append(a[1] == "ATTEND") or emit(*a))
    model = mlprogram.load(package, engine="native")
    model.predict({"x": noise(2, 5, WIDTH), "y": noise(2, 5, WIDTH)})
    assert left == {"ceil", "sign"}
    with_one_mask = {name for name in CASES if name.endswith("with_one_mask")}
    assert sum(attended) == len({"attention", "folded_attention", *with_one_mask})


def test_results_match_numpy(engines):
    flexible = engines[0].signature.inputs["x"].ranges
    for rows in (2, 9, 5) if flexible else (5,):
        inputs = {"x": noise(2, rows, WIDTH, seed=1), "y": noise(2, rows, WIDTH, seed=2)}
        expected, found = (model.predict(inputs) for model in engines)
        for name in expected:
            assert_allclose(found[name], expected[name], 2e-5, 2e-5, err_msg=name, strict=True)


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("place", [(0, 0, 0), (1, 2, 11), (1, 4, WIDTH - 1)])
def test_a_value_that_is_not_finite_spreads_as_in_numpy(engines, special, place):
    inputs = {"x": noise(2, 5, WIDTH, seed=1), "y": noise(2, 5, WIDTH, seed=2)}
    inputs["x"][place] = special
    expected, found = (model.predict(inputs) for model in engines)
    differing = [n for n in expected if (np.isfinite(found[n]) != np.isfinite(expected[n])).any()]
    assert_array_equal(differing, [])
