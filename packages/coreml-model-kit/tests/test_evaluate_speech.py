import shutil
import subprocess

import numpy as np
import pytest

from coreml_model_kit.defaults import DEFAULT_WHISPER
from coreml_model_kit.jobs.evaluate_speech import find_problems
from coreml_model_kit.jobs.whisper import Transcriber, word_error_rate
from coreml_model_kit.runtime.speech.audio import read_audio

RATE = 24000
SENTENCE = "The weather is nice today, and we are going to the park."
TIME = np.arange(4 * RATE)[:, None] / RATE
TONE = 0.3 * np.sin(2 * np.pi * 200 * TIME)
SYLLABLES = TONE * np.sin(2 * np.pi * 1.7 * TIME) ** 2


@pytest.fixture(scope="module")
def spoken(tmp_path_factory):
    if not shutil.which("espeak-ng"):
        pytest.skip("espeak-ng is not installed")
    path = tmp_path_factory.mktemp("espeak") / "speech.wav"
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", path, SENTENCE], check=True)
    return read_audio(path, rate=RATE, channels=2, max_seconds=10)


@pytest.mark.parametrize(
    ("audio", "problem"),
    [
        (TONE * 0, "silence"),
        (TONE[:10], "silence"),
        (SYLLABLES * 1e-3, "silence"),
        (np.concatenate([SYLLABLES, TONE * 0, SYLLABLES]), "silence: a pause"),
        (TONE, "droning"),
        (TONE[:RATE], "droning"),
        (TONE * (TIME % 1.2 < 0.96), "droning"),
        (np.random.default_rng(0).normal(0, 0.1, TONE.shape), "droning"),
        (np.concatenate([SYLLABLES, np.tile(SYLLABLES[:1920], (40, 1))]), "droning"),
    ],
)
def test_silence_and_droning_are_found(audio, problem):
    (found,) = find_problems(audio, RATE)
    assert found.startswith(problem)


def test_syllables_and_an_ordinary_pause_pass():
    assert not find_problems(np.concatenate([SYLLABLES, TONE[: 2 * RATE] * 0, SYLLABLES]), RATE)


def test_espeak_passes(spoken):
    assert not find_problems(spoken, RATE)


@pytest.mark.parametrize(
    ("heard", "text", "rate"),
    [
        (" it’s NICE, today", "It's nice today.", 0),
        ("a x c d e", "a b c d", 0.5),
        ("", "a b", 1),
        ("今天下雪", "今天下雨。", 0.25),
    ],
)
def test_word_error_rate_counts_words_not_marks(heard, text, rate):
    assert word_error_rate(heard, text) == rate


@pytest.mark.hub
def test_whisper_understands_espeak_and_hears_past_thirty_seconds(spoken, hub_model):
    transcriber = Transcriber(str(hub_model(DEFAULT_WHISPER)))
    heard = transcriber.transcribe(spoken, RATE, "en")
    assert word_error_rate(heard, SENTENCE) <= 0.25
    assert word_error_rate(heard, "Quite another sentence was asked for.") > 0.8

    late = np.concatenate([spoken, np.zeros((28 * RATE, 2), np.float32), spoken])
    assert transcriber.transcribe(late, RATE, "en").lower().count("park") == 2
