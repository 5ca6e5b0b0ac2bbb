"""`coreml-bundle compare`, on a bundle's probes and on saved inputs."""

import json

import numpy as np
import pytest
from toy_bundle import MIX, ROWS, WEIGHTS, WIDTH

import bundle_spec


@pytest.fixture
def spoiled(bundle):
    """The toy, with the one matrix of `decode` doubled."""
    file = bundle / "decode.mlpackage" / WEIGHTS
    assert MIX.tobytes() in file.read_bytes()
    file.write_bytes(file.read_bytes().replace(MIX.tobytes(), (2 * MIX).tobytes()))
    return bundle


def test_probes_find_the_graph_and_follow_its_error_into_the_next(cli, toy, spoiled, tmp_path):
    result = cli("compare", toy, spoiled, "--json", "--report", tmp_path / "page.html")
    worst, *others = json.loads(result.out)["ops"]
    assert (result.code, worst["where"]) == (0, "decode.mlpackage:main:hidden")
    assert (worst["own_error"], "layer" in worst) == (pytest.approx(1), True)
    assert {op["own_error"] for op in others} == {0}
    inherited = {op["where"]: op["accumulated_error"] for op in others if op["accumulated_error"]}
    assert inherited == {"head.mlpackage:t1:logits": pytest.approx(1)}
    assert (tmp_path / "page.html").read_text("utf-8").count("<polyline") == 4


def test_saved_inputs_are_calls_on_one_state(cli, toy, spoiled, tmp_path):
    np.savez(first := tmp_path / "first.npz", x=ROWS[:1], cache=ROWS[1:2])
    np.savez_compressed(second := tmp_path / "second.npz", x=np.ones((1, WIDTH), np.int64))
    forms = toy / "decode.mlpackage", spoiled / "decode.mlpackage"
    result = cli("compare", *forms, "--inputs", first, "--inputs", second)
    assert result.out.splitlines()[1].split() == [
        *("100%", "100%", "linear", "hidden", "decode.mlpackage:main:hidden")
    ]


def test_saved_inputs_choose_the_graph_of_a_bundle(cli, toy, tmp_path):
    np.savez(file := tmp_path / "in.npz", hidden=ROWS[:2])
    options = ("--inputs", file, "--function", "t2", "--engine", "numpy-fp16", "--json")
    (op,) = json.loads(cli("compare", toy, toy, *options).out)["ops"]
    assert op["where"] == "head.mlpackage:t2:logits"
    assert 0 < op["own_error"] < 2**-11

    np.savez(file, x=ROWS[:1])
    result = cli("compare", toy, toy, "--inputs", file)
    assert (result.code, "expected one graph that takes x, found 2" in result.err) == (2, True)


@pytest.mark.parametrize("kind", ["npy", "pickled", "cut", "empty"])
def test_a_file_that_is_no_archive_of_numbers_is_named(cli, toy, tmp_path, kind):
    file = tmp_path / "in.npz"
    with file.open("wb") as stream:
        if kind == "npy":
            np.save(stream, ROWS)
        elif kind != "empty":
            np.savez(stream, hidden=ROWS if kind == "cut" else {"a": 1})
            stream.truncate(200 if kind == "cut" else None)
    result = cli("compare", toy, toy, "--inputs", file)
    assert (result.code, f"{file}: expected arrays of numbers" in result.err) == (2, True)


def test_with_no_inputs_there_must_be_probes(cli, toy, bundle):
    with bundle_spec.edit(bundle) as draft:
        draft.manifest["probes"] = []
    assert cli("compare", bundle, toy).code == 0
    assert "neither has a probe" in cli("compare", bundle, bundle).err
    assert "Give --inputs" in cli("compare", toy / "head.mlpackage", toy).err
