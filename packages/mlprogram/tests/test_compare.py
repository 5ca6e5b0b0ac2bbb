"""`compare` blames the op that is at fault, and no op that only inherits its error."""

import math
import re
import tracemalloc
from functools import partial

import numpy as np
import pytest
from tiny_programs import ct, mb, noise, save, state, tensor

import mlprogram
from mlprogram.comparison.stepping import Allowance

WIDTH, LAYERS = 64, 4
X = {"x": noise(3, WIDTH, seed=99)}


def matrix(seed, width=WIDTH):
    return noise(width, width, seed=seed) / np.float32(8)


def relative(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def network(path, product=None, activation=mb.tanh, width=WIDTH, layers=LAYERS, **options):
    """Gated residual layers, in which two products of one shape read one value."""

    def linear(x, name, seed):
        weight = mb.const(val=matrix(seed, width), name=f"{name}_weight")
        return mb.linear(x=x, weight=weight)

    def build(x):
        for layer in range(layers):
            gate, up = (
                (product or (lambda *a: linear(*a[1:])))(
                    linear, x, f"h_{layer}_{name}", 2 * layer + i
                )
                for i, name in enumerate(("gate", "up"))
            )
            x = mb.add(x=x, y=mb.mul(x=activation(x=gate), y=up))
        return mb.identity(x=x, name="y")

    return save(path, build, tensor(3, width), **options)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return network(tmp_path_factory.mktemp("sound"))


def with_bad_layer(linear, x, name, seed):
    return linear(x, name, 1000 if name == "h_2_up" else seed)


def blamed(comparison, least=1e-5):
    return [op.layer for op in comparison.ops if op.own_error > least]


def test_a_planted_layer_is_the_only_one_blamed(sound, tmp_path):
    bad = network(tmp_path, with_bad_layer)
    comparison = mlprogram.compare(sound, bad, X)
    worst, *others = comparison.ops
    assert (worst.layer, worst.type, worst.weights) == ("h_2_up", "linear", ("h_2_up_weight",))
    assert worst.where.startswith("model.mlpackage:main:linear_")
    assert {op.own_error for op in others} == {0}
    assert [op.accumulated_error > 0 for op in others] == [
        op.position > worst.position and (op.type, op.position) != ("tanh", worst.position + 1)
        for op in others
    ]

    x = X["x"]
    for layer in range(2):
        x = x + np.tanh(x @ matrix(2 * layer).T) * (x @ matrix(2 * layer + 1).T)
    assert worst.own_error == pytest.approx(relative(x @ matrix(1000).T, x @ matrix(5).T), 1e-4)
    expected, found = (mlprogram.load(p, engine="numpy").predict(X)["y"] for p in (sound, bad))
    assert comparison.outputs == {
        "model.mlpackage:main:y": pytest.approx(relative(found, expected))
    }


@pytest.mark.parametrize("scheme", ["integers", "palette"])
def test_it_sees_through_coremltools_compression(sound, tmp_path, scheme):
    optimize = ct.optimize.coreml
    if scheme == "integers":
        compress, config = optimize.linear_quantize_weights, optimize.OpLinearQuantizerConfig
        fine, coarse = config(dtype="int8"), config(dtype="int4")
    else:
        compress, config = (
            optimize.palettize_weights,
            partial(optimize.OpPalettizerConfig, "uniform"),
        )
        fine, coarse = config(nbits=8), config(nbits=3)
    plan = optimize.OptimizationConfig(fine, op_name_configs={"h_1_gate_weight": coarse})
    compress(ct.models.MLModel(str(sound), skip_model_load=True), plan).save(
        str(small := tmp_path / "small.mlpackage")
    )
    for pair in ((sound, small), (small, sound)):
        comparison = mlprogram.compare(*pair, X)
        assert blamed(comparison, 0.05) == ["h_1_gate"]
        assert len(blamed(comparison)) == 2 * LAYERS
        assert comparison.unpaired == ()


def test_row_scales_count_as_part_of_their_product(sound, tmp_path):
    def scaled(_, x, name, seed):
        scales = np.abs(noise(WIDTH, seed=seed)) + 1
        weight = mb.const(val=matrix(seed) / scales[:, None], name=f"{name}_weight")
        return mb.mul(x=mb.linear(x=x, weight=weight), y=scales[::-1] if seed == 3 else scales)

    other = network(tmp_path, scaled)
    assert blamed(mlprogram.compare(sound, other, X)) == ["h_1_up"]
    assert blamed(mlprogram.compare(other, sound, X)) == ["h_1_up"]


def test_it_finds_its_way_back_after_ops_that_differ(sound, tmp_path):
    def spelled_out(x):
        return mb.sub(x=mb.mul(x=mb.sigmoid(x=mb.mul(x=x, y=2.0)), y=2.0), y=1.0)

    other = network(tmp_path, with_bad_layer, activation=spelled_out)
    comparison = mlprogram.compare(sound, other, X)
    assert blamed(comparison) == ["h_2_up"]
    assert any("sigmoid" in name for name in comparison.unpaired)
    assert sum(op.type == "linear" for op in comparison.ops) == 2 * LAYERS


def test_two_engines_differ_first_where_fp16_overflows(tmp_path):
    def build(x):
        square = mb.square(x=mb.relu(x=x), name="square")
        return mb.sqrt(x=square, name="root")

    package = save(tmp_path, build, tensor(8, dtype="fp16"))
    inputs = {"x": np.linspace(1, 300, 8)}
    worst, *others = mlprogram.compare(package, package, inputs, engine="numpy-fp16").ops
    assert (worst.where, worst.own_error) == ("model.mlpackage:main:square", math.inf)
    assert max(op.own_error for op in others) < 1e-3
    assert {op.type: op.accumulated_error for op in others} == {"relu": 0, "sqrt": math.inf}


def test_the_native_engine_really_runs_its_side(sound, monkeypatch):
    from mlprogram.engines.native.model import NativeModel

    assert blamed(mlprogram.compare(sound, sound, X, engine="native")) == []
    run = NativeModel.evaluate
    monkeypatch.setattr(NativeModel, "evaluate", lambda *given: [2 * y for y in run(*given)])
    assert mlprogram.compare(sound, sound, X, engine="native").ops[0].own_error == pytest.approx(1)


def test_masks_of_different_depths_are_alike_and_hide_no_error(tmp_path):
    def attention(folder, depth, scale):
        mask = np.triu(np.full((8, 8), depth, np.float32), 1)

        def build(x):
            return mb.softmax(x=mb.add(x=mb.mul(x=x, y=scale), y=mask), name="y")

        return save(tmp_path / folder, build, tensor(8, 8))

    forms = attention("a", -np.inf, 1.0), attention("b", -1e4, 1.5)
    ops = {op.type: op for op in mlprogram.compare(*forms, {"x": noise(8, 8)}).ops}
    assert (ops["add"].own_error, ops["add"].accumulated_error) == (0, pytest.approx(0.5))


def test_states_are_carried_from_call_to_call(tmp_path):
    def recurrent(folder, seed):
        def build(x, cache):
            old = mb.read_state(input=cache)
            y = mb.linear(x=old, weight=matrix(0).astype(np.float16), name="reader")
            new = mb.linear(x=x, weight=matrix(seed).astype(np.float16), name="writer")
            update = mb.slice_update(x=old, update=new, begin=[0, 0], end=[1, WIDTH])
            mb.coreml_update_state(state=cache, value=update)
            return y

        return save(tmp_path / folder, build, tensor(1, WIDTH, dtype="fp16"), state(2, WIDTH))

    def last_output(package, calls):
        model = mlprogram.load(package, engine="numpy")
        memory = model.make_state()
        return [model.predict(call, memory)["reader"] for call in calls][-1]

    forms = recurrent("a", 1), recurrent("b", 2)
    calls = [{"x": noise(1, WIDTH, seed=seed)} for seed in (5, 6)]
    assert set(mlprogram.compare(*forms, calls[0]).outputs.values()) == {0}
    comparison = mlprogram.compare(*forms, iter(calls))
    assert [op.where for op in comparison.ops if op.own_error] == ["model.mlpackage:main:writer"]
    expected, found = (last_output(form, calls) for form in forms)
    assert [*comparison.outputs.values()] == [pytest.approx(relative(found, expected), 1e-3)]

    filled = [calls[0] | {"cache": noise(2, WIDTH)}, calls[1]]
    assert 0 < max(mlprogram.compare(*forms, filled).outputs.values()) < relative(found, expected)


def test_a_loop_counts_as_one_op(tmp_path):
    def looping(folder, seed):
        def build(x):
            weight = mb.const(val=matrix(seed))
            _, y = mb.while_loop(
                _cond=lambda i, _: mb.less(x=i, y=3),
                _body=lambda i, y: (mb.add(x=i, y=1), mb.linear(x=y, weight=weight)),
                loop_vars=(0, x),
            )
            return mb.relu(x=y, name="y")

        return save(tmp_path / folder, build, tensor(3, WIDTH))

    comparison = mlprogram.compare(looping("a", 0), looping("b", 1), X)
    assert [op.type for op in comparison.ops if op.own_error] == ["while_loop"]


def test_memory_follows_the_largest_op_and_not_the_model(tmp_path, monkeypatch):
    width, layers = 256, 24
    package = network(tmp_path, width=width, layers=layers)
    monkeypatch.setattr("mlprogram.comparison.Allowance", partial(Allowance, 0))
    tracemalloc.start()
    mlprogram.compare(package, package, [{"x": noise(3, width) / 100}] * 2)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2 * layers * matrix(0, width).nbytes / 4


def test_the_page_marks_the_worst_op_and_keeps_names_as_text(sound, tmp_path):
    bad = network(tmp_path, with_bad_layer).rename(tmp_path / "<b>.mlpackage")
    mlprogram.compare(sound, bad, X).write_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert re.findall(r'<circle class="(\w+)".*?, (\w+), own', page) == [("fault", "h_2_up")]
    assert len(re.findall(r'<polyline points="(.*?)"', page)[0].split()) == 5 * LAYERS + 1
    assert "<b>" not in page


def test_what_cannot_be_compared_is_refused(sound, tmp_path):
    other = save(tmp_path, lambda x: mb.reduce_sum(x=x, axes=[0], name="z"), tensor(3, WIDTH))
    with pytest.raises(mlprogram.InputError, match="expected another form of"):
        mlprogram.compare(sound, other, X)
    with pytest.raises(mlprogram.InputError, match="no input 'z'"):
        mlprogram.compare(sound, sound, {"z": X["x"]})
    with pytest.raises(mlprogram.InputError, match="at least one call"):
        mlprogram.compare(sound, sound, [])
    with pytest.raises(mlprogram.UnsupportedError, match="does not show the values inside"):
        mlprogram.compare(sound, sound, X, engine="coreml")


@pytest.mark.parametrize("form", ["int8", "palette4", "palette6", "pruned-int8"])
def test_in_other_peoples_packages_only_ops_with_weights_are_blamed(external_data, form):
    forms = [
        next(external_data(f"packages/silero-vad-{name}").glob("*.mlpackage"))
        for name in ("fp16", form)
    ]
    models = [mlprogram.load(path, engine="numpy") for path in forms]
    inputs = {name: noise(*each.shape) / 8 for name, each in models[0].signature.inputs.items()}
    comparison = mlprogram.compare(*forms, inputs)
    assert sorted(op.type for op in comparison.ops if op.own_error) == [*["conv"] * 5, "lstm"]
    assert comparison.unpaired == ()
    expected, found = (model.predict(inputs) for model in models)
    for where, error in comparison.outputs.items():
        name = where.rpartition(":")[2]
        assert error == pytest.approx(relative(found[name], expected[name]), 1e-3)


def test_an_op_that_cannot_bear_the_rounding_of_its_operand_ranks_first(tmp_path):
    def build(x):
        scores = mb.add(x=mb.tanh(x=x), y=np.float16(17008))
        return mb.sigmoid(x=mb.softmax(x=scores))

    path = save(tmp_path, build, tensor(3, WIDTH, dtype="fp16"))
    worst, second = mlprogram.compare(path, path, X, engine="numpy-fp16").ops[:2]
    assert (worst.type, worst.own_error > 100 * second.own_error) == ("softmax", True)
