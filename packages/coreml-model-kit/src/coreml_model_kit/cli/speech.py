"""The options and printing that the speech models' commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypedDict

import typer

from bundle_spec import console
from bundle_spec.console import ComputeUnitsOption, EngineOption, JsonOption
from coreml_model_kit.cli import commands
from coreml_model_kit.defaults import DEFAULT_WHISPER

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


class Evaluating(TypedDict):
    bundle: str
    seed: int
    whisper: str | None
    samples: Path | None
    record: bool
    engine: EngineOption
    compute_units: ComputeUnitsOption


@commands.shared_half
def evaluates(
    evaluate: Callable[..., "Evaluation"],
    bundle: console.BundleArgument,
    seed: SeedOption = 0,
    whisper: Annotated[
        str, typer.Option(metavar="DIR_OR_HUB_ID", help="The Whisper model that transcribes.")
    ] = DEFAULT_WHISPER,
    transcribe: Annotated[
        bool, typer.Option(help="Measure the word error rate. Needs the verify extra.")
    ] = True,
    samples: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Where the audio goes. Default: ./samples, unless recording."
        ),
    ] = None,
    record: commands.RecordOption = False,
    engine: EngineOption = "auto",
    compute_units: ComputeUnitsOption = None,
    as_json: JsonOption = False,
) -> None:
    result = evaluate(
        bundle=bundle,
        seed=seed,
        whisper=whisper if transcribe else None,
        samples=samples,
        record=record,
        engine=engine,
        compute_units=compute_units,
    )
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
