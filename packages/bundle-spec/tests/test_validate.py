"""`validate` as a whole: near misses, variants, bad input and its output."""

import json
import os
import shutil
import sys
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import toy_bundle
from bundle_edits import GONE, LFS_POINTER, contents, load, patch, put, rehash, rules

from bundle_spec import init, validate
from bundle_spec.checks.validate import subject
from bundle_spec.spec.manifest import MAX_MANIFEST_BYTES
from bundle_spec.spec.tokenizers import read_tokens
from bundle_spec.spec.variants import variant_files


def test_what_tools_leave_behind_is_no_fault(bundle):
    for path in (
        ".git/HEAD",
        ".gitattributes",
        ".cache/a/b",
        "__pycache__/run.pyc",
        "head.mlpackage/.DS_Store",
        "README.md",
    ):
        (bundle / path).parent.mkdir(parents=True, exist_ok=True)
        (bundle / path).write_text("x")
    before = contents(bundle)
    assert (validate(bundle), contents(bundle)) == ([], before)


def test_unknown_fields_and_a_later_minor_version_are_no_fault(bundle):
    for pointer in (
        "/later",
        "/graphs/head/later",
        "/graphs/head/functions/t1/inputs/hidden/later",
    ):
        put(bundle, pointer, 1)
    put(bundle, "/spec_version", "1.7")
    put(bundle, "/minimum_os", {"ios": "18", "macos": "26.1", "visionos": "2.0"})
    assert validate(bundle) == []


@pytest.mark.skipif(
    sys.platform == "darwin", reason="platform: its file systems refuse such a name"
)
def test_a_name_that_is_not_utf_8_is_named_as_the_cause(cli, bundle):
    (bundle / os.fsdecode("ё.txt".encode("cp1251"))).write_text("x")
    assert "cannot be read as UTF-8" in cli("validate", bundle).err


def test_every_fault_is_reported_in_one_pass(cli, bundle):
    put(bundle, "/version", "one")
    put(bundle, "/links/0/target/function", "t2")
    put(bundle, "/width", 64, "config.json")
    patch(bundle / "scales.bin", 6, np.float16("inf").tobytes())
    (bundle / "NOTICE").unlink()
    result = cli("validate", bundle, "--json")
    report = json.loads(result.out)
    found = {f["rule"]: (f["where"], f["expected"], f["found"]) for f in report["findings"]}
    assert (result.code, report["valid"]) == (1, False)
    assert found.keys() >= {"manifest-schema", "file-size", "file-hash"}
    assert found["file-missing"] == ("NOTICE", "12 bytes", "nothing")
    assert found["dimension-differs"] == ("bundle.json#/dimensions/width/places/0", "32", "64")
    assert found["link-mismatch"] == ("bundle.json#/links/0", "float16 [2, 32]", "float16 [1, 32]")
    assert found["sidecar-not-finite"] == ("scales.bin", "a number", "inf at [3]")


def test_quick_skips_only_the_hashes(cli, bundle):
    (bundle / "LICENSE").write_text("The terms!\n")
    assert (cli("validate", bundle).code, cli("validate", bundle, "--quick").code) == (1, 0)
    (bundle / "LICENSE").write_text("Shorter")
    assert rules(validate(bundle, quick=True)) == {"file-size"}


def test_a_schema_may_refer_to_one_beside_it(bundle):
    (bundle / "schemas/rate.schema.json").write_text('{"maximum": 8000}')
    put(bundle, "/properties/rate", {"$ref": "rate.schema.json"}, "schemas/config.schema.json")
    rehash(bundle)
    assert [(f.rule, f.where) for f in validate(bundle)] == [("file-schema", "config.json#/rate")]


def test_each_schema_is_checked_once_however_many_lie_beside_it(bundle):
    for name in "abc":
        (bundle / f"{name}.json").write_text("1")
        (bundle / f"schemas/{name}.schema.json").write_text('{"type": "integer"}')
    init(bundle)
    for name in "abc":
        put(bundle, f"/files/{name}.json/schema", f"schemas/{name}.schema.json")
    with mock.patch.object(subject, "faults_of", wraps=subject.faults_of) as check:
        assert rules(validate(bundle), "error") == set()
    assert check.call_count == len(list(bundle.glob("schemas/*.schema.json")))


@pytest.fixture
def download(cli, toy, tmp_path):
    """Copies exactly what `inspect` tells an app to fetch."""

    def copy(variant):
        for path in json.loads(cli("inspect", toy, "--json").out)["variants"][variant]:
            (tmp_path / "app" / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(toy / path, tmp_path / "app" / path)
        return tmp_path / "app"

    return copy


@pytest.mark.parametrize("variant", ["small", "fast"])
def test_a_download_list_validates_as_its_variant(toy, download, variant):
    root = download(variant)
    (note,) = validate(root)
    assert (note.severity, note.message) == ("note", f"checked as a copy of {variant}")
    assert {"LICENSE", "NOTICE", "scales.bin", "schemas/config.schema.json"} <= set(contents(root))
    assert init(root) == load(toy)


def test_a_variant_gains_a_compiled_model_only_if_the_app_requires_it(bundle):
    toy_bundle.add_compiled(bundle)
    assert "decode.mlmodelc/model.mil" not in variant_files(load(bundle), "small")
    put(bundle, "/required_formats", ["mlmodelc"])
    assert "decode.mlmodelc/model.mil" in variant_files(load(bundle), "small")


def test_a_variant_with_a_file_missing_is_not_taken_for_a_smaller_one(download):
    root = download("fast")
    (root / "rope.npy").unlink()
    assert [f.where for f in validate(root) if f.severity == "error"] == ["rope.npy"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_saved_on_windows_is_read_normally(bundle, encoding):
    path = bundle / "bundle.json"
    path.write_bytes(path.read_text("utf-8").replace("\n", "\r\n").encode(encoding))
    assert validate(bundle) == validate(path) == []


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{\n  "name": "a",\n  oops', "line 3, column 3"),
        ('{"name": "a", "name": "b"}', "'name' appears twice"),
        ("[" * 100_000, "at most 64 levels"),
        (" " * (MAX_MANIFEST_BYTES + 1), "at most 16,777,216 bytes"),
        ('{"spec_version": "2.0"}', "Upgrade bundle-spec"),
        (LFS_POINTER, "Git LFS pointer"),
    ],
    ids=range(6),
)
def test_a_manifest_that_cannot_be_read_is_bad_input(cli, tmp_path, text, words):
    (tmp_path / "bundle.json").write_text(text)
    result = cli("validate", tmp_path)
    assert (result.code, words in result.err, result.err.count("\n")) == (2, True, 1)


@pytest.mark.parametrize("text", ["[]", "null", "{}"])
def test_json_of_another_kind_breaks_the_schema(tmp_path, text):
    (tmp_path / "bundle.json").write_text(text)
    assert rules(validate(tmp_path)) == {"manifest-schema"}


@pytest.mark.parametrize("command", ["validate", "inspect"])
@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_text_from_a_manifest_stays_text_in_the_terminal(cli, bundle, command, flags):
    text = "[red]\x1b[2J\x9b\u202e\ud800"
    put(bundle, "/description", text)
    put(bundle, "/buckets/0/function", text)
    put(bundle, "/verification", GONE)
    out = cli(command, bundle, *flags).out
    assert "[red]" in out
    assert set(out).isdisjoint("\x1b\x9b\u202e\ud800")
    assert not flags or text in repr(json.loads(out)).encode().decode("unicode_escape")


def test_a_large_sidecar_is_checked_to_its_end_without_being_held(bundle):
    count = 2**26
    with (bundle / "large.bin").open("wb") as file:  # sparse, so it takes no time to write
        file.seek(4 * (count - 1))
        np.float32("nan").tofile(file)
    put(bundle, "/files/large.bin", {"size": 4 * count, "sha256": "0" * 64})
    put(bundle, "/sidecars/large.bin", {"dtype": "float32", "shape": [2, count // 2]})
    tracemalloc.start()
    (finding,) = (each for each in validate(bundle) if each.rule == "sidecar-not-finite")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (finding.found, peak < 4 * count / 2) == (f"nan at [1, {count // 2 - 1}]", True)


def test_tokens_are_what_their_own_libraries_read(toy, tmp_path):
    import sentencepiece
    from tokenizers import Tokenizer, models

    pieces = sentencepiece.SentencePieceProcessor(model_file=str(toy / "tokenizer.model"))
    assert read_tokens(toy / "tokenizer.model") == {pieces.id_to_piece(i): i for i in range(16)}

    awkward = ["]", '"', "\\", "merges", '"merges": [', ']"', '"\\']
    bpe = models.BPE({token: i for i, token in enumerate(awkward)}, [("]", '"'), ('"', "\\")])
    for model in (bpe, models.Unigram([(token, -1.0) for token in awkward], 0)):
        tokenizer = Tokenizer(model)
        tokenizer.add_special_tokens(["<end>"])
        tokenizer.save(str(tmp_path / "tokenizer.json"))
        assert read_tokens(tmp_path / "tokenizer.json") == tokenizer.get_vocab()


def test_a_lone_mlmodel_is_told_from_a_package(cli, tmp_path):
    (tmp_path / "Old.mlmodel").write_bytes(b"")
    for command in ("validate", "lint"):
        assert 'convert_to="mlprogram"' in cli(command, tmp_path / "Old.mlmodel").err
