"""The page that `verify` and `replay` write for `--report`: parity, faults and headroom."""

from collections.abc import Iterator, Sequence
from itertools import starmap

from bundle_spec.paths import user_path
from bundle_spec.spec.manifest import Comparison, Figure
from mlprogram import Trace
from mlprogram.internal import (
    Markup,
    fault_summary,
    table,
    tag,
    trace_sections,
    verdict,
    write_page,
)
from mlprogram.types import StrPath


def write_report(
    path: StrPath, *, title: str, comparisons: Sequence[Comparison], trace: Trace | None
) -> None:
    """Write one self-contained HTML page. Without a `trace` it has the parity table alone."""
    untraced = tag("footer", "For faults and headroom, run again with --engine numpy-fp16.")
    traced = [untraced] if trace is None else trace_sections(trace.faults, trace.peaks)
    summary = fault_summary(trace.faults if trace else [])
    write_page(user_path(path), title, [*summary, *_parity_sections(comparisons), *traced])


def _parity_sections(comparisons: Sequence[Comparison]) -> Iterator[Markup]:
    yield tag("h2", "Parity")
    if not comparisons:
        yield tag("p", "Nothing was compared.")
        return
    passed = sum(comparison["passed"] for comparison in comparisons)
    summary = f"{passed} of {len(comparisons)} comparisons passed."
    yield tag("p", verdict(summary, passed=passed == len(comparisons)))
    rows = (
        (
            verdict("passed" if each["passed"] else "failed", passed=each["passed"]),
            each["subject"],
            each["reference"],
            tag("span", each["engine"], class_="whole"),
            tag("div", *starmap(_figure, each["figures"].items()), class_="whole"),
        )
        for each in comparisons
    )
    yield table(("Result", "Subject", "Reference", "Engine", "Figures"), rows)


def _figure(name: str, figure: Figure) -> Markup:
    value, least, most = figure["value"], figure.get("minimum"), figure.get("maximum")
    text = f"{name} {'not finite' if value is None else format(value, '.7g')}"
    bounds = [
        f" ({words} {bound:.7g})"
        for words, bound in (("at least", least), ("at most", most))
        if bound is not None
    ]
    holds = value is not None and (
        figure.get("minimum", value) <= value <= figure.get("maximum", value)
    )
    return tag("div", text if holds else verdict(text, passed=False), *bounds)
