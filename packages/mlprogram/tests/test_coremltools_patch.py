"""Code that is written for coremltools on a Mac runs as it is."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from coremltools.converters.mil import testing_utils
from lint_graphs import Graph, accumulate, ct, mb, plain_norm, state, tensor, weights
from PIL import Image

import mlprogram

pytestmark = pytest.mark.skipif(sys.platform == "darwin", reason="a Mac has Core ML itself")

ONES = np.ones((1, 32), np.float32)


@pytest.fixture(autouse=True)
def patched():
    """The patch is for good, so the other tests get their coremltools back by hand."""
    modules = [each for name, each in sys.modules.items() if name.startswith("coremltools.")]
    before = [dict(vars(module)) for module in modules]
    mlprogram.patch_coremltools()
    yield
    del sys.modules["coremltools.libcoremlpython"]
    for module, names in zip(modules, before, strict=True):
        vars(module).update(names)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("patched")
    Graph(plain_norm).save(folder / "norm.mlpackage")
    inputs = [tensor(1, 32), state(1, 32)]
    Graph(accumulate, inputs, functions=[inputs]).save(folder / "sums.mlpackage")
    return folder


def convert(body, *shape, **options):
    return ct.convert(mb.program([mb.TensorSpec(shape)])(body), **options)


def test_a_converted_model_predicts_before_and_after_compression(tmp_path):
    matrix = weights(96, 32).astype(np.float32)
    model = convert(lambda x: mb.linear(x=x, weight=matrix, name="y"), 1, 32)
    np.testing.assert_allclose(model.predict({"x": ONES})["y"], ONES @ matrix.T, atol=0.02)
    optimize = ct.optimize.coreml
    config = optimize.OptimizationConfig(optimize.OpLinearQuantizerConfig())
    small = optimize.linear_quantize_weights(model, config)
    first, second = small.predict([{"x": ONES}, {"x": (2 * ONES).tolist()}])
    assert 1e-3 < np.abs(first["y"] - ONES @ matrix.T).max() < 0.3
    np.testing.assert_allclose(second["y"], 2 * first["y"])
    assert small.last_predict_duration_in_nano_seconds > 0

    assert mlprogram.lint(small) == []
    assert mlprogram.compare(model, small, {"x": ONES}).ops[0].type == "linear"
    np.testing.assert_allclose(
        mlprogram.load(small).predict({"x": ONES})["y"], first["y"], atol=0.02
    )
    small.author = "Кто-то"
    small.save(str(tmp_path / "m.mlpackage"))
    loaded = ct.models.MLModel(str(tmp_path / "m.mlpackage"))
    shutil.rmtree(tmp_path / "m.mlpackage")  # on a Mac, a loaded model has its own copy
    assert loaded.author == "Кто-то"
    np.testing.assert_equal(loaded.predict({"x": ONES}), first)


def test_it_computes_in_fp16_unless_told_otherwise(folder):
    def largest():
        return (
            ct.models.MLModel(str(folder / "norm.mlpackage")).predict({"x": 300 * ONES})["y"].max()
        )

    assert largest() == 0
    mlprogram.patch_coremltools(engine="numpy")
    assert largest() == 1
    with pytest.raises(mlprogram.InputError, match="expected one of numpy-fp16"):
        mlprogram.patch_coremltools(engine="coreml")


def test_functions_share_a_state_in_both_classes(folder):
    first = ct.models.MLModel(str(folder / "sums.mlpackage"))
    compiled = first.get_compiled_model_path()
    second = ct.models.CompiledMLModel(compiled, ct.ComputeUnit.CPU_AND_NE, function_name="other0")
    assert mlprogram.load(second).function == "other0"
    kept = first.make_state()
    kept.write_state("total", 3 * ONES)
    first.predict({"x": ONES}, state=kept)
    assert second.predict({"x": ONES.astype(np.float16)}, kept)["y"][0, 0] == 10
    assert kept.read_state("total")[0, 0] == 5
    with pytest.raises(RuntimeError, match="keeps state"):
        second.predict({"x": ONES})
    del first
    assert not Path(compiled).exists()


def test_each_class_accepts_and_refuses_as_on_a_mac(folder, tmp_path):
    package = str(folder / "norm.mlpackage")
    model = ct.models.MLModel(package)
    path = ct.utils.compile_model(package, str(tmp_path / "m.mlmodelc"))
    compiled = ct.models.CompiledMLModel.from_asset(ct.models.model.MLModelAsset.from_path(path))
    with pytest.raises(KeyError, match="spare"):
        model.predict({"x": ONES, "spare": ONES})
    assert compiled.predict({"x": ONES, "spare": ONES}).keys() == {"y"}
    assert model.predict({"x": ONES.tolist()}).keys() == {"y"}
    for each, value, message in (
        (compiled, ONES.tolist(), "not convertible: 'x' is a list"),
        (model, ONES.astype(np.int64), "not convertible: 'x' is an array of int64"),
        (model, np.broadcast_to(ONES, (1, 32)), "read-only"),
        (model, ONES[:, 1:], r"expected shape \[1, 32\]"),
    ):
        with pytest.raises(RuntimeError, match=message):
            each.predict({"x": value})
    with pytest.raises(Exception, match="Unable to load"):
        ct.models.MLModel(package, skip_model_load=True).predict({"x": ONES})
    with pytest.raises(RuntimeError, match="needs a Mac"):
        ct.models.compute_plan.MLComputePlan.load_from_path(path)


def test_a_classifier_of_images():
    def body(x):
        return mb.softmax(x=mb.reduce_mean(x=x, axes=[2, 3]))

    options = {"inputs": [ct.ImageType("x", (1, 3, 4, 4), scale=1 / 255)]}
    model = convert(
        body, 1, 3, 4, 4, classifier_config=ct.ClassifierConfig(["r", "g", "b"]), **options
    )
    result = model.predict({"x": Image.new("RGB", (4, 4), "lime")})
    assert result["classLabel"] == "g"
    assert result["classLabel_probs"]["g"] == pytest.approx(np.e / (np.e + 2), abs=1e-3)
    with pytest.raises(TypeError, match="mode"):
        model.predict({"x": Image.new("L", (4, 4))})


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_neural_network_still_converts_and_is_refused_by_name():
    model = convert(lambda x: mb.relu(x=x), 1, 32, convert_to="neuralnetwork")
    with pytest.raises(RuntimeError, match="type neuralNetwork"):
        model.predict({"x": ONES})
    with pytest.raises(mlprogram.UnsupportedError, match="type neuralNetwork"):
        mlprogram.lint(model)


def test_coremltools_own_helper_for_tests_compares_and_can_fail(folder):
    model = ct.models.MLModel(str(folder / "norm.mlpackage"))
    testing_utils.compare_backend(model, {"x": 2 * ONES}, {"y": ONES}, atol=1e-3)
    with pytest.raises(AssertionError):
        testing_utils.compare_backend(model, {"x": 300 * ONES}, {"y": ONES}, atol=1e-3)


def test_on_a_mac_nothing_changes(monkeypatch):
    proxy = ct.models.model._MLModelProxy
    with monkeypatch.context() as mac:
        mac.setattr(sys, "platform", "darwin")
        mlprogram.patch_coremltools(engine="numpy")
    assert ct.models.model._MLModelProxy is proxy


PARENT = """
import os, subprocess, sys
assert "numpy" not in sys.modules and os.environ["HIDDEN"] == "ran"
print(sys.argv[1:], __name__, flush=True)
sys.exit(subprocess.run([sys.executable, "-m", "child", sys.argv[1]]).returncode)
"""
CHILD = """
import sys
sys.modules.update(torch=None, sklearn=None, transformers=None)  # they are slow to import
import coremltools as ct
print(ct.models.MLModel(sys.argv[1]).predict({"x": [[300.0] * 32]})["y"].max())
sys.exit(7)
"""


def test_a_script_and_its_children_are_patched_and_python_is_otherwise_itself(folder, tmp_path):
    (tmp_path / "parent.py").write_text(PARENT)
    (tmp_path / "child.py").write_text(CHILD)
    (tmp_path / "sitecustomize.py").write_text("import os; os.environ['HIDDEN'] = 'ran'")
    paths = os.pathsep.join([str(tmp_path), *sys.path])

    def run(*arguments):
        command = [sys.executable, "-m", "mlprogram", *arguments]
        options = {"capture_output": True, "text": True, "cwd": tmp_path}
        return subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, **options)

    package = str(folder / "norm.mlpackage")
    result = run("--engine", "numpy", "parent.py", package, "--help")
    assert result.stdout == f"[{package!r}, '--help'] __main__\n1.0\n", result.stderr
    assert result.returncode == 7
    assert "Failed to load" not in result.stderr
    assert [run(*each).returncode for each in ([], ["--engine", "x", "y.py"], ["-h"])] == [2, 2, 0]
