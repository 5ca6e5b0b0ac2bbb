"""The saved graphs, the reference and the whole runtime, against upstream's own package."""

import itertools
import json

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given, strategies as st
from omnivoice_support import HOP, MASK, RATE, bursts, voice_document

from bundle_spec import Session
from bundle_spec.metrics import snr_db
from coreml_model_kit.runtime.sampling import seeded
from mlprogram import InputError
from omnivoice_coreml.reference.torchaudio_double import resample
from omnivoice_coreml.runtime import sampler, style
from omnivoice_coreml.runtime.finishing import Finisher
from omnivoice_coreml.runtime.graphs import Graphs
from omnivoice_coreml.runtime.prompt import NONVERBAL_TAGS, Prompter, Style, join_texts
from omnivoice_coreml.voices import Voices

# How far below upstream's best guided log-probability a chosen code may be.
MARGINS = {"numpy": 0.05, "numpy-fp16": 0.1}


@pytest.fixture(scope="module")
def rita(omnivoice):
    voice = voice_document("rita")
    return omnivoice.VoiceClonePrompt(torch.tensor(voice["tokens"]), voice["text"], voice["rms"])


@pytest.fixture(scope="module")
def prompter(bundle, settings):
    return Prompter(bundle / "tokenizer.json", settings.special_tokens)


@pytest.fixture
def generate(upstream, monkeypatch):
    """Upstream's audio and its codes for each chunk, with the noise that our seed 0 gives."""

    def run(text, **options):
        random, decoded, decode = seeded(0), [], upstream.audio_tokenizer.decode
        with monkeypatch.context() as patch:
            patch.setattr(
                torch, "rand_like", lambda x: torch.tensor(random.random(x.shape, np.float32))
            )
            patch.setattr(
                upstream.audio_tokenizer, "decode", lambda c: decoded.append(c[0]) or decode(c)
            )
            return upstream.generate(text, **options)[0], [codes.numpy() for codes in decoded]

    return run


@pytest.fixture
def exact_steps(reference, monkeypatch):
    """The runtime with the fp32 reference for its step, so that no near tie can flip."""

    def step(self, bucket, text_ids, voice, codes):
        found = reference.log_probabilities(text_ids, voice, codes)
        return found.argmax(-1), found.max(-1)

    monkeypatch.setattr(Graphs, "step", step)


@pytest.mark.parametrize("with_voice", [False, True])
def test_each_step_picks_upstreams_tokens_in_every_bucket(
    bundle, settings, prompter, reference, omnivoice, upstream, rita, with_voice
):
    calls, frames = [], 27
    hook = upstream.register_forward_hook(
        lambda _, args, kwargs, out: calls.append((kwargs["input_ids"].clone(), out.logits)),
        with_kwargs=True,
    )
    prompt = rita if with_voice else None
    torch.manual_seed(0)
    options = {"duration": 1.1, "num_step": 4, "t_shift": 1.0}
    upstream.generate("Well [sigh] no.", language="en", voice_clone_prompt=prompt, **options)
    hook.remove()
    assert len(calls) == 4

    voice = prompt and prompt.ref_audio_tokens.numpy()
    text_ids = prompter.ids("Well [sigh] no.", Style("en"), prompt and prompt.ref_text)
    engines = {engine: Graphs(Session(bundle, engine=engine), settings) for engine in MARGINS}
    for ids, logits in calls:
        assert ids[0, 0, : len(text_ids)].tolist() == text_ids
        codes = ids[1, :, :frames].numpy()
        best, best_scores = upstream._predict_tokens_with_scoring(
            logits[0, :, -frames:], logits[1, :, :frames], omnivoice.OmniVoiceGenerationConfig()
        )
        expected = reference.log_probabilities(text_ids, voice, codes)
        np.testing.assert_array_equal(expected.argmax(-1), best)
        np.testing.assert_allclose(expected.max(-1), best_scores, atol=1e-4)

        for engine, bucket in itertools.product(MARGINS, settings.buckets):
            tokens, scores = engines[engine].step(bucket, text_ids, voice, codes)
            chosen = np.take_along_axis(expected, tokens[..., None], -1)[..., 0]
            assert (expected.max(-1) - chosen).max() <= MARGINS[engine]
            assert np.mean(tokens == best.numpy()) > 0.96
            np.testing.assert_allclose(scores, best_scores, atol=MARGINS[engine])


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("The ferry leaves at dawn.", {}),
        ("Well [laughter]. That was odd.", {"voice": "rita", "language": "Portuguese"}),
        ("明天 早上（八点）见。", {"instruct": "Male,  elderly", "language": "zh", "speed": 1.3}),
        ("No.", {"voice": "rita", "instruct": "whisper", "duration": 0.3, "speed": 2.0}),
    ],
)
def test_the_runtime_makes_upstreams_codes_and_audio(
    pipeline, generate, rita, exact_steps, text, options
):
    theirs = {key: value for key, value in options.items() if key != "voice"}
    prompt = rita if "voice" in options else None
    expected, [codes] = generate(text, voice_clone_prompt=prompt, num_step=12, **theirs)
    speech = pipeline.synthesize(text, **options)
    np.testing.assert_array_equal(speech.codes.T, codes)
    assert snr_db(speech.audio[:, 0], expected) > 50


@pytest.mark.parametrize("with_voice", [False, True])
def test_long_text_is_spoken_and_joined_as_upstreams_chunks_are(
    pipeline, upstream, generate, rita, exact_steps, monkeypatch, with_voice
):
    if not with_voice:  # later parts keep the first one's pace, not its rounded length
        estimate = upstream._estimate_target_tokens
        monkeypatch.setattr(
            upstream, "_estimate_target_tokens", lambda text, *_, speed: estimate(text, None, None)
        )
    text = "The ferry left the pier at dawn today. The gulls flew by the old harbour wall."
    chunking = {"audio_chunk_threshold": 3, "audio_chunk_duration": 3, "num_step": 8}
    expected, codes = generate(text, voice_clone_prompt=rita if with_voice else None, **chunking)
    chunks = list(pipeline.stream(text, voice="rita" if with_voice else None, quality="low"))
    assert len(chunks) == len(codes) == 2
    for chunk, theirs in zip(chunks, codes, strict=True):
        np.testing.assert_array_equal(chunk.codes.T, theirs)
    audio = np.concatenate([chunk.audio[:, 0] for chunk in chunks])
    if not with_voice:  # the level is set by the first part alone
        audio *= np.abs(expected).max() / np.abs(audio).max()
    assert snr_db(audio, expected) > 50


_STRETCH = st.tuples(st.integers(1, 40), st.sampled_from([0, 0.002, 0.0032, 0.006, 0.05, 0.6]))


@given(
    parts=st.lists(st.lists(_STRETCH, min_size=1, max_size=4), min_size=1, max_size=3),
    rms=st.sampled_from([None, 0.03, 0.2]),
)
def test_finishing_part_by_part_gives_upstreams_whole(omnivoice, upstream, parts, rms):
    parts[len(parts) // 2].insert(1, (8, 0.1))  # upstream fails on mere silence
    parts = [bursts([(frames / 25, level) for frames, level in part]) for part in parts]
    joined = omnivoice.utils.audio.cross_fade_chunks([part[None] for part in parts], RATE)
    expected = upstream._post_process_audio(joined, rms, omnivoice.OmniVoiceGenerationConfig())[0]
    finisher = Finisher(RATE, rms)
    found = np.concatenate([finisher.add(part, is_last=part is parts[-1]) for part in parts])
    assert found.shape == expected.shape
    assert np.abs(found).max() <= 1
    if rms is not None or len(parts) == 1:
        np.testing.assert_allclose(found, expected, atol=1e-6)
    else:
        np.testing.assert_array_equal(np.sign(found), np.sign(expected))


def test_a_recording_gives_upstreams_voice(copy, upstream, tmp_path):
    audio = bursts([(0.5, 0), (0.9, 0.04), (0.7, 0.0002), (0.613, 0.07), (0.5, 0)])
    soundfile.write(tmp_path / "me.wav", audio, RATE, "FLOAT")
    expected = upstream.create_voice_clone_prompt(str(tmp_path / "me.wav"), " This is me ")
    Voices(copy).add_recording("me", tmp_path / "me.wav", " This is me ", source={})
    voice = json.loads((copy / ".private/voices/me.json").read_bytes())
    assert voice["text"] == expected.ref_text == "This is me."
    assert voice["rms"] == pytest.approx(expected.ref_rms)
    assert voice["tokens"] == expected.ref_audio_tokens.tolist()
    assert len(voice["tokens"][0]) < len(audio) // HOP - 20
    assert 20 < len(np.unique(voice["tokens"])) < MASK


def test_the_resampler_keeps_what_16_khz_can_hold_and_drops_the_rest():
    def tone(hertz, rate):
        return torch.sin(2 * torch.pi * hertz * torch.arange(rate, dtype=torch.float64) / rate)

    low, high = (resample(tone(hertz, RATE), RATE, 16_000)[50:-50] for hertz in (1000, 11_500))
    assert snr_db(low.numpy(), tone(1000, 16_000)[50:-50].numpy()) > 50
    assert high.abs().max() < 0.01


def test_the_times_are_torchs_bit_for_bit(omnivoice):
    for steps in range(1, sampler.MAX_STEPS + 1):
        expected = omnivoice.models.omnivoice._get_time_steps(num_step=steps, t_shift=0.1)
        assert sampler.times(steps, 0.1) == expected.tolist()


def test_every_character_weighs_what_it_does_upstream(upstream, settings):
    for point in [*range(0x10010), *range(0x10010, 0x110000, 997), 0x20000, 0x20001]:
        expected = upstream.duration_estimator.calculate_total_weight(chr(point))
        assert settings.duration.weigh(chr(point)) == expected, hex(point)


def test_the_languages_are_upstreams(omnivoice):
    for name, id in omnivoice.utils.lang_map.LANG_NAME_TO_ID.items():
        assert style.resolve_language(name.title()) == style.resolve_language(id) == id
    assert len(style.languages()) == len(omnivoice.utils.lang_map.LANG_IDS)


def test_every_pair_of_instruct_items_resolves_or_fails_as_upstream(omnivoice):
    items = sorted(omnivoice.utils.voice_design._INSTRUCT_ALL_VALID)
    for first, second, text in itertools.product(items, [*items, ""], ("Hello", "你好")):
        instruct = f"{first.title()}， {second}"
        try:
            expected = omnivoice.models.omnivoice._resolve_instruct(instruct, text == "你好")
        except ValueError:
            with pytest.raises(InputError):
                style.resolve_instruct(instruct, text)
        else:
            assert style.resolve_instruct(instruct, text) == expected


_TEXT = st.lists(
    st.sampled_from([*"the 明（）.[]\t\r\n\u3000", *(f"[{tag}]" for tag in NONVERBAL_TAGS)])
).map("".join)


@given(transcript=st.none() | _TEXT, text=_TEXT)
def test_texts_are_joined_and_tokenized_as_upstream(
    omnivoice, upstream, prompter, transcript, text
):
    module = omnivoice.models.omnivoice
    joined = join_texts(transcript, text)
    assert joined == module._combine_text(text, transcript)
    expected = module._tokenize_with_nonverbal_tags(f"{joined}.", upstream.text_tokenizer)
    assert prompter.encode(f"{joined}.") == expected[0].tolist()
