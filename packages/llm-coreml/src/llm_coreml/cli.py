"""`llm-coreml`: argument parsing and printing only."""

from pathlib import Path
from typing import Annotated

import typer

import llm_coreml
from bundle_spec import console
from bundle_spec.console import (
    BundleArgument,
    ComputeUnitsOption,
    EncodingOption,
    EngineOption,
    JsonOption,
)
from coreml_model_kit.cli import chat as chatting, commands
from coreml_model_kit.defaults import OWN_TEXTS
from llm_coreml.contract import DEFAULT_POSITIONS, LayoutName
from mlprogram import InputError

app = console.App(
    "A Llama-family chat model, as a Core ML bundle.", "coreml_model_kit", "llm_coreml"
)


@app.command()
def build(
    out: commands.OutOption,
    checkpoint: commands.CheckpointOption = None,
    stand_in: commands.StandInOption = False,
    adapter: chatting.AdapterOption = None,
    layout: Annotated[
        LayoutName, typer.Option(help="anemll is for ANEMLL's Swift runtime and its app.")
    ] = "own",
    bits: Annotated[
        float | None, typer.Option(help="Mean bits for each weight: 3 to 8, or 16. [default: 8]")
    ] = None,
    size: chatting.SizeOption = None,
    calibration: chatting.CalibrationOption = OWN_TEXTS,
    context: Annotated[
        list[str] | None,
        typer.Option(metavar="N,...", help="Context lengths, in tokens. [default: 512,2048]"),
    ] = None,
    prefill_length: Annotated[
        int | None, typer.Option(help="Prompt tokens in each call. [default: 64]")
    ] = None,
    wide: Annotated[
        str | None,
        typer.Option(
            metavar="N,...|none", help="Rows of the functions for guesses. [default: 4,16]"
        ),
    ] = None,
    separate: Annotated[
        bool, typer.Option("--separate", help="Write decode and prefill as separate packages.")
    ] = False,
    layers_per_chunk: Annotated[
        int | None, typer.Option(help="The most layers in a package. [default: all that fit 1 GB]")
    ] = None,
    license_file: Annotated[
        Path | None, typer.Option(help="The licence's text, if the checkpoint lacks it.")
    ] = None,
    encoding: EncodingOption = None,
    cache_write: commands.CacheWriteOption = "slice",
    version: commands.VersionOption = None,
    as_json: JsonOption = False,
) -> None:
    """Convert a checkpoint into a bundle."""
    bundle = llm_coreml.build(
        out,
        checkpoint=checkpoint,
        stand_in=stand_in,
        adapter=adapter,
        layout=layout,
        bits=bits,
        size=size,
        calibration=calibration,
        context=_parse_lengths("--context", context),
        prefill_length=prefill_length,
        wide=[] if wide == "none" else _parse_lengths("--wide", [wide] if wide else None),
        separate=separate,
        layers_per_chunk=layers_per_chunk,
        license_file=license_file,
        encoding=encoding,
        cache_write=cache_write,
        version=version,
    )
    commands.print_build(bundle, as_json=as_json)


chatting.add_verify(app, llm_coreml, DEFAULT_POSITIONS)
chatting.add_chat(app, llm_coreml)


@app.command()
def evaluate(
    bundle: BundleArgument,
    file: Annotated[Path, typer.Argument(help="A text, or - for stdin.")],
    window: Annotated[
        int | None,
        typer.Option(min=2, help="Tokens read at a time. Default: the shortest context."),
    ] = None,
    limit: Annotated[int | None, typer.Option(min=2, help="Only the first tokens.")] = None,
    encoding: EncodingOption = None,
    engine: EngineOption = "auto",
    compute_units: ComputeUnitsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure perplexity on a text."""
    from coreml_model_kit.runtime import read_prose
    from llm_coreml.evaluate import evaluate

    pipeline = llm_coreml.Pipeline(bundle, engine=engine, compute_units=compute_units)
    result = evaluate(pipeline, read_prose(file, encoding), window=window, limit=limit)
    if as_json:
        console.print_json(result)
    else:
        commands.print_records([result])


chatting.add_benchmark(app, llm_coreml)


def _parse_lengths(flag: str, given: list[str] | None) -> list[int] | None:
    try:
        return [int(each) for each in ",".join(given).split(",")] if given else None
    except ValueError:
        raise InputError(f"{flag}: expected numbers like 512,2048; found {given}.") from None
