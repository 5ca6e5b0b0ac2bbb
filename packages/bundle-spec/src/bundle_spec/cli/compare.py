"""The command that finds the op to blame for a difference."""

from pathlib import Path
from typing import Annotated

import typer

import mlprogram
from bundle_spec import console
from bundle_spec.console import JsonOption
from bundle_spec.paths import user_path

commands = typer.Typer()

_FORM = "A model, a bundle's folder, or owner/name[@revision] on the Hub."


@commands.command()
def compare(
    reference: Annotated[str, typer.Argument(metavar="A", help=f"The reference. {_FORM}")],
    candidate: Annotated[
        str, typer.Argument(metavar="B", help="Another form of A, or A again for another engine.")
    ],
    inputs: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE.npz",
            help="One call's arrays, by name. Repeat it for calls that share a state. "
            "Default: the bundle's probes.",
        ),
    ] = None,
    function: Annotated[
        str | None, typer.Option(metavar="NAME", help="The function that takes --inputs.")
    ] = None,
    engine: Annotated[mlprogram.Engine, typer.Option(help="What runs B.")] = "numpy",
    reference_engine: Annotated[mlprogram.Engine, typer.Option(help="What runs A.")] = "numpy",
    top: Annotated[int, typer.Option(min=1, metavar="N", help="How many ops to print.")] = 10,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Plot the errors along the graph.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Find the ops that make two forms of one model differ."""
    from bundle_spec.checks.compare import compare_on_files, compare_on_probes

    forms, engines = (reference, candidate), (reference_engine, engine)
    if inputs:
        result = compare_on_files(forms, inputs, function, engines)
    elif function is None:
        result = compare_on_probes(forms, engines)
    else:
        raise mlprogram.InputError("--function needs --inputs: a probe names its own functions.")
    if as_json:
        console.print_json(result)
    else:
        _print(result, top)
    if report:
        title = f"{candidate} ({engine}) against {reference} ({reference_engine})"
        result.write_html(user_path(report), title=title)


def _print(result: "mlprogram.Comparison", top: int) -> None:
    from mlprogram.internal import percent

    rows = [
        (percent(op.own_error), percent(op.accumulated_error), op.type, op.layer or "", op.where)
        for op in result.ops[:top]
        if op.own_error
    ]
    if rows:
        console.print_table(("own error", "accumulated", "type", "layer", "where"), rows)
        print()
    console.print_table(("error", "output"), ((percent(v), k) for k, v in result.outputs.items()))
    differing = sum(op.own_error > 0 for op in result.ops)
    unpaired = f"; {len(result.unpaired):,} more have no counterpart" if result.unpaired else ""
    print(f"\n{differing:,} of {len(result.ops):,} ops have an error of their own{unpaired}.")
