import json
import subprocess
import sys

import numpy as np
import pytest
import soundfile
from moss_support import copy

import bundle_spec
from coreml_model_kit.jobs import whisper
from coreml_model_kit.runtime.speech.audio import pcm16
from moss_tts_coreml import Pipeline, evaluate
from moss_tts_coreml.cli import app
from moss_tts_coreml.runtime.generation import Options

TEXT = "Café now.\nガイド"
BRIEF = ("--text-temperature", 100, "--seed", 2, "--engine", "numpy")


@pytest.fixture(scope="module")
def expected(pipeline):
    return pcm16(pipeline.synthesize(TEXT, text_temperature=100, seed=2).audio)


@pytest.fixture
def speak(run_cli, toy, tmp_path):
    def run(*arguments, **options):
        result = run_cli(
            app, "speak", toy, "-o", tmp_path / "речь 1.wav", *BRIEF, *arguments, **options
        )
        if (tmp_path / "речь 1.wav").exists():
            result.pcm = soundfile.read(tmp_path / "речь 1.wav", dtype="int16")[0].tobytes()
        return result

    return run


def test_speak_writes_the_audio_and_says_that_it_is_a_stand_in(speak, expected):
    result = speak(TEXT, "--json")
    report = json.loads(result.out)
    assert (result.code, result.pcm) == (0, expected)
    assert (report["seed"], report["frames"]) == (2, len(expected) // (4 * 3840))
    assert "stand-in" in result.err


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode("utf-8-sig"),
        f"\r\n{TEXT}\n\n".replace("\n", "\r\n").encode("utf-16"),
        "Cafe\u0301 now.\nカ\u3099イト\u3099".encode(),
        "Café now.\rｶﾞｲﾄﾞ".encode(),
    ],
)
def test_text_as_people_save_it_gives_the_same_audio(speak, expected, tmp_path, saved):
    (tmp_path / "текст 1.txt").write_bytes(saved)
    assert speak("--file", tmp_path / "текст 1.txt").pcm == expected


def test_a_legacy_encoding_can_be_named(speak, tmp_path):
    (tmp_path / "a.txt").write_bytes(saved := "Привет.".encode("koi8-r"))
    for result in (
        speak("--file", tmp_path / "a.txt", "--encoding", "koi8-r", "--json"),
        speak("--encoding", "koi8-r", "--json", stdin=saved),
    ):
        assert json.loads(result.out)["text"] == "Привет."


def test_numbers_are_spelled_unless_that_is_turned_off(speak):
    assert json.loads(speak("It is *5*", "--json").out)["text"] == "It is five。"
    assert json.loads(speak("It is *5*", "--json", "--no-normalize").out)["text"] == "It is 5."
    assert "Cannot spell out the digits in 'Мне 5 лет.'" in speak("Мне 5 лет.").err


def test_text_comes_from_stdin(speak, expected):
    assert speak(stdin=TEXT.encode()).pcm == expected


@pytest.mark.parametrize(
    ("arguments", "stdin", "cause"),
    [
        ((), b"", "nothing to speak"),
        ((), "Привет".encode("cp1251"), "Save the file as UTF-8"),
        ((), "こんにちは".encode("shift_jis"), "Save the file as UTF-8"),
        (("Hi", "--file", "a.txt"), b"", "not both"),
        (("Hi", "--reference", "absent.wav"), b"", "absent.wav: No such file"),
        (("Hi", "--save-reference", "a.npy"), b"", "needs a --reference"),
        (("Hi", "--temperature", "nan"), b"", "temperature"),
        (("Hi", "--greedy", "--max-frames", 2), b"", "after frame 2"),
    ],
)
def test_a_failure_names_its_cause_and_keeps_the_old_file(speak, tmp_path, arguments, stdin, cause):
    soundfile.write(tmp_path / "речь 1.wav", np.ones(1, np.int16), 8000)
    result = speak(*arguments, stdin=stdin)
    assert (result.code, result.out, result.pcm) == (2, "", b"\x01\x00")
    assert cause in result.err
    assert len(list(tmp_path.iterdir())) == 1


def test_saved_codes_give_the_same_audio_as_their_recording(speak, recording, tmp_path, expected):
    direct = speak(TEXT, "--reference", recording, "--save-reference", tmp_path / "voice.npy").pcm
    assert speak(TEXT, "--reference", tmp_path / "voice.npy").pcm == direct != expected


def test_the_bundles_script_streams_raw_audio_without_torch(toy, expected):
    options = ["--output", "-", "--compute-unit", "CPU_ONLY", *map(str, BRIEF)]
    command = [sys.executable, "-X", "importtime", toy / "run_coreml.py", TEXT, *options]
    result = subprocess.run(command, capture_output=True, check=True)
    imported = {line.rpartition(b"|")[2].strip() for line in result.stderr.splitlines()}
    assert result.stdout == expected
    assert b"sentencepiece" in imported
    assert not imported & {b"torch", b"transformers", b"coremltools"}


def test_a_closed_pipe_ends_it_quietly(toy):
    command = [sys.executable, toy / "run_coreml.py", TEXT, "-o", "-", "--engine", "numpy"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert b"Error" not in process.stderr.read()
    assert process.returncode == 141


def test_evaluate_fails_on_noise_and_records_it(toy, tmp_path, run_cli, monkeypatch):
    class Listener:
        def __init__(self, model):
            pass

        def transcribe(self, audio, rate, language):
            return "hello from core"

    monkeypatch.setattr(whisper, "Transcriber", Listener)
    monkeypatch.setattr(evaluate, "_LONG", "Quick brown foxes jump. " * 12)
    bundle = copy(toy, tmp_path / "bundle")
    result = run_cli(app, "evaluate", bundle, "--record", "--engine", "numpy")
    assert result.code == 1
    assert "droning" in result.out

    hello, cloned, long = json.loads((bundle / "speech_validation.json").read_text())["samples"]
    assert (hello["word_error_rate"], cloned["word_error_rate"]) == (0.25, 1)
    assert long["report"]["parts"] > 1
    for sample in (hello, cloned, long):
        duration = soundfile.info(bundle / f"samples/{sample['name']}.wav").duration
        assert duration == sample["report"]["audio_s"]
    assert bundle_spec.validate(bundle) == []


@pytest.mark.parametrize("publish", [False, True])
def test_a_clone_of_ones_own_recording_is_recorded_only_if_asked(
    toy, tmp_path, run_cli, recording, monkeypatch, publish
):
    monkeypatch.setattr(evaluate, "_LONG", "Hi.")
    bundle, options = copy(toy, tmp_path / "bundle"), ["--publish"] if publish else []
    run_cli(
        app, "evaluate", bundle, "--record", "--no-transcribe", "--reference", recording, *options
    )
    assert (bundle / "samples/hello.wav").exists()
    assert (bundle / "samples/voice-clone.wav").exists() == publish
    assert ("voice-clone" in (bundle / "speech_validation.json").read_text()) == publish


def test_benchmark_records_the_published_tables(toy, tmp_path, recording):
    bundle = copy(toy, tmp_path / "bundle")
    options = ["--runs", "1", "--record", "--engine", "numpy", "--reference", recording]
    command = [sys.executable, bundle / "benchmark_coreml.py", *options]
    assert b"first_token_ms" in subprocess.run(command, capture_output=True, check=True).stdout
    for name, requests in (("performance", 2), ("cloning_performance", 3)):
        recorded = json.loads((bundle / f"{name}.json").read_text())
        assert [r["request"] for r in recorded["requests"]] == ["first", "warm", "cached"][
            :requests
        ]
        assert all(0 < r["first_token_ms"] < r["first_audio_ms"] for r in recorded["requests"])
        assert recorded["stand_in"]
        assert recorded["peak_memory_mib"] > 0
    assert bundle_spec.validate(bundle) == []


def test_speak_passes_on_every_option(speak, monkeypatch):
    given = {}
    monkeypatch.setattr(Pipeline, "stream", lambda *_, **options: given.update(options) or ())
    speak(TEXT, "--top-k", 7)
    assert given.keys() == {"reference", "seed", *Options.__annotations__}
    assert given["top_k"] == 7
