"""How the `native` engine records a program, and hands over to NumPy."""

import logging
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tiny_programs import ct, mb, noise, save, state, symbol, tensor

import mlprogram
from mlprogram import InputError
from mlprogram.engines.native import kernels
from mlprogram.engines.native.tape.player import Tape

LAYERS, CONTEXT, WIDTH = 3, 2048, 64


def decoder(x, position, pick, cache):
    """Each layer reads its part of a stacked cache before and after it writes a row there."""

    def part(value, layer):
        bounds = {"begin": [layer, 0, 0], "end": [layer + 1, CONTEXT, WIDTH]}
        return mb.cast(x=mb.slice_by_index(x=value, **bounds), dtype="fp32")

    value = mb.read_state(input=cache)
    for layer in range(LAYERS):
        before = mb.reduce_sum(x=part(value, layer), axes=[1], keep_dims=True)
        row = mb.tanh(x=mb.linear(x=mb.add(x=x, y=before), weight=noise(WIDTH, WIDTH, seed=layer)))
        begin = mb.concat(values=[[layer], position, [0]], axis=0)
        end, update = mb.add(x=begin, y=[1, 1, WIDTH]), mb.cast(x=row, dtype="fp16")
        value = mb.slice_update(x=value, update=update, begin=begin, end=end)
        value = mb.coreml_update_state(state=cache, value=value)
        keys = part(value, layer)
        x = mb.matmul(x=mb.softmax(x=mb.matmul(x=row, y=keys, transpose_y=True)), y=keys)
    return mb.gather(x=x, indices=pick, axis=2, name="y")


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    specs = tensor(1, 1, WIDTH), tensor(1, dtype="int32"), tensor(1, dtype="int32")
    return save(tmp_path_factory.mktemp("decoder"), decoder, *specs, state(LAYERS, CONTEXT, WIDTH))


pytestmark = pytest.mark.skipif(
    not kernels.instruction_sets(), reason="platform: needs x86-64 Linux, AVX2"
)


def inputs(position, pick=0):
    indices = {"position": np.int32([position]), "pick": np.int32([pick])}
    return {"x": noise(1, 1, WIDTH, seed=position), **indices}


def test_outputs_and_states_follow_numpy_call_by_call(package, caplog):
    caplog.set_level(logging.DEBUG, "mlprogram")
    reference, model = (mlprogram.load(package, engine=name) for name in ("numpy", "native"))
    expected, found = reference.make_state(), model.make_state()
    for position in (0, 1, 2, 1, CONTEXT - 1):
        found.write_state("cache", expected.read_state("cache"))  # so that roundings cannot add up
        y = model.predict(inputs(position), found)["y"]
        assert_allclose(y, reference.predict(inputs(position), expected)["y"], atol=5e-3)
        assert_allclose(found.read_state("cache"), expected.read_state("cache"), atol=5e-3)
    assert not caplog.records


def test_a_call_copies_no_part_of_the_cache(package):
    model = mlprogram.load(package, engine="native")
    cache = model.make_state()
    model.predict(inputs(2), cache)
    tracemalloc.start()
    model.predict(inputs(3), cache)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # This program sums a layer's rows, for which the kernels widen them. It copies no more.
    assert peak < CONTEXT * WIDTH * 4 * 1.25


def test_a_call_is_one_call_of_c_however_many_layers_write(package):
    model = mlprogram.load(package, engine="native")
    with mock.patch.object(Tape, "_play_to", autospec=True, side_effect=Tape._play_to) as play:
        model.predict(inputs(3), model.make_state())
    assert play.call_count == 1


def test_threads_that_call_together_get_what_they_would_alone(package, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    model = mlprogram.load(package, engine="native")

    def calls(first):
        cache = model.make_state()
        return [model.predict(inputs(at), cache)["y"] for at in range(first, first + 10)]

    with ThreadPoolExecutor(4) as threads:
        assert_array_equal(list(threads.map(calls, range(4))), [calls(i) for i in range(4)])


def test_a_shape_that_depends_on_values_runs_in_numpy_with_the_same_state(tmp_path, caplog):
    def build(end, total):
        value = mb.add(x=mb.read_state(input=total), y=np.float16(1))
        value = mb.coreml_update_state(state=total, value=value)
        return mb.slice_by_index(x=value, begin=[0], end=end, name="y")

    caplog.set_level(logging.DEBUG, "mlprogram")
    package = save(tmp_path, build, tensor(1, dtype="int32"), state(4))
    model = mlprogram.load(package, engine="native")
    total = model.make_state()
    total.write_state("total", np.float32([0, 1, 2, 3]))
    found = [model.predict({"end": np.int32([end])}, total)["y"].tolist() for end in (3, 1)]
    assert (found, total.read_state("total").tolist()) == ([[1, 2, 3], [2]], [2, 3, 4, 5])
    assert not caplog.records


@pytest.mark.parametrize("bad", [inputs(CONTEXT), inputs(0, pick=WIDTH)], ids=["write", "lookup"])
def test_a_refusal_is_numpys_and_leaves_the_state_as_it_was(package, bad):
    messages = set()
    for engine in ("numpy", "native"):
        model = mlprogram.load(package, engine=engine)
        cache = model.make_state()
        cache.write_state("cache", noise(LAYERS, CONTEXT, WIDTH))
        with pytest.raises(InputError) as refusal:
            model.predict(bad, cache)
        messages.add(str(refusal.value))
        assert_array_equal(cache.read_state("cache"), noise(LAYERS, CONTEXT, WIDTH))
    assert len(messages) == 1


def test_shapes_that_clash_inside_the_program_are_refused_quietly_in_numpys_words(tmp_path, capfd):
    features = [ct.TensorType(name, (ct.RangeDim(1, 9),)) for name in "xy"]
    specs = tensor(symbol()), tensor(symbol())
    package = save(tmp_path, lambda x, y: mb.add(x=x, y=y, name="sum"), *specs, inputs=features)
    capfd.readouterr()
    with pytest.raises(InputError, match="add 'sum' cannot run on these inputs: operands could"):
        mlprogram.load(package, engine="native").predict({"x": noise(2), "y": noise(3)})
    assert capfd.readouterr().err == ""


def test_outputs_share_no_memory_with_inputs_weights_or_each_other(tmp_path):
    def build(x):
        y = mb.relu(x=x, name="y")
        return y, mb.identity(x=y, name="twin"), mb.identity(x=x, name="same")

    x = noise(8)
    outputs = mlprogram.load(save(tmp_path, build, tensor(8)), engine="native").predict({"x": x})
    outputs["y"][:] = outputs["same"][:] = -1
    assert_array_equal([outputs["twin"], x], [noise(8).clip(0), noise(8)])


def test_auto_chooses_the_kernels(package):
    assert mlprogram.load(package).engine == "native"


@pytest.mark.parametrize("unusable", ["", "0", "many"])
def test_threads_follow_omp_num_threads(monkeypatch, unusable):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    default = kernels.thread_count()
    monkeypatch.setenv("OMP_NUM_THREADS", unusable)
    assert kernels.thread_count() == default
    monkeypatch.setenv("OMP_NUM_THREADS", "37")
    assert kernels.thread_count() == 37
