import json
import shutil

import pytest
from vector_checks import assert_sound, failed_steps, miswrite

import bundle_spec
import zenz_coreml
from zenz_coreml import vectors
from zenz_coreml.runtime import drafts, prompt, scorer, search, tokenizer


def test_the_vectors_are_sound(toy):
    assert_sound(toy, vectors, "zenz")


@pytest.mark.parametrize(
    ("step", "function", "right", "wrong"),
    [
        ("tokenize", tokenizer.Tokenizer.encode, "return ids", "return [2, *ids]"),
        ("prompt", prompt.to_katakana, "_standard_kana(text)", "text"),
        ("prompt", prompt.build_prompt, "[-limit:]", "[:limit]"),
        ("prompt", prompt.build_prompt, r"\X", "(?s)."),
        ("prompt", prompt.build_prompt, "_PARTS.items()", "reversed(_PARTS.items())"),
        ("calls", scorer.call_inputs, "start + len(block)", "len(block)"),
        ("convert", search.Search._stop, "== self._tokenizer.end_id", "== 2"),
        ("convert", search.Guard.cut, "isdecimal()", "isspace()"),
        ("check_draft", drafts.check_draft, "[*tokens[:position], chosen]", "tokens[:position]"),
    ],
)
def test_they_fail_a_host_that_is_wrong(toy, monkeypatch, step, function, right, wrong):
    miswrite(monkeypatch, function, right, wrong)
    assert step in failed_steps(toy, vectors)


def test_validate_holds_them_to_the_shared_schema_too(toy, tmp_path):
    bundle = shutil.copytree(toy, tmp_path / "bundle")
    document = json.loads((bundle / "test_vectors.json").read_bytes())
    document["tokenize"][0]["expected"]["ids"][0] = 1.5
    document["prompt"][0]["expected"]["refused"] = None
    with bundle_spec.edit(bundle) as draft:
        draft.write_json("test_vectors.json", document)
    assert {each.where for each in bundle_spec.validate(bundle) if each.rule == "file-schema"} == {
        "test_vectors.json#/tokenize/0/expected/ids/0",
        "test_vectors.json#/prompt/0/expected/refused",
    }


def test_the_least_context_has_them_and_the_build_gives_no_notice_of_their_bad_input(
    tmp_path, caplog
):
    bundle = zenz_coreml.build(tmp_path / "b", stand_in=True, only="stateful-fp16", context=2)
    assert "Left out" not in caplog.text
    assert_sound(bundle, vectors, "zenz")
