"""The model card's examples work as they are shown, with only the variant for apps."""

import shutil

import pytest
from bundle_edits import GONE, contents, put
from card_reader import follow_card

import bundle_spec
import llm_coreml
from bundle_spec.publish.card import update_card
from bundle_spec.spec import LANGUAGE, read_manifest
from llm_coreml.converter.card import _stated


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
    assert _stated([tmp_path], "language", LANGUAGE) == expected


def test_a_local_fine_tune_keeps_its_base_model_and_claims_no_licence(
    random, hub, tmp_path, caplog
):
    checkpoint = shutil.copytree(random.checkpoint, tmp_path / "checkpoint")
    (checkpoint / "README.md").write_text("---\nbase_model: [owner/base, /home/me/runs/7]\n---\n")
    (checkpoint / "LICENSE").write_text("My terms.")
    bundle = llm_coreml.build(tmp_path / "bundle", checkpoint=checkpoint, bits=16, context=8)
    assert "init --license" in caplog.text

    caplog.clear()
    bundle_spec.push(bundle, "me/tuned", revision="staging")
    card = hub.repositories["me/tuned"].files("staging")["README.md"].decode()
    assert "init --license" in caplog.text
    assert "base_model:\n- owner/base\nlibrary_name" in card
    assert "| Licence | not named |" in card

    bundle_spec.init(bundle, license="MIT")
    named = update_card(card, read_manifest(bundle))
    assert "\nlicense: mit\n" in named
    assert "noassertion" not in (card + named + (bundle / "NOTICE").read_text()).lower()
