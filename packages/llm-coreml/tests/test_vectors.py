import json
import shutil

import pytest
from vector_checks import assert_sound, failed_steps, miswrite

import bundle_spec
from coreml_model_kit.jobs import DryRun
from coreml_model_kit.runtime import Vocabulary
from coreml_model_kit.runtime.llm import decoder, generate, inputs, messages, template
from llm_coreml import vectors


def test_the_vectors_are_sound(toy):
    assert_sound(toy, vectors, "llm")


@pytest.mark.parametrize(
    ("step", "function", "right", "wrong"),
    [
        (
            "chat_prompt",
            template.Template.ids,
            "parts[1::2] == self._markers.findall(prompt)",
            "True",
        ),
        ("inputs", bundle_spec.Session.read_rows, "along *=", "_ ="),
        (
            "calls",
            decoder.Decoder._cache,
            "tail < shortest",
            "False",
        ),
        ("calls", decoder.Decoder._enter, "chain.take_states(self._holder)", "pass"),
        ("tree_inputs", inputs.depths_of, "depths[parent] + 1", "len(depths)"),
        ("reply", generate.Generator._pieces, 'data, reason == "end"', "data, True"),
        ("split_reply", messages.split_reply, "is_whole and not calls", "False"),
    ],
)
def test_they_fail_a_host_that_is_wrong(toy, monkeypatch, step, function, right, wrong):
    miswrite(monkeypatch, function, right, wrong)
    assert step in failed_steps(toy, vectors)


def test_a_template_that_writes_the_date_gets_the_one_in_the_case(toy, tmp_path):
    bundle = shutil.copytree(toy, tmp_path / "bundle")
    (bundle / "tokenizer/chat_template.jinja").write_text("{{ strftime_now('%Y-%m-%d') }}")
    case = vectors.compute(DryRun(bundle))["chat_prompt"][0]
    written = Vocabulary(bundle / "tokenizer").tokenizer.to_bytes(case.expected["ids"])
    assert written.decode() == case.input["date"] == "2026-01-15"


def test_other_vectors_break_no_app(toy, tmp_path):
    bundle = shutil.copytree(toy, tmp_path / "bundle")
    document = json.loads((bundle / "test_vectors.json").read_bytes())
    document["calls"].reverse()
    with bundle_spec.edit(bundle) as draft:
        draft.write_json("test_vectors.json", document)
    assert bundle_spec.diff(toy, bundle).findings == ()
