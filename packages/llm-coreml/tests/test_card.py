"""The model card's examples work as they are shown, with only the variant for apps."""

import shutil

import pytest
from bundle_edits import GONE, contents, put
from card_reader import follow_card

import bundle_spec
import llm_coreml
from llm_coreml.converter.card import _stated_languages


def test_a_visitor_chats_with_all_that_the_runtime_may_read_and_no_more(toy, hub, tmp_path):
    card, copy, _ = follow_card(toy, hub, tmp_path)
    left_out = contents(toy).keys() - contents(copy).keys()
    assert left_out - {"sidecars/calibration_ids.npy"} == {"compression.json", "test_vectors.json"}
    assert {each.rule for each in bundle_spec.validate(copy)} == {"variant-copy"}
    assert ("llm-coreml chat ." in card, "| Context | 512 tokens |" in card) == (True, True)


def test_a_model_with_no_chat_template_is_not_shown_chatting(random, hub, tmp_path):
    checkpoint = shutil.copytree(random.checkpoint, tmp_path / "checkpoint")
    put(checkpoint, "/chat_template", GONE, "tokenizer_config.json")
    (checkpoint / "README.md").write_text("---\nlanguage: [en, no]\n---\n")
    options = {"bits": 16, "context": 64, "prefill_length": 8, "layout": "anemll"}
    bundle = llm_coreml.build(tmp_path / "bundle", checkpoint=checkpoint, **options)
    card, copy, names = follow_card(bundle, hub, tmp_path)
    assert (names["logits"].ndim, list(copy.glob("*.mlpackage"))) == (2, [])
    assert ("conversational" in card, "language:\n- en\n- 'no'\n" in card) == (False, True)


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        (b"\xef\xbb\xbf---\r\nlanguage: ru\r\n---\r\n", ["ru"]),
        (b"---\nlanguage: [English, de, {a: b}]\n---\n", ["de"]),
        (b"---\n{\n---\n", []),
        (b"---\n- a\n---\n", []),
        (b"No front matter.", []),
    ],
)
def test_only_languages_that_the_hub_accepts_are_passed_on(tmp_path, card, expected):
    (tmp_path / "README.md").write_bytes(card)
    assert _stated_languages(tmp_path) == expected
