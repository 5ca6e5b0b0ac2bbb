"""A chat bundle knows which model it is, and a rebuild keeps what a person set."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import time

import pytest
from bundle_edits import contents, load, rules
from llm_support import build, write_checkpoint
from record_release import RELEASES

import bundle_spec
import llm_coreml
from bundle_spec import BundleError
from coreml_model_kit.scratch import scratch_folder

SMALL = {"context": 16, "prefill_length": 4, "bits": 16}


@pytest.fixture
def trained(random, tmp_path):
    return shutil.copytree(random.bundle, tmp_path / "out")


def test_it_is_named_after_its_checkpoint(random, toy):
    assert (load(random.bundle)["name"], load(toy)["name"]) == ("checkpoint", "stand-in")


@pytest.mark.parametrize("other", ["a toy", "another name", "the same name", "a pull"])
def test_another_models_folder_is_refused(trained, tmp_path, hub, other):
    before, folder = contents(trained), tmp_path / ("checkpoint" if "same" in other else "other")
    write_checkpoint(folder, seed=1)
    if other == "a pull":
        hub.add("owner/other", contents(build(folder, **SMALL)))
    attempts = {
        "a toy": lambda: llm_coreml.build(trained, stand_in=True, **SMALL),
        "a pull": lambda: bundle_spec.pull("owner/other", out=trained),
    }
    with pytest.raises(BundleError, match="holds another bundle"):
        attempts.get(other, lambda: llm_coreml.build(trained, checkpoint=folder, **SMALL))()
    assert contents(trained) == before


def test_a_toy_gives_way_to_a_model(toy, random, tmp_path):
    out = llm_coreml.build(
        shutil.copytree(toy, tmp_path / "out"), checkpoint=random.checkpoint, **SMALL
    )
    assert (load(out)["name"], load(out)["licenses"][0]["id"]) == ("checkpoint", "Apache-2.0")


def test_a_rebuild_keeps_the_name_version_licence_and_changelog(random, trained, hub, caplog):
    (trained / "LICENSE").write_text("My terms.")
    bundle_spec.init(trained, name="my-model", version="2.0.0", license="CC-BY-NC-4.0")
    bundle_spec.push(trained, "owner/mine", revision="staging", changelog=True)
    changelog = (trained / "CHANGELOG.md").read_text()
    for _ in range(2):
        manifest = load(llm_coreml.build(trained, checkpoint=random.checkpoint, **SMALL))
    assert (manifest["name"], manifest["version"]) == ("my-model", "2.0.0")
    assert [terms["id"] for terms in manifest["licenses"]] == ["CC-BY-NC-4.0"]
    assert (trained / "LICENSE").read_text() == "My terms."
    assert ((trained / "CHANGELOG.md").read_text(), "CHANGELOG.md" in manifest["files"]) == (
        changelog,
        True,
    )
    assert bundle_spec.validate(trained) == []
    llm_coreml.build(trained, checkpoint=random.checkpoint, version="3.0.0", **SMALL)
    assert load(trained)["version"] == "3.0.0"


@pytest.mark.parametrize("name", ["llm", "llm-pulled", "llm-used"])
def test_a_bundle_that_is_named_llm_coreml_is_rebuilt_in_place(tmp_path, name):
    with tarfile.open(RELEASES / "0.3.0/bundles.tar.xz") as archive:
        archive.extractall(tmp_path / "released", filter="data")
    out = tmp_path / "released" / name
    with bundle_spec.edit(out) as draft:  # as that release's commands recorded a measurement
        draft.write_json("performance.json", {"tokens": 1})
    write_checkpoint(tmp_path / "llm")  # the name of the folder that it was built from
    assert load(out)["name"] == "llm-coreml"
    llm_coreml.build(out, checkpoint=tmp_path / "llm", **SMALL)
    assert (load(out)["name"], bundle_spec.validate(out)) == ("llm", [])
    assert json.loads((out / "performance.json.orig").read_text()) == {"tokens": 1}
    assert ("usage.md" in load(out)["files"]) == (out / ".env").exists() == (name == "llm-used")


@pytest.mark.parametrize(
    "options",
    [
        {"calibration": "none"},
        {"context": [16, 64]},
        {"context": 40},
        {"prefill_length": 8},
    ],
    ids=str,
)
def test_an_app_that_follows_its_config_is_not_broken_by_other_build_options(tmp_path, options):
    usual = {"stand_in": True, "context": [16, 32], "prefill_length": 4, "calibration": "none"}
    old = llm_coreml.build(
        tmp_path / "old", **usual | ({"calibration": "self"} if "calibration" in options else {})
    )
    result = bundle_spec.diff(old, llm_coreml.build(tmp_path / "new", **usual | options))
    assert rules(result.findings, "error") == set()


def test_but_it_is_by_a_function_that_takes_other_inputs(random, tmp_path):
    write_checkpoint(tmp_path / "checkpoint", "mistral", sliding_window=5)
    result = bundle_spec.diff(random.bundle, build(tmp_path / "checkpoint", context=40))
    assert "input-required" in rules(result.findings, "error")


def test_the_next_build_removes_what_a_killed_one_left(tmp_path, monkeypatch):
    script = """
import os, sys, llm_coreml
from coreml_model_kit.converter.graph import package
package._make_reproducible = lambda *_: os.kill(os.getpid(), 9)
llm_coreml.build(sys.argv[1], stand_in=True, bits=16, context=16)
"""
    (temporary := tmp_path / "tmp").mkdir()
    command = [sys.executable, "-c", script, tmp_path / "dist/out"]
    killed = subprocess.run(command, env=os.environ | {"TMPDIR": str(temporary)})
    assert (killed.returncode, len(list(temporary.iterdir()))) == (-signal.SIGKILL, 1)
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    with scratch_folder() as in_use:
        os.utime(in_use, (0, time.time() - 60))
        out = llm_coreml.build(tmp_path / "dist/out", stand_in=True, **SMALL)
        assert list(temporary.iterdir()) == [in_use]
    assert list(out.parent.iterdir()) == [out]
