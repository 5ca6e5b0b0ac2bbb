"""The `numpy-fp16` engine: its arithmetic, each fault with a near miss, and the trace."""

import shutil

import numpy as np
import pytest
from hypothesis import given, strategies as st
from lint_graphs import (
    Graph,
    accumulate,
    half,
    mb,
    plain_log_softmax,
    plain_norm,
    project,
    state,
    tensor,
    types,
    weights,
)

import mlprogram
from mlprogram.engines.numpy.rounding import round_with_peak
from mlprogram.faults import FAULTS
from mlprogram.reader.mlpackage.package import Package


def run(path, x, trace=None):
    model = mlprogram.load(path, engine="numpy-fp16", trace=trace)
    shape = model.signature.inputs["x"].shape
    return model.predict({"x": np.resize(np.array(x, np.float32), shape)})


def faults(path, x):
    trace = mlprogram.Trace()
    run(path, x, trace)
    return trace.faults


def assert_rounds_as_numpy(values):
    with np.errstate(all="ignore"):
        rounded, peak = round_with_peak(values)
        expected = values.astype(np.float16).astype(np.float32)
    np.testing.assert_array_equal(rounded, expected)
    np.testing.assert_array_equal(np.signbit(rounded), np.signbit(expected))
    np.testing.assert_equal(peak, np.abs(values).max(initial=0))


def test_rounding_is_numpys_at_every_half_every_tie_and_either_side_of_it():
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves + np.append(halves[1:], np.float32(65536))) / 2
    values = np.stack([halves, ties, np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf)])
    assert_rounds_as_numpy(np.stack([values, -values]).T)


@given(st.integers(0, 2**32), st.sampled_from([0, 1, 1023, 1024, 32769]))
def test_rounding_is_numpys_for_any_bits(seed, size):
    values = np.random.default_rng(seed).integers(2**32, size=size, dtype=np.uint32).view("f4")
    values[np.isnan(values)] = np.nan
    values[::97] = np.inf
    assert_rounds_as_numpy(values)


def test_each_op_rounds_once_and_a_sum_is_wide(tmp_path):
    def body(x):
        there_and_back = mb.sub(x=mb.add(x=x, y=half(2048)), y=half(2048), name="lost")
        return there_and_back, mb.linear(x=x, weight=np.ones((1, 4096), half), name="total")

    path = Graph(body, [tensor(1, 4096)]).save(tmp_path / "m.mlpackage")
    outputs = run(path, 1)
    assert (outputs["lost"] == 0).all()  # 2049 is a tie, and 2048 is even
    assert outputs["total"] == 4096  # an fp16 accumulator would stall at 2048
    reference = mlprogram.load(path, engine="numpy").predict({"x": np.ones((1, 4096))})
    assert (reference["lost"] == 1).all()


def test_subnormals_are_kept_and_fp32_ops_are_not_rounded(tmp_path):
    def body(x):
        small = mb.mul(x=x, y=half(2**-12), name="small")
        return small, mb.add(x=mb.cast(x=small, dtype="fp32"), y=np.float32(1e5), name="wide")

    outputs = run(Graph(body).save(tmp_path / "m.mlpackage"), 2**-12)
    assert (outputs["small"] == 2**-24).all()
    assert (outputs["wide"] == 1e5).all()


def total(x):
    return mb.linear(x=x, weight=np.ones((2, 32), half))


def convolve(taps, op=mb.conv):
    weight = np.ones((1, 1, 1, taps), half)
    return Graph(lambda x: op(x=x, weight=weight), [tensor(1, 1, 1, 4)])


def over_channels(shape, op=mb.conv, groups=1):
    weight = np.ones((*shape, 1, 1), half)
    return Graph(lambda x: op(x=x, weight=weight, groups=groups), [tensor(1, 64, 1, 1)])


def tone(steps):
    return Graph(lambda x: mb.sin(x=mb.cumsum(x=x, axis=1)), [tensor(1, steps)])


def through(*dtypes, then=lambda x: x):
    def body(x):
        for dtype in dtypes[1:]:
            x = mb.cast(x=x, dtype=dtype)
        return then(x)

    return Graph(body, [tensor(2, dtype=types.string_to_builtin(dtypes[0]))])


def tail(begin):
    return Graph(lambda x: mb.slice_by_index(x=x, begin=begin, end=[2, 32]), [tensor(2, 32)])


def mask_scores(x):
    return mb.softmax(x=mb.add(x=x, y=np.array([0, -65504] * 16, half)))


def dot(x):
    return mb.matmul(x=x, y=mb.sign(x=mb.abs(x=x)), transpose_y=True)


def channels_first_dot(x):
    return mb.einsum(values=(x, np.ones((1, 32, 1, 2), half)), equation="nchw,nwhu->nchu")


def positions_of(x):
    return mb.cast(x=mb.sub(x=mb.cumsum(x=x, axis=1), y=half(0)), dtype="int32")


SPIKE = [2e4, 2e4, -2e4, -2e4] + [0] * 60
LOG_SUM_EXP = Graph(lambda x: mb.reduce_log_sum_exp(x=x, axes=[-1]))
UP_AND_DOWN = [2100] * 16 + [-2100] * 16
SEESAW = [2100, -2100]

# The fault, a graph, an input that causes it, and one that only just does not.
SOFTMAX = Graph(lambda x: mb.softmax(x=x))
CASES = [
    ("fp16-overflow", Graph(lambda x: mb.square(x=x)), 256, 255.875),
    ("fp16-overflow", Graph(lambda x: mb.exp(x=x)), 11.1, 11.08),
    ("fp16-overflow", Graph(lambda x: mb.exp(x=x)), 100, -100),  # too large for fp32 as well
    ("fp16-overflow", Graph(lambda x: mb.relu(x=x)), 65520, 65519),  # in the input
    ("fp16-overflow", Graph(lambda x: mb.add(x=x, y=half(-65504))), -16, -15),
    ("fp16-overflow", Graph(lambda x: mb.add(x=x, y=x)), [-np.inf, 4e4], [-np.inf, 3e4]),
    (
        "fp16-overflow",
        Graph(lambda x: mb.cast(x=x, dtype="fp16"), [tensor(4, dtype=types.fp32)]),
        7e4,
        6e4,
    ),
    ("fp16-division-by-zero", Graph(lambda x: mb.rsqrt(x=mb.square(x=x))), 1e-4, 1e-3),
    ("fp16-division-by-zero", Graph(lambda x: mb.real_div(x=half(1), y=x)), 0, 1e-4),
    ("fp16-log-of-zero", Graph(plain_log_softmax), [18] + [0] * 31, [17] + [0] * 31),
    ("fp16-log-of-zero", Graph(lambda x: mb.reduce_log_sum(x=x, axes=[-1])), 0, [0, 1e-7]),
    ("ane-product-overflow", Graph(total), 1024, 1023),
    ("ane-product-overflow", Graph(total), UP_AND_DOWN, SEESAW),
    ("ane-product-overflow", Graph(dot), UP_AND_DOWN, SEESAW),
    ("ane-product-overflow", Graph(channels_first_dot, [tensor(1, 1, 1, 32)]), UP_AND_DOWN, SEESAW),
    ("ane-product-overflow", convolve(2), 16384, 16376),
    ("ane-product-overflow", convolve(4), [2e4, 2e4, -2e4, -2e4], [2e4, -2e4]),
    ("ane-product-overflow", convolve(3, mb.conv_transpose), 11000, 10000),
    ("ane-product-overflow", over_channels((1, 64)), 512, 511),
    ("ane-product-overflow", over_channels((1, 64)), SPIKE, [2e4, -2e4]),
    ("ane-product-overflow", over_channels((2, 32), groups=2), SPIKE, [2e4, -2e4]),
    ("ane-product-overflow", over_channels((64, 1), mb.conv_transpose), SPIKE, [2e4, -2e4]),
    ("ane-product-overflow", Graph(total, [tensor(1, 32)]), [0, *SPIKE[:31]], [2e4, -2e4]),
    ("fp16-coarse-angle", tone(16000), 0.65, 0.03),
    ("fp16-coarse-angle", through("fp16", "fp32", then=lambda x: mb.cos(x=x)), 512, 511),
    ("fp16-lost-integer", through("int32", "fp16", "int32"), 2049, [2048, 2050]),
    ("fp16-lost-integer", through("fp16", "int32"), 50257, 2047),  # ids in an fp16 input
    ("fp16-lost-integer", Graph(positions_of, [tensor(1, 4096)]), 1, [1, 0]),
    (
        "fp16-underflow",
        through("fp32", "fp16", then=lambda x: mb.mul(x=x, y=half(6e4))),
        2e-8,
        2e-6,
    ),
    ("cast-overflow", through("int32", "int16", "int32"), 32768, [32767, -32768]),
    ("cast-overflow", through("fp32", "uint16", "int32"), -1, [65535.5, -0.5]),
    ("ane-log-sum-exp-range", LOG_SUM_EXP, 7.64, 7.62),
    ("ane-log-sum-exp-range", LOG_SUM_EXP, -30, -10),
    ("ane-softplus-range", Graph(lambda x: mb.softplus(x=x)), 10.41, 10.39),
    ("ane-slice-overflow", tail([0, 1]), 4096, 4094),
    ("ane-slice-overflow", tail([0, -4]), -4096, [5000] * 28 + [1] * 4),
    (
        "ane-slice-overflow",
        Graph(lambda x: mb.split(x=x, num_splits=2, axis=-1)),
        [1] * 16 + [5000] * 16,
        [5000] * 16 + [1] * 16,
    ),
    (
        "ane-slice-overflow",
        Graph(lambda x: mb.slice_by_size(x=x, begin=[0, 8], size=[-1, 8])),
        4096,
        4094,
    ),
    ("ane-hidden-nan", Graph(lambda x: mb.relu(x=mb.sqrt(x=x))), -1, 0),
    ("ane-hidden-nan", Graph(lambda x: mb.softmax(x=x)), -np.inf, [-np.inf, 0]),
    ("ane-hidden-nan", Graph(lambda x: mb.mul(x=x, y=half(0))), -np.inf, -1e4),
    ("ane-hidden-nan", Graph(lambda x: mb.tanh(x=x)), [np.nan, 0], [np.inf, 0]),
    ("fp16-coarse-scores", SOFTMAX, np.arange(8) + 17008, np.arange(8) + 1000),
    ("fp16-coarse-scores", SOFTMAX, np.arange(8) - 2000, np.arange(8) - 1e4),  # a masked row
    ("fp16-coarse-scores", SOFTMAX, [2000, 1999] + [0] * 30, [2000, 1900] + [0] * 30),
]


def test_every_fault_has_a_case():
    assert {rule for rule, *_ in CASES} == set(FAULTS) - {"fp16-thin-headroom"}


def test_thin_headroom_is_a_warning_and_no_fault(tmp_path):
    path = Graph(lambda x: mb.mul(x=x, y=half(8), name="y")).save(tmp_path / "m.mlpackage")
    for x, expected in ((2047, []), (4376, ["35008 (mul)"]), (9000, [])):
        run(path, x, trace := mlprogram.Trace())
        assert [each.found for each in trace.warnings] == expected
        assert bool(trace.faults) == (x == 9000)


@pytest.mark.parametrize(("rule", "graph", "bad", "near"), CASES)
def test_a_fault_is_reported_once_and_its_near_miss_is_not(tmp_path, rule, graph, bad, near):
    path = graph.save(tmp_path / "m.mlpackage")
    assert [fault.rule for fault in faults(path, bad)] == [rule]
    assert faults(path, near) == []
    np.testing.assert_equal(run(path, bad, mlprogram.Trace()), run(path, bad))


@pytest.mark.parametrize(
    ("graph", "x"),
    [
        (convolve(1), 60000),  # one tap on one channel has all of fp16's range
        (over_channels((64, 1), groups=64), 60000),
        (over_channels((64, 1), mb.conv_transpose, groups=64), 60000),
        (tone(64), 0.65),
        (Graph(lambda x: mb.sin(x=x), [tensor(1, 200)]), [5000] + [1] * 199),  # one outlier
        (through("int32", "fp16", then=lambda x: mb.tanh(x=x)), 30001),  # a sample of audio
        (through("fp32", "fp16", then=lambda x: mb.add(x=x, y=half(1))), 2e-8),
        (tail([1, 0]), 60000),  # not the last axis
        (Graph(mask_scores), -100),  # a mask may overflow downwards
        (Graph(lambda x: mb.softmax(x=x)), [np.finfo(np.float32).min] * 31 + [60000]),
        (Graph(lambda x: mb.exp(x=x), [tensor(4, dtype=types.fp32)]), 100),
        (Graph(lambda x: mb.log(x=x, epsilon=half(1e-6))), 0),
    ],
)
def test_what_does_no_harm_is_no_fault(tmp_path, graph, x):
    assert faults(graph.save(tmp_path / "m.mlpackage"), x) == []


@pytest.fixture(scope="module")
def norm(tmp_path_factory):
    graph = Graph(plain_norm, functions=([tensor(2, 32)],))
    return graph.save(tmp_path_factory.mktemp("norm") / "decode" / "model.mlpackage")


def test_a_fault_names_its_op_its_layer_its_worst_value_and_the_cure(norm):
    trace = mlprogram.Trace()
    for value in (300, 400, 1, 350):
        outputs = run(norm, [value] + [1] * 31, trace)
    assert (outputs["y"] == 0).all()  # the output looks finite
    (fault,) = trace.faults
    assert fault.where == "model.mlpackage:main:block_0_norm_mul"
    assert (fault.layer, fault.found, fault.count) == ("block_0_norm", "160000 (mul)", 3)
    assert "epsilon by s twice" in fault.cure


def test_the_lint_and_the_trace_give_an_op_the_same_name(tmp_path):
    def body(x):  # torch's ops are numbered, and the converter mends their names in two ways
        squares = mb.square(x=x, name="552")
        return mb.rsqrt(x=mb.add(x=mb.reduce_mean(x=squares, axes=[-1]), y=half(1)), name="y")

    path = Graph(body).save(tmp_path / "m.mlpackage")
    assert [op.name for op in Package(path).function("main").body.ops if op.type == "square"] == [
        "op_552"
    ]
    (finding,), (fault,) = mlprogram.lint(path), faults(path, 300)
    assert finding.where == fault.where == "m.mlpackage:main:var_552"


def test_peaks_follow_the_program_and_give_headroom_to_each_ops_own_limit(tmp_path):
    def body(x):
        doubled = mb.add(x=mb.reshape(x=x, shape=[1, 32]), y=x, name="doubled")
        return mb.linear(x=doubled, weight=np.ones((1, 32), half), name="head_linear_0")

    trace = mlprogram.Trace()
    path = Graph(body).save(tmp_path / "m.mlpackage")
    run(path, -8, trace)
    run(path, 2, trace)
    assert [(peak.op, peak.value, peak.limit, peak.layer) for peak in trace.peaks] == [
        ("x", 8, 65504, None),
        ("doubled", 16, 65504, "before head"),
        ("head_linear_0", 512, 32768, "head"),
    ]
    assert trace.peaks[-1].headroom == 6


def test_a_mask_does_not_count_against_headroom(tmp_path):
    def body(x):
        return mb.softmax(x=mb.add(x=x, y=np.array([0, -1e4] * 16, half), name="masked"))

    trace = mlprogram.Trace()
    run(Graph(body).save(tmp_path / "m.mlpackage"), 3, trace)
    assert [peak.value for peak in trace.peaks if peak.op == "masked"] == [3]


def test_a_nan_that_passes_through_fp32_is_reported_where_it_is_first_seen(tmp_path):
    def body(x):
        wide = mb.sqrt(x=mb.cast(x=mb.sqrt(x=mb.add(x=x, y=half(1)), name="root"), dtype="fp32"))
        return mb.cast(x=mb.sqrt(x=mb.sub(x=wide, y=1.0)), dtype="fp16", name="entry")

    path = Graph(body).save(tmp_path / "m.mlpackage")
    assert [fault.where for fault in faults(path, -2)] == ["m.mlpackage:main:root"]
    assert [fault.where for fault in faults(path, -0.5)] == ["m.mlpackage:main:entry"]


def test_a_real_model_has_no_fault_until_its_audio_is_not_scaled_to_one(external_data):
    (path,) = external_data("packages/silero-vad-fp16").glob("*.mlpackage")
    trace = mlprogram.Trace()
    model = mlprogram.load(path, trace=trace)
    inputs = {name: np.zeros(feature.shape) for name, feature in model.signature.inputs.items()}
    # A Mac gave 0.0419 on silence. With subnormals flushed, the answer would be 0.0237.
    assert model.predict(inputs)["vad_output"].item() == pytest.approx(0.0419, abs=0.001)
    audio = np.random.default_rng(0).uniform(-0.5, 0.5, inputs["audio_input"].shape)
    model.predict(inputs | {"audio_input": audio})
    assert trace.faults == []
    model.predict(inputs | {"audio_input": audio * 1000})
    assert (trace.faults[0].rule, trace.faults[0].layer) == (
        "fp16-overflow",
        "before encoder_layers_0",
    )


def test_one_trace_keeps_packages_and_functions_apart(norm):
    twin = shutil.copytree(norm, norm.parent.with_name("prefill") / norm.name)
    trace = mlprogram.Trace()
    run(norm, 2, trace)
    run(twin, 3, trace)
    mlprogram.load(twin, "other0", trace=trace).predict({"x": np.full((2, 32), 300.0)})
    assert [
        (p.package, p.function, p.value) for p in trace.peaks if p.op == "block_0_norm_mul"
    ] == [
        ("decode/model.mlpackage", "main", 4),
        ("prefill/model.mlpackage", "main", 9),
        ("prefill/model.mlpackage", "other0", 90000),
    ]
    assert [f.where for f in trace.faults] == ["prefill/model.mlpackage:other0:block_0_norm_mul"]


def test_a_state_that_grows_over_calls_is_caught_when_it_overflows(tmp_path):
    path = Graph(accumulate, [tensor(1, 32), state(1, 32)]).save(tmp_path / "m.mlpackage")
    trace = mlprogram.Trace()
    model = mlprogram.load(path, trace=trace)
    memory, counts = model.make_state(), []
    for _ in range(3):
        model.predict({"x": np.full((1, 32), 16000.0)}, state=memory)
        counts.append(len(trace.faults))
    assert counts == [0, 0, 1]


def test_results_are_those_of_torch_in_half_precision(tmp_path):
    torch = pytest.importorskip("torch")

    def body(x):
        hidden = mb.tanh(x=mb.mul(x=project(x, 64), y=half(0.37)))
        return mb.add(x=mb.mul(x=hidden, y=hidden), y=hidden, name="y")

    x = weights(64, 32, scale=3)
    found = run(Graph(body, [tensor(64, 32)]).save(tmp_path / "m.mlpackage"), x)["y"]
    product = torch.from_numpy(x).double() @ torch.from_numpy(weights(64, 32, scale=0.1)).double().T
    hidden = torch.tanh(product.half() * torch.tensor(0.37).half())
    expected = (hidden * hidden + hidden).numpy()
    assert np.mean(found == expected) > 0.99  # the rest are near ties in the product
    np.testing.assert_allclose(found, expected, atol=2e-3)


def test_the_write_to_a_state_is_not_taken_for_a_layer(tmp_path):
    path = Graph(accumulate, [tensor(1, 32), state(1, 32)]).save(tmp_path / "sum.mlpackage")
    model = mlprogram.load(path, trace=(trace := mlprogram.Trace()))
    model.predict({"x": np.ones((1, 32))}, model.make_state())
    assert {peak.layer for peak in trace.peaks} == {None}
