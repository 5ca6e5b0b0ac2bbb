"""The torch reference, the sampler and the stand-in, against what upstream's own code gave."""

import csv
import json

import numpy as np
import pytest

from coreml_model_kit.runtime.sampling import Sampler
from moss_tts_coreml.architecture import CodecConfig, SpeechConfig
from moss_tts_coreml.stand_in import configs


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=5e-5)


@pytest.mark.parametrize("case", ["plain", "clone", "long"])
def test_hidden_states(small, golden, case):
    assert_close(small.speech.hidden(golden[f"{case}_rows"]), golden[f"{case}_hidden"])


@pytest.mark.parametrize("case", ["plain", "clone"])
def test_logits_along_the_greedy_path(small, golden, case):
    hidden = golden[f"{case}_hidden"][golden[f"{case}_prompt_length"] - 1 :]
    frames = golden[f"{case}_greedy_frames"]
    text, audio = zip(*map(small.speech.frame_logits, hidden, frames), strict=True)
    assert_close(text, golden[f"{case}_text_logits"][:-1])
    assert_close(audio[:2], golden[f"{case}_audio_logits"])
    np.testing.assert_array_equal(np.argmax(audio, -1), frames)


def test_prompt_rows(small, golden):
    for n, text in enumerate(golden["texts"].tolist()):
        for case, voice in (("plain", None), ("clone", golden["reference_codes"])):
            expected = golden[f"text{n}_rows_{case}"]
            np.testing.assert_array_equal(small.speech.prompt(text, voice), expected)


def test_codec(small, golden):
    audio = golden["codec_audio_in"].T
    codes, margins = small.codec.encode(audio)
    assert_close(small.codec.latents(audio), golden["codec_latents"])
    np.testing.assert_array_equal(codes, golden["codec_codes"])
    assert_close(margins, golden["codec_code_margin"])
    assert_close(small.codec.decode(codes).T, golden["codec_audio_out"])


def test_codec_with_the_real_windows(wide, golden):
    audio = np.resize(golden["codec_audio_in"].T, (130 * 3840, 2))
    assert_close(wide.codec.latents(audio), golden["realwin_latents"])
    tail = wide.codec.decode(golden["realwin_decode_codes"])[-7680:]
    assert_close(tail.T, golden["realwin_audio_tail"])


@pytest.mark.parametrize("case", range(6))
def test_sampler_distributions(golden, case):
    temperature, top_k, top_p, penalty = golden["sampler_params"][case]
    sampler = Sampler(
        temperature=temperature, top_k=int(top_k), top_p=top_p, repetition_penalty=penalty
    )
    found = sampler.distribution(golden["sampler_logits"][case], golden["sampler_history"][case])
    assert_close(np.bincount(*found, 1024), golden["sampler_probs"][case])


@pytest.mark.parametrize(
    ("name", "kind", "write"),
    [("tts", SpeechConfig, configs.speech_config), ("codec", CodecConfig, configs.codec_config)],
)
def test_the_real_size_stand_in_has_the_real_sizes_and_tensors(external_data, name, kind, write):
    folder = external_data(f"moss/real/{name}")
    real = kind.parse(json.loads((folder / "config.json").read_text()), folder)
    assert kind.parse(write(configs.REAL), "stand-in") == real
    listed = list(csv.DictReader((folder / "tensors.tsv").read_text().splitlines(), delimiter="\t"))
    assert real.tensor_shapes() == {
        row["name"]: tuple(map(int, row["shape"].split(",")))
        for row in listed
        if not row["tied_to"]
    }


def test_windows_at_the_real_size():
    stages = CodecConfig.parse(configs.codec_config(configs.REAL), "stand-in").stages
    encoder = [(32, 1600), (16, 1200), (8, 800), (4, 500)]
    assert [(stage.tokens, stage.window) for stage in stages] == encoder + encoder[::-1]
