"""Speech as one audio file, sent as it is made. Blocks are float32 [samples, channels]."""

import io
import struct
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import soundfile
import soxr

from coreml_model_kit.runtime import Speaker, SpeechError, pcm16, require_finite
from coreml_serve.errors import RequestError
from coreml_serve.jobs import AudioFormat, Speak
from mlprogram import InputError
from mlprogram.types import Array

_PCM_RATE = 24_000  # PCM has no header, so OpenAI's clients assume this, and one channel
_UNKNOWN_SIZE = 2**32 - 1
_ENCODERS: dict[str, dict[str, Any]] = {
    # A player works a stream's length out from its first frames, which takes a constant rate.
    "mp3": {"format": "MP3", "bitrate_mode": "CONSTANT", "compression_level": 0.6},
    "opus": {"format": "OGG", "subtype": "OPUS"},
    "flac": {"format": "FLAC"},
}


def speak(model: Speaker, job: Speak, emit: Callable[[object], None]) -> None:
    def heard(blocks: Iterable[Array]) -> Iterator[Array]:
        for block in blocks:
            emit(None)  # an encoder can be silent for many blocks
            yield require_finite(block, "The audio")

    try:
        blocks = heard(model.speak(job.text, job.voice, **job.options))
        # Before any header is sent, so that an early failure still gets its status.
        if (first := next(blocks, None)) is None:
            raise SpeechError("The model made no audio. Try another seed.")
        for data in encoded(chain([first], blocks), job.format, model.sample_rate, model.channels):
            emit(data or None)
    except InputError as error:
        field = "instructions" if str(error).startswith("--instruct") else "input"
        raise RequestError(str(error).removeprefix("--instruct: "), field) from None


def encoded(
    blocks: Iterable[Array], kind: AudioFormat, rate: int, channels: int
) -> Iterator[bytes]:
    if kind == "pcm":
        yield from map(pcm16, _resampled((block.mean(axis=1) for block in blocks), rate))
    elif kind == "wav":
        form = (16, 1, channels, rate, 2 * channels * rate, 2 * channels, 16)
        header = (b"RIFF", _UNKNOWN_SIZE, b"WAVEfmt ", *form, b"data", _UNKNOWN_SIZE)
        yield struct.pack("<4sI8sI2H2I2H4sI", *header)
        yield from map(pcm16, blocks)
    else:
        sink = _Sink()
        with soundfile.SoundFile(sink, "w", rate, channels, **_ENCODERS[kind]) as file:
            for block in blocks:
                file.write(block.clip(-1, 32767 / 32768))
                yield sink.take()
        yield sink.take()


def _resampled(blocks: Iterable[Array], rate: int) -> Iterator[Array]:
    """[samples]. One filter runs through all the blocks, or each joint would click."""
    if rate == _PCM_RATE:
        yield from blocks
    else:
        stream = soxr.ResampleStream(rate, _PCM_RATE, 1)
        yield from map(stream.resample_chunk, blocks)
        yield stream.resample_chunk(np.zeros(0, np.float32), last=True)


class _Sink(io.BytesIO):
    """At the end an encoder goes back to write the length, too late for a header that has left."""

    _taken = 0

    def take(self) -> bytes:
        with self.getbuffer() as written:
            data, self._taken = bytes(written[self._taken :]), len(written)
        return data
