import json
import logging
import shutil

import pytest
from hypothesis import given, strategies as st
from zenz_support import write_random_checkpoint

import zenz_coreml
from mlprogram import InputError
from zenz_coreml.runtime.prompt import MARKERS, build_prompt
from zenz_coreml.runtime.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def tokenizer(toy):
    return Tokenizer(toy / "tokenizer/tokenizer.json")


@pytest.fixture(scope="module")
def prompt(tokenizer):
    return lambda reading, **conditions: build_prompt(reading, conditions, tokenizer.can_encode)


def test_parts_come_in_the_v3_order_and_empty_ones_are_left_out(prompt):
    assert prompt("あ", left_context="L", preference="R", style="S", topic="T", profile="P") == (
        "\uee03P\uee04T\uee05S\uee06R\uee02L\uee00ア\uee01"
    )
    assert prompt("あ", profile="") == "\uee00ア\uee01"


@pytest.mark.parametrize(
    "reading", ["がっこうゔー", "ガッコウヴー", "ｶﾞｯｺｳｳﾞｰ", "か\u3099っこうウ\u3099ー"]
)
def test_every_way_of_typing_kana_gives_one_prompt(prompt, reading):
    assert prompt(reading) == "\uee00ガッコウヴー\uee01"


def test_only_kana_and_spaces_are_changed(prompt):
    assert prompt("ゝＡa 1\ufa19") == "\uee00ゝＡa\u30001\ufa19\uee01"


def test_limits_count_characters_as_people_see_them(prompt):
    family = "👨‍👩‍👧"
    assert prompt("あ", profile="前" + family * 25).startswith(f"\uee03{family * 25}\uee00")
    assert prompt("あ", left_context="前" * 10**6 + "後" * 40).startswith(
        f"\uee02{'後' * 40}\uee00"
    )


@pytest.mark.parametrize("character", ["\uee01", "\uee0f", "\n", "\r", "\ud800"])
def test_what_the_model_cannot_read_is_refused_in_a_reading_and_reported_elsewhere(
    prompt, caplog, character
):
    name = f"U+{ord(character):04X}"
    with pytest.raises(InputError) as refusal:
        prompt(f"あ{character}い")
    assert name in str(refusal.value)
    with caplog.at_level(logging.WARNING):
        assert prompt("あ", topic=f"x{character}y") == "\uee04xy\uee00ア\uee01"
    assert name in caplog.text


def test_a_mistyped_condition_is_not_ignored(prompt):
    with pytest.raises(TypeError, match="left_context"):
        prompt("あ", context="x")


TEXTS = st.lists(
    st.sampled_from(["</s>", "<s>", "[UNK]", "\uee01", " ", "\n", "あ"]) | st.characters()
).map("".join)


@given(reading=TEXTS, context=TEXTS)
def test_nothing_typed_becomes_a_control_and_the_ids_spell_the_whole_prompt(
    tokenizer, prompt, reading, context
):
    try:
        text = prompt(reading or "あ", left_context=context)
    except InputError:
        assert MARKERS.search(reading) or not all(
            map(tokenizer.can_encode, reading.replace(" ", ""))
        )
        return
    ids = tokenizer.encode(text)
    assert min(ids) > 3
    assert tokenizer.to_bytes(ids).decode() == text
    assert MARKERS.findall(text) in (["\uee00", "\uee01"], ["\uee02", "\uee00", "\uee01"])


@pytest.fixture(scope="module")
def real(external_data, tmp_path_factory):
    """A bundle with zenz's real tokenizer, on random weights."""
    files, checkpoint = external_data("zenz/upstream-exact"), tmp_path_factory.mktemp("real")
    write_random_checkpoint(checkpoint, vocab_size=6000, layers=1)
    for file in files.iterdir():
        shutil.copyfile(file, checkpoint / file.name)
    out = tmp_path_factory.mktemp("real-bundle")
    return zenz_coreml.build(out, checkpoint=checkpoint, context=64, only="stateless-fp16")


def test_the_real_tokenizer_gives_the_golden_ids(real):
    pipeline = zenz_coreml.Pipeline(real)
    with_context = [172, 120, 204, 607, 240, 558, 480, 253, 172, 120, 202, 503, 628, 172, 120, 203]
    assert pipeline._prompt("にほんご", {}) == [172, 120, 202, 444, 677, 259, 796, 172, 120, 203]
    assert pipeline._prompt("みわ", {"left_context": "私の名前は"}) == with_context
    assert pipeline._tokenizer.encode("日本語") == [304, 358, 698]
    config = json.loads((real / "hf_manifest.json").read_text())
    assert (config["golden"]["ids"], config["end_token_id"]) == (with_context, 3)
    with pytest.raises(InputError, match=r"U\+0004"):
        pipeline.convert("あ\x04")


def test_the_real_tokenizer_is_saved_as_its_swift_users_have_it(real, external_data):
    shipped = external_data("zenz/tokenizer/tokenizer.json")
    assert json.loads((real / "tokenizer/tokenizer.json").read_text()) == json.loads(
        shipped.read_text()
    )
    assert "CC BY-SA 4.0" in (real / "NOTICE").read_text()
    assert zenz_coreml.verify(real, positions=200, engine="numpy", record=False).passed
