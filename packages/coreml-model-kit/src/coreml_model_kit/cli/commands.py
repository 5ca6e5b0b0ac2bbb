"""The options and printing that every model's commands share.

Nothing here imports a job or NumPy before a command runs, so `--help` answers at once.
"""

import dataclasses
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bundle_spec import console
from bundle_spec.spec import Figure, read_manifest
from coreml_model_kit.defaults import CacheWrite
from mlprogram import InputError

if TYPE_CHECKING:
    from coreml_model_kit.jobs.verify import Verification

CheckpointOption = Annotated[
    str | None,
    typer.Option(
        metavar="DIR_OR_HUB_ID", help="Default: the original model, at a pinned revision."
    ),
]
SourceOption = Annotated[
    str | None,
    typer.Option(metavar="DIR_OR_HUB_ID", help="Default: what the bundle was built from."),
]
RecordOption = Annotated[bool, typer.Option(help="Store the result in the bundle.")]
OutOption = Annotated[Path, typer.Option(metavar="DIR", help="Where to write the bundle.")]
StandInOption = Annotated[
    bool, typer.Option("--stand-in", help="Build from a toy checkpoint, with no download.")
]
VersionOption = Annotated[
    str | None,
    typer.Option("--bundle-version", help="The bundle's own. Default: unchanged, or 1.0.0."),
]
CacheWriteOption = Annotated[
    CacheWrite, typer.Option(help="blend: slower, for a device that loses writes to the cache.")
]
ReportOption = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE.html", help="Write an HTML report of the figures and any fp16 faults."
    ),
]

_log = logging.getLogger(__name__)


def print_build(bundle: Path, *, as_json: bool) -> None:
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


def print_verification(result: "Verification", *, as_json: bool) -> None:
    """Exits with 1 if it failed."""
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
    shown, verdict = "not finite" if value is None else f"{value:.7g}", "ok" if holds else "FAILED"
    return shown, ", ".join(limits), verdict if limits else ""


def print_result(result: Any, records: Sequence[Any], *lines: str, as_json: bool) -> None:
    """All of `result` as JSON, or else `lines` above a table of its `records`."""
    if as_json:
        console.print_json(result)
    else:
        sys.stdout.writelines(f"{line}\n" for line in lines)
        print_records(records)


def print_records(records: Sequence[Any], labels: Sequence[str] = ()) -> None:
    """A table of dataclasses of one type. The headings are the field names, as in `--json`."""
    rows = [dataclasses.asdict(record) for record in records]
    if labels:
        rows = [{"": label} | row for label, row in zip(labels, rows, strict=True)]
    cells = [[f"{v:.4g}" if isinstance(v, float) else v for v in row.values()] for row in rows]
    console.print_table(list(rows[0]), cells)


def choose_input(text: str | None, file: Path | None) -> str | Path:
    """The text itself, or else the file to read, which is "-" for stdin."""
    if text is not None and file is not None:
        raise InputError("Give a text or --file, not both.")
    if text is None or text == "-":
        return file or Path("-")
    if "." in text and os.path.isfile(text):  # noqa: PTH113  (pathlib's raises for a long text)
        _log.warning("Taking %s as the text itself. To read that file, use --file.", text)
    return text
