"""The command that repairs what fp16 breaks."""

from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any

import typer

import mlprogram
from bundle_spec import console
from bundle_spec.console import JsonOption
from bundle_spec.paths import user_path
from bundle_spec.progress import progress

commands = typer.Typer()

_USUAL_RUNS = 5  # of each call. How many it takes depends on what is found


class _ManyFiles(typer.core.TyperCommand):
    """Takes `--inputs a.npz b.npz`, as a shell makes of `*.npz`. Typer wants the option
    repeated."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        repeated: list[str] = []
        for each in args:
            if each.endswith(".npz") and repeated[-2:-1] in (["--inputs"], ["--outputs"]):
                repeated.append(repeated[-2])
            repeated.append(each)
        return super().parse_args(ctx, repeated)


@commands.command(cls=_ManyFiles)
def fix(
    model: Annotated[
        Path, typer.Argument(metavar="MODEL", help="A .mlpackage. It is not changed.")
    ],
    inputs: Annotated[
        list[Path],
        typer.Option(metavar="FILE.npz...", help="Real inputs: each file is one call's arrays."),
    ],
    out: Annotated[Path, typer.Option(metavar="NEW.mlpackage", help="Where to write the result.")],
    outputs: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE.npz...",
            help="What the original model gave for each. Default: the package's own run in fp32.",
        ),
    ] = None,
    function: Annotated[
        str | None, typer.Option(metavar="NAME", help="Default: each that takes the inputs.")
    ] = None,
    fp32: Annotated[
        bool, typer.Option("--fp32", help="Let an op that no rewrite mends compute in fp32.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Rewrite a model so that it works in fp16, with no need of its source."""
    from bundle_spec.checks.arrays import read_arrays

    with progress("Repairing", _USUAL_RUNS * len(inputs)) as advance:
        repair = mlprogram.fix(
            user_path(model),
            map(read_arrays, inputs),
            out=user_path(out),
            outputs=map(read_arrays, outputs) if outputs else None,
            function=function,
            fp32=fp32,
            on_call=advance,
        )
    if as_json:
        console.print_json(repair)
    else:
        _print(repair, out, fp32=fp32)
    console.finish(repair.passed)


def _print(repair: "mlprogram.Repair", out: Path, *, fp32: bool) -> None:
    groups = defaultdict(list)
    for change in repair.changes:
        groups[change.rewrite, change.done].append(change)
    rows = [(*key, len(each), each[0].where, each[0].found) for key, each in groups.items()]
    if rows:
        console.print_table(("rewrite", "it now", "places", "first at", "found there"), rows)
        print()
    console.print_findings(repair.findings)
    if not repair.passed:
        advice = "" if fp32 else " With --fp32, ops that have a fault may leave the Neural Engine."
        print(f"Not repaired, so nothing was written.{advice}")
        return
    for name, (before, after) in repair.neural_engine_shares.items():
        if after != before:
            print(console.printable(f"{name}: Neural Engine share {before:.1%} -> {after:.1%}"))
    what = "repaired" if repair.changes else "a plain copy, since nothing needed repair"
    cosine = min(repair.cosines.values())
    print(
        console.printable(f"{out}: {what}. In fp16 it has no fault, and a cosine of {cosine:.5f}.")
    )
