"""The options and printing that the speech models' commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bundle_spec import console

if TYPE_CHECKING:
    from coreml_model_kit.jobs.evaluate_speech import Evaluation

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


def print_evaluation(result: "Evaluation", *, as_json: bool) -> None:
    """Exits with 1 if it failed."""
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
