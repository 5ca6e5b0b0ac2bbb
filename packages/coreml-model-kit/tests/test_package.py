import os
import signal
import stat
from contextlib import suppress

import numpy as np
import pytest

import mlprogram
from coreml_model_kit.converter.compression.palette import palettize
from coreml_model_kit.converter.graph import layers
from coreml_model_kit.converter.graph.builder import ct
from coreml_model_kit.converter.graph.package import Function, Input, save_package
from coreml_model_kit.converter.graph.tensor import concat

FIRST, SECOND = np.random.default_rng(0).standard_normal((2, 128, 128)).astype(np.float16)


def project(rows, weight, output="y"):
    return Function(
        inputs={"x": Input("fp16", (rows, 128))},
        forward=lambda inputs, _: {output: layers.linear(inputs["x"], weight) + FIRST[0]},
    )


def files(package):
    return {p.relative_to(package): p.read_bytes() for p in package.rglob("*") if p.is_file()}


def test_functions_share_equal_weights_and_only_those(tmp_path):
    palette = palettize(SECOND)
    functions = {
        "one": project(1, FIRST),
        "two": project(2, FIRST.copy()),
        "other": project(1, SECOND),
        "small_one": project(1, palette),
        "small_two": project(2, palette),
    }
    package = tmp_path / "model.mlpackage"
    save_package(package, functions)

    assert mlprogram.describe(package).default_function == "one"
    assert next(package.rglob("weight.bin")).stat().st_size < 2.6 * FIRST.nbytes
    for name, weight in {"two": FIRST, "other": SECOND, "small_two": SECOND}.items():
        model = mlprogram.load(package, name, engine="numpy")
        x = np.eye(*model.signature.inputs["x"].shape, dtype=np.float32)
        np.testing.assert_allclose(model.predict({"x": x})["y"], x @ weight.T + FIRST[0], atol=0.04)


def test_bytes_do_not_depend_on_what_was_saved_before(tmp_path):
    for name, weight in {"a": FIRST, "between": SECOND, "b": FIRST}.items():
        save_package(tmp_path / f"{name}.mlpackage", project(1, weight))
    assert files(tmp_path / "a.mlpackage") == files(tmp_path / "b.mlpackage")
    assert files(tmp_path / "a.mlpackage") != files(tmp_path / "between.mlpackage")


@pytest.mark.parametrize("umask", [0o022, 0o077])
def test_every_file_of_a_package_has_the_mode_of_any_new_file(tmp_path, umask):
    before = os.umask(umask)
    try:
        save_package(package := tmp_path / "model.mlpackage", project(1, FIRST))
    finally:
        os.umask(before)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in package.rglob("*")}
    assert modes == {(True, 0o777 & ~umask), (False, 0o666 & ~umask)}


@pytest.mark.filterwarnings("ignore:Output")
def test_a_feature_that_coremltools_would_rename_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"renamed \['state'\]"):
        save_package(tmp_path / "model.mlpackage", project(1, FIRST, output="state"))
    assert not list(tmp_path.iterdir())


def test_a_native_writer_that_fails_is_a_clear_error(tmp_path, monkeypatch):
    def full(*_):
        raise RuntimeError("filesystem error: cannot copy")

    monkeypatch.setattr("coremltools.models.model._create_mlpackage", full)
    with pytest.raises(mlprogram.Error, match="disk full"):
        save_package(tmp_path / "model.mlpackage", project(1, FIRST))
    assert not list(tmp_path.iterdir())


def test_ctrl_c_stops_a_conversion_even_if_coremltools_swallows_it(tmp_path, monkeypatch):
    def swallow(*_, **__):
        with suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr("coremltools.convert", swallow)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            save_package(tmp_path / "model.mlpackage", project(1, FIRST))
    finally:
        signal.signal(signal.SIGINT, before)


def test_slices_from_the_end_keep_their_own_bounds_where_settings_are_shared(tmp_path):
    def forward(inputs, _):
        return {"y": inputs["x"][:, -2:] + inputs["x"][:, :-3][:, -2:]}

    function = Function(inputs={"x": Input("fp16", (1, 8))}, forward=forward)
    save_package(path := tmp_path / "a.mlpackage", {"a": function, "b": function}, optimize=False)
    found = mlprogram.load(path, engine="numpy").predict({"x": np.arange(8.0)[None]})["y"]
    assert found.tolist() == [[6 + 3, 7 + 4]]


def test_ops_that_are_repeated_add_no_constant_where_settings_are_shared(tmp_path):
    def constants(repeats):
        def forward(inputs, _):
            x = inputs["x"]
            for _ in range(repeats):
                x = (concat([x, x], 0) @ x).reshape(inputs["rows"], 4)[:4].reshape(4, 4)
            return {"y": x}

        inputs = {"x": Input("fp16", (4, 4)), "rows": Input("int32", (1,))}
        functions = dict.fromkeys("ab", Function(inputs=inputs, forward=forward))
        save_package(path := tmp_path / f"{repeats}.mlpackage", functions, optimize=False)
        spec = ct.utils.load_spec(str(path))
        (block,) = spec.mlProgram.functions["a"].block_specializations.values()
        return sum(op.type == "const" for op in block.operations)

    assert constants(3) == constants(1) > 0
