"""`zenz-coreml`: argument parsing and printing only."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

import zenz_coreml
from bundle_spec import console
from bundle_spec.console import (
    BundleArgument,
    ComputeUnitsOption,
    EncodingOption,
    EngineOption,
    JsonOption,
)
from bundle_spec.text_files import iter_lines, name_of, read_text
from coreml_model_kit.cli import choose_input, commands
from mlprogram import InputError
from zenz_coreml.contract import (
    DEFAULT_CONTEXT,
    DEFAULT_POSITIONS,
    LEGACY_ENCODINGS,
    PERFORMANCE,
    HeadWeights,
    Shapes,
    VariantName,
)

app = console.App(
    "zenz, the kana-kanji converter, as a Core ML bundle.", "coreml_model_kit", "zenz_coreml"
)

VariantOption = Annotated[
    VariantName | None, typer.Option(help="Default: the first of these that the bundle has.")
]
_KANA_ONLY = "zenz converts hiragana and katakana, not romaji: type にほんご for nihongo."
_log = logging.getLogger(__name__)


@app.command()
def build(
    out: commands.OutOption,
    context: Annotated[
        int, typer.Option(help="Tokens of prompt and output together.")
    ] = DEFAULT_CONTEXT,
    shapes: Annotated[
        Shapes,
        typer.Option(help="fixed: one token a call, for devices that refuse ranges with state."),
    ] = "range",
    only: Annotated[VariantName | None, typer.Option(help="Build one variant.")] = None,
    head: Annotated[
        HeadWeights, typer.Option(help="fp16: the 8-bit variants keep the head and tables in fp16.")
    ] = "pal8",
    checkpoint: commands.CheckpointOption = None,
    stand_in: commands.StandInOption = False,
    cache_write: commands.CacheWriteOption = "slice",
    version: commands.VersionOption = None,
    as_json: JsonOption = False,
) -> None:
    """Convert a checkpoint into a bundle."""
    bundle = zenz_coreml.build(
        out,
        context=context,
        shapes=shapes,
        only=only,
        head=head,
        checkpoint=checkpoint,
        stand_in=stand_in,
        cache_write=cache_write,
        version=version,
    )
    commands.print_build(bundle, as_json=as_json)


@app.command()
def verify(
    bundle: BundleArgument,
    text: Annotated[Path | None, typer.Option(metavar="FILE", help="Compare on this text.")] = None,
    positions: Annotated[int, typer.Option(help="How many tokens to compare.")] = DEFAULT_POSITIONS,
    encoding: EncodingOption = None,
    checkpoint: commands.SourceOption = None,
    record: commands.RecordOption = True,
    report: commands.ReportOption = None,
    engine: EngineOption = "auto",
    compute_units: ComputeUnitsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare every package with transformers."""
    result = zenz_coreml.verify(
        bundle,
        text=text,
        positions=positions,
        encoding=encoding,
        checkpoint=checkpoint,
        record=record,
        report=report,
        engine=engine,
        compute_units=compute_units,
    )
    commands.print_verification(result, as_json=as_json)


@app.command()
def convert(
    bundle: BundleArgument,
    reading: Annotated[
        str | None, typer.Argument(help="Hiragana or katakana. Default: one on each line of stdin.")
    ] = None,
    file: Annotated[Path | None, typer.Option(help="A file with one reading on each line.")] = None,
    encoding: EncodingOption = None,
    left_context: Annotated[str, typer.Option(help="The text before the cursor.")] = "",
    profile: Annotated[str, typer.Option(help="Who is writing.")] = "",
    topic: Annotated[str, typer.Option(help="The topic (experimental).")] = "",
    style: Annotated[str, typer.Option(help="The style (experimental).")] = "",
    preference: Annotated[str, typer.Option(help="Preferred spellings (experimental).")] = "",
    n_best: Annotated[
        int, typer.Option("--n-best", "-n", help="How many candidates to print, with tabs between.")
    ] = 1,
    max_tokens: Annotated[
        int | None, typer.Option(help="Default: twice the reading's, plus 16.")
    ] = None,
    variant: VariantOption = None,
    engine: EngineOption = "auto",
    compute_units: ComputeUnitsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Convert kana to text: one line of output for each line of input."""
    from zenz_coreml.runtime.prompt import Conditions, has_kana

    readings = _readings(reading, file, encoding)
    pipeline = zenz_coreml.Pipeline(
        bundle, variant=variant, engine=engine, compute_units=compute_units
    )
    conditions = Conditions(
        left_context=left_context, profile=profile, topic=topic, style=style, preference=preference
    )
    for where, line in readings:
        found = []
        if line or not where:  # a blank line stays blank
            try:
                found = pipeline.candidates(line, count=n_best, max_tokens=max_tokens, **conditions)
            except InputError as error:
                raise InputError(f"{where}{error}") from error
            if not has_kana(line):
                _log.warning("%sThe reading has no kana. %s", where, _KANA_ONLY)
        if found and found[0].stop_reason != "end":
            _log.warning("%sThe text was cut short (%s).", where, found[0].stop_reason)
        if as_json:
            console.print_json({"reading": line, "candidates": found}, indent=None)
        else:
            print("\t".join(console.printable(each.text) for each in found), flush=bool(found))


@app.command()
def evaluate(
    bundle: BundleArgument,
    file: Annotated[Path, typer.Argument(help="A file like AJIMEE-Bench's evaluation_items.json.")],
    encoding: EncodingOption = None,
    variant: VariantOption = None,
    engine: EngineOption = "auto",
    compute_units: ComputeUnitsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure accuracy (Acc@1) and character error rate (MinCER)."""
    from zenz_coreml.evaluate import evaluate

    pipeline = zenz_coreml.Pipeline(
        bundle, variant=variant, engine=engine, compute_units=compute_units
    )
    result = evaluate(pipeline, file, encoding=encoding)
    if as_json:
        console.print_json(result)
    else:
        rows = [
            (name, s.count, f"{s.acc_at_1:.1%}", f"{s.min_cer:.2%}")
            for name, s in result.scores.items()
        ]
        console.print_table((result.variant, "items", "Acc@1", "MinCER"), rows)


@app.command()
def benchmark(
    bundle: BundleArgument,
    variant: Annotated[VariantName | None, typer.Option(help="Default: each of them.")] = None,
    runs: Annotated[int, typer.Option(min=1, help="Conversions to take the median of.")] = 5,
    record: Annotated[
        bool, typer.Option(help=f"Add the result to the bundle's {PERFORMANCE}.")
    ] = False,
    engine: EngineOption = "auto",
    compute_units: ComputeUnitsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure load time, memory and latency."""
    from zenz_coreml.benchmark import benchmark

    result = benchmark(
        bundle,
        variant=variant,
        runs=runs,
        record=record,
        engine=engine,
        compute_units=compute_units,
    )
    commands.print_result(result, result.variants, result.machine, as_json=as_json)


def _readings(
    reading: str | None, file: Path | None, encoding: str | None
) -> Iterable[tuple[str, str]]:
    """Each reading, after a prefix for messages that says where it is from."""
    if isinstance(given := choose_input(reading, file), str):
        return [("", given)]
    text, name = read_text(given, encoding=encoding, likely=LEGACY_ENCODINGS), name_of(given)
    if not text.strip():
        _log.warning("%s holds no reading.", name)
    return ((f"{name}, line {n}: ", line.strip()) for n, line in enumerate(iter_lines(text), 1))
