"""Weights are widened and decompressed once for all the functions that use them."""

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


def layers(x, dense=DENSE):
    lut = PALETTE.astype(np.float16).reshape(1, 1, 256, 1)
    x = mb.linear(x=x, weight=dense.astype(np.float16))
    return mb.linear(x=x, weight=mb.constexpr_lut_to_dense(indices=INDICES, lut=lut), name="y")


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    functions = ct.utils.MultiFunctionDescriptor()
    for name, rows in (("decode", 1), ("prefill", 4)):
        spec = tensor(rows, WIDTH, dtype="fp16")
        part = save(tmp_path_factory.mktemp(name), lambda x: layers(x), spec)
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
    spec = tensor(1, WIDTH, dtype="fp16")
    old = save(tmp_path / "old", lambda x: layers(x), spec)
    new = save(tmp_path / "new", lambda x: layers(x, -DENSE), spec)
    before = mlprogram.load(old, engine="numpy")
    shutil.copyfile(new / WEIGHTS, old / WEIGHTS)
    check(mlprogram.load(old, engine="numpy"), 1, -DENSE)
    check(before, 1)
