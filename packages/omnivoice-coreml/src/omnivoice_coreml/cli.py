"""`omnivoice-coreml`: argument parsing and printing only."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

import omnivoice_coreml
from bundle_spec import console
from bundle_spec.console import BundleArgument, ComputeUnitsOption, EngineOption, JsonOption
from coreml_model_kit import commands, speech_commands
from coreml_model_kit.building import FIRST_VERSION
from coreml_model_kit.runtime.speech import Recorder
from coreml_model_kit.speech_evaluation import DEFAULT_WHISPER
from mlprogram import InputError
from omnivoice_coreml import benchmark as timing
from omnivoice_coreml import evaluate as scoring
from omnivoice_coreml import voices as voicing
from omnivoice_coreml.runtime.pipeline import DEFAULT_QUALITY
from omnivoice_coreml.runtime.voices import Voice
from omnivoice_coreml.verify import DEFAULT_STEPS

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


@app.command()
def build(
    out: commands.OutOption,
    checkpoint: commands.CheckpointOption = None,
    stand_in: commands.StandInOption = False,
    buckets: Annotated[
        str | None,
        typer.Option(
            metavar="FRAMES,...",
            help="Target lengths, at 25 frames a second. Default: 32,64,...,384; three for a toy.",
        ),
    ] = None,
    longest_voice: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="Default: 5, or the bundle's longest voice."),
    ] = None,
    voices: Annotated[
        str | None,
        typer.Option(metavar="BUNDLE", help="Import the voices of a bundle, a folder or a file."),
    ] = None,
    license_file: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Meta's or Boson's licence text. May be repeated."),
    ] = None,
    version: commands.VersionOption = FIRST_VERSION,
    as_json: JsonOption = False,
) -> None:
    """Convert a checkpoint into a bundle."""
    try:
        targets = None if buckets is None else [int(each) for each in buckets.split(",")]
    except ValueError:
        raise InputError(f"--buckets: expected numbers like 64,128; found {buckets!r}.") from None
    bundle = omnivoice_coreml.build(
        out,
        checkpoint=checkpoint,
        stand_in=stand_in,
        buckets=targets,
        longest_voice=longest_voice,
        voices=voices,
        license_files=license_file or (),
        version=version,
    )
    commands.print_built(bundle, as_json=as_json)


@app.command()
def verify(
    bundle: BundleArgument,
    checkpoint: commands.SourceOption = None,
    steps: Annotated[int, typer.Option(help="Steps to compare in each bucket.")] = DEFAULT_STEPS,
    record: commands.RecordOption = True,
    report: commands.ReportOption = None,
    engine: EngineOption = "auto",
    compute_units: ComputeUnitsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare every function with transformers."""
    result = omnivoice_coreml.verify(
        bundle,
        checkpoint=checkpoint,
        steps=steps,
        engine=engine,
        compute_units=console.parse_compute_units(compute_units),
        record=record,
        report=report,
    )
    commands.print_verification(result, as_json=as_json)


@app.command()
def speak(
    bundle: BundleArgument,
    output: speech_commands.OutputOption,
    text: speech_commands.TextArgument = None,
    file: speech_commands.FileOption = None,
    voice: Annotated[
        str | None, typer.Option(help="A voice's name or file. Default: the model picks a speaker.")
    ] = None,
    instruct: InstructOption = None,
    language: LanguageOption = None,
    quality: QualityOption = DEFAULT_QUALITY,
    speed: Annotated[float, typer.Option(help="Above 1 is faster.")] = 1.0,
    duration: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Of the speech. It wins over --speed.")
    ] = None,
    seed: speech_commands.SeedOption = 0,
    engine: EngineOption = "auto",
    compute_units: ComputeUnitsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Turn text into speech. It may hold tags such as [laughter] and [sigh]."""
    said = speech_commands.read_speech_text(text, file)
    units = console.parse_compute_units(compute_units)
    pipeline = omnivoice_coreml.Pipeline(bundle, engine=engine, compute_units=units)
    speech_commands.speak(
        lambda: pipeline.stream(
            said,
            seed=seed,
            voice=voice,
            instruct=instruct,
            language=language,
            quality=quality,
            speed=speed,
            duration=duration,
        ),
        output,
        recorder=Recorder(engine=pipeline.engine, seed=seed, sample_rate=pipeline.sample_rate),
        channels=pipeline.channels,
        as_json=as_json,
    )


@app.command()
def evaluate(
    bundle: BundleArgument,
    quality: QualityOption = DEFAULT_QUALITY,
    seed: speech_commands.SeedOption = 0,
    whisper: speech_commands.WhisperOption = DEFAULT_WHISPER,
    transcribe: speech_commands.TranscribeOption = True,
    record: commands.RecordOption = False,
    samples: speech_commands.SamplesOption = None,
    engine: EngineOption = "auto",
    compute_units: ComputeUnitsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Speak fixed sentences, check for silence and droning, and measure the word error rate."""
    result = scoring.evaluate(
        bundle,
        quality=quality,
        seed=seed,
        whisper=whisper if transcribe else None,
        record=record,
        samples=samples,
        engine=engine,
        compute_units=console.parse_compute_units(compute_units),
    )
    speech_commands.print_evaluation(result, as_json=as_json)


@app.command()
def benchmark(
    bundle: BundleArgument,
    voice: Annotated[str | None, typer.Option(help="Default: the bundle's first.")] = None,
    runs: Annotated[int, typer.Option(help="Takes to find the median of.")] = 3,
    record: commands.RecordOption = False,
    engine: EngineOption = "auto",
    compute_units: ComputeUnitsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure the real-time factor at each quality level."""
    units = console.parse_compute_units(compute_units)
    result = timing.benchmark(
        bundle, voice=voice, runs=runs, record=record, engine=engine, compute_units=units
    )
    if as_json:
        console.print_json(result)
    else:
        print(result.machine)
        print(f"{result.engine}: load {result.load_s:.2f} s, peak {result.peak_memory_mib:.0f} MiB")
        commands.print_records(result.qualities)


@voice_app.command("add")
def add_voice(
    bundle: FolderArgument,
    name: Annotated[str, typer.Argument(help="For voices/NAME.json.")],
    recording: Annotated[
        Path | None,
        typer.Option(metavar="WAV", help="3 to 10 s of speech. Needs the verify extra."),
    ] = None,
    instruct: InstructOption = None,
    text: Annotated[
        str | None, typer.Option(help="The recording's transcript, or what a designed voice says.")
    ] = None,
    file: speech_commands.FileOption = None,
    language: LanguageOption = None,
    seed: speech_commands.SeedOption = 0,
    reader: Annotated[str | None, typer.Option(help="Who speaks in the recording.")] = None,
    url: Annotated[str | None, typer.Option(help="Where the recording is from.")] = None,
    license: Annotated[str | None, typer.Option(help="The recording's licence.")] = None,
    checkpoint: commands.SourceOption = None,
    replace: ReplaceOption = False,
    engine: EngineOption = "auto",
    compute_units: ComputeUnitsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Make a voice from a recording and its transcript, or from a description."""
    if file is not None:
        text = speech_commands.read_speech_text(text, file)
    given = {"reader": reader, "url": url, "license": license}
    source = {key: value for key, value in given.items() if value is not None}
    voices = _open_voices(bundle, engine, compute_units)
    if recording is not None and text is not None and instruct is None:
        voice = voices.add_recording(
            name, recording, text, source=source, checkpoint=checkpoint, replace=replace
        )
    elif recording is None and instruct is not None and not source:
        voice = voices.add_design(
            name, instruct, text=text, language=language, seed=seed, replace=replace
        )
    else:
        raise InputError(
            "Give either --recording with its --text or --file (and --reader, --url, --license), "
            "or --instruct."
        )
    _print_voices([voice], as_json)


@voice_app.command("defaults")
def add_default_voices(
    bundle: FolderArgument,
    text: Annotated[str | None, typer.Option(help="What they say. Default: English.")] = None,
    language: LanguageOption = None,
    replace: ReplaceOption = False,
    engine: EngineOption = "auto",
    compute_units: ComputeUnitsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Design f1, f2, m1 and m2 from fixed seeds, unless the bundle has them."""
    voices = _open_voices(bundle, engine, compute_units)
    _print_voices(voices.add_defaults(text=text, language=language, replace=replace), as_json)


@voice_app.command("list")
def list_voices(bundle: BundleArgument, as_json: JsonOption = False) -> None:
    """Show the voices."""
    _print_voices(voicing.list_voices(bundle), as_json)


@voice_app.command("remove")
def remove_voice(bundle: FolderArgument, name: str) -> None:
    """Delete a voice."""
    voicing.Voices(bundle).remove(name)


def _open_voices(bundle: Path, engine: EngineOption, compute_units: str | None) -> voicing.Voices:
    units = console.parse_compute_units(compute_units)
    return voicing.Voices(bundle, engine=engine, compute_units=units)


def _print_voices(voices: Iterable[Voice], as_json: bool) -> None:
    rows = [
        {"name": v.name, "frames": v.frames, "kind": v.source["kind"], "text": v.text}
        for v in voices
    ]
    if as_json:
        console.print_json(rows)
    elif rows:
        console.print_table(list(rows[0]), [list(row.values()) for row in rows])
