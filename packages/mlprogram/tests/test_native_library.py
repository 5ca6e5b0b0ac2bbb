"""Compiling the kernels, weights that are read in place, and life without a compiler."""

import shlex
import shutil
import subprocess
import sys
import tracemalloc
from contextlib import nullcontext
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from tiny_programs import WEIGHTS, ct, mb, noise, save, tensor

import mlprogram
from mlprogram.engines.native import kernels

pytestmark = pytest.mark.skipif(
    not kernels.instruction_sets(), reason="platform: needs x86-64 Linux, AVX2"
)

WIDTH = 512


@pytest.fixture
def anew(monkeypatch):
    """Makes the engine look for its kernels again, as a new process would."""
    monkeypatch.setattr(kernels, "library", cache(kernels.library.__wrapped__))


def bfloat16(values):
    return (values.view(np.uint32) & 0xFFFF0000).view(np.float32)


TABLE = noise(WIDTH, WIDTH, seed=1) / 32
FROM_BFLOAT16 = bfloat16(noise(WIDTH, WIDTH, seed=2) / 32)
ALMOST = bfloat16(noise(WIDTH, WIDTH, seed=3) / 32)
ALMOST[-1, -1] = 1 + 2**-9


def check(model):
    ids = np.int32([3, WIDTH - 1])
    expected = TABLE[ids] @ TABLE.T @ FROM_BFLOAT16.T @ ALMOST.T
    assert_allclose(model.predict({"ids": ids})["y"], expected, atol=1e-6)


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    """A tied fp16 table, an fp32 weight that bfloat16 holds, and one that it does not quite."""

    def build(ids):
        table = mb.const(val=TABLE.astype(np.float16))
        x = mb.cast(x=mb.linear(x=mb.gather(x=table, indices=ids), weight=table), dtype="fp32")
        return mb.linear(x=mb.linear(x=x, weight=FROM_BFLOAT16), weight=ALMOST, name="y")

    return save(tmp_path_factory.mktemp("tied"), build, tensor(2, dtype="int32"))


def load_counting_bytes(package):
    mlprogram.load(package, engine="native")  # so that imports are not counted
    tracemalloc.start()
    model = mlprogram.load(package, engine="native")
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return model, held


def test_fp16_is_not_copied_and_fp32_takes_two_bytes_where_that_loses_nothing(package):
    model, held = load_counting_bytes(package)
    assert held / WIDTH**2 == pytest.approx(0 + 2 + 4, abs=0.5)
    check(model)


def test_numpy_can_take_over_the_stored_weights(package, monkeypatch):
    monkeypatch.setattr("mlprogram.engines.native.model.record", lambda *_: int("refused"))
    check(mlprogram.load(package, engine="native"))


def apples_forms(target):
    """Each is compressed, and then decompressed again, by coremltools."""
    tools = ct.optimize.coreml
    palette, integers = tools.OpPalettizerConfig, tools.OpLinearQuantizerConfig
    forms = [palette("uniform", 4), palette("uniform", 6), palette("uniform", 8), integers()]
    if target == "iOS18":
        groups = {"granularity": "per_grouped_channel", "group_size": 128}
        forms += [palette("uniform", 4, **groups), integers(dtype="int4")]
    return forms


@pytest.mark.parametrize("target", ["iOS16", "iOS18"])
def test_what_coremltools_compresses_is_read_in_place_with_its_values(target, tmp_path):
    def build(x):
        weights = (noise(WIDTH, WIDTH, seed=i).astype(np.float16) for i in range(len(forms)))
        return [
            mb.linear(x=x, weight=each, bias=np.float16([i] * WIDTH), name=f"y{i}")
            for i, each in enumerate(weights)
        ]

    tools, forms = ct.optimize.coreml, apples_forms(target)
    dense = save(tmp_path, build, tensor(WIDTH, WIDTH, dtype="fp16"), target=target)
    model = ct.models.MLModel(str(dense), skip_model_load=True)
    for kind, compress in (
        (tools.OpPalettizerConfig, tools.palettize_weights),
        (tools.OpLinearQuantizerConfig, tools.linear_quantize_weights),
    ):
        chosen = {f"y{i}": form for i, form in enumerate(forms) if isinstance(form, kind)}
        model = compress(model, tools.OptimizationConfig(op_name_configs=chosen))
    model.save(str(tmp_path / "small.mlpackage"))
    expected = tools.get_weights_metadata(
        tools.decompress_weights(model), weight_threshold=2 * WIDTH
    )

    loaded, held = load_counting_bytes(tmp_path / "small.mlpackage")
    assert held < WIDTH**2
    found = loaded.predict({"x": np.eye(WIDTH, dtype=np.float32)})
    by_reader = {each.child_ops[0].name: each.val for each in expected.values()}
    assert len(by_reader) == len(forms)
    for name, weight in by_reader.items():
        bias = np.float16(name[1:])
        np.testing.assert_array_equal(found[name].T, weight + bias, err_msg=name)


@pytest.mark.parametrize("change", ["cut", "rewritten", "replaced", "deleted"])
def test_a_file_that_changes_under_a_model_is_an_error_not_a_crash(package, change, tmp_path):
    copy = shutil.copytree(package, tmp_path / "copy.mlpackage")
    model, weights = mlprogram.load(copy, engine="native"), copy / WEIGHTS
    check(model)
    if change == "replaced":
        (tmp_path / "new").touch()
        (tmp_path / "new").replace(weights)
    elif change == "deleted":
        shutil.rmtree(copy)
    else:
        weights.write_bytes(bytes(0 if change == "cut" else weights.stat().st_size))
    is_lost = change in ("cut", "rewritten")
    with pytest.raises(mlprogram.PackageError, match="while in use") if is_lost else nullcontext():
        check(model)


@pytest.mark.usefixtures("anew")
@pytest.mark.parametrize(
    ("compiler", "cause"),
    [
        ("no-such-compiler", "Install a C compiler"),
        ("false", "'false' did not compile them"),
        ("true", "No such file"),
        ('"unclosed', "No closing quotation"),
    ],
)
def test_the_engine_runs_without_a_compiler(
    package, compiler, cause, monkeypatch, tmp_path, caplog
):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("MLPROGRAM_CACHE", str(tmp_path))
    for _ in range(2):
        check(model := mlprogram.load(package, engine="native"))
    (notice,) = (each for each in caplog.records if "run in NumPy" in each.message)
    assert (notice.levelname, cause in notice.message, model.engine) == ("WARNING", True, "numpy")
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("anew")
def test_a_processor_without_avx2_is_named_once(package, monkeypatch, caplog):
    monkeypatch.setattr(kernels, "instruction_sets", tuple)
    for _ in range(2):
        check(mlprogram.load(package))
    (notice,) = caplog.messages
    assert "AVX2" in notice


@pytest.mark.usefixtures("anew")
def test_a_cache_that_cannot_be_written_only_costs_the_kernels(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MLPROGRAM_CACHE", str(tmp_path / "file/cache"))
    assert kernels.library() is None


@pytest.fixture
def calls(monkeypatch, tmp_path):
    """A file that gains a line at each call of the compiler, which here only copies."""
    calls, compiler = tmp_path / "calls", tmp_path / "a compiler"
    copy = f'while [ "$1" != -o ]; do shift; done; cp {shlex.quote(kernels.library()._name)} "$2"'
    compiler.write_text(f"echo >> {shlex.quote(str(calls))}; {copy}")
    monkeypatch.setenv("CC", shlex.join(["sh", str(compiler)]))
    return calls


def test_a_library_is_compiled_once_and_again_if_it_does_not_load(
    calls, monkeypatch, tmp_path, caplog
):
    monkeypatch.setenv("MLPROGRAM_CACHE", str(tmp_path / "кэш 1"))

    def find():
        return Path(kernels.library.__wrapped__()._name)

    path = find()
    assert (find(), calls.read_text()) == (path, "\n")
    assert sum(f"kernels into {path.parent}." in each for each in caplog.messages) == 1

    monkeypatch.setenv("MLPROGRAM_CACHE", str(tmp_path))
    (tmp_path / path.name).write_bytes(kernels._sealed(b"from another machine"))
    assert (find().read_bytes(), calls.read_text()) == (path.read_bytes(), "\n\n")


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda whole: whole[: len(whole) // 4], id="cut off"),
        pytest.param(lambda whole: whole[:4096].ljust(len(whole), b"\0"), id="zeroed"),
        pytest.param(lambda whole: b"", id="empty"),
    ],
)
def test_a_damaged_library_is_compiled_again(damage, calls, monkeypatch, tmp_path):
    monkeypatch.setenv("MLPROGRAM_CACHE", str(tmp_path / "cache"))
    # In another process, since loading such a library ends in a bus error.
    find = [sys.executable, "-c", f"from {kernels.__name__} import library; assert library()"]
    subprocess.run(find, check=True)
    (path,) = (tmp_path / "cache").iterdir()
    path.write_bytes(damage(whole := path.read_bytes()))
    subprocess.run(find, check=True)
    assert (path.read_bytes(), calls.read_text()) == (whole, "\n\n")
