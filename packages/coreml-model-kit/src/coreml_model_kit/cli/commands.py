"""The options and printing that every model's commands share.

Nothing here imports a job or NumPy before a command runs, so `--help` answers at once.
"""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypedDict

import typer

from bundle_spec import console
from bundle_spec.console import ComputeUnitsOption, EngineOption, JsonOption
from bundle_spec.spec import Figure, read_manifest
from coreml_model_kit.defaults import FIRST_VERSION

if TYPE_CHECKING:
    from coreml_model_kit.jobs.verify import Verification

Command = Callable[..., None]

CheckpointOption = Annotated[
    str | None,
    typer.Option(
        metavar="DIR_OR_HUB_ID", help="Default: upstream, at the revision that is pinned here."
    ),
]
SourceOption = Annotated[
    str | None,
    typer.Option(metavar="DIR_OR_HUB_ID", help="Default: what the bundle was built from."),
]
RecordOption = Annotated[bool, typer.Option(help="Store the result in the bundle.")]


def shared_half(shared: Command) -> Callable[[Callable[..., object]], Command]:
    """Makes a decorator that completes a model's half of a command with `shared`.

    The command has the options of both. `shared` gets the model's half as its first argument, with
    that half's own options filled in, and passes it the rest as keywords.
    """

    def complete(own: Callable[..., object]) -> Command:
        *own_options, _ = inspect.signature(own).parameters.values()
        _, *shared_options = inspect.signature(shared).parameters.values()

        def command(**options: Any) -> None:
            shared(partial(own, **{o.name: options.pop(o.name) for o in own_options}), **options)

        joined = [o.replace(kind=o.KEYWORD_ONLY) for o in (*own_options, *shared_options)]
        joined.sort(key=lambda option: option.default is not option.empty)
        command.__signature__ = inspect.Signature(joined)  # type: ignore[attr-defined]
        command.__name__, command.__doc__ = own.__name__, own.__doc__
        return command

    return complete


class Building(TypedDict):
    out: Path
    checkpoint: str | None
    stand_in: bool
    version: str


@shared_half
def builds(
    build: Callable[..., Path],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write the bundle.")],
    checkpoint: CheckpointOption = None,
    stand_in: Annotated[
        bool, typer.Option("--stand-in", help="Build from a toy checkpoint, with no download.")
    ] = False,
    version: Annotated[
        str, typer.Option("--bundle-version", help="The bundle's own version.")
    ] = FIRST_VERSION,
    as_json: JsonOption = False,
) -> None:
    bundle = build(out=out, checkpoint=checkpoint, stand_in=stand_in, version=version)
    manifest = read_manifest(bundle)
    size = sum(entry["size"] for entry in manifest["files"].values())
    graphs = list(manifest["graphs"])
    stand_in = manifest.get("stand_in", False)
    if as_json:
        console.print_json(
            {"bundle": str(bundle), "graphs": graphs, "bytes": size, "stand_in": stand_in}
        )
    else:
        kind = "a stand-in bundle" if stand_in else "a bundle"
        print(f"{bundle}: {kind} of {size / 1e6:,.1f} MB, with {', '.join(graphs)}")


class Verifying(TypedDict):
    bundle: str
    checkpoint: str | None
    record: bool
    report: Path | None
    engine: EngineOption
    compute_units: ComputeUnitsOption


@shared_half
def verifies(
    verify: Callable[..., "Verification"],
    bundle: console.BundleArgument,
    checkpoint: SourceOption = None,
    record: RecordOption = True,
    report: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.html", help="Write a page with parity, faults and fp16 headroom."
        ),
    ] = None,
    engine: EngineOption = "auto",
    compute_units: ComputeUnitsOption = None,
    as_json: JsonOption = False,
) -> None:
    result = verify(
        bundle=bundle,
        checkpoint=checkpoint,
        record=record,
        report=report,
        engine=engine,
        compute_units=compute_units,
    )
    if as_json:
        console.print_json(result)
    else:
        rows = [
            (row["subject"], row["engine"], name, *_figure_cells(figure))
            for row in result.comparisons
            for name, figure in row["figures"].items()
        ]
        if rows:
            console.print_table(("subject", "engine", "figure", "value", "bound", ""), rows)
        console.print_findings(result.findings)
        references = " and ".join(dict.fromkeys(row["reference"] for row in result.comparisons))
        print(f"verified against {references}" if result.passed else "verification failed")
    console.finish(result.passed)


def _figure_cells(figure: Figure) -> tuple[str, str, str]:
    from coreml_model_kit.jobs.parity import Bound

    value, low, high = figure["value"], figure.get("minimum"), figure.get("maximum")
    limits = [f"{sign} {n:g}" for sign, n in ((">=", low), ("<=", high)) if n is not None]
    holds = value is not None and Bound(minimum=low, maximum=high).holds(value)
    verdict = "" if not limits else "ok" if holds else "FAILED"
    return "not finite" if value is None else f"{value:.7g}", ", ".join(limits), verdict


def print_records(records: Sequence[Any]) -> None:
    """A table of like dataclasses, whose field names are the headings and the `--json` keys."""
    rows = [dataclasses.asdict(record) for record in records]
    cells = [[f"{v:.4g}" if isinstance(v, float) else v for v in row.values()] for row in rows]
    console.print_table(list(rows[0]), cells)
