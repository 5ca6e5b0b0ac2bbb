"""Ops against torch and closed forms, where Apple's own tests are few or loose."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as reference
from hypothesis import assume, given, strategies as st
from lint_graphs import Graph, types
from numpy.testing import assert_allclose, assert_array_equal
from tiny_programs import mb, noise, save, tensor

import mlprogram
from mlprogram.ops import activation, convolution, pooling, prediction, reduction, resizing
from mlprogram.ops.control_flow import list_gather, list_read, list_write, make_list

T = torch.from_numpy


def test_erf_is_exact_to_float32():
    x = np.concatenate([np.linspace(-8, 8, 20001), np.logspace(-30, 30, 200), [np.inf, -np.inf]])
    x = x.astype(np.float32)
    assert_allclose(activation.erf(x), [math.erf(value) for value in x], rtol=3e-7, atol=0)


@st.composite
def windows(draw):
    """Sizes, kernel, strides, dilations and padding, for one to three axes."""
    rank = draw(st.integers(1, 3))
    limits = [(9, 12), (1, 4), (1, 3), (1, 2), (0, 2)]
    return [draw(st.tuples(*[st.integers(*limit)] * rank)) for limit in limits]


def both_sides(padding):
    return tuple(np.repeat(padding, 2).tolist())


@given(windows(), st.sampled_from([1, 2, 4]), st.sampled_from([1, 500, 2**21]))
def test_conv_matches_torch_in_bands_of_any_size(geometry, groups, band):
    sizes, kernel, strides, dilations, padding = geometry
    x, weight, bias = noise(2, 4, *sizes), noise(8, 4 // groups, *kernel, seed=1), noise(8)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convolution, "_BAND_ELEMENTS", band)
        found = convolution.conv(
            x, weight, bias, strides, "custom", both_sides(padding), dilations, groups
        )
    conv = getattr(reference, f"conv{len(sizes)}d")
    expected = conv(T(x), T(weight), T(bias), strides, padding, dilations, groups)
    assert_allclose(found, expected, atol=1e-4)


@given(windows(), st.sampled_from([1, 2, 4]), st.booleans())
def test_conv_transpose_matches_torch_with_output_padding(geometry, groups, lengthen):
    sizes, kernel, strides, dilations, padding = geometry
    x, weight, bias = noise(2, 4, *sizes), noise(4, 3, *kernel, seed=1), noise(3 * groups)
    extra = [stride - 1 if lengthen else 0 for stride in strides]
    conv = getattr(reference, f"conv_transpose{len(sizes)}d")
    expected = conv(T(x), T(weight), T(bias), strides, padding, extra, groups, dilations)
    shape = tuple(expected.shape) if lengthen else None
    found = convolution.conv_transpose(
        x, weight, bias, both_sides(padding), shape, "custom", strides, dilations, groups
    )
    assert_allclose(found, expected, atol=1e-4)


@given(windows(), st.sampled_from(["same", "same_lower"]))
def test_conv_transpose_is_the_adjoint_of_conv_with_same_padding(geometry, pad_type):
    sizes, kernel, strides, dilations, _ = geometry
    options = {"pad_type": pad_type, "strides": strides, "dilations": dilations}
    x, weight = noise(1, 2, *sizes), noise(3, 2, *kernel, seed=1)
    y = convolution.conv(x, weight, **options)
    probe = noise(*y.shape, seed=2)
    back = convolution.conv_transpose(probe, weight, output_shape=x.shape, **options)
    assert np.vdot(x, back) == pytest.approx(np.vdot(y, probe), abs=1e-2)


@given(windows(), st.booleans(), st.booleans())
def test_pooling_matches_torch(geometry, ceil_mode, count_padding):
    sizes, kernel, strides, _, padding = geometry
    padding = [min(amount, size // 2) for amount, size in zip(padding, kernel, strict=True)]
    # Without padding, MIL's shape rule keeps a window that starts past the end, and torch drops it.
    assume(not ceil_mode or all(s <= k for s, k in zip(strides, kernel, strict=True)))
    x = noise(2, 3, *sizes)
    ours = (x, kernel, "custom", strides, both_sides(padding), ceil_mode)
    theirs = (T(x), kernel, strides, padding)
    greatest, mean = (getattr(reference, f"{kind}_pool{len(sizes)}d") for kind in ("max", "avg"))
    assert_array_equal(pooling.max_pool(*ours), greatest(*theirs, ceil_mode=ceil_mode))
    divisor = math.prod(kernel) if count_padding else None  # with an overhang too: see below
    if len(sizes) == 1:  # torch has no divisor_override there
        theirs, mean = (
            (T(x)[:, :, None], (1, *kernel), (1, *strides), (0, *padding)),
            reference.avg_pool2d,
        )
    expected = mean(*theirs, ceil_mode, count_padding, divisor)
    found = pooling.avg_pool(*ours, not count_padding)
    assert_allclose(found, expected.squeeze(2) if len(sizes) == 1 else expected, atol=1e-6)


def test_an_overhanging_average_is_core_mls_and_not_torchs():
    """The second result was recorded on a Mac: https://github.com/apple/coremltools/pull/2844"""
    x = np.arange(3, 22, 3, dtype=np.float32)[None, None]
    assert pooling.avg_pool(x, (3,), "valid", (3,), None, True).tolist() == [[[6, 15, 7]]]
    x = np.arange(49, dtype=np.float32).reshape(1, 1, 7, 7)
    recorded = [[4, 7, 4.75], [25, 28, 15.25], [21.25, 22.75, 12]]
    assert pooling.avg_pool(x, (2, 2), "valid", (3, 3), None, True).tolist() == [[recorded]]


def test_a_remainder_has_the_sign_of_the_dividend(tmp_path):
    """Recorded on a Mac: https://github.com/apple/coremltools/pull/2778"""
    graph = Graph(
        lambda x: mb.mod(x=x, y=[2, -2, -2, 2], name="y"), [mb.TensorSpec((4,), types.int32)]
    )
    model = mlprogram.load(graph.save(tmp_path / "m.mlpackage"), engine="numpy")
    assert model.predict({"x": np.array([-7, 7, -7, 7], np.int32)})["y"].tolist() == [-1, 1, -1, 1]


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("aligned", [False, True])
def test_resample_matches_grid_sample(mode, padding, aligned):
    x, grid = noise(2, 3, 5, 7), noise(2, 6, 4, 2, seed=1) * 1.001
    ours = "constant" if padding == "zeros" else padding
    found = resizing.resample(x, grid, mode, ours, 0.0, "normalized_minus_one_to_one", aligned)
    assert_allclose(found, reference.grid_sample(T(x), T(grid), mode, padding, aligned), atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.uint8])
def test_topk_takes_the_earlier_of_equal_values(dtype):
    values, indices = reduction.topk(np.array([0, 7, 3, 7], dtype), k=3)
    assert (values.tolist(), indices.tolist()) == ([7, 7, 3], [1, 3, 2])


def test_suppression_drops_overlapping_boxes_of_one_class_and_pads():
    boxes = np.array([[[0, 0, 2, 2], [0.2, 0, 2, 2], [9, 9, 1, 1], [0, 0.2, 2, 2]]], np.float32)
    scores = np.array([[[0.8, 0], [0.9, 0], [0.1, 0], [0, 0.7]]], np.float32)
    *_, indices, count = prediction.non_maximum_suppression(boxes, scores, 0.5, 3, 0.2)
    assert (indices.tolist(), count.tolist()) == ([[1, -1, -1]], [1])
    *_, indices, _ = prediction.non_maximum_suppression(boxes, scores, 0.5, 4, 0.0, True)
    assert indices.tolist() == [[1, 3, 2, -1]]


def test_a_list_grows_with_zeros_and_its_old_value_stands():
    empty = make_list((np.array("length"),))
    grown = list_write(empty, 2, np.ones(2))
    assert list_gather(grown, (2, 1, 0)).tolist() == [[1, 1], [0, 0], [0, 0]]
    with pytest.raises(IndexError, match="never written"):
        list_read(empty, 0)


def test_ceil_and_the_logical_ops_which_apples_tests_never_run(tmp_path):
    def build(x):
        a, b = mb.greater(x=x, y=0.0), mb.greater(x=mb.abs(x=x), y=1.0)
        flags = [gate(x=a, y=b) for gate in (mb.logical_and, mb.logical_or, mb.logical_xor)]
        flags.append(mb.logical_not(x=a))
        return mb.stack(values=[mb.ceil(x=x), *(mb.cast(x=f, dtype="fp32") for f in flags)], axis=0)

    model = mlprogram.load(save(tmp_path, build, tensor(4)), engine="numpy")
    (y,) = model.predict({"x": np.array([-1.5, -0.5, 0.5, 1.5])}).values()
    assert y.tolist() == [[-1, 0, 1, 2], [0, 0, 0, 1], [1, 0, 1, 1], [1, 0, 1, 0], [1, 1, 0, 0]]


DRAWS = 20_000


@pytest.fixture(scope="module")
def random_model(tmp_path_factory):
    def build(x):
        return (
            mb.random_uniform(shape=[DRAWS], low=-1.0, high=3.0, seed=1, name="uniform"),
            mb.random_normal(shape=[DRAWS], mean=2.0, stddev=3.0, seed=2, name="normal"),
            mb.random_bernoulli(shape=[DRAWS], prob=0.3, seed=3, name="bernoulli"),
            mb.random_categorical(x=x, mode="probs", size=DRAWS, seed=4, name="probs"),
            mb.random_categorical(x=mb.log(x=x), size=DRAWS, seed=5, name="logits"),
            mb.random_uniform(shape=[DRAWS], name="unseeded"),
        )

    model = mlprogram.load(
        save(tmp_path_factory.mktemp("random"), build, tensor(4)), engine="numpy"
    )
    return lambda: model.predict({"x": [0.1, 0.0, 0.6, 0.3]})


@pytest.mark.parametrize(
    ("name", "cdf"),
    [
        ("uniform", lambda v: (v + 1) / 4),
        ("normal", lambda v: (1 + math.erf((v - 2) / 3 / math.sqrt(2))) / 2),
        ("bernoulli", {0: 0.7, 1: 1}.get),
        ("probs", {0: 0.1, 2: 0.7, 3: 1}.get),
        ("logits", {0: 0.1, 2: 0.7, 3: 1}.get),
    ],
)
def test_random_ops_have_their_distributions(random_model, name, cdf):
    """Kolmogorov and Smirnov's test, at the 0.1% level."""
    values, counts = np.unique(random_model()[name], return_counts=True)
    distance = np.abs(counts.cumsum() / DRAWS - [cdf(value) for value in values.tolist()]).max()
    assert distance < 1.95 / math.sqrt(DRAWS)


def test_a_seed_repeats_and_no_seed_does_not(random_model):
    first, second = random_model(), random_model()
    assert_array_equal(first["normal"], second["normal"])
    assert not np.array_equal(first["unseeded"], second["unseeded"])
