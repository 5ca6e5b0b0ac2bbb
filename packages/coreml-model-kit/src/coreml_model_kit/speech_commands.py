"""The options and printing that the speech models' commands share."""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated

import typer

from bundle_spec import console
from bundle_spec.textfile import read_text
from coreml_model_kit.runtime.audio import pcm16, write_audio
from coreml_model_kit.runtime.plain_text import MAX_CHARACTERS
from coreml_model_kit.runtime.speech import Chunk, Recorder
from coreml_model_kit.speech_evaluation import Evaluation
from mlprogram import InputError
from mlprogram.arrays import Array

TextArgument = Annotated[str | None, typer.Argument(help="What to say. Default: stdin.")]
FileOption = Annotated[Path | None, typer.Option(help="Read the text from this file.")]
OutputOption = Annotated[
    Path,
    typer.Option(
        "--output",
        "-o",
        metavar="WAV",
        help="A .wav, .flac, .ogg or .mp3 file, or - for raw 16-bit PCM on stdout.",
    ),
]
SeedOption = Annotated[int, typer.Option(help="Another seed gives another take.")]
WhisperOption = Annotated[
    str, typer.Option(metavar="DIR_OR_HUB_ID", help="The Whisper model that transcribes.")
]
TranscribeOption = Annotated[
    bool, typer.Option(help="Measure the word error rate. Needs the verify extra.")
]
SamplesOption = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Where the audio goes. Default: ./samples, unless recording."),
]

_log = logging.getLogger(__name__)


def read_speech_text(text: str | None, file: Path | None) -> str:
    if text is not None and file is not None:
        raise InputError("Give a text or --file, not both.")
    if text is not None and text != "-":
        return text
    if text is None and file is None and sys.stdin.isatty():
        raise InputError("Give a text, --file, or text on stdin.")
    # Any language may come, so a legacy encoding cannot be guessed.
    return read_text(file or Path("-"), limit=4 * MAX_CHARACTERS)


def speak(
    stream: Callable[[], Iterable[Chunk]],
    output: Path,
    *,
    recorder: Recorder,
    channels: int,
    as_json: bool,
) -> None:
    """Write audio as it is made, then print the report. `stream` is called if `output` is fine."""

    def blocks() -> Iterator[Array]:
        yield from (chunk.audio for chunk in _with_progress(recorder.watch(stream())))

    if is_raw := str(output) == "-":
        if as_json or sys.stdout.isatty():
            raise InputError("-o - writes raw audio to stdout. Pipe it, and leave out --json.")
        for block in blocks():
            sys.stdout.buffer.write(pcm16(block))
            sys.stdout.buffer.flush()
    else:
        write_audio(output, blocks(), rate=recorder.sample_rate, channels=channels)

    report = recorder.report()
    summary = (
        f"{report.audio_s:.2f} s of audio ({report.frames} frames, seed {report.seed}), "
        f"made in {report.elapsed_s:.2f} s on {report.engine}"
    )
    if as_json:
        console.print_json({"output": str(output), **vars(report)})
    elif is_raw:
        _log.info("s16le, %d Hz, %d channels: %s", report.sample_rate, channels, summary)
    else:
        print(console.printable(f"{output}: {summary}"))


def _with_progress(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    if not sys.stderr.isatty():
        yield from chunks
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task("Speaking", total=None)
        for chunk in chunks:
            progress.update(task, completed=chunk.part, total=chunk.parts)
            yield chunk


def print_evaluation(result: Evaluation, *, as_json: bool) -> None:
    """Print the result, and exit 1 if it failed."""
    if as_json:
        console.print_json(result)
    else:
        rows = [
            (
                sample.name,
                f"{sample.report.audio_s:.2f}" if sample.report else "",
                "" if sample.word_error_rate is None else f"{sample.word_error_rate:.1%}",
                "; ".join(sample.problems) or "ok",
                (sample.transcript or "")[:60],
            )
            for sample in result.samples
        ]
        console.print_table(("sample", "seconds", "WER", "checks", "transcript"), rows)
        print("no silence or droning" if result.passed else "evaluation failed")
    console.finish(result.passed)
