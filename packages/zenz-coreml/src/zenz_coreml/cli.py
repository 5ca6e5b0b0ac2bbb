"""`zenz-coreml`: argument parsing and printing only."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Unpack

import typer

import zenz_coreml
from bundle_spec import console
from bundle_spec.console import BundleArgument, ComputeUnitsOption, EngineOption, JsonOption
from bundle_spec.textfile import read_text
from coreml_model_kit import commands
from coreml_model_kit.text_input import choose_input
from mlprogram import InputError
from zenz_coreml.contract import DEFAULT_CONTEXT, DEFAULT_POSITIONS, Shapes, VariantName

if TYPE_CHECKING:
    from coreml_model_kit.verify.job import Verification

app = console.App(
    "zenz, the kana-kanji converter, as a Core ML bundle.", "coreml_model_kit", "zenz_coreml"
)

VariantOption = Annotated[
    VariantName | None, typer.Option(help="Default: the first of these that the bundle has.")
]
_log = logging.getLogger(__name__)


@app.command()
@commands.builds
def build(
    context: Annotated[
        int, typer.Option(help="Tokens of prompt and output together.")
    ] = DEFAULT_CONTEXT,
    shapes: Annotated[
        Shapes,
        typer.Option(help="fixed: one token a call, for devices that refuse ranges with state."),
    ] = "range",
    only: Annotated[VariantName | None, typer.Option(help="Build one variant.")] = None,
    **shared: Unpack[commands.Building],
) -> Path:
    """Convert a checkpoint into a bundle."""
    return zenz_coreml.build(context=context, shapes=shapes, only=only, **shared)


@app.command()
@commands.verifies
def verify(
    text: Annotated[Path | None, typer.Option(metavar="FILE", help="Compare on this text.")] = None,
    positions: Annotated[int, typer.Option(help="Rows of logits to compare.")] = DEFAULT_POSITIONS,
    **shared: Unpack[commands.Verifying],
) -> "Verification":
    """Compare every package with transformers."""
    return zenz_coreml.verify(text=text, positions=positions, **shared)


@app.command()
def convert(
    bundle: BundleArgument,
    reading: Annotated[
        str | None, typer.Argument(help="Hiragana or katakana. Default: one on each line of stdin.")
    ] = None,
    file: Annotated[Path | None, typer.Option(help="A file with one reading on each line.")] = None,
    left_context: Annotated[str, typer.Option(help="The text before the cursor.")] = "",
    profile: Annotated[str, typer.Option(help="Who is writing.")] = "",
    topic: Annotated[str, typer.Option(help="What about (experimental).")] = "",
    style: Annotated[str, typer.Option(help="In which style (experimental).")] = "",
    preference: Annotated[str, typer.Option(help="Preferred spellings (experimental).")] = "",
    n_best: Annotated[int, typer.Option("--n-best", "-n", help="Candidates, between tabs.")] = 1,
    max_tokens: Annotated[int | None, typer.Option(help="Default: set by the reading.")] = None,
    variant: VariantOption = None,
    engine: EngineOption = "auto",
    compute_units: ComputeUnitsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Convert kana to text: one line of output for each line of input."""
    from zenz_coreml.runtime.prompt import Conditions

    readings = list(_readings(reading, file))
    pipeline = _open(bundle, variant, engine, compute_units)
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
        if found and found[0].stop_reason != "end":
            _log.warning("%sThe text was cut short (%s).", where, found[0].stop_reason)
        if as_json:
            console.print_json({"reading": line, "candidates": found}, indent=None)
        else:
            print("\t".join(console.printable(each.text) for each in found), flush=True)


@app.command()
def evaluate(
    bundle: BundleArgument,
    file: Annotated[
        Path, typer.Argument(help="AJIMEE-Bench's evaluation_items.json, or its like.")
    ],
    variant: VariantOption = None,
    engine: EngineOption = "auto",
    compute_units: ComputeUnitsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure Acc@1 and MinCER."""
    from zenz_coreml.evaluate import evaluate

    result = evaluate(_open(bundle, variant, engine, compute_units), file)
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
    engine: EngineOption = "auto",
    compute_units: ComputeUnitsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure load time, memory and latency."""
    from zenz_coreml.benchmark import benchmark

    result = benchmark(
        bundle, variant=variant, runs=runs, engine=engine, compute_units=compute_units
    )
    if as_json:
        console.print_json(result)
    else:
        print(result.machine)
        commands.print_records(result.variants)


def _open(
    bundle: str,
    variant: VariantName | None,
    engine: EngineOption,
    compute_units: ComputeUnitsOption,
) -> "zenz_coreml.Pipeline":
    return zenz_coreml.Pipeline(bundle, variant=variant, engine=engine, compute_units=compute_units)


def _readings(reading: str | None, file: Path | None) -> Iterator[tuple[str, str]]:
    """Each reading, after a prefix for messages that says where it is from."""
    if isinstance(given := choose_input(reading, file), str):
        yield "", given
        return
    for number, line in enumerate(read_text(given, legacy=["cp932"]).splitlines(), 1):
        yield f"{file or 'stdin'}, line {number}: ", line.strip()
