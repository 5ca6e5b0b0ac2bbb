"""`omnivoice-coreml`: argument parsing and printing only."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import omnivoice_coreml
from bundle_spec import console
from bundle_spec.console import BundleArgument, ComputeUnitsOption, EngineOption, JsonOption
from coreml_model_kit.cli import commands, speech
from coreml_model_kit.defaults import DEFAULT_WHISPER
from mlprogram import InputError
from omnivoice_coreml.contract import DEFAULT_QUALITY, DEFAULT_STEPS

if TYPE_CHECKING:
    from omnivoice_coreml.runtime.voices import Voice

app = console.App(
    "OmniVoice, the speech model, as a Core ML bundle.", "coreml_model_kit", "omnivoice_coreml"
)
voice_app = typer.Typer(help="Manage a bundle's voices.", no_args_is_help=True)
app.add_typer(voice_app, name="voice")

FolderArgument = Annotated[Path, typer.Argument(metavar="BUNDLE", help="A bundle's folder.")]
InstructOption = Annotated[
    str | None, typer.Option(help='Describe the speaker, as in "female, elderly, british accent".')
]
LanguageOption = Annotated[str | None, typer.Option(help="An id or an English name: pt, Hindi.")]
QualityOption = Annotated[
    str, typer.Option(help="low, normal, high or highest (8, 12, 16, 32 steps), or a count.")
]
ReplaceOption = Annotated[bool, typer.Option("--replace", help="Replace a voice of that name.")]
PublishOption = Annotated[
    bool, typer.Option("--publish", help="Let `push` send it, with its text and its source.")
]


@app.command()
def build(
    out: commands.OutOption,
    buckets: Annotated[
        str | None,
        typer.Option(
            metavar="FRAMES,...",
            help="Lengths of speech, at 25 frames a second. Default: 32,64,...,384.",
        ),
    ] = None,
    longest_voice: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="Default: 5, or the bundle's longest voice."),
    ] = None,
    voices: Annotated[
        str | None,
        typer.Option(metavar="BUNDLE", help="Publish the voices of a bundle, a folder or a file."),
    ] = None,
    license_files: Annotated[
        list[Path] | None,
        typer.Option(
            "--license-file",
            metavar="FILE",
            help="Meta's or Boson's licence text. May be repeated.",
        ),
    ] = None,
    bits: Annotated[
        int, typer.Option(help="Bits for each weight: 4, 6, 8 or 16. At 16, step is over 1 GB.")
    ] = 16,
    checkpoint: commands.CheckpointOption = None,
    stand_in: commands.StandInOption = False,
    version: commands.VersionOption = None,
    as_json: JsonOption = False,
) -> None:
    """Convert a checkpoint into a bundle."""
    bundle = omnivoice_coreml.build(
        out,
        buckets=_parse_buckets(buckets),
        longest_voice=longest_voice,
        voices=voices,
        license_files=license_files or (),
        bits=bits,
        checkpoint=checkpoint,
        stand_in=stand_in,
        version=version,
    )
    commands.print_build(bundle, as_json=as_json)


@app.command()
def verify(
    bundle: BundleArgument,
    steps: Annotated[int, typer.Option(help="Steps to compare in each bucket.")] = DEFAULT_STEPS,
    checkpoint: commands.SourceOption = None,
    record: commands.RecordOption = True,
    report: commands.ReportOption = None,
    engine: EngineOption = "auto",
    compute_units: ComputeUnitsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare every function with transformers."""
    result = omnivoice_coreml.verify(
        bundle,
        steps=steps,
        checkpoint=checkpoint,
        record=record,
        report=report,
        engine=engine,
        compute_units=compute_units,
    )
    commands.print_verification(result, as_json=as_json)


@app.command()
def speak(
    bundle: BundleArgument,
    output: speech.OutputOption,
    text: speech.TextArgument = None,
    file: speech.FileOption = None,
    encoding: console.EncodingOption = None,
    voice: Annotated[
        str | None, typer.Option(help="A voice's name or file. Default: the model picks a speaker.")
    ] = None,
    instruct: InstructOption = None,
    language: LanguageOption = None,
    quality: QualityOption = DEFAULT_QUALITY,
    speed: Annotated[float, typer.Option(help="Above 1 is faster.")] = 1.0,
    duration: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="The length of the speech. It overrides --speed."),
    ] = None,
    normalize: Annotated[
        bool,
        typer.Option(help="Spell out English and Chinese numbers. Needs the normalize extra."),
    ] = False,
    seed: speech.SeedOption = 0,
    engine: EngineOption = "auto",
    compute_units: ComputeUnitsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Turn text into speech. It may hold tags such as [laughter] and [sigh]."""
    from coreml_model_kit.cli import read_speech_text, write_speech

    said = read_speech_text(text, file, encoding)
    pipeline = omnivoice_coreml.Pipeline(bundle, engine=engine, compute_units=compute_units)
    stream = partial(
        pipeline.stream,
        said,
        seed=seed,
        voice=voice,
        instruct=instruct,
        language=language,
        quality=quality,
        speed=speed,
        duration=duration,
        normalize=normalize,
    )
    write_speech(pipeline, stream, output, seed=seed, as_json=as_json)


@app.command()
def evaluate(
    bundle: BundleArgument,
    quality: QualityOption = DEFAULT_QUALITY,
    seed: speech.SeedOption = 0,
    whisper: speech.WhisperOption = DEFAULT_WHISPER,
    transcribe: speech.TranscribeOption = True,
    samples: speech.SamplesOption = None,
    record: commands.RecordOption = False,
    engine: EngineOption = "auto",
    compute_units: ComputeUnitsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Speak fixed sentences, check for silence and droning, and measure the word error rate."""
    from omnivoice_coreml.evaluate import evaluate

    result = evaluate(
        bundle,
        quality=quality,
        seed=seed,
        whisper=whisper if transcribe else None,
        samples=samples,
        record=record,
        engine=engine,
        compute_units=compute_units,
    )
    speech.print_evaluation(result, as_json=as_json)


@app.command()
def benchmark(
    bundle: BundleArgument,
    voice: Annotated[str | None, typer.Option(help="Default: the bundle's first.")] = None,
    runs: Annotated[int, typer.Option(min=1, help="Runs to take the median of.")] = 3,
    record: commands.RecordOption = False,
    engine: EngineOption = "auto",
    compute_units: ComputeUnitsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure the time for each second of speech, at each quality."""
    from omnivoice_coreml.benchmark import benchmark

    result = benchmark(
        bundle, voice=voice, runs=runs, record=record, engine=engine, compute_units=compute_units
    )
    costs = f"{result.engine}: load {result.load_s:.2f} s, peak {result.peak_memory_mib:.0f} MiB"
    commands.print_result(result, result.qualities, result.machine, costs, as_json=as_json)


@voice_app.command("add")
def add_voice(
    bundle: FolderArgument,
    name: Annotated[str, typer.Argument(help="The voice's name.")],
    recording: Annotated[
        Path | None,
        typer.Option(metavar="WAV", help="3 to 10 s of speech. Needs the verify extra."),
    ] = None,
    instruct: InstructOption = None,
    text: Annotated[
        str | None, typer.Option(help="The recording's transcript, or what a designed voice says.")
    ] = None,
    file: speech.FileOption = None,
    encoding: console.EncodingOption = None,
    language: LanguageOption = None,
    seed: speech.SeedOption = 0,
    reader: Annotated[str | None, typer.Option(help="Who speaks in the recording.")] = None,
    url: Annotated[str | None, typer.Option(help="Where the recording is from.")] = None,
    license: Annotated[str | None, typer.Option(help="The recording's licence.")] = None,
    checkpoint: commands.SourceOption = None,
    replace: ReplaceOption = False,
    publish: PublishOption = False,
    engine: EngineOption = "auto",
    compute_units: ComputeUnitsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Make a voice from a recording and its transcript, or from a description."""
    from coreml_model_kit.cli import read_speech_text
    from omnivoice_coreml.voices import Voices

    if file is not None:
        text = read_speech_text(text, file, encoding)
    given = {"reader": reader, "url": url, "license": license}
    source = {key: value for key, value in given.items() if value is not None}
    voices = Voices(bundle, engine=engine, compute_units=compute_units)
    if recording is not None and text is not None and instruct is None:
        voice = voices.add_recording(
            name,
            recording,
            text,
            source=source,
            checkpoint=checkpoint,
            replace=replace,
            publish=publish,
        )
    elif recording is None and instruct is not None and not source:
        voice = voices.add_design(
            name,
            instruct,
            text=text,
            language=language,
            seed=seed,
            replace=replace,
            publish=publish,
        )
    else:
        raise InputError(
            "Give either --recording with its --text or --file (and --reader, --url, --license), "
            "or --instruct."
        )
    _print_voices(bundle, [voice], as_json)


@voice_app.command("defaults")
def add_default_voices(
    bundle: FolderArgument,
    text: Annotated[str | None, typer.Option(help="What they say. Default: English.")] = None,
    language: LanguageOption = None,
    replace: ReplaceOption = False,
    publish: PublishOption = False,
    engine: EngineOption = "auto",
    compute_units: ComputeUnitsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Make the voices f1, f2, m1 and m2, unless the bundle has them."""
    from omnivoice_coreml.voices import Voices

    voices = Voices(bundle, engine=engine, compute_units=compute_units)
    added = voices.add_defaults(text=text, language=language, replace=replace, publish=publish)
    _print_voices(bundle, added, as_json)


@voice_app.command("list")
def list_voices(bundle: BundleArgument, as_json: JsonOption = False) -> None:
    """Show the voices."""
    from omnivoice_coreml.runtime.voices import defaults_advice
    from omnivoice_coreml.voices import list_voices

    if (voices := list_voices(bundle)) or as_json:
        _print_voices(bundle, voices, as_json)
    else:
        print(f"The bundle has no voice. {defaults_advice(bundle)}")


@voice_app.command("remove")
def remove_voice(bundle: FolderArgument, name: str) -> None:
    """Delete a voice."""
    from omnivoice_coreml.voices import Voices

    Voices(bundle).remove(name)


@voice_app.command("publish")
def publish_voice(bundle: FolderArgument, name: str) -> None:
    """Let `push` send a voice, with its text and its source."""
    from omnivoice_coreml.voices import Voices

    Voices(bundle).set_published(name, True)


@voice_app.command("unpublish")
def unpublish_voice(bundle: FolderArgument, name: str) -> None:
    """Keep a voice on this machine only."""
    from omnivoice_coreml.voices import Voices

    Voices(bundle).set_published(name, False)


def _print_voices(bundle: str | Path, voices: Iterable["Voice"], as_json: bool) -> None:
    from bundle_spec import locate
    from omnivoice_coreml.runtime.voices import published_voices

    published = published_voices(locate(bundle, undeclared=lambda *_: None))
    rows = [
        {
            "name": v.name,
            "frames": v.frames,
            "kind": v.source["kind"],
            "published": v.name in published,
            "text": v.text,
        }
        for v in voices
    ]
    if as_json:
        console.print_json(rows)
    elif rows:
        console.print_table(list(rows[0]), [list(row.values()) for row in rows])


def _parse_buckets(text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(each) for each in text.split(",")]
    except ValueError:
        raise InputError(f"--buckets: expected numbers like 64,128; found {text!r}.") from None
