"""The two ways of writing a cache, checked against Apple's torch route and against NumPy."""

import warnings

import numpy as np
import pytest

import mlprogram
from coreml_model_kit.converter.graph.builder import ct
from coreml_model_kit.converter.graph.package import Function, Input, Range, save_package
from coreml_model_kit.converter.graph.tensor import concat
from mlprogram.analysis.dataflow import Dataflow
from mlprogram.reader.mlpackage.package import Package

LAYERS, HEADS, CONTEXT, SIZE = 3, 2, 16, 32
SHAPES = [(LAYERS, HEADS, CONTEXT, SIZE), (LAYERS, 1, HEADS, CONTEXT, SIZE)]


def ours(path, shape, time, form="slice", stored=range(LAYERS)):
    def forward(inputs, states):
        x, start = inputs["x"], inputs["position"]
        rows = slice(start, start + (time if isinstance(time, int) else x.length(2)))
        return {"y": concat([states["cache"].store(n, rows, x * 2**n) for n in stored], 0)}

    inputs = {"x": Input("fp16", (1, HEADS, time, SIZE)), "position": Input("int32", (1,))}
    function = Function(inputs=inputs, states={"cache": shape}, forward=forward)
    save_package(path, function, cache_write=form)
    return path


def apples(path, shape, time):
    torch = pytest.importorskip("torch")

    def forward(module, x, position):
        results = []
        for n in range(LAYERS):
            if len(shape) == 5:
                module.cache[n, :, :, position : position + time] = x * 2**n
                results.append(module.cache[n])
            else:
                module.cache[n : n + 1, :, position : position + time] = x * 2**n
                results.append(module.cache[n : n + 1])
        return torch.cat(results)

    module = type("Module", (torch.nn.Module,), {"forward": forward})().eval()
    module.register_buffer("cache", torch.zeros(shape))
    x, position = torch.ones(1, HEADS, time, SIZE), torch.ones(1, dtype=torch.int32)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ct.convert(
            torch.jit.trace(module, (x, position), check_trace=False),
            inputs=[ct.TensorType("x", x.shape, np.float16), ct.TensorType("position", (1,), int)],
            states=[ct.StateType(ct.TensorType(shape=shape), name="cache")],
            minimum_deployment_target=ct.target.iOS18,
            skip_model_load=True,
        ).save(str(path))
    return path


def writes(path):
    """Each write, as the whole expression that gives it, with no names but the inputs'."""
    flow = Dataflow(Package(path).function("main"))

    def spelled(argument):
        if (constant := flow.stored(argument)) is not None:
            return constant.type.dtype, constant.read().reshape(-1).tolist()
        return argument if (op := flow.producer(argument)) is None else expression(op)

    def expression(op):
        given = {name: each for name, each in op.inputs.items() if name != "update"}
        return op.type, {name: [*map(spelled, each)] for name, each in given.items()}

    order = [op.type for op in flow.ops if op.type.endswith(("_state", "_update"))]
    return order, [expression(op) for op in flow.ops if op.type == "write_state"]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_slice_is_written_as_apples_torch_route_writes_it(shape, tmp_path):
    order, expected = writes(apples(tmp_path / "apples.mlpackage", shape, 4))
    assert len(expected) == LAYERS
    assert writes(ours(tmp_path / "ours.mlpackage", shape, 4)) == (order, expected)


@pytest.mark.parametrize("form", ["slice", "blend"])
@pytest.mark.parametrize(
    ("shape", "time"), [(SHAPES[0], 1), (SHAPES[0], 4), (SHAPES[1], Range(1, 8))]
)
def test_rows_land_where_they_are_sent_and_the_rest_stays(form, shape, time, tmp_path):
    path, random = ours(tmp_path / "a.mlpackage", shape, time, form), np.random.default_rng(0)
    for engine in ("numpy", "numpy-fp16", "native"):
        model = mlprogram.load(path, engine=engine)
        state, expected = model.make_state(), np.zeros(SHAPES[0], np.float32)
        for position, length in ((0, 4), (4, 1), (12, 4), (2, 3)):  # the last one rewinds
            length = time if isinstance(time, int) else length
            x = random.normal(size=(1, HEADS, length, SIZE)).astype(np.float16)
            expected[:, :, position : position + length] = x * np.array([1, 2, 4]).reshape(
                3, 1, 1, 1
            )
            y = model.predict({"x": x, "position": np.array([position], np.int32)}, state)["y"]
            np.testing.assert_array_equal(y, expected)
            np.testing.assert_array_equal(state.read_state("cache"), expected.reshape(shape))

    noted = {"state-in-place-write"} | ({"state-block-write"} if time != 1 else set())
    found = {each.rule for each in mlprogram.lint(path) if each.rule.startswith("state-")}
    assert found == (noted if form == "slice" else set())


@pytest.mark.parametrize(
    ("stored", "problem"), [([0, 1], "never stored"), ([1], "expected layer 0")]
)
def test_a_blend_that_would_lose_a_layer_is_refused(stored, problem, tmp_path):
    with pytest.raises(ValueError, match=problem):
        ours(tmp_path / "a.mlpackage", SHAPES[0], 1, "blend", stored)
