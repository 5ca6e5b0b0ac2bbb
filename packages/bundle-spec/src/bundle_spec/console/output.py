"""Printing results. Text from a file or a model stays text."""

import dataclasses
import json
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import typer

from bundle_spec.spec.rules import is_blocking
from mlprogram import Finding
from mlprogram.internal import group_repeats

_ALSO_SHOWN = 4


def printable(text: str) -> str:
    """Text from a file stays text: control characters are shown, not sent to the terminal."""
    return "".join(ascii(each)[1:-1] if _is_control(each) else each for each in text)


def _is_control(character: str) -> bool:
    return unicodedata.category(character) in ("Cc", "Cf", "Cs")


def print_json(result: Any, *, indent: int | None = 2) -> None:
    """Print dataclasses, and anything that JSON can hold. What is not finite becomes null."""
    plain = json.loads(
        json.dumps(result, default=dataclasses.asdict), parse_constant=lambda _: None
    )
    text = json.dumps(plain, indent=indent, ensure_ascii=False)
    escaped = (json.dumps(c)[1:-1] if c > "~" and _is_control(c) else c for c in text)
    print("".join(escaped))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns that are never wrapped or cut, so that they survive a pipe."""
    from rich.cells import cell_len

    table = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    for row in table:
        cells = (
            cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)
        )
        print("  ".join(cells).rstrip())


def print_findings(findings: Iterable[Finding]) -> None:
    """A rule that is broken in many places is explained once."""
    for finding, *others in group_repeats(findings):
        repeats = f" ({finding.count} times)" if finding.count > 1 else ""
        label = "waived" if finding.waived else finding.severity
        print(printable(f"{label} [{finding.rule}] {finding.where}: {finding.message}{repeats}"))
        details = {
            "layer": finding.layer,
            "expected": finding.expected,
            "found": finding.found,
            "fix": finding.cure,
            "source": finding.source,
            "waived": finding.waived,
        }
        for heading, text in details.items():
            if text is not None:
                print(f"    {heading}: {printable(text)}")
        for other in others[:_ALSO_SHOWN]:
            print(printable(f"    also: {other.where}{f': {other.found}' if other.found else ''}"))
        if len(others) > _ALSO_SHOWN:
            print(f"    and {len(others) - _ALSO_SHOWN} more, which --json lists")


def has_errors(findings: Iterable[Finding]) -> bool:
    return any(map(is_blocking, findings))


def finish(passed: bool) -> None:
    """Exit 1 if a check failed."""
    if not passed:
        raise typer.Exit(1)
