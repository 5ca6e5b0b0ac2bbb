"""`create` and `edit`: a bundle on disk is always whole, and a person's files are never lost."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import toy_bundle
from bundle_edits import contents, load, put, rules

from bundle_spec import BundleError, Session, create, edit, init, validate


def build(root, text="new", **options):
    with create(root, name="toy", version="2.0.0", **options) as draft:
        draft.write_text("a.txt", text)
        draft.write_text("deep/b.txt", text)


@pytest.fixture
def root(tmp_path):
    build(tmp_path / "out", "old")
    return tmp_path / "out"


def test_a_rebuild_takes_the_place_of_all_that_was_built(bundle):
    build(bundle)
    assert set(contents(bundle)) == {"bundle.json", "a.txt", "deep/b.txt"}
    assert validate(bundle) == []


def test_the_same_input_gives_the_same_bytes(root, tmp_path):
    build(tmp_path / "again", "old")
    assert contents(root) == contents(tmp_path / "again")


def test_files_that_a_person_added_survive_every_rebuild(root):
    (root / "listed.txt").write_text("mine")
    init(root)
    for path in ("deep/notes.txt", "README.md", ".git/HEAD", ".gitattributes"):
        (root / path).parent.mkdir(exist_ok=True)
        (root / path).write_text("mine")
    (root / ".git/refs").mkdir()
    mine = {path: data for path, data in contents(root).items() if data == b"mine"}
    build(root)
    build(root)
    assert (len(mine), mine.items() <= contents(root).items()) == (5, True)
    assert (root / ".git/refs").is_dir()
    assert [(each.rule, each.where) for each in validate(root)] == [
        ("file-not-published", "deep/notes.txt")
    ]
    assert "listed.txt" in load(root)["files"]


@pytest.mark.parametrize(("mine", "kept"), [("c", "c.orig"), ("d", "d.orig"), ("c/x", "c.orig/x")])
def test_a_file_in_the_way_is_kept_under_another_name(root, caplog, mine, kept):
    (root / mine).parent.mkdir(exist_ok=True)
    (root / mine).write_text("mine")
    with create(root, name="toy", version="2.0.0") as draft:
        draft.write_text("c", "built")
        draft.write_text("d/e", "built")
    assert ((root / "c").read_text(), (root / kept).read_text()) == ("built", "mine")
    assert kept in caplog.text


def test_kept_folders_are_in_the_draft_with_their_schemas(root, tmp_path):
    (schema := tmp_path / "voice.schema.json").write_text('{"required": ["codes"]}')
    with edit(root) as draft:
        draft.write_json("voices/f1.json", {"codes": [1]}, schema=schema)
        draft.write_json("voices/f2.json", {"codes": [2]}, schema=schema)
        draft.write_text("samples/f1.wav", "made by the old graphs")
    with create(root, name="toy", version="2.0.0", keep=["voices"]) as draft:
        assert load(draft.folder, "voices/f1.json") == {"codes": [1]}
        draft.write_json("voices/f2.json", {"codes": [3]})
        assert load(root, "voices/f2.json") == {"codes": [2]}
    files = load(root)["files"]
    assert set(files) == {"voices/f1.json", "voices/f2.json", "schemas/voice.schema.json"}
    assert files["voices/f1.json"]["schema"] == "schemas/voice.schema.json"


@pytest.mark.parametrize("name", ["thesis.tex", "bundle.json"])
def test_a_folder_that_is_not_a_bundle_is_never_replaced(tmp_path, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("{}")
    for destination in (tmp_path / "out", tmp_path / "out" / name):
        with pytest.raises(BundleError, match="not a bundle"):
            build(destination)
    assert contents(tmp_path / "out") == {name: b"{}"}


def test_a_build_into_the_current_folder_says_to_enter_it_again(root, monkeypatch, caplog):
    monkeypatch.chdir(root)
    build(".")
    assert (validate("."), "Enter it again" in caplog.text) == ([], True)


def new_draft(root):
    return create(root, name="toy", version="2.0.0")


@pytest.mark.parametrize("writer", [new_draft, edit])
@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_a_block_that_raises_changes_nothing(root, writer, error):
    def fail():
        with writer(root) as draft:
            draft.write_text("a.txt", "new")
            raise error

    before = contents(root), sorted(root.parent.rglob("*"))
    with pytest.raises(error):
        fail()
    assert (contents(root), sorted(root.parent.rglob("*"))) == before


@pytest.mark.parametrize("writer", [new_draft, edit])
def test_a_manifest_that_breaks_the_spec_is_not_written(root, writer):
    with pytest.raises(BundleError, match="#/stand_in"), writer(root) as draft:
        draft.manifest["stand_in"] = "yes"
    assert validate(root) == []


def test_a_bad_version_is_refused_before_any_work(tmp_path):
    with pytest.raises(BundleError, match="#/version"), create(tmp_path, name="a", version="v1"):
        pytest.fail("the block ran")


@pytest.mark.parametrize("second", [new_draft, edit])
def test_one_writer_at_a_time(root, second):
    with new_draft(root) as draft:
        draft.write_text("a.txt", "first")
        with pytest.raises(BundleError, match="another process"), second(root):
            pytest.fail("the block ran")
    assert (root / "a.txt").read_text() == "first"


# Forks a writer for each step in turn, which dies just before its nth change to the disk.
KILLER = """
import itertools, os, shutil, sys
from pathlib import Path
from bundle_spec import create, edit
from bundle_spec.writing import atomic

base, mode = Path(sys.argv[1]), sys.argv[2]
if mode == "two renames":
    atomic._exchange = lambda *_: False

def write(root):
    with edit(root) if mode == "edit" else create(root, name="toy", version="2.0.0") as draft:
        draft.write_text("a.txt", "new")
        draft.write_text("deep/b.txt", "new")

write(shutil.copytree(base, base.with_name("warm")))
for step in itertools.count():
    root = shutil.copytree(base, base.with_name(f"killed-{step}"))
    if os.fork() == 0:
        changes = itertools.count()
        def die(event, _):
            if event in ("os.rename", "os.remove", "os.rmdir", "os.link", "os.mkdir"):
                if next(changes) == step:
                    os._exit(9)
        sys.addaudithook(die)
        write(root)
        os._exit(0)
    if os.waitstatus_to_exitcode(os.wait()[1]) != 9:
        break
print(step)
"""


@pytest.mark.parametrize("mode", ["exchange", "two renames", "edit"])
def test_a_writer_killed_at_any_step_leaves_the_old_bundle_or_the_new(root, mode):
    (root / "README.md").write_text("mine")
    last = subprocess.check_output([sys.executable, "-c", KILLER, root, mode])
    seen = set()
    for step in range(int(last) + 1):
        copy = root.with_name(f"killed-{step}")
        assert (validate(copy), (copy / "README.md").read_text()) == ([], "mine")
        seen.add(((copy / "a.txt").read_text(), (copy / "deep/b.txt").read_text()))
    assert seen == {("old", "old"), ("new", "new")}


def test_ctrl_c_while_an_edit_is_moved_in_waits_for_the_rest(root, monkeypatch):
    def interrupted(*arguments):
        monkeypatch.undo()
        os.replace(*arguments)  # noqa: PTH105
        raise KeyboardInterrupt

    def write():
        with edit(root) as draft:
            draft.write_text("a.txt", "new")
            draft.write_text("deep/b.txt", "new")
            monkeypatch.setattr("pathlib.Path.replace", interrupted)

    with pytest.raises(KeyboardInterrupt):
        write()
    assert (validate(root), (root / "a.txt").read_text()) == ([], "new")


def test_a_reader_leaves_a_running_writer_alone(root):
    with edit(root) as draft:
        draft.write_text("a.txt", "new")
        assert validate(root) == []
    assert (root / "a.txt").read_text() == "new"


@pytest.mark.parametrize("name", ["table.npy", "table.bin"])
def test_a_disk_that_fills_at_a_sidecars_last_bytes_is_noticed(root, full_disk, name):
    with edit(root) as draft, full_disk(4096), pytest.raises(OSError, match="too large"):
        draft.add_sidecar(name, np.zeros(1100, np.int32))


def test_an_edit_removes_files_and_keeps_fields_that_it_does_not_know(root):
    put(root, "/from_the_future", {"a": "\ud800"})
    identity = root.stat().st_ino
    with edit(root) as draft:
        draft.remove("deep")
    assert sorted(path.name for path in root.iterdir()) == ["a.txt", "bundle.json"]
    assert (load(root)["from_the_future"], validate(root)) == ({"a": "\ud800"}, [])
    assert root.stat().st_ino == identity  # a shell inside the folder is not cut adrift


def test_a_model_compiled_again_leaves_nothing_of_the_last(bundle):
    with edit(bundle) as draft:
        draft.write_text("decode.mlmodelc/left.bin", "x")
    toy_bundle.add_compiled(bundle)
    assert not (bundle / "decode.mlmodelc/left.bin").exists()
    assert validate(bundle) == []  # and so it is still verified


@pytest.mark.parametrize("path", ["../x", "/x", "a//b", "a\\b"])
def test_a_draft_writes_nowhere_else(root, path):
    with pytest.raises(BundleError, match="leaves the bundle"), edit(root) as draft:
        draft.write_text(path, "x")


def test_a_streamed_sidecar_is_declared_afterwards(root):
    rows = np.arange(12, dtype=np.float16).reshape(3, 4)
    with edit(root) as draft:
        with draft.path("table.bin").open("wb") as file:
            for row in rows:
                row.tofile(file)
        draft.declare_sidecar("table.bin", np.float16, rows.shape)
        draft.add_sidecar("turned.npy", rows.T.astype(">f4"))
    assert validate(root) == []
    np.testing.assert_array_equal(Session(root).sidecar("table.bin"), rows)
    np.testing.assert_array_equal(Session(root).sidecar("turned.npy"), rows.T)


def test_what_a_mac_or_a_person_must_still_add_is_a_warning(bundle):
    with edit(bundle) as draft:
        draft.manifest["required_formats"] = ["mlmodelc"]
        draft.manifest["licenses"].append({"id": "other", "files": ["LICENSE-codec"]})
    findings = validate(bundle)
    assert rules(findings) == rules(findings, "warning") == {"format-missing", "license-missing"}
    (bundle / "LICENSE-codec").write_text("More terms.")
    init(bundle)
    assert rules(validate(bundle)) == {"format-missing"}


def test_a_verification_replaces_only_its_own_engine(bundle):
    def verify(digest, engine):
        with edit(bundle) as draft:
            comparison = {"subject": "s", "reference": "r", "figures": {}, "passed": True}
            draft.add_verification(digest, [{**comparison, "engine": engine}])
        return [each["engine"] for each in load(bundle)["verification"]["comparisons"]]

    digest = Session(bundle).digest
    assert verify(digest, "native") == verify(digest, "native") == ["numpy", "native"]
    assert verify("0" * 64, "native") == ["native"]


def test_a_file_system_with_no_hard_links_gets_copies(root, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    shutil.copy(root / "a.txt", root / "mine.txt")
    build(root)
    assert (root / "mine.txt").read_text() == "old"
