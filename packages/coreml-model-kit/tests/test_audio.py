import numpy as np
import pytest
import soundfile
from bundle_edits import LFS_POINTER

from bundle_spec.errors import FileError
from bundle_spec.metrics import cosine
from coreml_model_kit.runtime import replacing
from coreml_model_kit.runtime.speech.audio import AudioError, pcm16, read_audio, write_audio


def tone(rate, pitches=(440,), seconds=0.5):
    time = np.arange(round(rate * seconds))[:, None] / rate
    return (0.5 * np.sin(2 * np.pi * time * pitches)).astype(np.float32)


def read(path, channels=2):
    return read_audio(path, rate=48000, channels=channels, max_seconds=1)


@pytest.mark.parametrize(
    ("suffix", "subtype", "rate"),
    [
        ("wav", "PCM_U8", 8000),
        ("wav", "PCM_16", 44100),
        ("wav", "PCM_24", 96000),
        ("wav", "FLOAT", 48000),
        ("flac", "PCM_24", 22050),
        ("mp3", None, 44100),
        ("ogg", "VORBIS", 16000),
        ("ogg", "OPUS", 48000),
    ],
)
def test_every_form_of_a_recording_gives_the_same_audio(tmp_path, suffix, subtype, rate):
    path = tmp_path / f"мой голос 声.{suffix}"
    soundfile.write(path, tone(rate), rate, subtype)
    audio = read(path)
    assert (audio.shape, audio.dtype) == ((24000, 2), np.float32)
    assert cosine(audio, tone(48000, (440, 440))) > 0.995


def test_stereo_is_kept_or_mixed_down(tmp_path):
    stereo = tone(48000, (440, 700))
    soundfile.write(tmp_path / "a.wav", stereo, 48000, "FLOAT")
    np.testing.assert_array_equal(read(tmp_path / "a.wav"), stereo)
    np.testing.assert_allclose(read(tmp_path / "a.wav", 1)[:, 0], stereo.mean(1))


@pytest.mark.parametrize(
    ("audio", "cause"),
    [
        (np.zeros(8000), "silent"),
        (np.full(8000, 0.3), "silent"),
        (np.zeros(0), "holds no audio"),
        (tone(8000, seconds=1.01), "at most 1 s"),
        (tone(8000, (1, 2, 3)), "1 or 2 channels"),
        (tone(8000) * np.nan, "finite"),
        (tone(8000) * 32767, "within -1 to 1"),
    ],
)
def test_a_useless_recording_is_refused_with_its_cause(tmp_path, audio, cause):
    soundfile.write(tmp_path / "a.wav", audio, 8000, "FLOAT")
    with pytest.raises(AudioError, match=cause):
        read(tmp_path / "a.wav")


def test_channels_in_opposite_phase_are_not_mixed_to_silence(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(48000) * [1, -1], 48000, "FLOAT")
    np.testing.assert_array_equal(read(tmp_path / "a.wav", 1), tone(48000))


def test_a_file_that_is_not_audio_is_refused(tmp_path):
    (tmp_path / "a.wav").write_text("not audio")
    (tmp_path / "a.raw").write_text("not audio")
    (tmp_path / "clone.wav").write_text(LFS_POINTER)
    with pytest.raises(FileError, match="git lfs pull"):
        read(tmp_path / "clone.wav")
    causes = {"a.wav": "WAV, FLAC", "a.raw": "WAV, FLAC", "b.wav": "No such file", "": "directory"}
    for name, cause in causes.items():
        with pytest.raises(AudioError, match=cause):
            read(tmp_path / name)


@pytest.mark.parametrize("suffix", ["wav", "FLAC", "ogg", "mp3"])
def test_blocks_are_written_in_the_format_of_the_suffix(tmp_path, suffix):
    path, audio = tmp_path / f"a.{suffix}", tone(48000, (440, 700))
    write_audio(path, np.split(audio, 3), rate=48000, channels=2)
    assert soundfile.info(path).format == suffix.upper()
    assert cosine(read(path), audio) > 0.995


def test_loud_samples_are_clipped_and_do_not_wrap():
    raw = pcm16(np.array([[2, -2], [0.5, 0]], np.float32))
    assert np.frombuffer(raw, "<i2").tolist() == [32767, -32768, 16384, 0]


def test_audio_that_is_not_finite_leaves_the_old_file(tmp_path):
    (path := tmp_path / "a.wav").write_text("old")
    with pytest.raises(AudioError, match="NaN"):
        write_audio(path, [tone(8000), tone(8000) * np.nan], rate=8000, channels=1)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_a_bad_destination_is_refused_before_any_audio_is_made(tmp_path):
    (tmp_path / "folder.wav").mkdir()
    blocks = map(pytest.fail, ["audio was asked for"])
    with pytest.raises(FileError, match="folder"):
        write_audio(tmp_path / "folder.wav", blocks, rate=8000, channels=1)
    with pytest.raises(AudioError, match=r"\.wav"):
        write_audio(tmp_path / "a.txt", blocks, rate=8000, channels=1)


def test_a_wav_file_holds_the_same_samples_as_raw_output(tmp_path):
    audio = 3 * tone(8000, (440, 700))
    write_audio(tmp_path / "a.wav", [audio], rate=8000, channels=2)
    assert (tmp_path / "a.wav").read_bytes().endswith(pcm16(audio))


@pytest.mark.parametrize("channels", [1, 2])
def test_speech_too_long_for_a_wav_header_becomes_rf64(tmp_path, monkeypatch, channels):
    monkeypatch.setattr("coreml_model_kit.runtime.speech.audio._LARGEST_WAV", 5000)
    monkeypatch.setattr("coreml_model_kit.runtime.speech.audio._MOVE_BYTES", 999)
    audio = tone(8000, (440, 700)[:channels])
    write_audio(tmp_path / "a.wav", np.split(audio, 4), rate=8000, channels=channels)
    samples, rate = soundfile.read(tmp_path / "a.wav", dtype="int16")
    assert (soundfile.info(tmp_path / "a.wav").format, rate) == ("RF64", 8000)
    assert samples.tobytes() == pcm16(audio)


@pytest.mark.parametrize("suffix", ["wav", "flac", "ogg", "mp3"])
def test_running_out_of_room_at_the_last_bytes_leaves_the_old_file(tmp_path, full_disk, suffix):
    path, audio = tmp_path / f"a.{suffix}", np.random.default_rng(0).uniform(-0.3, 0.3, (20000, 2))
    write_audio(path, [audio], rate=48000, channels=2)
    old = path.read_bytes()
    with full_disk(len(old) - 50), pytest.raises((AudioError, OSError)):
        write_audio(path, [audio], rate=48000, channels=2)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [old]


def test_the_next_writer_removes_what_a_killed_one_left(tmp_path):
    (left := tmp_path / f".{'a' * 16}.part").write_bytes(b"half")
    with replacing(tmp_path / "a.wav") as first:
        first.write_bytes(b"in use")
        with replacing(tmp_path / "b.wav"):
            assert (left.exists(), first.exists()) == (False, True)
