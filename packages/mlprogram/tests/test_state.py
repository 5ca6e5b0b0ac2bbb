"""State on the portable engines: written in place, yet never seen half written or too new."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from tiny_programs import mb, noise, save, state, tensor

import mlprogram
from mlprogram import InputError

ROWS, WIDTH = 512, 512


@pytest.fixture(scope="module", params=["numpy", "native"])
def engine(request):
    return request.param


def at(index):
    return np.array([index], np.int32)


def write_row(cache, value, row, position):
    begin = mb.concat(values=[position, [0]], axis=0)
    end = mb.add(x=begin, y=[1, WIDTH])
    updated = mb.slice_update(x=value, update=row, begin=begin, end=end)
    return mb.coreml_update_state(state=cache, value=updated)


def cache_model(folder, engine, body):
    """`body` gets a function that writes the input row at a position, and the state's value."""

    def build(row, position, pick, cache):
        def write(value, scale=1):
            return write_row(cache, value, mb.mul(x=row, y=np.float16(scale)), position)

        return mb.gather(x=body(write, mb.read_state(input=cache)), indices=pick, name="y")

    index = {"dtype": "int32"}
    specs = tensor(1, WIDTH, dtype="fp16"), tensor(1, **index), tensor(1, **index)
    return mlprogram.load(save(folder, build, *specs, state(ROWS, WIDTH)), engine=engine)


@pytest.fixture(scope="module")
def model(tmp_path_factory, engine):
    return cache_model(
        tmp_path_factory.mktemp("cache"), engine, lambda write, old: write(write(old, 2))
    )


def call(model, cache, row, position, pick):
    return model.predict({"row": row, "position": at(position), "pick": at(pick)}, cache)["y"]


def filled(model):
    cache = model.make_state()
    cache.write_state("cache", noise(ROWS, WIDTH, seed=9))
    return cache, cache.read_state("cache")


def test_states_start_at_zero_and_keep_apart(model):
    first, second, row = model.make_state(), model.make_state(), noise(1, WIDTH)
    call(model, first, row, 3, 0)
    assert_array_equal(call(model, first, -row, 4, 3), row)
    assert_array_equal(call(model, second, -row, 4, 3), 0)


def test_a_write_does_not_copy_the_state(model):
    cache, row = model.make_state(), noise(1, WIDTH)
    tracemalloc.start()
    call(model, cache, row, 3, 3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < ROWS * WIDTH * 4 / 10


def keep_whole(write, old):
    return mb.sub(x=write(old), y=old)


def keep_view(write, old):
    view = mb.transpose(x=old, perm=[1, 0])
    new = write(old)
    return mb.sub(x=new, y=mb.transpose(x=view, perm=[1, 0]))


def keep_for_a_branch(write, old):
    new = write(old)
    always = mb.greater(x=mb.reduce_max(x=new), y=np.float16(-1))
    return mb.cond(
        pred=always, _true_fn=lambda: mb.sub(x=new, y=old), _false_fn=lambda: mb.abs(x=new)
    )


def keep_in_a_list(write, old):
    items = mb.make_list(elem_shape=(ROWS, WIDTH), dtype="fp16")
    items = mb.list_write(ls=items, index=0, value=old)
    new = write(old)
    return mb.sub(x=new, y=mb.list_read(ls=items, index=0))


def write_from_a_stale_value(write, old):
    write(old, 2)
    return mb.sub(x=write(old), y=old)


@pytest.mark.parametrize(
    "body", [keep_whole, keep_view, keep_for_a_branch, keep_in_a_list, write_from_a_stale_value]
)
def test_a_value_read_before_a_write_keeps_what_it_saw(tmp_path, engine, body):
    model, row = cache_model(tmp_path, engine, body), noise(1, WIDTH)
    cache, before = filled(model)
    difference = (row - before[5]).astype(np.float16)
    assert_array_equal(call(model, cache, row, 5, 5), difference)
    before[5] = row
    assert_array_equal(cache.read_state("cache"), before)


def test_two_states_can_swap(tmp_path, engine):
    def build(x, a, b):
        old_a, old_b = mb.read_state(input=a), mb.read_state(input=b)
        mb.coreml_update_state(state=a, value=old_b)
        mb.coreml_update_state(state=b, value=old_a)
        return mb.identity(x=old_a, name="y")

    model = mlprogram.load(save(tmp_path, build, tensor(1), state(4), state(4)), engine=engine)
    both = model.make_state()
    both.write_state("a", noise(4))
    returned = model.predict({"x": noise(1)}, both)["y"]
    assert_array_equal([both.read_state("a"), both.read_state("b")], [np.zeros(4), noise(4)])
    model.predict({"x": noise(1)}, both)
    assert_array_equal(returned, noise(4))


@pytest.mark.parametrize(
    ("width", "position", "pick", "message"),
    [
        (WIDTH + 1, 0, 0, "expected shape"),
        (WIDTH, ROWS, 0, "slice_update .* does not fit the slice"),
        (WIDTH, 0, ROWS, "gather 'y' .* out of bounds"),  # after both writes
    ],
)
def test_a_refused_call_leaves_the_state_as_it_was(model, width, position, pick, message):
    cache, before = filled(model)
    with pytest.raises(InputError, match=message):
        call(model, cache, noise(1, width), position, pick)
    assert_array_equal(cache.read_state("cache"), before)


def test_an_interrupted_call_leaves_the_state_as_it_was(model, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    cache, before = filled(model)
    monkeypatch.setattr("mlprogram.engines.numpy.features._output", interrupt)  # after the writes
    with pytest.raises(KeyboardInterrupt):
        call(model, cache, noise(1, WIDTH), 0, 0)
    assert_array_equal(cache.read_state("cache"), before)


def test_a_state_holds_fp16_values_and_is_read_as_a_copy(model):
    cache = model.make_state()
    cache.write_state("cache", np.full((ROWS, WIDTH), 0.1, np.float32))
    cache.read_state("cache")[...] = 7
    assert cache.read_state("cache").dtype == np.float32
    assert_array_equal(cache.read_state("cache"), np.float32(np.float16(0.1)))


def test_misuse_of_a_state_is_refused_as_core_ml_does(model, engine):
    cache, other = model.make_state(), mlprogram.load(model.path, engine=engine).make_state()
    with pytest.raises(InputError, match=r"expected float32 \[512, 512\], found float16"):
        cache.write_state("cache", np.zeros((ROWS, WIDTH), np.float16))
    with pytest.raises(InputError, match=r"found float32 \[512\]"):
        cache.write_state("cache", noise(WIDTH))
    with pytest.raises(InputError, match=r"no state 'keys'\. It has: cache"):
        cache.read_state("keys")
    with pytest.raises(InputError, match="keeps state"):
        call(model, None, noise(1, WIDTH), 0, 0)
    call(model, other, noise(1, WIDTH), 0, 0)  # it is declared alike
    assert other.read_state("cache").any()
    with pytest.raises(InputError, match="on another engine"):
        call(
            model,
            mlprogram.load(model.path, engine="numpy-fp16").make_state(),
            noise(1, WIDTH),
            0,
            0,
        )


def test_large_states_start_at_zero_and_share_nothing(tmp_path, engine):
    def build(row, position, cache):
        written = write_row(cache, mb.read_state(input=cache), row, position)
        return mb.reduce_sum(x=written, axes=[0], name="y")

    specs = tensor(1, WIDTH, dtype="fp16"), tensor(1, dtype="int32"), state(8 * ROWS, WIDTH)
    model = mlprogram.load(save(tmp_path, build, *specs), engine=engine)
    used, fresh, row = model.make_state(), model.make_state(), np.float16(noise(1, WIDTH))
    model.predict({"row": row, "position": at(0)}, state=used)
    for cache, times in ((used, 2), (fresh, 1)):
        found = model.predict({"row": row, "position": at(8 * ROWS - 1)}, state=cache)["y"]
        assert_array_equal(found, times * row[0])
