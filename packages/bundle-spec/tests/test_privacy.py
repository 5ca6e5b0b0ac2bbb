"""`push` sends what a build wrote and what a person chose to publish, and nothing else."""

import json
import shutil

import numpy as np
import pytest
from bundle_edits import contents, load, rehash, rules
from toy_bundle import HEAD, ROWS

from bundle_spec import BundleError, create, init, pull, push, validate
from bundle_spec.errors import HubError
from bundle_spec.spec.digests import is_verified
from bundle_spec.spec.privacy import Privacy

REPOSITORY = "owner/toy"
ALLOW = ["push-replay", "push-unverified"]
PRIVATE = {
    ".env": "SECRET",
    ".gitignore": "# SECRET\r\nnotes.txt\r\n/drafts/\r\n*.bin\r\n",
    ".idea/workspace.xml": "SECRET",
    "AuthKey.pem": "SECRET",
    "deploy": "-----BEGIN OPENSSH PRIVATE KEY-----\nSECRET",
    "Notes.TXT": "SECRET",
    "drafts/plan.md": "SECRET",
    "NOTICE.orig": "SECRET",
    "config.json~": "SECRET",
}

pytestmark = pytest.mark.filterwarnings("ignore:Use .content=:DeprecationWarning")


def write(root, files):
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(text.encode())


def sent(hub):
    """Of every commit."""
    commits = hub.repositories[REPOSITORY].commits.values()
    return b"".join(path.encode() + data for files in commits for path, data in files.items())


def rebuild(root, toy):
    with create(root, name="toy", version="1.0.0") as draft:
        draft.manifest |= load(toy)
        for path in draft.manifest["files"]:
            shutil.copyfile(toy / path, draft.path(path))


@pytest.mark.parametrize("step", ["nothing", "init", "build", "pull"])
def test_private_files_stay_in_a_valid_bundle_and_are_not_sent(hub, bundle, toy, step):
    write(bundle, PRIVATE | {"head.mlpackage/._x": "SECRET"})
    if step == "pull":
        hub.add("owner/source", contents(toy))
        pull("owner/source", out=bundle)
    elif step != "nothing":
        init(bundle) if step == "init" else rebuild(bundle, toy)
    assert (validate(bundle), is_verified(load(bundle))) == ([], True)
    assert push(bundle, REPOSITORY, allow=ALLOW).commit
    assert b"SECRET" not in sent(hub)
    assert hub.repositories[REPOSITORY].files().keys() > load(toy)["files"].keys()
    assert {path: (bundle / path).read_bytes().decode() for path in PRIVATE} == PRIVATE


def test_only_init_adopts_a_file_and_it_names_each(hub, bundle, toy, cli):
    write(bundle, {"usage.md": "MINE", "a.pem": "key"})
    rebuild(bundle, toy)
    push(bundle, REPOSITORY, revision="staging")
    assert b"MINE" not in sent(hub)
    said = cli("init", bundle).err
    assert ("Added usage.md" in said, "Left out a.pem" in said) == (True, True)
    rebuild(bundle, toy)
    assert "usage.md" in push(bundle, REPOSITORY, revision="staging").uploads


def test_a_private_file_is_published_if_it_is_asked_for_by_name(hub, bundle, toy, cli):
    write(bundle, PRIVATE)
    assert cli("init", bundle, "--add", ".env", "--add", bundle / "drafts").code == 0
    rebuild(bundle, toy)
    init(bundle)
    uploads = push(bundle, REPOSITORY, revision="staging").uploads
    assert PRIVATE.keys() & uploads == {".env", "drafts/plan.md"}
    assert cli("init", bundle, "--add", "../elsewhere").code == 2


@pytest.mark.parametrize("dry_run", [True, False])
def test_a_manifest_that_lists_one_does_not_get_it_sent(hub, bundle, dry_run):
    write(bundle, {".env": "SECRET", "a.p8": "SECRET"})
    rehash(bundle)
    before = contents(bundle)
    result = push(bundle, REPOSITORY, allow=ALLOW, dry_run=dry_run)
    assert (result.accepted, {".env", "a.p8"} & set(result.uploads)) == (True, set())
    assert (contents(bundle) == before) == dry_run


def test_one_that_was_sent_before_is_taken_off_the_branch_with_no_break(hub, bundle, caplog):
    write(bundle, {".env": "SECRET"})
    rehash(bundle)
    hub.add(REPOSITORY, contents(bundle))
    init(bundle, version="1.0.1")
    assert push(bundle, REPOSITORY, allow=ALLOW).removals == (".env",)
    assert ".env is off the branch, but stays in the repository's history" in caplog.text


def test_an_array_that_git_is_later_told_to_ignore_stops_the_push(hub, bundle):
    np.save(bundle / "mine.npy", np.zeros(2, np.float32))
    init(bundle)
    write(bundle, {".gitignore": "mine.npy"})
    assert "push-private" in rules(push(bundle, REPOSITORY, revision="staging").findings)
    init(bundle)
    assert "mine.npy" not in push(bundle, REPOSITORY, revision="staging").uploads


@pytest.mark.parametrize(
    ("patterns", "path", "is_private"),
    [
        ({"": "*.log\n!keep.log"}, "keep.log", False),
        ({"": "*.log", "a/": "!x.log"}, "a/x.log", False),
        ({"": "a/", "a/": "!x.log"}, "a/x.log", True),
        ({"a/": "/x"}, "a/x", True),
        ({"a/": "/x"}, "a/b/x", False),
        ({"": "\ufeffx"}, "x", True),
        ({"": "*.bin"}, "m.mlpackage/weights/weight.bin", False),
        ({"": "*.mlpackage/"}, "m.mlpackage/Manifest.json", True),
        ({}, "tokenizer.json", False),
        ({}, "tokens.txt", False),
    ],
)
def test_a_gitignore_is_read_as_git_reads_it(tmp_path, patterns, path, is_private):
    write(tmp_path, {f"{folder}.gitignore": text for folder, text in patterns.items()})
    assert bool(Privacy(tmp_path).why_private(path)) == is_private


def test_a_folder_whose_only_model_is_ignored_says_how_to_add_it(toy, tmp_path, caplog):
    caplog.set_level("INFO")
    shutil.copytree(toy / "head.mlpackage", tmp_path / "head.mlpackage")
    write(tmp_path, {".gitignore": "*"})
    with pytest.raises(BundleError, match="found none"):
        init(tmp_path)
    assert "give --add" in caplog.text
    assert list(init(tmp_path, add=["head.mlpackage"])["graphs"]) == ["head"]


def test_a_new_repository_is_private_and_push_says_how_to_change_that(hub, bundle, cli):
    result = cli("push", bundle, REPOSITORY, "--revision", "staging")
    assert hub.repositories[REPOSITORY].private
    assert f"hf repos settings {REPOSITORY} --public" in result.err
    with pytest.raises(HubError, match="it is private"):
        push(bundle, REPOSITORY, revision="staging", public=True)
    result = cli("push", bundle, "owner/open", "--revision", "staging", "--public", "--json")
    assert (hub.repositories["owner/open"].private, json.loads(result.out)["private"]) == (
        False,
        False,
    )


def test_a_probe_of_ones_own_arrays_is_sent_only_with_publish(hub, toy, tmp_path, cli):
    shutil.copytree(toy / "head.mlpackage", (root := tmp_path / "mine") / "head.mlpackage")
    init(root)
    np.savez(inputs := tmp_path / "diary.npz", hidden=ROWS[:1])
    np.savez(outputs := tmp_path / "out.npz", logits=ROWS[:1] @ HEAD.T)
    verify = ("verify", root, "--inputs", inputs, "--outputs", outputs)
    assert (cli(*verify).code, cli("init", root).code, cli("replay", root).code) == (0, 0, 0)
    push(root, REPOSITORY, revision="staging")
    assert b"diary" not in sent(hub)
    assert cli(*verify, "--publish").code == 0
    assert "probes/diary.bin" in push(root, REPOSITORY, revision="staging").uploads
    assert not (root / ".private").exists()
