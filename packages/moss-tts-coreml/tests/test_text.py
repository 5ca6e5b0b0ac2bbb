import json

import pytest

from coreml_model_kit.runtime.text import numbers
from coreml_model_kit.runtime.text.plain_text import to_plain_text
from moss_tts_coreml.runtime.cleanup import clean_up
from moss_tts_coreml.runtime.text import Script

BRIEF = {"text_temperature": 100, "seed": 2}


def cleaned(text):
    return clean_up(to_plain_text(text, keep_short_lines=True))


def test_the_clean_up_gives_upstreams_recorded_results(external_data):
    cases = json.loads(external_data("moss/text_cases.json").read_bytes())["normalize"]
    assert cases
    for case in cases:
        # Upstream drops a list's numbers, and with them a date such as "12. Juni".
        assert cleaned(case["input"]) == case["output"].replace("second item", "2) second item")


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        ("Good morning", "Good morning。"),
        ("Take [this] and {that}", 'Take "this" and "that"。'),
        ("【通知】明天 9 点 开会——别迟到！！", '"通知"明天9点开会。别迟到！'),
        ("用Python写 一个my_tool.py脚本", "用 Python 写一个 my_tool.py 脚本。"),
        ("in => out → done", "in，out，done。"),
        ("my_long_name , @some_one ?!", "my long name, @some_one？！"),
        ("《红楼梦》，我读过《西游记》……", "红楼梦，我读过《西游记》。"),
        ("春眠\n不觉晓", "春眠。不觉晓。"),
        # Upstream would join these words and numbers, or part this one.
        ("One.\nTwo.", "One. Two."),
        ("1 ,000 and 1_000", "1 ,000 and 1,000。"),
        ("a\ue000b in a.py", "a b in a.py。"),
    ],
)
def test_punctuation_and_spacing_are_tidied(text, clean):
    assert cleaned(text) == clean


def test_the_report_has_the_text_that_the_model_was_given(pipeline, monkeypatch):
    given, rows = [], pipeline._prompter.rows
    monkeypatch.setattr(
        pipeline._prompter, "rows", lambda text, voice: given.append(text) or rows(text, voice)
    )
    report = pipeline.synthesize("Pay $1,234.50 by 3/4/2026", part_tokens=30, **BRIEF).report
    assert len(given) > report.parts == 1
    assert all(len(pipeline._prompter.encode(text)) <= 30 for text in given)
    assert report.text == " ".join(given)
    assert report.text == (
        "Pay one thousand two hundred and thirty four dollars and fifty cents "
        "by the fourth of march "
        "twenty twenty six。"
    )


def test_a_number_is_never_cut_before_it_is_spelled():
    script = Script("On June 4, 2026 pay 2,000,000,000", lambda part: len(part) < 9, normalize=True)
    spoken = " ".join(text for part in script.parts for text in script.utterances(part))
    assert spoken == "On the fourth of june, twenty twenty six pay two billion。"


def test_the_first_audio_waits_only_for_the_first_parts_numbers(pipeline, monkeypatch):
    spelled, spell = [], numbers.spell_numbers
    monkeypatch.setattr(
        numbers, "spell_numbers", lambda *given: spelled.append(given) or spell(*given)
    )
    text = " ".join(f"It is {number}." for number in range(500))
    chunk = next(pipeline.stream(text, **BRIEF))
    assert chunk.text.startswith("It is zero. It is one.")
    assert len(spelled) < 30 < chunk.parts
