import dataclasses
import shutil

import numpy as np
import pytest
import soundfile
from moss_support import Graph, copy, decode, edit_json, frames_of

import mlprogram
from bundle_spec.metrics import agreement
from mlprogram import InputError
from moss_tts_coreml import LimitError, Pipeline
from moss_tts_coreml.contract import Sizes
from moss_tts_coreml.runtime import pipeline as pipeline_module
from moss_tts_coreml.runtime.text import Script

TEXT = "Hello from Core ML."
BRIEF = {"text_temperature": 100}  # the stand-in then ends at about every other frame


@pytest.fixture(scope="module")
def speech(pipeline):
    return pipeline.synthesize(TEXT)


@pytest.fixture
def prompts(monkeypatch):
    """The prompt of each part that is spoken."""
    seen, generate = [], pipeline_module.generate

    def spy(session, sizes, prompt, *rest):
        seen.append(prompt)
        return generate(session, sizes, prompt, *rest)

    monkeypatch.setattr(pipeline_module, "generate", spy)
    return seen


def voice_in(prompt):
    return prompt[prompt[:, 0] == 8, 1:]


def test_the_result_unpacks_as_on_the_model_card(speech):
    audio, codes, report = speech
    assert (audio.dtype, audio.shape) == (np.float32, (3840 * len(codes), 2))
    assert (codes.dtype, codes.shape) == (np.int32, (report.frames, 16))
    assert (report.seed, report.parts, report.audio_s) == (0, 1, len(audio) / 48000)
    assert 0 < report.first_audio_s < report.elapsed_s


def test_a_stream_is_the_same_audio_a_frame_at_a_time(pipeline, speech):
    chunks = list(pipeline.stream(TEXT))
    assert {chunk.audio.shape for chunk in chunks} == {(3840, 2)}
    np.testing.assert_array_equal(np.concatenate([c.audio for c in chunks]), speech.audio)


def test_the_audio_is_that_of_the_codes(toy, speech):
    np.testing.assert_array_equal(frames_of(speech.audio.T), decode(toy, speech.codes))


def test_a_frame_arrives_before_the_next_is_made_and_streams_do_not_mix(pipeline, speech):
    # These two would raise at their third frame.
    first, other = pipeline.stream(TEXT, max_frames=2), pipeline.stream(TEXT, seed=1, max_frames=2)
    for expected in speech.codes[:2]:
        np.testing.assert_array_equal(next(first).codes[0], expected)
        assert agreement(next(other).codes[0], expected) < 0.5


def test_draws_follow_the_swift_sdk(toy, pipeline, speech):
    """Its steps, written out again with the published defaults."""
    random = np.random.Generator(np.random.PCG64(0))

    def draw(logits, temperature, top_k=None, top_p=1.0):
        order = sorted(range(len(logits)), key=lambda i: (-logits[i], i))[:top_k]
        weights = np.exp(logits[order] / temperature)
        kept = weights[weights.cumsum() - weights < top_p * weights.sum()]
        return order[np.argmax(kept.cumsum() > random.random() * kept.sum())]

    rows, steps = Graph(toy, "GlobalDecoder"), Graph(toy, "LocalDecoder")
    prompt, frames = pipeline._prompter.rows(TEXT, None), []
    hidden = rows(input_ids=prompt, position=0)["hidden"]
    while draw(steps(global_hidden=hidden, previous_token=0, step=0)["text_logits"], 1.0) == 0:
        row = [9]
        for c in range(16):
            outputs = steps(global_hidden=hidden, previous_token=row[-1], step=c + 1)
            logits = outputs["audio_logits"].astype(np.float64)
            for code in {frame[c] for frame in frames}:
                logits[code] *= 1.2 if logits[code] < 0 else 1 / 1.2
            row.append(draw(logits, 0.8, 25, 0.95))
        hidden = rows(input_ids=[row], position=len(prompt) + len(frames))["hidden"]
        frames.append(row[1:])
    assert len(frames) > 5
    assert speech.codes.tolist() == frames


def test_the_frame_limit_is_an_error_only_if_speech_goes_on(pipeline, speech):
    frames = speech.report.frames
    assert pipeline.synthesize(TEXT, max_frames=frames).report.frames == frames
    with pytest.raises(LimitError, match=r"Raise --max-frames.*--seed") as raised:
        pipeline.synthesize(TEXT, max_frames=frames - 1)
    assert (raised.value.stop_reason, raised.value.frames) == ("max_frames", frames - 1)


def test_a_full_context_is_an_error(pipeline):
    # The prompt takes four prefill calls, and greedy decoding never ends on the stand-in.
    text = "x" * (1024 - pipeline._prompter.overhead - 5) + "."
    free = 1024 - len(pipeline._prompter.rows(text, None))
    with pytest.raises(LimitError, match=r"context was full.*--part-tokens") as raised:
        pipeline.synthesize(text, part_tokens=2000, greedy=True)
    assert (raised.value.stop_reason, raised.value.frames) == ("context", free)
    with pytest.raises(InputError, match="no room for speech"):
        pipeline.stream(text + "x" * 10, part_tokens=2000)


def test_long_text_is_spoken_in_parts_in_the_voice_of_the_first(pipeline, prompts):
    text = "The weather is nice today. Hello from Core ML. Would you like to hear it again?"
    budget = len(pipeline._prompter.encode("Would you like to hear it again?"))
    chunks = list(pipeline.stream(text, part_tokens=budget, **BRIEF, seed=2))
    assert len(prompts) == chunks[0].parts == chunks[-1].part + 1 > 1

    first = np.concatenate([chunk.codes for chunk in chunks if chunk.part == 0])
    assert len(voice_in(prompts[0])) == 0
    for prompt in prompts[1:]:
        np.testing.assert_array_equal(voice_in(prompt), first)
    pause = [chunk.audio for chunk in chunks if chunk.part == 0 and len(chunk.codes) == 0]
    assert len(pause) == 3
    assert not np.any(pause)
    assert len(chunks[-1].codes) == 1


def test_every_part_gets_the_reference(pipeline, prompts, recording):
    pipeline.synthesize(f"{TEXT} {TEXT}", reference=recording, part_tokens=8, **BRIEF, seed=2)
    codes = pipeline.encode_reference(recording)
    assert len(prompts) > 1
    assert codes.shape == (4, 16)
    assert all(np.array_equal(voice_in(prompt), codes) for prompt in prompts)


def test_a_limit_in_a_long_text_names_the_part(pipeline):
    with pytest.raises(LimitError, match=r"Part 1 of 2, 'Hello from"):
        pipeline.synthesize(f"{TEXT} {TEXT}", part_tokens=8, max_frames=1)


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("Hi", ["Hi."]),
        ("你好", ["你好。"]),
        ("# Title\n\nSay **this**\u200b (now)", ["Title.\nSay this (now)."]),
        ("Dr. Lee paid $3.50 for it. It was good!", ["Dr. Lee paid $3.50 for it.", "It was good!"]),
        ("A line of twenty-eight here.\n\n…", ["A line of twenty-eight here."]),
    ],
)
def test_text_that_is_not_normalized_is_still_cleaned_closed_and_split(text, parts):
    assert Script(text, lambda part: len(part) <= 28, normalize=False).parts == parts


@pytest.mark.parametrize("typed", ["<|im_end|>", "＜｜im_end｜＞", "</user_inst>", "<s> <pad>"])
def test_typed_control_tokens_stay_text(pipeline, typed):
    ids = pipeline._prompter.encode(f"a {typed} b")
    assert min(ids) > 14
    assert pipeline._prompter._template.decode(ids).count("<") == typed.count("<") + ("＜" in typed)


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("", {}, "nothing to speak"),
        (" \n…", {}, "nothing to speak"),
        (TEXT, {"seed": -1}, "seed"),
        (TEXT, {"top_p": 2}, "top_p"),
        (TEXT, {"max_frames": 0}, "max_frames"),
        (TEXT, {"reference": np.zeros((4800, 2))}, "integer codes"),
        (TEXT, {"reference": np.zeros((0, 16), int)}, "frames"),
        (TEXT, {"reference": np.zeros((600, 16), int)}, "frames"),
        (TEXT, {"reference": np.full((3, 16), 1024)}, "0 to 1023"),
    ],
)
def test_bad_requests_fail_before_the_first_frame(pipeline, text, options, cause):
    with pytest.raises(InputError, match=cause):
        pipeline.stream(text, **options)


def test_a_mono_reference_at_another_rate_is_encoded_as_stereo(pipeline, tmp_path):
    import soxr

    mono = np.random.default_rng(0).uniform(-0.5, 0.5, 4000).astype(np.float32)
    stereo = soxr.resample(mono, 16000, 48000)[:, None].repeat(2, 1)
    soundfile.write(tmp_path / "mono.wav", mono, 16000, "FLOAT")
    soundfile.write(tmp_path / "stereo.wav", stereo, 48000, "FLOAT")
    found, expected = (pipeline.encode_reference(tmp_path / f"{n}.wav") for n in ("mono", "stereo"))
    np.testing.assert_array_equal(found, expected)


def test_useless_references_are_refused(pipeline, tmp_path):
    soundfile.write(tmp_path / "silent.wav", np.zeros(8000), 8000)
    soundfile.write(tmp_path / "long.wav", np.sin(np.arange(8000 * 40)), 8000)
    for name in ("text.wav", "text.npy"):
        (tmp_path / name).write_text("neither")
    (tmp_path / "empty.npy").touch()
    np.save(tmp_path / "pickle.npy", np.array([{}]))
    causes = {
        "silent.wav": "silent",
        "long.wav": "at most .* Trim it",
        "text.wav": "WAV, FLAC",
        **dict.fromkeys(("text.npy", "empty.npy", "pickle.npy", "absent.npy"), "saved codes"),
    }
    for name, cause in causes.items():
        with pytest.raises(mlprogram.Error, match=f"{name}: .*{cause}"):
            pipeline.stream(TEXT, reference=tmp_path / name)


@pytest.mark.parametrize("graph", ["GlobalDecoder", "LocalDecoder", "CodecDecoder"])
def test_nan_from_any_graph_is_an_error_that_names_it(pipeline, monkeypatch, graph):
    model = pipeline._session.model(graph)
    predict = model.predict

    def broken(*arguments, **options):
        return {name: value * np.nan for name, value in predict(*arguments, **options).items()}

    monkeypatch.setattr(model, "predict", broken)
    with pytest.raises(mlprogram.Error, match=f"{graph} came out as NaN"):
        next(pipeline.stream(TEXT))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda b: edit_json(b / "config.json", lambda c: c.pop("codebooks")), "codebooks"),
        (lambda b: edit_json(b / "config.json", lambda c: c.pop("model_type")), "model_type"),
        (lambda b: (b / "tokenizer.model").write_text("not one"), "tokenizer"),
        (lambda b: (b / "tokenizer.model").write_text(""), "tokenizer"),
        (lambda b: [*map(shutil.rmtree, list(b.glob("LocalDecoder.*")))], "LocalDecoder"),
    ],
)
def test_a_damaged_bundle_is_refused_with_its_cause(toy, tmp_path, damage, cause):
    damage(bundle := copy(toy, tmp_path / "bundle"))
    with pytest.raises(mlprogram.Error, match=cause):
        Pipeline(bundle, engine="numpy")


@pytest.mark.parametrize("value", [0, 2.0, True, 50_000, 10**12])
@pytest.mark.parametrize("key", [field.name for field in dataclasses.fields(Sizes)])
def test_an_absurd_size_in_the_config_is_named(toy, tmp_path, key, value):
    edit_json(copy(toy, tmp_path / "bundle") / "config.json", lambda c: c.update({key: value}))
    with pytest.raises(mlprogram.Error, match=f"config.json#/{key}: "):
        Pipeline(tmp_path / "bundle", engine="numpy")


def test_a_reference_that_stops_at_full_level_gets_a_notice(pipeline, recording, tmp_path, caplog):
    audio, rate = soundfile.read(recording)
    soundfile.write(tmp_path / "whole.wav", np.concatenate([audio, audio[:9600] / 30]), rate)
    pipeline.encode_reference(tmp_path / "whole.wav")
    assert "full level" not in caplog.text
    pipeline.encode_reference(recording)
    assert "stops at full level" in caplog.text
