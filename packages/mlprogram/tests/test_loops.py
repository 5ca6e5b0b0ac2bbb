"""A loop that does not end is named, and one that only looks so is left to run."""

import numpy as np
import pytest
from tiny_programs import mb, save, state, tensor

import mlprogram
from mlprogram.engines.numpy import model as interpreter

each_engine = pytest.mark.parametrize("engine", ["numpy", "numpy-fp16", "native"])


def loop(body, *variables, name="loop"):
    """Runs while its first variable is under 10."""

    def test(first, *others):
        return mb.logical_not(x=mb.greater_equal(x=mb.squeeze(x=first), y=10.0))

    return mb.while_loop(_cond=test, _body=body, loop_vars=variables, name=name)


def counting(x, step):
    """Its second variable changes at every step, and the test never reads it."""
    _, count = loop(lambda x, n: (mb.add(x=x, y=step), mb.add(x=n, y=1.0)), x, np.float32([0]))
    return mb.identity(x=count, name="y")


def run(folder, build, engine, x=0, step=1):
    model = mlprogram.load(save(folder, build, tensor(1), tensor(1)), engine=engine)
    return model.predict({"x": np.float32([x]), "step": np.float32([step])})["y"].item()


@each_engine
@pytest.mark.parametrize(("x", "step"), [(0, 0), (np.nan, 1), (-1e9, 1)])
def test_a_loop_that_gets_nowhere_is_refused_at_once(tmp_path, engine, x, step):
    with pytest.raises(mlprogram.InputError, match=r"mlpackage: while_loop 'loop'.*never end"):
        run(tmp_path, counting, engine, x, step)


@each_engine
def test_a_loop_may_take_as_many_steps_as_the_limit_and_no_more(tmp_path, engine, monkeypatch):
    monkeypatch.setattr(interpreter, "MOST_LOOP_STEPS", 1000)
    model = mlprogram.load(save(tmp_path, counting, tensor(1), tensor(1)), engine=engine)
    for x, step in [(-991, 1), (0, -1)]:
        with pytest.raises(mlprogram.UnsupportedError, match=r"while_loop 'loop'.* 1,000 steps"):
            model.predict({"x": np.float32([x]), "step": np.float32([step])})
    assert model.predict({"x": np.float32([-990]), "step": np.float32([1])})["y"] == 1000


def test_nested_loops_share_the_limit(tmp_path, monkeypatch):
    def build(x, step):
        def body(x):
            return mb.add(x=x, y=mb.real_div(x=counting(np.float32([0]), step), y=10.0))

        return mb.identity(x=loop(body, x, name="outer"), name="y")

    monkeypatch.setattr(interpreter, "MOST_LOOP_STEPS", 100)
    with pytest.raises(mlprogram.UnsupportedError, match="100 steps"):
        run(tmp_path, build, "numpy")


def test_a_test_that_another_variable_reaches_later_is_not_refused(tmp_path):
    def build(x, step):
        results = loop(lambda a, b, c: (mb.abs(x=b), mb.abs(x=c), mb.add(x=c, y=step)), x, x, x)
        return mb.identity(x=results[2], name="y")

    assert run(tmp_path, build, "numpy") == 12


def test_a_loop_that_waits_for_chance_is_not_refused(tmp_path):
    def build(x, step):
        def body(x):
            return mb.floor(x=mb.random_uniform(shape=[1], low=9.0, high=10.01))

        return mb.identity(x=loop(body, x), name="y")

    np.random.seed(0)
    assert run(tmp_path, build, "numpy", x=9) == 10


def test_a_refused_loop_leaves_the_state_as_it_was(tmp_path):
    def build(x, step, kept):
        mb.coreml_update_state(state=kept, value=mb.cast(x=x, dtype="fp16"))
        return counting(x, step)

    model = mlprogram.load(save(tmp_path, build, tensor(1), tensor(1), state(1)), engine="numpy")
    kept = model.make_state()
    with pytest.raises(mlprogram.InputError, match="never end"):
        model.predict({"x": np.float32([3]), "step": np.float32([0])}, kept)
    assert kept.read_state("kept") == 0
