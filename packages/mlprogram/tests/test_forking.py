"""A model that was used before a fork works after it, or says why it cannot."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from tiny_programs import mb, noise, save, state, tensor

import mlprogram

WIDTH = 256
CONTEXT = 4096  # so that the state is large enough to be a mapping of its own

PARENT = f"""
import gc, multiprocessing, os, sys
import numpy as np
import mlprogram

def load():
    return mlprogram.load(sys.argv[1], engine=sys.argv[2])

def predict(state=None):
    x = np.linspace(0, 1, {CONTEXT * WIDTH}, dtype=np.float32).reshape(-1, {WIDTH})
    return model.predict({{"x": x}}, state or model.make_state())["y"].tobytes()

def fork():
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
    return not child

model = load()
state = model.make_state()
first, second = predict(state), predict(state)
state = model.make_state()
assert predict(state) == first != second
"""
CHILDREN = {
    "exits": "if fork(): sys.exit()",
    "frees it": "if fork(): del model, state; gc.collect(); sys.exit()",
    "carries on": "if fork(): sys.exit(predict(state) != second)",
    "loads again": "if fork(): model = load(); sys.exit(predict() != first)",
    "forks too": "if fork(): predict(); fork(); sys.exit(predict() != first)",
    "is a pool": """with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
    assert pool.map(predict, [None] * 3) == [first] * 3""",
}


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    def build(x, total):
        x = mb.add(x=mb.read_state(input=total), y=mb.cast(x=x, dtype="fp16"))
        x = mb.coreml_update_state(state=total, value=x)
        return mb.linear(x=x, weight=noise(8, WIDTH).astype(np.float16), name="y")

    specs = tensor(CONTEXT, WIDTH), state(CONTEXT, WIDTH)
    return save(tmp_path_factory.mktemp("forked"), build, *specs)


@pytest.mark.skipif(
    sys.platform != "linux", reason="platform: a Mac's own libraries do not survive a fork"
)
@pytest.mark.parametrize(
    ("engine", "child"), [*(("native", name) for name in CHILDREN), ("numpy", "carries on")]
)
def test_a_forked_child_works_and_leaves_its_parent_as_it_was(package, engine, child):
    program = f"{PARENT}\n{CHILDREN[child]}\nassert predict(state) == second"
    command = [sys.executable, "-c", program, package, engine]
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    with subprocess.Popen(command, env=environment, start_new_session=True) as parent:
        try:
            assert parent.wait(timeout=60) == 0
        finally:
            if parent.poll() is None:
                os.killpg(parent.pid, signal.SIGKILL)


def test_core_ml_is_refused_in_a_fork_of_its_user(package, fake_mac, monkeypatch):
    model = mlprogram.load(package, engine="coreml")
    total, x = model.make_state(), noise(CONTEXT, WIDTH)
    calls = [
        lambda: mlprogram.load(package, engine="coreml"),
        model.make_state,
        lambda: model.predict({"x": x}, total),
        lambda: total.read_state("total"),
        lambda: total.write_state("total", x),
    ]
    child = os.getpid() + 1
    monkeypatch.setattr(os, "getpid", lambda: child)
    for call in calls:
        with pytest.raises(mlprogram.UnsupportedError, match=r"forked .*spawn"):
            call()
