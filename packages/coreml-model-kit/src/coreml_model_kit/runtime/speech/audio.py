"""Audio files in and out. In memory, audio is float32 [samples, channels]."""

import io
import logging
import os
import struct
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from bundle_spec.paths import user_path
from bundle_spec.text_files import refuse_pointer
from coreml_model_kit.runtime.files import replacing
from mlprogram import Error
from mlprogram.types import Array

_FORMATS = {".wav": "WAV", ".flac": "FLAC", ".ogg": "OGG", ".mp3": "MP3"}
_SILENT_DB = -60
_LOUDEST = 16  # a float file may exceed 1.0, but beyond this it holds unscaled integers
_CANCELLED = 0.1  # a mix with less of the power has channels in opposite phase
_LARGEST_WAV = 2**32 - 1  # its sizes have 32 bits
_MOVE_BYTES = 2**24
_BLOCK = 2**14  # libsndfile's Vorbis encoder overruns its stack on long writes
_ENDING_S = 0.05
_QUIETER_DB = 12  # a pause is at least this far below the loud syllables

_log = logging.getLogger(__name__)


class AudioError(Error):
    """Audio cannot be read, used or written."""


def read_audio(path: Path, *, rate: int, channels: int, max_seconds: float) -> Array:
    """A recording of a voice, at this rate and with this many channels (1 or 2)."""
    import soundfile

    try:
        refuse_pointer(user_path(path))
        # By its descriptor, so that the content decides the format, and not the name.
        with (
            user_path(path).open("rb") as opened,
            soundfile.SoundFile(os.dup(opened.fileno())) as file,
        ):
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
    if not len(audio):  # as from a recorder that was stopped before it wrote the length
        raise AudioError(f"{path}: by its header, it holds no audio. Export it again.")
    if not np.abs(audio).max(initial=0) <= _LOUDEST:
        raise AudioError(f"{path}: expected finite samples within -1 to 1. Export it again.")
    if levels_db(audio, own_rate, 0.05).max(initial=-np.inf) < _SILENT_DB:
        raise AudioError(f"{path}: it is silent, or too short to hear. Give a recording of speech.")
    if audio.shape[1] != channels:
        mixed = audio.mean(axis=1, keepdims=True)
        if mixed.var() < audio.var(axis=0).mean() * _CANCELLED:
            mixed = audio[:, :1]
        audio = mixed.repeat(channels, axis=1)
    return resample(audio, own_rate, rate)


def warn_if_cut_off(path: Path, audio: Array, rate: int) -> None:
    """A model goes on from where a voice's recording stops, so it should stop in a pause."""
    # Backwards, so that the first window ends at the very last sample.
    levels = levels_db(audio[::-1], rate, _ENDING_S)
    if len(levels) and levels[0] > np.percentile(levels, 90) - _QUIETER_DB:
        _log.warning(
            "%s stops at full level, which can garble the start of speech in this voice. "
            "Cut it in a pause after a whole word, and keep about 0.2 s of that pause.",
            path,
        )


def resample(audio: Array, rate: int, to: int) -> Array:
    import soxr

    return audio if rate == to else soxr.resample(audio, rate, to)


def levels_db(audio: Array, rate: int, seconds: float) -> Array:
    """The level of each whole window of `seconds`, in dBFS, without any DC offset."""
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
        # libsndfile ignores a failure of an encoder's last write, so encode those in memory.
        sink = os.fsencode(temporary) if kind == "WAV" else io.BytesIO()
        try:
            with soundfile.SoundFile(sink, "w", rate, channels, format=kind) as file:
                for block in blocks:
                    for start in range(0, len(block), _BLOCK):
                        # As floats, since libsndfile garbles stereo MP3 that is given as int16.
                        file.write(_as_int16(block[start : start + _BLOCK]) / np.float32(32768))
                frames = file.frames
        except soundfile.SoundFileError as error:
            raise AudioError(f"{path}: cannot be written ({error}). Is the disk full?") from error
        if isinstance(sink, io.BytesIO):
            temporary.write_bytes(sink.getbuffer())
        elif temporary.stat().st_size > _LARGEST_WAV:
            _widen_wav(temporary, frames, rate, channels)


def _widen_wav(path: Path, frames: int, rate: int, channels: int) -> None:
    """Make a 16-bit WAV an RF64 file, with 64-bit sizes. In place, as a copy may not fit."""
    size, unknown = 2 * channels * frames, 2**32 - 1
    chunks = (
        struct.pack("<4sI3QI", b"ds64", 28, size + 72, size, frames, 0),
        struct.pack(
            "<4sI2H2I2H", b"fmt ", 16, 1, channels, rate, 2 * channels * rate, 2 * channels, 16
        ),
        struct.pack("<4sI", b"data", unknown),
    )
    header = b"".join((struct.pack("<4sI4s", b"RF64", unknown, b"WAVE"), *chunks))
    start = path.stat().st_size - size
    with path.open("r+b") as file:
        for offset in reversed(range(0, size, _MOVE_BYTES)):
            file.seek(start + offset)
            block = file.read(min(_MOVE_BYTES, size - offset))
            file.seek(len(header) + offset)
            file.write(block)
        file.seek(0)
        file.write(header)


def _as_int16(audio: Array) -> Array:
    if not np.isfinite(audio).all():
        raise AudioError("The audio holds NaN or infinity, so it is not written.")
    return np.rint(audio.clip(-1, 32767 / 32768) * 32768).astype("<i2")
