"""A tool replaces or removes only what a tool wrote for this bundle, and nobody changed since."""

import json
import shutil
import stat

import pytest
import toy_bundle
from bundle_edits import GONE, contents, load, patch, put, rules
from toy_bundle import WEIGHTS

from bundle_spec import BundleError, create, edit, init, pull, validate
from bundle_spec.writing.ownership import RECEIPT

REPOSITORY = "owner/toy"


@pytest.fixture
def repository(hub, toy):
    return hub.add(REPOSITORY, contents(toy))


@pytest.fixture
def rebuild(toy):
    def run(root):
        with create(root, name="toy", version="1.0.0") as draft:
            draft.manifest |= load(toy)
            for path in draft.manifest["files"]:
                shutil.copyfile(toy / path, draft.path(path))

    return run


@pytest.fixture(params=["build", "pull"])
def replace(request, rebuild, repository):
    """Puts the toy in a folder, in each of the two ways."""
    return rebuild if request.param == "build" else lambda root: pull(REPOSITORY, out=root)


@pytest.fixture
def root(replace, tmp_path):
    replace(tmp_path / "out")
    return tmp_path / "out"


def write(root, path, text="mine"):
    (root / path).parent.mkdir(parents=True, exist_ok=True)
    (root / path).write_text(text)


def set_aside(root):
    return {path: data for path, data in contents(root).items() if ".orig" in path}


def as_spec_1_0(root):
    """As 0.2.0 would have left the folder: no marks, and a receipt with no hashes."""
    manifest = load(root) | {"spec_version": "1.0"}
    manifest.pop("declared_digest", None)
    manifest.pop("built", None)
    for entry in manifest["files"].values():
        entry.pop("by_hand", None)
    (root / "bundle.json").write_text(json.dumps(manifest))
    if (root / RECEIPT).exists():
        new = load(root, RECEIPT)
        receipt = {"commit": new["commit"], "variant": new["variant"], "files": list(new["sha256"])}
        receipt["card"] = new["sha256"].get("README.md")
        (root / RECEIPT).write_text(json.dumps(receipt))


@pytest.fixture
def described(toy, tmp_path):
    """A folder of a person's own model, after `init`."""
    shutil.copytree(toy / "head.mlpackage", tmp_path / "mine/Mine.mlpackage")
    write(tmp_path / "mine", "notes.txt")
    init(tmp_path / "mine")
    return tmp_path / "mine"


def test_a_folder_that_holds_another_bundle_is_refused(replace, described):
    before = contents(described)
    with pytest.raises(BundleError, match=r"holds another bundle, mine 0\.1\.0"):
        replace(described)
    assert contents(described) == before


@pytest.mark.parametrize("is_old", [False, True])
def test_what_init_described_is_kept_even_under_the_same_name(replace, described, is_old):
    init(described, name="toy")
    if is_old:
        as_spec_1_0(described)
    before = contents(described)
    replace(described)
    before["bundle.json.orig"] = before.pop("bundle.json")
    assert before.items() <= contents(described).items()
    assert (rules(validate(described), "error"), "Mine" in load(described)["graphs"]) == (
        set(),
        True,
    )


@pytest.mark.parametrize("is_old", [False, True])
def test_a_folder_pulled_from_another_repository_is_refused(hub, repository, tmp_path, is_old):
    hub.add("owner/other", {"a.txt": b"1"})
    pull("owner/other", out=tmp_path / "out")
    if is_old:
        put(tmp_path / "out", "/sha256", GONE, RECEIPT)
    with pytest.raises(BundleError, match="holds another bundle"):
        pull(REPOSITORY, out=tmp_path / "out")


def test_init_in_a_download_with_no_manifest_does_not_stop_updates(hub, toy, tmp_path):
    files = {path: data for path, data in contents(toy).items() if path.startswith("head.")}
    repository, out = hub.add(REPOSITORY, {**files, "old.txt": b"1"}), tmp_path / "out"
    pull(REPOSITORY, out=out)
    init(out, name="named")
    for text in (b"2", b"3"):
        repository.commit({**files, "new.txt": text})
        pull(REPOSITORY, out=out)
    assert (load(out)["name"], validate(out)) == ("named", [])
    assert contents(out).keys() == {*files, "new.txt", "bundle.json"}


def test_what_nobody_touched_leaves_nothing_behind(root, replace, toy):
    toy_bundle.add_compiled(root)
    init(root, version="1.0.1")
    replace(root)
    assert contents(root) == contents(toy)


@pytest.mark.parametrize("then", ["nothing", "init", "init by 0.2.0"])
def test_an_edited_file_is_set_aside_once_with_a_notice(root, replace, caplog, then):
    write(root, "NOTICE")
    if then != "nothing":
        init(root)
    if then == "init by 0.2.0":
        as_spec_1_0(root)
    replace(root)
    replace(root)
    assert (root / "NOTICE.orig").read_text() == "mine"
    assert (caplog.text.count("as NOTICE.orig"), validate(root)) == (1, [])


def test_a_second_edit_does_not_replace_the_first(root, replace):
    for text in ("first", "second"):
        write(root, "NOTICE", text)
        replace(root)
    assert set_aside(root) == {"NOTICE.orig": b"first", "NOTICE.orig.orig": b"second"}


def test_what_was_declared_by_hand_is_set_aside(root, replace):
    put(root, "/graphs/head/compute_units", "all")
    init(root)
    toy_bundle.add_compiled(root)
    replace(root)
    assert load(root, "bundle.json.orig")["graphs"]["head"]["compute_units"] == "all"
    assert validate(root) == []


def test_nothing_is_set_aside_inside_a_model(root, replace):
    patch(root / "head.mlpackage" / WEIGHTS, 200, b"\1\2")
    write(root, "head.mlpackage/Data/notes.txt")
    replace(root)
    assert set(set_aside(root)) == {f"head.mlpackage.orig/{p}" for p in (WEIGHTS, "Data/notes.txt")}
    assert validate(root) == []  # and so it is still verified


@pytest.mark.parametrize("by", ["replace", "compile"])
def test_a_model_compiled_by_hand_is_set_aside_whole(root, replace, by):
    toy_bundle.write_compiled(root / "decode.mlpackage", root / "decode.mlmodelc")
    write(root, "decode.mlmodelc/analytics/coremldata.bin")
    init(root)
    replace(root) if by == "replace" else toy_bundle.add_compiled(root)
    assert (root / "decode.mlmodelc.orig/analytics/coremldata.bin").read_text() == "mine"
    replace(root)
    assert (validate(root), (root / "decode.mlmodelc").exists()) == ([], False)


@pytest.mark.parametrize(
    ("mine", "kept"),
    [
        ("notice", "notice.orig"),
        ("voices/e\u0301.json", "voices/e\u0301.json.orig"),
        ("Voices/a", "Voices.orig/a"),
    ],
)
def test_a_name_that_a_mac_takes_for_a_new_files_is_set_aside(root, replace, mine, kept):
    (root / "NOTICE").unlink()
    shutil.rmtree(root / "voices")
    write(root, mine)
    replace(root)
    assert (set_aside(root), validate(root)) == ({kept: b"mine"}, [])


def test_permissions_empty_folders_and_links_stay(root, replace):
    modes = {".": 0o700, "voices": 0o750, "NOTICE": 0o600, "bundle.json": 0o640, "empty": 0o700}
    (root / "empty").mkdir()
    (root / "link").symlink_to("nowhere")
    for path, mode in modes.items():
        (root / path).chmod(mode)
    replace(root)
    with edit(root) as draft:
        draft.write_text("NOTICE", "new")
    assert {path: stat.S_IMODE((root / path).stat().st_mode) for path in modes} == modes
    assert (root / "link").is_symlink()


def test_a_kept_file_that_a_build_drops_is_set_aside_if_it_is_a_persons(bundle):
    write(bundle, "voices/mine.txt")
    init(bundle)
    with create(bundle, name="toy", version="1.0.0", keep=["voices"]) as draft:
        shutil.rmtree(draft.folder / "voices")
    assert contents(bundle / "voices") == {"mine.txt.orig": b"mine"}


def test_a_private_folder_is_private_while_it_is_rebuilt(bundle):
    bundle.chmod(0o700)
    with create(bundle, name="toy", version="1.0.0") as draft:
        assert stat.S_IMODE(draft.folder.stat().st_mode) == 0o700


@pytest.mark.parametrize("is_listed", [False, True])
@pytest.mark.parametrize(
    ("mine", "change", "kept"),
    [
        ("NOTICE", lambda draft: draft.write_text("NOTICE", "new"), "NOTICE.orig"),
        ("a/b", lambda draft: draft.write_text("a/b", "new"), "a/b.orig"),
        ("a/B", lambda draft: draft.write_text("a/b", "new"), "a/B.orig"),
        ("a", lambda draft: draft.write_text("a/b", "new"), "a.orig"),
        ("a/b", lambda draft: draft.write_text("a", "new"), "a.orig/b"),
        ("a/b", lambda draft: draft.remove("a/b"), "a/b.orig"),
        ("README.md", lambda draft: draft.write_text("README.md", "new"), "README.md.orig"),
    ],
)
def test_an_edit_sets_a_persons_file_aside(bundle, caplog, mine, change, kept, is_listed):
    write(bundle, mine)
    if is_listed:
        init(bundle)
    for _ in range(2):
        with edit(bundle) as draft:
            change(draft)
    assert (set_aside(bundle), validate(bundle)) == ({kept: b"mine"}, [])
    assert f"set aside as {kept}" in caplog.text


def test_an_edit_that_writes_a_persons_bytes_back_does_not_make_them_a_tools(root, replace):
    write(root, "NOTICE")
    with edit(root) as draft:
        draft.write_text("NOTICE", "mine")
    replace(root)
    assert set_aside(root) == {"NOTICE.orig": b"mine"}


@pytest.mark.parametrize("listed_by", ["init", "pull"])
def test_a_copy_of_a_variant_stays_one_with_a_file_added(repository, tmp_path, listed_by):
    pull(REPOSITORY, out=(out := tmp_path / "out"), variant="small")
    write(out, "notes.txt")
    init(out) if listed_by == "init" else pull(REPOSITORY, out=out, variant="small")
    assert rules(validate(out)) - {"file-not-published"} == {"variant-copy"}
    (out / "notes.txt").unlink()
    init(out)
    assert rules(validate(out)) == {"variant-copy"}


@pytest.mark.parametrize("is_old", [False, True])
def test_what_the_publisher_added_is_the_pulls_to_update(hub, bundle, tmp_path, is_old):
    repository, out = hub.add(REPOSITORY), tmp_path / "out"
    for text in ("first", "second"):
        write(bundle, "notes.txt", text)
        init(bundle)
        if is_old:
            as_spec_1_0(bundle)
        repository.commit(contents(bundle))
        pull(REPOSITORY, out=out)
        assert contents(out) == contents(bundle)
        if is_old:
            as_spec_1_0(out)


def test_an_authors_file_stays_theirs_after_it_was_published(hub, bundle, toy):
    write(bundle, "notes.txt")
    init(bundle)
    repository = hub.add(REPOSITORY, contents(bundle))
    pull(REPOSITORY, out=bundle)
    repository.commit(contents(toy))
    pull(REPOSITORY, out=bundle)
    assert ((bundle / "notes.txt").read_text(), validate(bundle)) == ("mine", [])
