"""Speech from the two stand-ins, which is noise, against the Python API's."""

import base64
import io
from pathlib import Path

import numpy as np
import pytest
import soundfile
from serve_support import events

import moss_tts_coreml
import omnivoice_coreml
from coreml_serve.worker.speaking import encoded
from omnivoice_coreml.runtime.served import Served


def heard(server, model, voice, **options):
    answer = server.openai.audio.speech.create(
        model=model, voice=voice, input="Hi.", response_format="wav", **options
    )
    return soundfile.read(io.BytesIO(answer.content), always_2d=True)[0]


def assert_same(audio, speech):
    np.testing.assert_allclose(audio, speech.audio.clip(-1, 1), atol=2**-15)


@pytest.mark.parametrize(
    ("asked", "voice", "options"),
    [
        ("МАИ\u0306Я", "Майя", {}),
        ({"id": "m1"}, "m1", {"speed": 2}),
        ("nova", "f1", {}),
        ("onyx", "m1", {}),
        ("rita", Path("more/rita.json"), {}),
    ],
)
def test_omnivoice_speaks_in_the_voice_that_is_named(server, bundles, asked, voice, options):
    pipeline = omnivoice_coreml.Pipeline(bundles / "omni", engine="numpy")
    voice = bundles / voice if isinstance(voice, Path) else voice
    expected = pipeline.synthesize("Hi.", voice=voice, **options)
    assert_same(heard(server, "omni", asked, **options), expected)


def test_moss_clones_a_recording_and_stands_in_for_openais_model(server, bundles):
    pipeline = moss_tts_coreml.Pipeline(bundles / "moss", engine="numpy")
    expected = pipeline.synthesize("Hi.", reference=bundles / "ana.wav")
    assert_same(heard(server, "moss", "ana"), expected)
    assert_same(heard(server, "tts-1", "alloy"), expected)


def test_events_carry_the_same_audio(server):
    request = {"model": "omni", "input": "Hi.", "response_format": "pcm"}
    *deltas, done = events(server.post("/v1/audio/speech", **request, stream_format="sse"))
    audio = b"".join(base64.b64decode(delta["audio"]) for delta in deltas)
    assert audio == server.post("/v1/audio/speech", **request).content != b""
    assert done == {"type": "speech.audio.done"}


def test_open_webui_gets_its_lists(server):
    assert server.http.get("/v1/audio/models").json() == {
        "models": [{"id": "moss"}, {"id": "omni"}]
    }
    voices = {voice["id"] for voice in server.http.get("/v1/audio/voices").json()["voices"]}
    assert voices > {"ana", "rita", "Майя", "alloy"}


@pytest.mark.parametrize(("rate", "channels"), [(24000, 1), (48000, 2)])
@pytest.mark.parametrize("kind", ["mp3", "opus", "flac", "wav", "pcm"])
def test_a_tone_comes_through_each_format_as_it_is_made(kind, rate, channels):
    tone = np.sin(np.arange(4 * rate) * 2 * np.pi * 440 / rate, dtype=np.float32) / 2
    blocks = iter(np.split(tone[:, None].repeat(channels, axis=1), 50))
    pieces, data = encoded(blocks, kind, rate, channels), b""
    while len(data) < 2000:
        data += next(pieces)
    assert blocks.__length_hint__() > 20
    data += b"".join(pieces)
    if kind == "pcm":
        audio, found = np.frombuffer(data, "<i2") / 32768, 24000
    else:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            # By the C call: `read` seeks, which libsndfile cannot do in FLAC of unstated length.
            buffer, found = np.zeros((5 * rate, channels)), file.samplerate
            pointer = soundfile._ffi.cast("double*", buffer.ctypes.data)
            audio = buffer[: soundfile._snd.sf_readf_double(file._file, pointer, len(buffer)), 0]
    assert len(audio) / found == pytest.approx(4, abs=0.1)
    assert np.abs(np.fft.rfft(audio[found : 2 * found])).argmax() == 440
    assert audio[found:-found].std() == pytest.approx(0.5**1.5, rel=0.1)
    assert np.abs(np.diff(audio[found:-found])).max() < 0.08  # no click between blocks


def test_omnivoice_can_be_abandoned_between_the_steps_of_one_chunk(bundles):
    steps = iter(range(2))
    model = Served(bundles / "omni", lambda: 1 / (1 - next(steps)), engine="numpy")
    with pytest.raises(ZeroDivisionError):
        next(model.speak("Hi.", None, seed=0))
