"""Audio files in and out. In memory, audio is float32 [samples, channels]."""

import io
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from coreml_model_kit.runtime.files import replacing
from mlprogram import Error
from mlprogram.arrays import Array

_FORMATS = {".wav": "WAV", ".flac": "FLAC", ".ogg": "OGG", ".mp3": "MP3"}
_SILENT_DB = -60
_LOUDEST = 16  # a float file may pass full scale, but this far it holds integers
_BLOCK = 2**14  # libsndfile's Vorbis encoder overruns its stack on long writes


class AudioError(Error):
    """Audio cannot be read, used or written."""


def read_audio(path: Path, *, rate: int, channels: int, max_seconds: float) -> Array:
    """A recording of a voice, at this rate and with this many channels (1 or 2)."""
    import soundfile

    try:
        with path.expanduser().open("rb"):  # for its errors, which libsndfile does not pass on
            pass
        with soundfile.SoundFile(os.fsencode(path.expanduser())) as file:
            own_rate, most = file.samplerate, round(max_seconds * file.samplerate)
            if file.channels > 2:
                raise AudioError(f"{path}: expected 1 or 2 channels, found {file.channels}.")
            audio = file.read(most + 1, dtype="float32", always_2d=True)
    except OSError as error:
        raise AudioError(f"{path}: {error.strerror}.") from error
    except soundfile.SoundFileError as error:
        cause = getattr(error, "error_string", str(error)).rstrip(".")
        raise AudioError(
            f"{path}: cannot be read as WAV, FLAC, MP3 or Ogg ({cause}). Save it as one of them."
        ) from error

    if len(audio) > most:
        raise AudioError(f"{path}: expected at most {max_seconds:.4g} s, found more. Trim it.")
    if not np.abs(audio).max(initial=0) <= _LOUDEST:
        raise AudioError(f"{path}: expected finite samples within -1 to 1. Export it again.")
    if levels_db(audio, own_rate, 0.05).max(initial=-np.inf) < _SILENT_DB:
        raise AudioError(f"{path}: it is silent, or too short to hear. Give a recording of speech.")
    if audio.shape[1] != channels:
        audio = audio.mean(axis=1, keepdims=True).repeat(channels, axis=1)
    return resample(audio, own_rate, rate)


def resample(audio: Array, rate: int, to: int) -> Array:
    import soxr

    return audio if rate == to else soxr.resample(audio, rate, to)


def levels_db(audio: Array, rate: int, seconds: float) -> Array:
    """The level of each whole window of `seconds`, in dB of full scale. An offset has none."""
    size = max(round(rate * seconds), 1)
    windows = audio[: len(audio) // size * size].reshape(-1, size, audio.shape[1])
    return 10 * np.log10(windows.var(axis=1, dtype=np.float64).mean(axis=1) + 1e-20)


def pcm16(audio: Array) -> bytes:
    """Interleaved, signed, little-endian."""
    return _as_int16(audio).tobytes()


def write_audio(path: Path, blocks: Iterable[Array], *, rate: int, channels: int) -> None:
    """Write blocks as they come, in the format that the suffix names.

    If anything fails, `blocks` included, a file already at `path` is left as it was.
    """
    import soundfile

    if (kind := _FORMATS.get(path.suffix.lower())) is None:
        raise AudioError(f"{path}: expected a name that ends in {', '.join(_FORMATS)}.")
    with replacing(path) as temporary:
        # libsndfile does not report a failure of an encoder's last write, so those go by memory.
        sink = os.fsencode(temporary) if kind == "WAV" else io.BytesIO()
        try:
            with soundfile.SoundFile(sink, "w", rate, channels, format=kind) as file:
                for block in blocks:
                    for start in range(0, len(block), _BLOCK):
                        # As floats, since libsndfile garbles stereo MP3 that is given as int16.
                        file.write(_as_int16(block[start : start + _BLOCK]) / np.float32(32768))
        except soundfile.SoundFileError as error:
            raise AudioError(f"{path}: cannot be written ({error}). Is the disk full?") from error
        if isinstance(sink, io.BytesIO):
            temporary.write_bytes(sink.getbuffer())


def _as_int16(audio: Array) -> Array:
    if not np.isfinite(audio).all():
        raise AudioError("The audio holds NaN or infinity, so it is not written.")
    return np.rint(audio.clip(-1, 32767 / 32768) * 32768).astype("<i2")
