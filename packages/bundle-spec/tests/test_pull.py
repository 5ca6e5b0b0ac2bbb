"""`pull`, and Hub ids as BUNDLE, with huggingface_hub's own client against the loopback Hub."""

import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from bundle_edits import contents, load, put, rules
from huggingface_hub import constants
from loopback_hub import RefusalError
from toy_bundle import WEIGHTS

from bundle_spec import BundleError, Session, diff, init, pull, replay, validate
from bundle_spec.errors import HubError
from bundle_spec.hub import pull as pulling

REPOSITORY = "owner/toy"
LARGE = f"head.mlpackage/{WEIGHTS}"


@pytest.fixture
def repository(hub, toy):
    return hub.add(REPOSITORY, {**contents(toy), "README.md": b"The card."})


@pytest.fixture
def out(tmp_path):
    return tmp_path / "модели" / "my copy"


def release_update(repository, bundle):
    """Other weights for `head`, and one file less."""
    (bundle / LARGE).write_bytes((bundle / LARGE).read_bytes()[:-1] + b"\x11")
    (bundle / "voices/é.json").unlink()
    init(bundle, version="1.1.0")
    return repository.commit({**contents(bundle), "README.md": b"The new card."})


def test_a_pull_gives_real_files_from_one_commit(cli, hub, repository, toy, out):
    first = repository.branches["main"]
    hub.intercept("/resolve/", lambda: repository.commit({}), times=1)
    result = cli("pull", REPOSITORY, "--out", out)
    assert (result.code, result.out.strip()) == (0, str(out.resolve()))
    assert contents(out) == {**contents(toy), "README.md": b"The card."}
    assert not any(path.is_symlink() for path in out.rglob("*"))
    assert all(f"/resolve/{first}/" in line for line in hub.requests if "/resolve/" in line)
    assert validate(out) == []


def test_equal_files_are_fetched_once_and_stay_separate(hub, repository, out):
    pull(REPOSITORY, out=out)
    twins = [f"{name}.mlpackage/{WEIGHTS}" for name in ("decode", "prefill")]
    assert sum(path in twins for path in hub.downloads) == 1
    assert not (out / twins[0]).samefile(out / twins[1])


def test_a_variant_comes_alone_and_can_be_validated_and_replayed(hub, repository, out):
    pull(REPOSITORY, out=out, variant="small")
    assert not (out / "prefill.mlpackage").exists()
    assert "rope.npy" not in hub.downloads
    assert rules(validate(out)) == {"variant-copy"}
    assert replay(Session(out, engine="numpy")) == []
    with pytest.raises(BundleError, match=r"no variant 'tiny'\. It has: small, fast"):
        pull(REPOSITORY, out=out, variant="tiny")


def test_an_update_fetches_what_changed_and_keeps_what_a_person_added(hub, repository, bundle, out):
    pull(REPOSITORY, out=out)
    (out / "notes.txt").write_text("mine")
    release_update(repository, bundle)
    hub.requests.clear()
    result = pull(REPOSITORY, out=out)
    assert sorted(hub.downloads) == ["README.md", "bundle.json", LARGE]
    assert result.download_bytes == sum(len(repository.files()[path]) for path in hub.downloads)
    assert contents(out) == {
        **contents(bundle),
        "README.md": b"The new card.",
        "notes.txt": b"mine",
        "bundle.json": (out / "bundle.json").read_bytes(),
    }
    assert load(out)["files"].keys() == load(bundle)["files"].keys()
    assert rules(validate(out), "error") == set()


def test_a_card_that_was_edited_here_is_kept(repository, bundle, out):
    pull(REPOSITORY, out=out)
    (out / "README.md").write_text("My words.")
    release_update(repository, bundle)
    pull(REPOSITORY, out=out)
    assert (out / "README.md").read_text() == "My words."


def test_a_second_pull_mends_a_damaged_copy(repository, out):
    pull(REPOSITORY, out=out)
    (out / "embed.bin").write_bytes(bytes(512))
    assert pull(REPOSITORY, out=out).download_bytes == 512
    assert validate(out) == []


def test_a_dropped_connection_is_resumed(hub, repository, out):
    hub.intercept(LARGE, "cut", times=1)
    pull(REPOSITORY, out=out)
    assert any(path.startswith(f"{LARGE} bytes=") for path in hub.downloads)
    assert validate(out) == []


def test_a_failed_pull_leaves_the_old_copy_and_the_next_resumes(cli, hub, repository, bundle, out):
    pull(REPOSITORY, out=out)
    before = contents(out)
    release_update(repository, bundle)
    hub.intercept(LARGE, "cut", times=1)
    hub.intercept(LARGE, "drop")
    result = cli("pull", REPOSITORY, "--out", out)
    assert (result.code, "connection to the Hub failed" in result.err) == (2, True)
    assert contents(out) == before

    hub.interceptions.clear()
    assert pull(REPOSITORY, out=out).download_bytes < (bundle / LARGE).stat().st_size * 0.6
    assert load(out)["version"] == "1.1.0"
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize(("mishap", "code"), [("a full disk", 2), ("Ctrl-C", 130)])
def test_a_stopped_pull_leaves_the_old_copy(
    cli, hub, repository, bundle, out, full_disk, monkeypatch, mishap, code
):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    pull(REPOSITORY, out=out)
    before = contents(out)
    release_update(repository, bundle)
    with monkeypatch.context() as patch, full_disk(300):
        if mishap == "Ctrl-C":
            patch.setattr("huggingface_hub.file_download.http_get", interrupt)
        result = cli("pull", REPOSITORY, "--out", out)
    assert (result.code, str(out) in result.err) == (code, mishap == "a full disk")
    assert (contents(out), hub.waits) == (before, [])
    pull(REPOSITORY, out=out)
    assert (load(out)["version"], list(out.parent.iterdir())) == ("1.1.0", [out])


@pytest.mark.parametrize("path", [LARGE, "config.json"])
@pytest.mark.parametrize("declared", [True, False])
def test_wrong_bytes_are_refused_by_either_hash(hub, repository, out, path, declared):
    if not declared:
        repository.commit({k: v for k, v in repository.files().items() if k != "bundle.json"})
    hub.intercept(f"/{path}$", "corrupt", times=1)
    with pytest.raises(HubError, match=f"{path} came with other bytes"):
        pull(REPOSITORY, out=out)
    assert not out.exists()
    pull(REPOSITORY, out=out)
    assert (out / path).read_bytes() == repository.files()[path]


def test_a_repository_with_no_manifest_can_be_pulled_twice_and_opened(hub, toy, out):
    files = {path: data for path, data in contents(toy).items() if path.startswith("head.")}
    repository = hub.add(REPOSITORY, {**files, "old.txt": b"1"})
    pull(REPOSITORY, out=out)
    repository.commit(files)
    pull(REPOSITORY, out=out)
    assert contents(out) == files

    def layout(draft):
        draft.add_graph("head", "head.mlpackage", role="head", compute_units="all")

    assert Session(REPOSITORY, engine="numpy", layout=layout).model("head").function == "t1"


def test_a_file_that_the_hub_lacks_is_named(repository, out):
    repository.commit({k: v for k, v in repository.files().items() if k != "tokenizer.json"})
    with pytest.raises(BundleError, match=r"tokenizer\.json: expected .* found no such file"):
        pull(REPOSITORY, out=out)


@pytest.mark.parametrize(
    "path",
    ["../outside", ".git/config", ".GIT/config", ".g\u200cit/config", "a/.Git/x", ".CACHE/x"],
)
def test_a_manifest_cannot_send_a_file_elsewhere(repository, bundle, out, path):
    put(bundle, "/files", lambda files: {**files, path: files["LICENSE"]})
    repository.commit({**contents(bundle), path: (bundle / "LICENSE").read_bytes()})
    with pytest.raises(BundleError, match="leaves the bundle"):
        pull(REPOSITORY, out=out)
    assert not (out / path).resolve().exists()


@pytest.mark.parametrize(
    "path", ["Bundle.JSON", "readme.md", "notice", "Voices/a", "voices/e\u0301.json"]
)
def test_names_that_are_one_on_a_mac_are_refused(repository, bundle, out, path):
    put(bundle, "/files", lambda files: {**files, path: files["LICENSE"]})
    repository.commit(
        {**contents(bundle), "README.md": b"", path: (bundle / "LICENSE").read_bytes()}
    )
    with pytest.raises(BundleError, match="one name on a Mac"):
        pull(REPOSITORY, out=out)


@pytest.mark.parametrize("request_", ["/revision/", "/tree/", "/config.json"])
def test_a_rate_limit_is_waited_out(hub, repository, out, request_):
    hub.intercept(request_, RefusalError(429, RateLimit='"api";r=0;t=240'), times=1)
    pull(REPOSITORY, out=out)
    assert (validate(out), hub.waits) == ([], [241])


def test_a_folder_of_other_things_is_not_replaced(repository, out):
    out.mkdir(parents=True)
    (out / "thesis.tex").write_text("years of work")
    with pytest.raises(BundleError, match="not a bundle"):
        pull(REPOSITORY, out=out)
    assert contents(out) == {"thesis.tex": b"years of work"}


@pytest.mark.parametrize(
    ("address", "status", "words"),
    [
        ("owner/other", None, "no such repository"),
        (f"{REPOSITORY}@next", None, "no branch, tag or commit 'next'"),
        (REPOSITORY, 429, "Too many requests"),
        (REPOSITORY, "drop", "connection to the Hub failed"),
        ("toy", None, "expected owner/name"),
    ],
)
def test_a_refusal_is_one_message(cli, hub, repository, address, status, words):
    hub.intercept("/revision/", status)
    result = cli("pull", address)
    assert (result.code, result.out, words in result.err) == (2, "", True)


def test_a_private_repository_asks_for_a_login(cli, repository, monkeypatch):
    repository.private = True
    monkeypatch.delenv("HF_TOKEN")
    assert "hf auth login" in cli("pull", REPOSITORY).err


@pytest.mark.parametrize("how", ["the network is down", "HF_HUB_OFFLINE is set"])
def test_commands_take_a_hub_id_and_work_offline_afterwards(cli, hub, repository, monkeypatch, how):
    assert json.loads(cli("inspect", REPOSITORY, "--json").out)["manifest"]["name"] == "toy"
    hub.intercept("", "drop")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", "OFFLINE" in how)
    for command in (["validate"], ["lint"], ["replay", "--engine", "numpy"], ["diff", REPOSITORY]):
        result = cli(*command, REPOSITORY)
        assert (result.code, "Using the copy of commit" in result.err) == (0, True)
    assert hub.waits == []


def test_an_update_does_not_change_the_files_of_an_open_session(hub, repository, bundle):
    old = Session(REPOSITORY)
    before = contents(old.path)
    release_update(repository, bundle)
    hub.requests.clear()
    assert Session(REPOSITORY).manifest["version"] == "1.1.0"
    assert (contents(old.path), len(hub.downloads)) == (before, 3)


@pytest.mark.parametrize("kept_for", [None, "a pin", "a new file", "an edited card", "an edit"])
def test_an_old_copy_leaves_the_cache_after_a_week(repository, bundle, monkeypatch, kept_for):
    old = Session(REPOSITORY).path
    if kept_for == "a pin":
        Session(f"{REPOSITORY}@{old.name}")
    elif kept_for == "a new file":
        (old / "notes.txt").write_text("mine")
    elif kept_for == "an edited card":
        (old / "README.md").write_text("mine")
        pull(REPOSITORY)
    elif kept_for == "an edit":
        init(old, version="1.0.1")
    os.utime(old, (0, 0))  # the week counts from the update, not from the download
    (broken_off := old.with_name(f".{'0' * 40}.download")).mkdir()
    release_update(repository, bundle)
    new = Session(REPOSITORY).path
    assert (old.exists(), broken_off.exists()) == (True, True)

    monkeypatch.setattr(pulling, "time", SimpleNamespace(time=lambda: time.time() + 8 * 24 * 3600))
    assert Session(REPOSITORY).path == new
    expected = {"refs", new.name, *([old.name] if kept_for else [])}
    assert {path.name for path in new.parent.iterdir()} == expected


@pytest.mark.parametrize(
    ("command", "file", "words"),
    [
        ("validate", "model.safetensors", "no Core ML model"),
        ("inspect", "model.safetensors", "no Core ML model"),
        ("replay", LARGE, "`coreml-bundle pull owner/other --out DIR`"),
        ("replay", "README.md", "Is it on another branch?"),
        ("replay", LARGE, "there is no bundle.json"),
    ],
)
def test_a_repository_of_no_use_is_refused_before_any_download(cli, hub, command, file, words):
    hub.add("owner/other", {file: b"gigabytes"})
    result = cli(command, "owner/other")
    assert (result.code, words in result.err, hub.downloads) == (2, True, [])


def test_a_cached_commit_needs_no_request(hub, repository):
    commit = pull(REPOSITORY).commit
    hub.requests.clear()
    assert (validate(f"{REPOSITORY}@{commit}"), hub.requests) == ([], [])


def test_the_cache_keeps_to_the_variant_that_was_pulled(repository, bundle):
    pull(REPOSITORY, variant="small")
    release_update(repository, bundle)
    session = Session(REPOSITORY)
    assert (session.manifest["version"], session.has_graph("prefill")) == ("1.1.0", False)


def test_a_mistyped_path_does_not_reach_the_hub(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "dist").mkdir()
    for argument in ("dist/tyo", "./owner/toy", Path("owner/toy")):
        with pytest.raises(BundleError, match="no such folder"):
            validate(argument)
    assert hub.requests == []


@pytest.mark.parametrize("declared", [True, False])
def test_diff_reads_a_published_bundle_without_its_weights(hub, repository, toy, declared):
    if not declared:
        repository.commit({k: v for k, v in repository.files().items() if k != "bundle.json"})
    assert diff(REPOSITORY, toy).compatible
    assert not any(path.endswith("weight.bin") for path in hub.downloads)


def test_a_first_use_lists_the_repository_once(hub, repository):
    Session(REPOSITORY)
    listings = [line for line in hub.requests if "/tree/" in line]
    assert len(listings) == len(set(listings)) > 0
