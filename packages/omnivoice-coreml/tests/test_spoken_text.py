import json
import sys

import numpy as np
import pytest

from coreml_model_kit.errors import InstallError
from coreml_model_kit.runtime.text import numbers
from omnivoice_coreml.cli import app
from omnivoice_coreml.runtime.prompt import number_speller


def test_numbers_are_spelled_only_on_request(bundle, run_cli, tmp_path):
    def spoken(*options):
        command = ("speak", bundle, "-o", tmp_path / "a.wav", "--quality", 1, "--json")
        result = run_cli(app, *command, "--encoding", "cp1252", *options, stdin=b"It is \xa35.")
        return json.loads(result.out)["text"]

    assert spoken() == "It is £5."
    assert spoken("--normalize") == spoken("--normalize", "--duration", 2) == "It is five pounds."


def test_it_is_as_if_the_words_had_been_written(pipeline):
    found = pipeline.synthesize("It is 77.", normalize=True, quality=1)
    expected = pipeline.synthesize(words := "It is seventy seven.", quality=1)
    np.testing.assert_array_equal(found.audio, expected.audio)
    assert pipeline.estimate_frames("It is 77.", normalize=True) == pipeline.estimate_frames(words)


@pytest.mark.parametrize(
    ("text", "language", "spoken"),
    [
        ("A [B EY1 S] for 5 [sigh] on MP3", None, "A [B EY1 S] for five [sigh] on MP three"),
        ("打ZHE2了3次", None, "打ZHE2了三次"),
        ("35", "zh", "三十五"),
        ("Tenho 5.", "pt", "Tenho 5."),
    ],
)
def test_what_steers_the_model_stays(text, language, spoken, caplog):
    assert number_speller(text, language)(text) == spoken
    assert ("Cannot spell out" in caplog.text) == (language == "pt")


@pytest.mark.parametrize("voice", [None, "rita"])
def test_long_text_is_spelled_as_it_is_spoken(pipeline, monkeypatch, voice):
    spelled, spell = [], numbers.spell_numbers
    monkeypatch.setattr(
        numbers, "spell_numbers", lambda *given: spelled.append(given) or spell(*given)
    )
    stream = pipeline.stream("It is $777,777. " * 5, normalize=True, quality=1, voice=voice)
    chunks = [next(stream)]
    assert len(spelled) < 3
    chunks += stream
    assert {chunk.parts for chunk in chunks} == {chunks[-1].part + 1}
    words = "seven hundred seventy seven thousand seven hundred and seventy seven dollars"
    assert " ".join(chunk.text for chunk in chunks) == " ".join([f"It is {words}."] * 5)
    assert not chunks[-1].audio[-2400:].any()  # the ending was added


def test_without_the_library_it_says_what_to_install(pipeline, monkeypatch):
    monkeypatch.setitem(sys.modules, "wetext", None)
    pipeline.stream("It is 5.")
    with pytest.raises(InstallError, match=r"wetext, from omnivoice-coreml\[normalize\]"):
        pipeline.stream("It is 5.", normalize=True)
