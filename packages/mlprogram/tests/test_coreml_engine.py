"""The `coreml` engine against a double of Core ML, and on a Mac against the `numpy` engine."""

import gc
import os
import shutil
import sys
import weakref
from pathlib import Path

import coremltools as ct
import numpy as np
import pytest
from coremltools.converters.mil import Builder, Program
from coremltools.converters.mil.mil import Function, types

import mlprogram
from mlprogram.engines.coreml import model as coreml

WEIGHT = np.linspace(-1, 1, 32 * 32, dtype=np.float16).reshape(32, 32)
X = np.linspace(0, 1, 32, dtype=np.float32)[None]


def accumulator(gain):
    inputs = {
        "x": Builder.TensorSpec((1, 32), types.fp16),
        "total": Builder.StateTensorSpec((1, 32), types.fp16),
    }
    with Function(inputs, opset_version=ct.target.iOS18) as function:
        x, state = function.inputs.values()
        total = Builder.add(x=Builder.read_state(input=state), y=x)
        total = Builder.coreml_update_state(state=state, value=total)
        function.set_outputs([Builder.linear(x=total, weight=WEIGHT * gain, name="y")])
    return function


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    program = Program()
    program.add_function("once", accumulator(1))
    program.add_function("twice", accumulator(2))
    program.default_function_name, program.export_as_multifunction = "once", True
    path = tmp_path_factory.mktemp("coreml") / "model.mlpackage"
    ct.convert(
        program,
        minimum_deployment_target=ct.target.iOS18,
        compute_precision=ct.precision.FLOAT32,
        skip_model_load=True,
        package_dir=str(path),
    )
    return path


def run_twice(model):
    state = model.make_state()
    model.predict({"x": X}, state=state)
    return model.predict({"x": X}, state=state)["y"]


@pytest.mark.skipif(sys.platform != "darwin", reason="platform: needs Core ML")
@pytest.mark.parametrize("units", ["cpuOnly", "all"])
def test_core_ml_itself_agrees_with_numpy(package, units):
    found = run_twice(mlprogram.load(package, "twice", "coreml", units))
    np.testing.assert_allclose(
        found, run_twice(mlprogram.load(package, "twice", "numpy")), atol=0.2
    )


@pytest.mark.skipif(sys.platform == "darwin", reason="platform: needs a machine without Core ML")
def test_off_a_mac_it_says_so(package):
    with pytest.raises(mlprogram.UnsupportedError, match="needs macOS"):
        mlprogram.load(package, engine="coreml")


def test_auto_picks_core_ml_with_the_function_and_units_asked_for(fake_mac, package):
    default = mlprogram.load(package)
    other = mlprogram.load(package, "twice", compute_units="cpuAndNeuralEngine")
    assert default.engine == "coreml"
    assert fake_mac.loads == [("ALL", ""), ("CPU_AND_NE", "twice")]
    np.testing.assert_allclose(run_twice(other), 4 * X @ WEIGHT.T, atol=0.05)
    assert run_twice(default).dtype == np.float32


def test_it_compiles_once_until_the_package_changes(fake_mac, package, tmp_path):
    copy = shutil.copytree(package, tmp_path / "copy.mlpackage")
    before = (copy / "Manifest.json").read_bytes()
    mlprogram.load(copy)
    mlprogram.load(copy, "twice")
    assert len(fake_mac.compiled) == 1
    assert (copy / "Manifest.json").read_bytes() == before

    (copy / "Manifest.json").write_bytes(before + b"\n")
    mlprogram.load(copy)
    assert len(fake_mac.compiled) == 2


def test_a_package_of_symlinks_loads(fake_mac, package, tmp_path):
    linked = tmp_path / "linked.mlpackage"
    shutil.copytree(package, linked, copy_function=os.symlink)
    np.testing.assert_allclose(run_twice(mlprogram.load(linked)), 2 * X @ WEIGHT.T, atol=0.05)


def test_a_compiled_model_loads_as_it_is(fake_mac, package):
    compiled = fake_mac.compile(package)
    np.testing.assert_allclose(run_twice(mlprogram.load(compiled)), 2 * X @ WEIGHT.T, atol=0.05)
    assert len(fake_mac.compiled) == 1


@pytest.mark.parametrize(
    "x",
    [X.astype(np.float16), np.broadcast_to(X, X.shape), X.repeat(2, 1)[:, ::2], X.tolist()],
    ids=["fp16", "read-only", "strided", "list"],
)
def test_any_array_is_accepted_and_the_callers_dict_is_untouched(fake_mac, package, x):
    model, inputs = mlprogram.load(package), {"x": x}
    y = model.predict(inputs, state=model.make_state())["y"]
    np.testing.assert_allclose(y, X @ WEIGHT.T, atol=0.05)
    assert inputs["x"] is x


@pytest.mark.parametrize(
    "inputs", [{"x": X.astype(np.int64)}, {"x": X > 0}, {"x": X[0]}, {"x": X, "typo": X}, {}]
)
def test_bad_inputs_are_named_before_they_reach_core_ml(fake_mac, package, inputs):
    fake_mac.on_input = pytest.fail
    model = mlprogram.load(package)
    with pytest.raises(mlprogram.InputError, match="input '"):
        model.predict(inputs, state=model.make_state())


def test_state_is_shared_or_copied_between_functions(fake_mac, package):
    first, second = mlprogram.load(package), mlprogram.load(package, "twice")
    state, copy = first.make_state(), second.make_state()
    first.predict({"x": X}, state=state)
    shared = second.predict({"x": 0 * X}, state=state)["y"]
    np.testing.assert_allclose(shared, 2 * X @ WEIGHT.T, atol=0.05)
    with pytest.raises(mlprogram.InputError, match="expected float32"):
        copy.write_state("total", X.astype(np.float16))

    copy.write_state("total", np.broadcast_to(state.read_state("total"), X.shape))
    y = second.predict({"x": 0 * X}, state=copy)["y"]
    np.testing.assert_allclose(y, 2 * X @ WEIGHT.T, atol=0.05)


def test_a_failed_load_raises_at_once(fake_mac, package):
    fake_mac.load_error = "Failed to build the model execution plan, error code: -14"
    with pytest.raises(mlprogram.PackageError, match=r"-14.*other compute units"):
        mlprogram.load(package)


def test_too_old_a_system_is_named(fake_mac, package):
    fake_mac.version = "14.7"
    with pytest.raises(mlprogram.UnsupportedError, match=r"needs macOS 15, and this is 14\.7"):
        mlprogram.load(package)


def test_core_ml_never_holds_the_last_reference_to_an_input(fake_mac, package, monkeypatch):
    """It would free the array on its own thread, without the GIL."""
    clock, held = [0], []
    monkeypatch.setattr(coreml, "monotonic", lambda: clock[0])
    monkeypatch.setattr(coreml, "_loans", coreml._Loans())
    model = mlprogram.load(package)

    def wait_and_predict():
        clock[0] += 60
        run_twice(model)
        gc.collect()

    fake_mac.on_input = held.append
    model.predict({"x": X.astype(np.float16)}, state=model.make_state())
    fake_mac.on_input = lambda array: None
    lent = weakref.ref(held[0])
    wait_and_predict()
    held.clear()  # Core ML lets go, however late
    assert lent() is not None
    wait_and_predict()
    assert lent() is None  # and a long run does not pile them up


@pytest.mark.parametrize("name", ["", "coremldata.bin", "model.mil", "weights/weight.bin"])
def test_a_broken_link_in_a_compiled_model_is_named(package, fake_mac, tmp_path, name):
    compiled = Path(fake_mac.compile(package))
    mlprogram.describe(compiled, check=True)
    (compiled / name).rename(tmp_path / "moved")
    (compiled / name).symlink_to("gone")
    with pytest.raises(mlprogram.PackageError, match=f"{name}: it is a broken link, to gone"):
        mlprogram.describe(compiled, check=True)
