"""Weights are widened and decompressed once for all the functions and packages that use them."""

import gc
import shutil
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from tiny_programs import WEIGHTS, ct, mb, noise, save, tensor

import mlprogram

WIDTH = 512
DENSE = noise(WIDTH, WIDTH) / 32
PALETTE = noise(256, seed=1) / 32
INDICES = np.random.default_rng(0).integers(0, 256, (WIDTH, WIDTH), np.uint8)
WIDENED_BYTES = 2 * DENSE.nbytes


def single(folder, rows, dense):
    def build(x):
        lut = PALETTE.astype(np.float16).reshape(1, 1, 256, 1)
        x = mb.linear(x=x, weight=dense.astype(np.float16))
        return mb.linear(x=x, weight=mb.constexpr_lut_to_dense(indices=INDICES, lut=lut), name="y")

    return save(folder, build, tensor(rows, WIDTH, dtype="fp16"))


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    functions = ct.utils.MultiFunctionDescriptor()
    for name, rows in (("decode", 1), ("prefill", 4)):
        part = single(tmp_path_factory.mktemp(name), rows, DENSE)
        functions.add_function(str(part), "main", name)
    functions.default_function_name = "decode"
    path = tmp_path_factory.mktemp("both") / "model.mlpackage"
    ct.utils.save_multifunction(functions, str(path))
    return path


def check(model, rows, dense=DENSE):
    x = noise(rows, WIDTH)
    assert_allclose(model.predict({"x": x})["y"], x @ dense.T @ PALETTE[INDICES].T, atol=2e-3)


def test_a_second_function_takes_no_memory_for_weights_and_the_last_frees_them(package):
    gc.collect()
    tracemalloc.start()
    decode = mlprogram.load(package, engine="numpy")
    one = tracemalloc.get_traced_memory()[0]
    prefill = mlprogram.load(package, "prefill", engine="numpy")
    two = tracemalloc.get_traced_memory()[0]
    check(decode, 1)
    check(prefill, 4)
    del decode, prefill
    none = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert one > WIDENED_BYTES
    assert two - one < WIDENED_BYTES / 10
    assert none < WIDENED_BYTES / 10


def test_an_unknown_function_is_refused_with_the_known_ones(package):
    with pytest.raises(mlprogram.InputError, match="one of decode, prefill; found 'main'"):
        mlprogram.load(package, "main", engine="numpy")


def test_weights_rewritten_in_place_are_not_taken_for_the_old_ones(tmp_path):
    changed = DENSE.copy()
    changed[-1, -1] = 1
    old, new = single(tmp_path / "old", 1, DENSE), single(tmp_path / "new", 1, changed)
    before = mlprogram.load(old, engine="numpy")
    shutil.copyfile(new / WEIGHTS, old / WEIGHTS)
    check(mlprogram.load(old, engine="numpy"), 1, changed)
    (old / WEIGHTS).write_bytes(b"")
    check(before, 1)


def test_two_packages_share_equal_weights_but_not_nearly_equal_ones(tmp_path):
    changed = DENSE.copy()
    changed[-1, -1] = 1
    first = mlprogram.load(single(tmp_path / "first", 1, DENSE), engine="numpy")
    same, nearly = single(tmp_path / "same", 4, DENSE), single(tmp_path / "nearly", 4, changed)
    tracemalloc.start()
    second = mlprogram.load(same, engine="numpy")
    added = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert added < WIDENED_BYTES / 10
    check(first, 1)
    check(second, 4)
    check(mlprogram.load(nearly, engine="numpy"), 4, changed)
