"""What every `speak` command does: read the text, write the audio as it comes, and report."""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from bundle_spec import console
from bundle_spec.progress import progress
from bundle_spec.text_files import read_text
from coreml_model_kit.cli.commands import choose_input
from coreml_model_kit.runtime.speech.audio import pcm16, write_audio
from coreml_model_kit.runtime.speech.stream import Chunk, Recorder
from coreml_model_kit.runtime.text.plain_text import MAX_CHARACTERS
from mlprogram import InputError
from mlprogram.types import Array

_log = logging.getLogger(__name__)


def read_speech_text(text: str | None, file: Path | None, encoding: str | None = None) -> str:
    if isinstance(given := choose_input(text, file), str):
        return given
    if text is None and file is None and sys.stdin.isatty():
        raise InputError("Give a text, --file, or text on stdin.")
    return read_text(given, encoding=encoding, limit=4 * MAX_CHARACTERS)


def write_speech(
    pipeline: Any, stream: Callable[[], Iterable[Chunk]], output: Path, *, seed: int, as_json: bool
) -> None:
    """Write audio as it is made, then print the report. `output` is checked first."""
    recorder = Recorder(engine=pipeline.engine, seed=seed, sample_rate=pipeline.sample_rate)

    def blocks() -> Iterator[Array]:
        chunks = recorder.watch(stream())
        with progress("Speaking") as advance:
            for chunk in chunks:
                advance(int(chunk.is_whole), total=chunk.parts)
                yield chunk.audio

    if is_raw := str(output) == "-":
        if as_json or sys.stdout.isatty():
            raise InputError("-o - writes raw audio to stdout. Pipe it, and leave out --json.")
        for block in blocks():
            sys.stdout.buffer.write(pcm16(block))
            sys.stdout.buffer.flush()
    else:
        write_audio(output, blocks(), rate=pipeline.sample_rate, channels=pipeline.channels)

    report = recorder.report()
    summary = (
        f"{report.audio_s:.2f} s of audio ({report.frames} frames, seed {report.seed}), "
        f"made in {report.elapsed_s:.2f} s on {report.engine}"
    )
    if as_json:
        console.print_json({"output": str(output), **vars(report)})
    elif is_raw:
        _log.info("s16le, %d Hz, %d channels: %s", report.sample_rate, pipeline.channels, summary)
    else:
        print(console.printable(f"{output}: {summary}"))
