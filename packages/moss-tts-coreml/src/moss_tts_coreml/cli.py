"""`moss-tts-coreml`: argument parsing and printing only."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

import moss_tts_coreml
from bundle_spec import console
from bundle_spec.console import BundleArgument, ComputeUnitsOption, EngineOption, JsonOption
from coreml_model_kit import commands, speech_commands
from coreml_model_kit.building import FIRST_VERSION
from coreml_model_kit.runtime.speech import Chunk, Recorder
from coreml_model_kit.speech_evaluation import DEFAULT_WHISPER
from mlprogram import InputError
from moss_tts_coreml import benchmark as timing
from moss_tts_coreml import evaluate as scoring
from moss_tts_coreml.contract import ComputeUnitName
from moss_tts_coreml.runtime.generation import Settings
from moss_tts_coreml.runtime.layout import choose_units
from moss_tts_coreml.runtime.voice import write_voice

app = console.App(
    "MOSS-TTS-Nano, streaming speech with voice cloning, as a Core ML bundle.",
    "coreml_model_kit",
    "moss_tts_coreml",
)

ReferenceOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="A voice to clone: WAV, FLAC, MP3, Ogg, or saved codes."),
]
ComputeUnitOption = Annotated[
    ComputeUnitName | None, typer.Option(help="--compute-units, as coremltools spells it.")
]


@app.command()
def build(
    out: commands.OutOption,
    checkpoint: commands.CheckpointOption = None,
    codec: commands.CheckpointOption = None,
    stand_in: commands.StandInOption = False,
    version: commands.VersionOption = FIRST_VERSION,
    as_json: JsonOption = False,
) -> None:
    """Convert the speech model and its codec into a bundle."""
    bundle = moss_tts_coreml.build(
        out, checkpoint=checkpoint, codec=codec, stand_in=stand_in, version=version
    )
    commands.print_built(bundle, as_json=as_json)


@app.command()
def verify(
    bundle: BundleArgument,
    checkpoint: commands.SourceOption = None,
    codec: commands.SourceOption = None,
    frames: Annotated[
        int | None, typer.Option(help="Frames of audio. Default: past the codec's longest window.")
    ] = None,
    record: commands.RecordOption = True,
    report: commands.ReportOption = None,
    engine: EngineOption = "auto",
    compute_units: ComputeUnitsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare every package with an uncached torch model."""
    result = moss_tts_coreml.verify(
        bundle,
        checkpoint=checkpoint,
        codec=codec,
        frames=frames,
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
    reference: ReferenceOption = None,
    save_reference: Annotated[
        Path | None, typer.Option(metavar="FILE.npy", help="Keep the reference's codes, to reuse.")
    ] = None,
    seed: speech_commands.SeedOption = 0,
    greedy: Annotated[
        bool, typer.Option("--greedy", help="Take the likeliest codes. It may never end.")
    ] = False,
    temperature: Annotated[float, typer.Option(help="Of the codes.")] = Settings.temperature,
    top_k: Annotated[int, typer.Option(help="0 keeps every code.")] = Settings.top_k,
    top_p: Annotated[float, typer.Option(help="1 keeps all of the top k.")] = Settings.top_p,
    repetition_penalty: Annotated[
        float, typer.Option(help="1 is none.")
    ] = Settings.repetition_penalty,
    text_temperature: Annotated[
        float, typer.Option(help="Of the choice to go on or to end.")
    ] = Settings.text_temperature,
    max_frames: Annotated[
        int, typer.Option(help="The most 80 ms frames in one part.")
    ] = Settings.max_frames,
    part_tokens: Annotated[
        int, typer.Option(help="Longer text is spoken in parts.")
    ] = Settings.part_tokens,
    engine: EngineOption = "auto",
    compute_units: ComputeUnitsOption = None,
    compute_unit: ComputeUnitOption = None,
    as_json: JsonOption = False,
) -> None:
    """Speak a text."""
    if save_reference is not None and reference is None:
        raise InputError("--save-reference needs a --reference.")
    words = speech_commands.read_speech_text(text, file)
    units = console.parse_compute_units(compute_units)
    pipeline = moss_tts_coreml.Pipeline(
        bundle, engine=engine, compute_units=units, compute_unit=compute_unit
    )

    def stream() -> Iterator[Chunk]:
        voice = None
        if reference is not None and save_reference is not None:
            write_voice(save_reference, voice := pipeline.encode_reference(reference))
        return pipeline.stream(
            words,
            reference=reference if voice is None else voice,
            seed=seed,
            greedy=greedy,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            repetition_penalty=repetition_penalty,
            text_temperature=text_temperature,
            max_frames=max_frames,
            part_tokens=part_tokens,
        )

    recorder = Recorder(engine=pipeline.engine, seed=seed, sample_rate=pipeline.sample_rate)
    speech_commands.speak(
        stream, output, recorder=recorder, channels=pipeline.channels, as_json=as_json
    )


@app.command()
def evaluate(
    bundle: BundleArgument,
    reference: ReferenceOption = None,
    seed: speech_commands.SeedOption = 0,
    whisper: speech_commands.WhisperOption = DEFAULT_WHISPER,
    transcribe: speech_commands.TranscribeOption = True,
    samples: speech_commands.SamplesOption = None,
    record: commands.RecordOption = False,
    engine: EngineOption = "auto",
    compute_units: ComputeUnitsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Speak fixed sentences, look for silence and droning, and measure the word error rate."""
    result = scoring.evaluate(
        bundle,
        reference=reference,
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
    reference: ReferenceOption = None,
    runs: Annotated[int, typer.Option(min=1, help="Requests to take the median of.")] = 5,
    record: commands.RecordOption = False,
    engine: EngineOption = "auto",
    compute_units: ComputeUnitsOption = None,
    compute_unit: ComputeUnitOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure load time, memory and latency, with and without a reference."""
    units = choose_units(console.parse_compute_units(compute_units), compute_unit)
    result = timing.benchmark(
        bundle, reference=reference, runs=runs, record=record, engine=engine, compute_units=units
    )
    if as_json:
        console.print_json(result)
        return
    print(result.machine)
    for name, each in (("plain", result.plain), ("cloning", result.cloning)):
        memory = f"peak memory {each.peak_memory_mib:.0f} MiB"
        print(f"\n{name}, on {each.engine}: loaded in {each.load_s:.2f} s, {memory}")
        commands.print_records(each.requests)
