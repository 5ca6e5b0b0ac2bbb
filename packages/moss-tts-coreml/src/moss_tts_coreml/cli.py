"""`moss-tts-coreml`: argument parsing and printing only."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

import moss_tts_coreml
from bundle_spec import console
from bundle_spec.console import BundleArgument, ComputeUnitsOption, EngineOption, JsonOption
from coreml_model_kit.cli import commands, speech
from coreml_model_kit.defaults import DEFAULT_WHISPER
from mlprogram import InputError
from moss_tts_coreml.contract import ComputeUnitName, Decoding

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
    codec: commands.CheckpointOption = None,
    bits: Annotated[
        int, typer.Option(help="Bits for each weight of the global decoder: 4, 6, 8 or 16.")
    ] = 16,
    checkpoint: commands.CheckpointOption = None,
    stand_in: commands.StandInOption = False,
    cache_write: commands.CacheWriteOption = "slice",
    version: commands.VersionOption = None,
    as_json: JsonOption = False,
) -> None:
    """Convert the speech model and its codec into a bundle."""
    bundle = moss_tts_coreml.build(
        out,
        codec=codec,
        bits=bits,
        checkpoint=checkpoint,
        stand_in=stand_in,
        cache_write=cache_write,
        version=version,
    )
    commands.print_build(bundle, as_json=as_json)


@app.command()
def verify(
    bundle: BundleArgument,
    codec: commands.SourceOption = None,
    frames: Annotated[
        int | None, typer.Option(help="Frames of audio. Default: past the codec's longest window.")
    ] = None,
    checkpoint: commands.SourceOption = None,
    record: commands.RecordOption = True,
    report: commands.ReportOption = None,
    engine: EngineOption = "auto",
    compute_units: ComputeUnitsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare every package with this project's torch model."""
    result = moss_tts_coreml.verify(
        bundle,
        codec=codec,
        frames=frames,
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
    reference: ReferenceOption = None,
    save_reference: Annotated[
        Path | None, typer.Option(metavar="FILE.npy", help="Keep the reference's codes, to reuse.")
    ] = None,
    seed: speech.SeedOption = 0,
    greedy: Annotated[
        bool, typer.Option("--greedy", help="Take the likeliest codes. It may never end.")
    ] = False,
    temperature: Annotated[
        float, typer.Option(help="Higher gives more varied audio.")
    ] = Decoding.temperature,
    top_k: Annotated[int, typer.Option(help="0 keeps every code.")] = Decoding.top_k,
    top_p: Annotated[float, typer.Option(help="1 keeps all of the top k.")] = Decoding.top_p,
    repetition_penalty: Annotated[
        float, typer.Option(help="1 turns it off.")
    ] = Decoding.repetition_penalty,
    text_temperature: Annotated[
        float, typer.Option(help="The temperature of the choice to stop.")
    ] = Decoding.text_temperature,
    max_frames: Annotated[
        int, typer.Option(help="The most 80 ms frames in one part.")
    ] = Decoding.max_frames,
    part_tokens: Annotated[
        int, typer.Option(help="Longer text is spoken in parts.")
    ] = Decoding.part_tokens,
    normalize: Annotated[
        bool, typer.Option(help="Tidy punctuation, and spell out English and Chinese numbers.")
    ] = Decoding.normalize,
    engine: EngineOption = "auto",
    compute_units: ComputeUnitsOption = None,
    compute_unit: ComputeUnitOption = None,
    as_json: JsonOption = False,
) -> None:
    """Speak a text."""
    from coreml_model_kit.cli import read_speech_text, write_speech
    from moss_tts_coreml.runtime.generation import Options
    from moss_tts_coreml.runtime.voice import write_voice

    if save_reference is not None and reference is None:
        raise InputError("--save-reference needs a --reference.")
    words = read_speech_text(text, file, encoding)
    pipeline = moss_tts_coreml.Pipeline(
        bundle, engine=engine, compute_units=compute_units, compute_unit=compute_unit
    )
    options = Options(
        greedy=greedy,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        text_temperature=text_temperature,
        max_frames=max_frames,
        part_tokens=part_tokens,
        normalize=normalize,
    )

    def stream() -> Iterator[moss_tts_coreml.Chunk]:
        if reference is None or save_reference is None:
            return pipeline.stream(words, reference=reference, seed=seed, **options)
        write_voice(save_reference, voice := pipeline.encode_reference(reference))
        return pipeline.stream(words, reference=voice, seed=seed, **options)

    write_speech(pipeline, stream, output, seed=seed, as_json=as_json)


@app.command()
def evaluate(
    bundle: BundleArgument,
    reference: ReferenceOption = None,
    seed: speech.SeedOption = 0,
    whisper: speech.WhisperOption = DEFAULT_WHISPER,
    transcribe: speech.TranscribeOption = True,
    samples: speech.SamplesOption = None,
    record: commands.RecordOption = False,
    publish: Annotated[
        bool, typer.Option("--publish", help="With --record, store the clone of --reference too.")
    ] = False,
    engine: EngineOption = "auto",
    compute_units: ComputeUnitsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Speak fixed sentences, look for silence and droning, and measure the word error rate."""
    from moss_tts_coreml.evaluate import evaluate

    result = evaluate(
        bundle,
        reference=reference,
        seed=seed,
        whisper=whisper if transcribe else None,
        samples=samples,
        record=record,
        publish=publish,
        engine=engine,
        compute_units=compute_units,
    )
    speech.print_evaluation(result, as_json=as_json)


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
    from moss_tts_coreml.benchmark import benchmark
    from moss_tts_coreml.runtime.bundle import choose_units

    units = choose_units(compute_units, compute_unit)
    result = benchmark(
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
