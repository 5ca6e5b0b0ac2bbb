import dataclasses
import re
import shutil
import unicodedata

import numpy as np
import pytest
from hypothesis import given, strategies as st
from omnivoice_support import HOP, MASK, RATE, bursts, change_json, write_voice

import mlprogram
from bundle_spec import BundleError, Session
from coreml_model_kit.runtime.speech.stream import SpeechError
from mlprogram import InputError
from omnivoice_coreml import Pipeline, contract
from omnivoice_coreml.contract import Bucket
from omnivoice_coreml.runtime.finishing import Finisher
from omnivoice_coreml.runtime.graphs import Graphs
from omnivoice_coreml.runtime.parts import Planner, choose_pace
from omnivoice_coreml.runtime.prompt import Prompter, Style, clean_text

SENTENCES = {
    "en": "The ferry leaves at 6.30, so Dr. Lee packs tonight. ",
    "zh": "明天早上八点，我们在车站门口见面。",
    "hi": "आज बाज़ार में बहुत भीड़ थी। ",
    "ta": "இன்று மாலை மழை பெய்யும். ",
    "my": "ဒီနေ့ မိုးရွာတယ်။ ",
    "th": "อากาศวันนี้ร้อนมากเลยครับ",
    "one word": "ha" * 20,
}
VOICE = ("This is how I usually sound.", 100)


@pytest.fixture(scope="module")
def prompter(bundle, settings):
    return Prompter(bundle / "tokenizer.json", settings.special_tokens)


@pytest.fixture(scope="module")
def plan(settings, prompter):
    """Parts for the default twelve buckets, which planning needs no graphs for."""
    buckets = tuple(Bucket.holding(target, 148) for target in contract.DEFAULT_BUCKETS)
    settings = dataclasses.replace(
        settings, buckets=buckets, decoder_frames=contract.DEFAULT_BUCKETS
    )

    def plan(text, voice=None, speed=1.0, duration=None):
        pace = choose_pace(settings, text, voice, speed, duration)
        parts = Planner(settings, prompter, Style()).plan(text, pace, voice)
        for index, part in enumerate(parts):
            before = voice[1] if voice else parts[0].frames * (index > 0)
            needed = len(part.text_ids) + before + part.frames
            fitting = [b for b in buckets if b.target >= part.frames and b.cond >= needed]
            assert part.bucket == fitting[0]
        assert "".join("".join(part.text for part in parts).split()) == "".join(text.split())
        return parts

    return plan


@pytest.fixture
def loads(monkeypatch):
    functions, load = [], mlprogram.load
    monkeypatch.setattr(mlprogram, "load", lambda *a: functions.append(a[1]) or load(*a))
    return functions


def test_speech_has_the_estimated_frames_and_no_mask(pipeline):
    audio, codes, report = pipeline.synthesize("Good morning.", quality=2)
    assert codes.shape == (pipeline.estimate_frames("Good morning."), 8)
    assert codes.max() < MASK
    assert (audio.dtype, audio.shape) == (np.float32, (len(codes) * HOP + RATE // 5, 1))
    assert (report.engine, report.sample_rate, report.parts) == ("numpy", RATE, 1)


def test_a_seed_fixes_the_take_and_a_stream_adds_up_to_it(pipeline):
    text, options = 2 * SENTENCES["en"], {"quality": 3, "seed": 7}
    speech, chunks = pipeline.synthesize(text, **options), list(pipeline.stream(text, **options))
    assert [(chunk.part, chunk.parts) for chunk in chunks] == [(0, 2), (1, 2)]
    np.testing.assert_array_equal(np.concatenate([c.audio for c in chunks]), speech.audio)
    assert not np.array_equal(next(pipeline.stream(text, quality=3)).codes, chunks[0].codes)


@pytest.mark.parametrize(("quality", "steps"), [*contract.QUALITY_STEPS.items(), ("16", 16)])
def test_quality_sets_the_number_of_steps(pipeline, monkeypatch, quality, steps):
    calls = []
    monkeypatch.setattr(Graphs, "step", lambda *a: calls.append(1) or (a[-1] % MASK, 0.0 * a[-1]))
    pipeline.synthesize("Yes.", quality=quality)
    assert len(calls) == steps


def test_functions_load_when_needed_and_few_stay(bundle, loads):
    pipeline = Pipeline(bundle, engine="numpy")
    pipeline.estimate_frames("Yes.")
    assert not loads
    for text in ("Yes.", "No.", "Yes, and at some length.", "Yes."):
        list(pipeline.stream(text, quality=1))
    assert loads == ["c224_t32", "f32", "c288_t96", "f96", "c224_t32", "f32"]


def test_a_stream_speaks_a_part_only_when_asked_and_all_in_the_first_ones_voice(
    pipeline, monkeypatch
):
    voices, step = [], Graphs.step
    monkeypatch.setattr(Graphs, "step", lambda *a: voices.append(a[3]) or step(*a))
    stream = pipeline.stream(3 * SENTENCES["en"], quality=1)
    first = next(stream)
    assert voices == [None]
    assert len(first.audio) > len(first.codes) * HOP / 2
    assert len(list(stream)) == len(voices) - 1 >= 2
    assert all(np.array_equal(voice, first.codes.T) for voice in voices[1:])


@pytest.mark.parametrize("voice", [None, VOICE])
@pytest.mark.parametrize("script", SENTENCES)
def test_long_text_is_split_to_fit_the_smallest_buckets_in_any_script(plan, script, voice):
    parts = plan((30 * SENTENCES[script]).strip(), voice)
    assert len(parts) > 2
    if script not in ("th", "one word"):
        assert all(unicodedata.category(part.text[-1]) == "Po" for part in parts)
    assert not any(unicodedata.category(part.text[0]).startswith("M") for part in parts)


def test_a_text_with_few_frames_but_many_tokens_is_split_too(plan, settings):
    text = (10 * SENTENCES["my"]).strip()
    assert settings.duration.frames(text) < 384
    assert len(plan(text)) > 1


@given(
    st.lists(st.tuples(st.sampled_from(list(SENTENCES.values())), st.integers(1, 60)), min_size=1),
    st.sampled_from([None, VOICE]),
    st.floats(0.25, 4),
)
def test_any_mixture_fits_and_loses_nothing(plan, pieces, voice, speed):
    assert plan("".join(sentence[:length] for sentence, length in pieces).strip(), voice, speed)


@pytest.mark.parametrize("unit", ["the [B EY1 S] is ", "低音[B EY1 S]很响", "啊[question-en]"])
def test_a_pronunciation_or_a_tag_is_never_cut(plan, unit):
    parts = plan(unit * 150)
    assert len(parts) > 3
    assert all(re.fullmatch(r"([^][]|\[[^][]+\])*", part.text) for part in parts)


def test_a_lone_greeting_is_not_made_the_voice_of_a_long_text(plan):
    first = plan("Hi. " + 12 * "and then we walked along the shore for a while, " + "home.")[0]
    assert first.text.startswith("Hi. and then")


def test_a_long_run_of_marks_is_not_made_the_voice(pipeline):
    assert next(pipeline.stream("+" * 600 + " Then words.", quality=1)).codes.size


def test_speed_and_duration_hold_over_all_parts(plan):
    text = (20 * SENTENCES["en"]).strip()
    normal, fast, timed = (
        sum(part.frames for part in plan(text, **options))
        for options in ({}, {"speed": 2}, {"duration": 100, "speed": 3})
    )
    assert fast == pytest.approx(normal / 2, rel=0.02)
    assert timed == pytest.approx(2500, rel=0.01)


def test_ten_times_the_text_takes_about_ten_times_the_tokenizing(plan, prompter, monkeypatch):
    sizes, encode = [], prompter.encode
    monkeypatch.setattr(prompter, "encode", lambda text: sizes.append(len(text)) or encode(text))
    totals = []
    for count in (40, 400):
        plan((count * SENTENCES["en"]).strip())
        totals.append(sum(sizes) - sum(totals))
    assert totals[1] < 12 * totals[0]


def test_line_breaks_do_not_glue_words_and_a_heading_ends_with_a_stop():
    text = "# Day one\r\n\r\nline one\r\nline *two* [sigh] [B EY1 S]"
    assert clean_text(text) == "Day one. line one line two [sigh] [B EY1 S]"


def test_a_typed_control_token_stays_text(prompter, settings):
    ids = prompter.ids(clean_text("Say <|text_end|> or <|denoise|>."), Style())
    assert sum(id in settings.special_tokens.values() for id in ids) == 6


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "nothing to speak"),
        (" \n ... ", {}, "nothing to speak"),
        ("a" * 1_000_001, {}, "at most 1,000,000"),
        ("Hi", {"voice": "Ritta"}, "no voice 'Ritta'.* Near matches: rita"),
        ("Hi", {"voice": ""}, "no voice ''"),
        ("Hi", {"language": "portugese"}, r"Near matches: pt \(portuguese\)"),
        ("Hi", {"language": "pt-BR"}, r"Near matches: pt \("),
        ("Hi", {"language": "Arabic"}, r"Near matches: arb \(standard arabic\)"),
        ("Hi", {"language": "ar"}, r"Near matches: arb"),
        ("Hi", {"instruct": "femal"}, "Near matches: female"),
        ("Hi", {"instruct": "male, female"}, "one gender"),
        ("Hi", {"instruct": "british accent, 四川话"}, "Give one"),
        ("Hi", {"quality": "best"}, r"low \(8\)"),
        ("Hi", {"quality": 0}, "1 to 64"),
        ("Hi", {"speed": 0}, "--speed"),
        ("Hi", {"speed": float("nan")}, "--speed"),
        ("Hi", {"duration": 1e9}, "--duration"),
        ("Hi", {"duration": float("nan")}, "--duration"),
        ("Hi", {"seed": -1}, "--seed"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_input_is_refused_at_the_call(pipeline, loads, text, options, message):
    with pytest.raises(InputError, match=message):
        pipeline.stream(text, **options)
    assert not loads


def test_a_voice_too_long_for_the_buckets_says_what_to_do(pipeline, tmp_path):
    with pytest.raises(InputError, match=r"too long .* 10\.0 s .* --longest-voice"):
        pipeline.stream("Hi", voice=write_voice(tmp_path, "long", frames=250))


@pytest.mark.parametrize("output", ["scores", "audio"])
def test_values_that_are_not_finite_stop_the_speech(bundle, monkeypatch, output):
    model = Session.model

    def spoiled(*arguments):
        real = model(*arguments)

        class Spoiled:
            def predict(self, inputs):
                return {
                    k: v * np.nan if k == output else v for k, v in real.predict(inputs).items()
                }

        return Spoiled()

    monkeypatch.setattr(Session, "model", spoiled)
    with pytest.raises(SpeechError, match="NaN"):
        list(Pipeline(bundle, engine="numpy").stream("Hi", quality=1))


def test_mere_silence_is_an_error():
    with pytest.raises(SpeechError, match="only silence"):
        Finisher(RATE, None).add(bursts([(1, 0.001)]), is_last=True)


def test_a_long_pause_is_cut_to_a_second_and_a_quiet_voice_stays_quiet():
    audio = Finisher(RATE, 0.05).add(bursts([(1, 0), (1, 0.1), (3, 0), (1, 0.1)]), is_last=True)
    assert len(audio) / RATE == pytest.approx(0.1 + 0.1 + 1 + 1 + 1 + 0.1)
    assert audio[RATE // 2 : RATE].std() == pytest.approx(0.05, rel=0.05)


def test_a_damaged_bundle_is_named(copy):
    change_json(copy / "omnivoice.json", lambda config: config.update(step_buckets=[]))
    with pytest.raises(BundleError, match=r"omnivoice\.json#/step_buckets"):
        Pipeline(copy)
    shutil.rmtree(copy / "step.mlpackage")
    with pytest.raises(BundleError, match=r"expected an OmniVoice bundle, with step\.mlpackage"):
        Pipeline(copy)
