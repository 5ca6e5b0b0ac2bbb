import json
import sys
from importlib import metadata

import pytest

from coreml_model_kit.checkpoint.upstream import Upstream
from coreml_model_kit.errors import CheckpointError, InstallError
from coreml_model_kit.jobs import extras

UPSTREAM = Upstream(
    repository="owner/model",
    revision="abc",
    files=["*.json"],
    write_stand_in=lambda folder: (folder / "config.json").write_text("toy"),
)


@pytest.fixture
def downloads(monkeypatch, tmp_path):
    calls = []

    def download(repository, *, revision, **_):
        calls.append((repository, revision))
        return tmp_path / f"commit-of-{revision}"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    return calls


def recorded(location, **options):
    with UPSTREAM.open(location, **options) as checkpoint:
        return {"sources": {"checkpoint": checkpoint.source}}


def test_upstream_is_pinned_and_other_repositories_are_recorded_by_commit(downloads):
    recorded(None)
    recorded("owner/model")
    with UPSTREAM.reopen(recorded("other/model@v2")):
        assert downloads == [
            ("owner/model", "abc"),
            ("owner/model", "abc"),
            ("other/model", "v2"),
            ("other/model", "commit-of-v2"),
        ]


def test_a_local_folder_is_found_again_though_its_path_is_not_published(tmp_path):
    folder = tmp_path / "私の model"
    folder.mkdir()
    (folder / "config.json").write_text("mine")
    manifest = recorded(folder)
    assert str(tmp_path) not in json.dumps(manifest)
    with UPSTREAM.reopen(manifest) as checkpoint:
        assert checkpoint.folder == folder

    folder.rename(tmp_path / "moved")
    with (
        pytest.raises(CheckpointError, match=r"私の model.*--checkpoint"),
        UPSTREAM.reopen(manifest),
    ):
        pass


def test_a_snapshot_in_the_hubs_cache_is_credited_by_name_and_read_in_place(tmp_path, downloads):
    (folder := tmp_path / "models--some-one--a.model/snapshots" / ("c" * 40)).mkdir(parents=True)
    (folder / "config.json").write_text("cached")
    source = (manifest := recorded(folder))["sources"]["checkpoint"]
    assert (source["location"], source["revision"]) == ("some-one/a.model", "c" * 40)
    with UPSTREAM.reopen(manifest) as checkpoint:
        assert (checkpoint.folder, downloads) == (folder, [])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_upstreams_loaders_get_no_byte_order_mark(tmp_path, encoding):
    (tmp_path / "config.json").write_text('"é"', encoding)
    (tmp_path / "weights.bin").write_bytes(b"\xff\xfe")
    with UPSTREAM.reopen(recorded(tmp_path)) as checkpoint:
        assert (checkpoint.folder / "config.json").read_bytes() == '"é"'.encode()
        assert (checkpoint.folder / "weights.bin").read_bytes() == b"\xff\xfe"
    assert (tmp_path / "config.json").read_bytes() == '"é"'.encode(encoding)


def test_a_download_takes_only_what_is_needed(hub):
    hub.add("other/model", {"config.json": b"{}", "big.bin": b"1", "onnx/config.json": b"{}"})
    with UPSTREAM.open("other/model") as checkpoint:
        assert (checkpoint.folder / "config.json").read_bytes() == b"{}"
    assert hub.downloads == ["config.json"]


@pytest.mark.parametrize(
    ("name", "action", "cause"),
    [
        ("other/typo", None, "no such repository"),
        ("other/model@next", None, "no branch, tag or commit 'next'"),
        ("other/model", 401, "hf auth login"),
        ("other/model", "drop", "connection to the Hub failed"),
    ],
)
def test_a_download_that_fails_names_its_cause(hub, name, action, cause):
    hub.add("other/model", {"config.json": b"{}"})
    hub.intercept("", action)
    with pytest.raises(CheckpointError, match=f"{cause}.*--checkpoint"):
        recorded(name)


def test_the_stand_in_is_written_again_for_verifying():
    with UPSTREAM.reopen(recorded(None, stand_in=True)) as checkpoint:
        assert (checkpoint.folder / "config.json").read_text() == "toy"


def test_a_mistyped_path_is_not_looked_up_on_the_hub(downloads, tmp_path):
    with pytest.raises(CheckpointError, match="expected a folder or owner/name"):
        recorded(tmp_path / "typo")
    with pytest.raises(CheckpointError, match="not both"):
        recorded(tmp_path, stand_in=True)
    assert not downloads


def test_a_missing_extra_gives_a_command_that_names_none_of_our_packages(monkeypatch):
    requires = {
        "a": [
            "numpy",
            "x; os_name != ''",
            "coreml-model-kit[build]; extra == 'verify'",
            "torch>=2; extra == 'verify'",
        ],
        "coreml-model-kit": ["safetensors; extra == 'build'", "other; extra == 'else'"],
    }
    monkeypatch.setattr(metadata, "requires", requires.get)
    monkeypatch.setattr(sys, "executable", "/my env/python")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(InstallError) as raised:
        extras.require_extra("a", "verify")
    command = "uv pip install --python '/my env/python' safetensors 'torch>=2'"
    assert str(raised.value) == f"This needs torch, from a[verify]. Run: {command}"


def test_a_note_that_was_cut_off_does_not_stand_for_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (folder := tmp_path / "model").mkdir()
    manifest = recorded(folder)
    next((tmp_path / "cache").rglob("sources/*")).write_bytes(b"")
    with pytest.raises(CheckpointError, match="does not know"), UPSTREAM.reopen(manifest):
        pass
