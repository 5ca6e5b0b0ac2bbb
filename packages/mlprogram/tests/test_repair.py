"""`fix`: each rewrite mends its fault and keeps the meaning, and all else survives.

Expected values are NumPy's, in float64, on inputs that `fix` did not see.
"""

import numpy as np
import pytest
from lint_graphs import Graph, ct, half, mb, plain_log_softmax, ranged, state, tensor, types

import mlprogram
from mlprogram.reader.mlpackage.package import Package

WIDTH = 64


def noise(*shape, seed=0, scale=1.0):
    return (np.random.default_rng([seed, *shape]).normal(size=shape) * scale).astype(half)


def wide(array):
    return np.asarray(array, np.float64)


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def rms_norm(x, epsilon):
    return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + epsilon)


def in_fp16(path, inputs, function=None):
    trace = mlprogram.Trace()
    return mlprogram.load(path, function, trace=trace).predict(inputs), trace


def files(folder):
    return {
        each.relative_to(folder): each.read_bytes() for each in folder.rglob("*") if each.is_file()
    }


def size(folder):
    return sum(map(len, files(folder).values()))


def op_types(path, function="main"):
    return [op.type for op in Package(path).function(function).body.ops if op.type != "const"]


def assert_close(found, expected, share=0.01):
    assert np.linalg.norm(found - expected) <= share * np.linalg.norm(expected)


@pytest.fixture
def mend(tmp_path):
    """Holds that a graph is faulty, and that it is not once these rewrites have been made."""

    def mend(graph, make_inputs, rewrites, expected, share=0.01, **options):
        old = graph if not isinstance(graph, Graph) else graph.save(tmp_path / "old.mlpackage")
        new, before, unseen = tmp_path / "new.mlpackage", files(old), make_inputs(2)
        assert in_fp16(old, unseen)[1].faults
        repair = mlprogram.fix(old, [make_inputs(0), make_inputs(1)], out=new, **options)
        assert (repair.passed, repair.findings) == (True, ())
        assert {change.rewrite for change in repair.changes} == set(rewrites)
        outputs, trace = in_fp16(new, unseen)
        assert trace.faults == []
        assert_close(outputs["y"], expected(**{k: wide(v) for k, v in unseen.items()}), share)
        assert files(old) == before
        assert mlprogram.describe(new) == mlprogram.describe(old)
        if not options:
            assert all(old <= new for old, new in repair.neural_engine_shares.values())
            assert [each for each in mlprogram.lint(new) if each.rule.startswith("fp16")] == []
            assert loads_in_coremltools(new)
        return new

    return mend


def loads_in_coremltools(path):
    """Apple's own loader checks each op's operands, and reads the weights with its own code."""
    from coremltools.converters.mil.frontend.milproto.load import load

    model = ct.models.MLModel(str(path), skip_model_load=True)
    spec = model.get_spec()
    return load(spec, spec.specificationVersion, model.weights_dir or "")


def rows(scale):
    return lambda seed: {"x": noise(4, WIDTH, seed=seed, scale=scale)}


# Norms

EPSILON, GAIN = half(1e-3), noise(WIDTH, seed=5)


def mean(x):
    return mb.reduce_mean(x=x, axes=[-1], keep_dims=True)


def named_norm(x, name):
    root = mb.rsqrt(x=mb.add(x=mean(mb.pow(x=x, y=half(2))), y=EPSILON))
    return mb.mul(x=x, y=root, name=name)


def by_rsqrt(x):
    return named_norm(x, "y")


def by_sum(x):
    total = mb.reduce_sum(x=mb.square(x=x), axes=[1], keep_dims=False)
    total = mb.expand_dims(x=mb.real_div(x=total, y=half(WIDTH)), axes=[1])
    return mb.real_div(x=x, y=mb.sqrt(x=mb.add(x=EPSILON, y=total)), name="y")


def with_gain_first(x):
    total = mb.mul(x=mb.reduce_sum_square(x=x, axes=[-1], keep_dims=True), y=half(1 / WIDTH))
    root = mb.pow(x=mb.add(x=total, y=EPSILON), y=half(-0.5))
    return mb.mul(x=mb.mul(x=root, y=GAIN), y=x, name="y")


def by_moments(x):
    centre = mean(x)
    variance = mb.sub(x=mean(mb.mul(x=x, y=x)), y=mb.mul(x=centre, y=centre))
    return mb.mul(x=mb.sub(x=x, y=centre), y=mb.rsqrt(x=mb.add(x=variance, y=EPSILON)), name="y")


NORMS = {
    by_rsqrt: lambda x: rms_norm(x, wide(EPSILON)),
    by_sum: lambda x: rms_norm(x, wide(EPSILON)),
    with_gain_first: lambda x: rms_norm(x, wide(EPSILON)) * GAIN,
    by_moments: lambda x: rms_norm(x - x.mean(-1, keepdims=True), wide(EPSILON)),
}


@pytest.mark.parametrize("spelling", NORMS)
def test_a_norm_is_mended_however_it_is_spelled_and_keeps_its_epsilon(mend, spelling):
    new = mend(Graph(spelling, [tensor(4, WIDTH)]), rows(900), ["norm"], NORMS[spelling])
    x = noise(4, WIDTH).astype(np.float32) * np.float32([[0], [1e-3], [0.03], [1]])
    x[3, 7] = 30000
    found, expected = in_fp16(new, {"x": x})[0]["y"], NORMS[spelling](wide(x.astype(half)))
    for row in range(4):
        assert_close(found[row], expected[row], 0.002)


def test_a_flexible_axis_stays_flexible(mend):
    graph = Graph(by_rsqrt, [ranged(1, 9, WIDTH)])
    mend(graph, lambda n: {"x": noise(2 + n, WIDTH, scale=900)}, ["norm"], NORMS[by_rsqrt])


def almost_a_norm(x):
    total = mb.add(x=mean(mb.mul(x=x, y=x, name="squares")), y=EPSILON)
    return mb.mul(x=x, y=mb.pow(x=total, y=half(-0.45)), name="y")


def test_what_no_rewrite_mends_is_named_and_nothing_is_written(tmp_path):
    old = Graph(almost_a_norm, [tensor(4, WIDTH)]).save(tmp_path / "old.mlpackage")
    repair = mlprogram.fix(old, rows(900)(0), out=tmp_path / "new.mlpackage")
    assert not repair.passed
    assert repair.findings[0].rule == "fp16-overflow"
    assert repair.findings[0].where.startswith("old.mlpackage:main:")
    assert list(tmp_path.iterdir()) == [old]


def test_fp32_mends_it_when_that_is_asked_for(mend):
    def expected(x):
        return x * (np.square(x).mean(-1, keepdims=True) + 1e-3) ** wide(half(-0.45))

    new = mend(
        Graph(almost_a_norm, [tensor(4, WIDTH)]),
        rows(900),
        ["product", "fp32"],
        expected,
        fp32=True,
    )
    assert loads_in_coremltools(new)


def test_a_sound_model_is_copied_byte_for_byte(tmp_path):
    old = Graph(lambda x: by_rsqrt(mb.linear(x=x, weight=noise(WIDTH, WIDTH))), [tensor(4, WIDTH)])
    old = old.save(tmp_path / "old.mlpackage")
    repair = mlprogram.fix(old, rows(1)(0), out=tmp_path / "new.mlpackage")
    assert (repair.passed, repair.changes, repair.findings) == (True, (), ())
    assert files(tmp_path / "new.mlpackage") == files(old)


# Masks and scores


def masked(keep):
    return lambda seed: rows(3)(seed) | {"keep": np.array(keep, half)}


def times_infinity(x, keep):
    mask = mb.mul(x=mb.sub(x=half(1), y=keep), y=half(-np.inf))
    return mb.softmax(x=mb.add(x=x, y=mask), name="y")


def selected(x, keep):
    is_kept = mb.greater(x=keep, y=half(0))
    mask = mb.select(cond=is_kept, a=np.float32(0), b=np.float32(-1e9))
    return mb.softmax(x=mb.add(x=x, y=mb.cast(x=mask, dtype="fp16")), name="y")


def as_torch_masks(x, keep):
    return softmax(np.float32(x) + np.float32(1 - keep) * np.finfo(np.float32).min)


TWO = [tensor(4, WIDTH), tensor(4, WIDTH)]
SOME_KEPT = np.arange(WIDTH) < np.array([[1], [9], [40], [64]])


def test_a_mask_of_infinity_becomes_finite(mend):
    mend(Graph(times_infinity, TWO), masked(SOME_KEPT), ["mask"], as_torch_masks)


@pytest.mark.parametrize("body", [times_infinity, selected])
def test_a_row_that_is_all_masked_weighs_evenly_as_in_torch(mend, body):
    keep = SOME_KEPT * np.array([[1], [0], [1], [1]])
    mend(Graph(body, TWO), masked(keep), ["mask", "masked-row"], as_torch_masks)


def test_an_infinity_that_reaches_an_output_is_no_mask(tmp_path):
    def body(x):
        logits = mb.select(cond=mb.greater(x=x, y=half(0)), a=x, b=half(-np.inf), name="logits")
        return logits, mb.softmax(x=logits, name="y")

    old = Graph(body, [tensor(4, WIDTH)]).save(tmp_path / "old.mlpackage")
    repair = mlprogram.fix(old, rows(1)(0), out=tmp_path / "new.mlpackage")
    assert (repair.passed, repair.changes) == (True, ())


def attention(q, k):
    scores = mb.mul(x=mb.matmul(x=q, y=k, transpose_y=True), y=half(1 / 64))
    return mb.softmax(x=scores, name="y")


def test_a_product_is_scaled_before_it_is_formed(mend):
    def body(q, k):
        return mb.mul(x=mb.matmul(x=q, y=k, transpose_y=True), y=half(1 / 64), name="y")

    def inputs(seed):
        return {"q": noise(4, WIDTH, seed=seed, scale=90), "k": noise(4, WIDTH, seed=9, scale=90)}

    mend(Graph(body, TWO), inputs, ["product"], lambda q, k: q @ k.T / 64)


def test_a_partial_sum_counts_though_the_result_is_small(mend):
    weight = np.repeat(half([[40, -40]]), WIDTH // 2, axis=1) + noise(8, WIDTH)
    graph = Graph(lambda x: mb.linear(x=x, weight=weight, name="y"), [tensor(4, WIDTH)])
    new = mend(graph, lambda n: {"x": 50 + rows(1)(n)["x"]}, ["product"], lambda x: x @ weight.T)
    assert op_types(new) == ["linear", "mul"]


def test_what_all_keys_have_in_common_is_taken_from_them(mend):
    def inputs(seed):
        common = np.sign(noise(1, WIDTH))
        keys = noise(4, WIDTH, seed=seed + 5, scale=0.2) + 200 * common
        return {"q": noise(4, WIDTH, seed=seed, scale=4) + 20 * common, "k": keys}

    mend(Graph(attention, TWO), inputs, ["scores"], lambda q, k: softmax(q @ k.T / 64), 0.03)


def test_so_is_a_large_constant(mend):
    graph = Graph(lambda x: mb.softmax(x=mb.add(x=x, y=half(17008)), name="y"), [tensor(4, WIDTH)])
    mend(graph, rows(2), ["scores"], softmax)


def test_a_log_softmax_keeps_its_unlikely_tokens(mend):
    graph = Graph(plain_log_softmax, [tensor(4, WIDTH)])
    mend(graph, rows(9), ["log-softmax"], lambda x: np.log(softmax(x)), 0.002)


@pytest.mark.parametrize("keep", [False, True])
def test_a_log_sum_exp_subtracts_its_maximum(mend, keep):
    def body(x):
        return mb.reduce_log_sum_exp(x=x, axes=[-1], keep_dims=keep, name="y")

    def expected(x):
        return np.log(np.exp(x).sum(-1, keepdims=keep))

    mend(Graph(body, [tensor(4, WIDTH)]), rows(9), ["log-sum-exp"], expected, 0.002)


def test_a_softplus_is_taken_of_negative_values_alone(mend):
    graph = Graph(lambda x: mb.softplus(x=x, name="y"), [tensor(4, WIDTH)])
    mend(graph, rows(9), ["softplus"], lambda x: np.logaddexp(0, x), 0.002)


# A stream

WIDE = 128
MATRICES = [noise(WIDE, WIDE, seed=layer, scale=2500) for layer in range(3)]
BIAS = noise(WIDE, scale=900)


def stream(x, norm=named_norm, store=lambda matrix: matrix):
    for layer, matrix in enumerate(MATRICES):
        x = mb.add(x=x, y=mb.linear(x=norm(x, f"norm{layer}"), weight=store(matrix), bias=BIAS))
    return norm(x, "y")


def stream_in_numpy(x, norm=NORMS[by_rsqrt], read=wide):
    for matrix in MATRICES:
        x = x + norm(x) @ read(matrix).T + BIAS
    return norm(x)


def embeddings(seed):
    """Small enough for epsilon to matter in the first norm."""
    return {"x": noise(4, WIDE, seed=seed, scale=0.03)}


def test_a_stream_is_held_smaller_in_its_weights_with_room_to_spare(mend, tmp_path):
    new = mend(
        Graph(lambda x: stream(x), [tensor(4, WIDE)]), embeddings, ["stream"], stream_in_numpy
    )
    assert min(peak.headroom for peak in in_fp16(new, embeddings(3))[1].peaks) >= 2
    old = tmp_path / "old.mlpackage"
    assert size(new) < size(old) + MATRICES[0].nbytes
    scaled = {
        op.inputs["x"][0] for op in Package(new).function("main").body.ops if op.type == "linear"
    }
    assert scaled == {"norm0", "norm1", "norm2"}  # so no op was added before a product


def test_a_stream_that_layer_norm_reads_keeps_its_epsilon(mend):
    gamma, beta = noise(WIDE, seed=1), noise(WIDE, seed=2)

    def norm(x, name):
        return mb.layer_norm(x=x, axes=[-1], gamma=gamma, beta=beta, epsilon=EPSILON, name=name)

    def expected(x):
        return stream_in_numpy(x, lambda x: NORMS[by_moments](x) * gamma + beta)

    mend(Graph(lambda x: stream(x, norm), [tensor(4, WIDE)]), embeddings, ["stream"], expected)


STEP = 1024


def codes(matrix):
    return np.clip(np.rint(wide(matrix) / STEP), -8, 7).astype(np.int8)


def as_palette(matrix):
    lut = (np.arange(-8, 8) * STEP).astype(half).reshape(1, 1, 16, 1)
    indices = (codes(matrix) + 8).astype(np.uint8).view(types.np_uint4_dtype)
    return mb.constexpr_lut_to_dense(indices=indices, lut=lut)


def as_blocks(matrix):
    return mb.constexpr_blockwise_shift_scale(
        data=codes(matrix), scale=np.full((WIDE, 1), half(STEP))
    )


def as_affine(matrix):
    return mb.constexpr_affine_dequantize(
        quantized_data=codes(matrix), scale=np.full(WIDE, half(STEP)), zero_point=np.int8(0), axis=0
    )


def as_sparse(matrix):
    values = codes(matrix).astype(half) * STEP
    mask = (values != 0).astype(np.uint8).view(types.np_uint1_dtype)
    return mb.constexpr_sparse_to_dense(nonzero_data=values[values != 0], mask=mask)


@pytest.mark.parametrize("store", [as_palette, as_blocks, as_affine, as_sparse])
def test_compressed_weights_stay_compressed(mend, tmp_path, store):
    def expected(x):
        return stream_in_numpy(x, read=lambda matrix: wide(codes(matrix)) * STEP)

    new = mend(
        Graph(lambda x: stream(x, store=store), [tensor(4, WIDE)]), embeddings, ["stream"], expected
    )
    old = tmp_path / "old.mlpackage"
    constants = [[each for each in op_types(path) if "constexpr" in each] for path in (old, new)]
    assert len(constants[0]) == 3
    assert constants[0] == constants[1]
    weights = [mlprogram.count_cost(path)["main"].weight_bytes for path in (old, new)]
    assert weights[1] <= weights[0] + 2000


def test_functions_states_and_metadata_survive_and_no_weight_is_stored_twice(tmp_path):
    def body(x, total):
        latest = mb.reduce_mean(x=stream(x), axes=[0], keep_dims=True)
        value = mb.add(x=mb.read_state(input=total), y=latest)
        return mb.mul(x=mb.coreml_update_state(state=total, value=value), y=half(2), name="sum")

    def describe(spec):
        spec.description.metadata.userDefined["ключ"] = "значение"

    shapes = [[tensor(count, WIDE), state(1, WIDE)] for count in (4, 1, 2)]
    old = Graph(body, shapes[0], describe, shapes[1:]).save(tmp_path / "old.mlpackage")
    calls = [embeddings(0), {"x": embeddings(1)["x"][:1]}]
    repair = mlprogram.fix(old, calls, out=(new := tmp_path / "new.mlpackage"))
    assert repair.passed
    assert [(each.rule, each.severity) for each in repair.findings] == [("fix-untried", "warning")]
    assert Package(new).spec.description == Package(old).spec.description
    assert Package(new).spec.mlProgram.attributes == Package(old).spec.mlProgram.attributes
    assert op_types(new, "other1") == op_types(old, "other1")
    assert size(new) < size(old) + MATRICES[0].nbytes
    prefill, step = (mlprogram.load(new, name, "numpy-fp16") for name in ("main", "other0"))
    prefill.predict(calls[0], cache := prefill.make_state())
    expected = sum(stream_in_numpy(wide(call["x"])).mean(0) for call in calls) * 2
    assert_close(step.predict(calls[1], cache)["sum"][0], expected)


# What it is held to, and what it refuses


@pytest.fixture(scope="module")
def norm(tmp_path_factory):
    return Graph(by_rsqrt, [tensor(4, WIDTH)]).save(tmp_path_factory.mktemp("fix") / "m.mlpackage")


@pytest.mark.parametrize(("gain", "passes"), [(1, True), (1.1, False)])
def test_it_is_held_to_the_outputs_that_are_given(norm, tmp_path, gain, passes):
    call, new = rows(900)(0), tmp_path / "new.mlpackage"
    repair = mlprogram.fix(
        norm, call, out=new, outputs={"y": gain * NORMS[by_rsqrt](wide(call["x"]))}
    )
    assert repair.passed == new.exists() == passes
    assert ["even in fp32" in each.message for each in repair.findings] == [True] * (not passes)


def test_a_loss_with_no_fault_names_the_op_that_loses_most(tmp_path):
    def body(x):
        return mb.sub(x=mb.add(x=x, y=half(900)), y=half(900), name="y")

    old = Graph(body, [tensor(4, WIDTH)]).save(tmp_path / "old.mlpackage")
    (finding,) = mlprogram.fix(old, rows(0.3)(0), out=tmp_path / "new.mlpackage").findings
    assert (finding.rule, finding.where) == ("fix-differs", "old.mlpackage:main:y")


def test_bad_requests_are_refused_before_anything_is_written(norm, tmp_path):
    call, new = rows(900)(0), tmp_path / "new.mlpackage"
    (taken := tmp_path / "taken.mlpackage").mkdir()
    for message, inputs, options in (
        ("it exists", call, {"out": taken}),
        ("never changed", call, {"out": norm}),
        ("never changed", call, {"out": norm / "Data/new.mlpackage"}),
        ("ends in .mlpackage", call, {"out": tmp_path / "new"}),
        ("at least one call", [], {"out": new}),
        ("no input 'z'", {"z": call["x"]}, {"out": new}),
        ("one for each", call, {"out": new, "outputs": []}),
        ("expected some of y", call, {"out": new, "outputs": call}),
        ("expected 256 values", call, {"out": new, "outputs": {"y": call["x"][0]}}),
        ("expected one of main", call, {"out": new, "function": "other"}),
    ):
        with pytest.raises(mlprogram.InputError, match=message):
            mlprogram.fix(norm, inputs, **options)
    assert list(tmp_path.iterdir()) == [taken]
