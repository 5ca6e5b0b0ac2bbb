"""What a release offered still works. `record_release.py` wrote the records, with that release."""

import json
import shutil
import tarfile

import numpy as np
import pytest
from manual_pages import app_of
from record_release import PERSONAL, RELEASES, first_codes
from shown_names import offered

import bundle_spec
from bundle_spec.spec.digests import is_verified

WITHDRAWN = {"onnx"}  # each has its upgrade step in its package's changelog
NUMPY = ("--engine", "numpy")


@pytest.fixture(scope="module", params=sorted(RELEASES.glob("[0-9]*")), ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def bundles(release, tmp_path_factory):
    with tarfile.open(release / "bundles.tar.xz") as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("released"), filter="data")
    return folder


@pytest.mark.parametrize(
    "record", sorted(RELEASES.glob("*/names.txt")), ids=lambda path: path.parent.name
)
def test_every_name_that_its_manual_showed_is_still_there(record):
    gone = set(record.read_text().splitlines()) - {" ".join(name) for name in offered()}
    assert {name.split()[-1] for name in gone} == WITHDRAWN


@pytest.mark.parametrize("model", ["zenz", "gemma-ru", "moss-tts", "omnivoice"])
def test_its_bundles_are_valid(bundles, model):
    assert {finding.rule for finding in bundle_spec.validate(bundles / model)} <= {
        "format-missing",  # they were built off a Mac,
        "license-missing",  # and without Meta's licence
    }


@pytest.mark.parametrize(
    ("model", "command"),
    [("zenz", ["convert", "にほんご"]), ("gemma-ru", ["chat", "Привет!", "--max-tokens", 3])],
)
def test_its_text_bundles_stay_verified_and_run(bundles, run_cli, model, command):
    session = bundle_spec.Session(bundles / model, engine="numpy")
    assert is_verified(session.manifest)
    assert session.manifest["probes"]
    assert bundle_spec.replay(session) == []
    result = run_cli(app_of(f"{model}-coreml"), command[0], session.path, *command[1:], *NUMPY)
    assert result.code == 0, result


def test_its_speech_bundles_and_voices_give_the_same_codes(bundles):
    expected, found = json.loads((bundles / "codes.json").read_text()), first_codes(bundles)
    assert found.keys() == expected.keys()
    for name, codes in expected.items():
        assert np.mean(np.equal(found[name], codes)) >= 0.9, name  # a near tie may flip


@pytest.fixture(scope="module")
def chat_bundles(tmp_path_factory):
    with tarfile.open(RELEASES / "0.3.0/bundles.tar.xz") as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("chat"), filter="data")
    return folder


@pytest.mark.parametrize("name", ["llm", "llm-pulled", "llm-used"])
def test_its_chat_bundle_and_the_pulled_copies_stay_verified_and_run(chat_bundles, run_cli, name):
    session = bundle_spec.Session(chat_bundles / name)
    assert {finding.rule for finding in bundle_spec.validate(session.path)} <= {"file-private"}
    assert (is_verified(session.manifest), bundle_spec.replay(session, fp16=False)) == (True, [])
    assert run_cli(app_of("llm-coreml"), "chat", session.path, "Hi", "--max-tokens", 3).code == 0


@pytest.mark.filterwarnings("ignore:Use .content=:DeprecationWarning")
def test_the_private_files_that_its_manifest_lists_are_not_sent(chat_bundles, hub, tmp_path):
    root = shutil.copytree(chat_bundles / "llm-used", tmp_path / "used")
    assert PERSONAL.keys() <= bundle_spec.Session(root).manifest["files"].keys()
    assert bundle_spec.push(root, "owner/chat", allow=["push-replay"]).commit
    files = hub.repositories["owner/chat"].files()
    assert (PERSONAL.keys() & files, b"PRIVATE" in b"".join(files.values())) == (
        {"usage.md"},
        False,
    )
    assert {name: (root / name).read_text() for name in PERSONAL} == PERSONAL
