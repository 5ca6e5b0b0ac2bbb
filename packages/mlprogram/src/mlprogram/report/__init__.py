"""Self-contained HTML pages, and the sections about a trace: no script, and nothing fetched."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from importlib.resources import files
from pathlib import Path

from mlprogram.findings import Finding, Peak, group_repeats
from mlprogram.report.plot import headroom_plot
from mlprogram.types import StrPath

_TIGHTEST = 5
_SHOWN = 5


class Markup(str):
    """Text that is HTML already. Any other text is escaped on its way into a page."""


def tag(name: str, *content: str, **attributes: str) -> Markup:
    """An element. A trailing underscore frees an attribute's name from Python's keywords."""
    pairs = "".join(f' {key.rstrip("_")}="{escape(value)}"' for key, value in attributes.items())
    inner = "".join(each if isinstance(each, Markup) else escape(each) for each in content)
    return Markup(f"<{name}{pairs}>{inner}</{name}>")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Markup:
    head = tag("tr", *(tag("th", cell) for cell in header))
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", tag("thead", head), tag("tbody", *body)), class_="scroll")


def verdict(text: str, *, passed: bool) -> Markup:
    return tag("span", text, class_="good" if passed else "bad")


def write_page(path: StrPath, title: str, sections: Iterable[Markup]) -> None:
    """Write the page whole, or leave the file as it was."""
    head = tag(
        "head",
        Markup('<meta charset="utf-8"><meta name="viewport" content="width=device-width">'),
        tag("title", title),
        tag("style", Markup(files(__name__).joinpath("style.css").read_text(encoding="utf-8"))),
    )
    html = tag("html", head, tag("body", tag("h1", title), *sections), lang="en")
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_text(f"<!doctype html>\n{html}\n", encoding="utf-8", errors="replace")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def fault_summary(faults: list[Finding]) -> Iterator[Markup]:
    """For the top of a page: a row for each kind of fault, and nothing if there is none."""
    rows = [
        (
            verdict(first.rule, passed=False),
            first.message,
            str(1 + len(rest)),
            tag("code", first.where),
        )
        for first, *rest in group_repeats(faults)
    ]
    if rows:
        yield table(("Fault", "What happens", "Ops", "First at"), rows)


def trace_sections(faults: list[Finding], peaks: list[Peak]) -> Iterator[Markup]:
    yield tag("h2", "Faults")
    if faults:
        yield from _fault_sections(faults)
    elif peaks:
        clear = verdict("No known fault", passed=True)
        yield tag("p", clear, f" in {len(peaks):,} fp16 ops, on these inputs.")
    else:
        yield tag("p", "No fp16 op ran, so there was nothing to watch.")
    if peaks:
        yield from _headroom_sections(peaks, {fault.where for fault in faults})
    yield tag("footer", "fp16 was emulated. A device can have faults that are not known here.")


def _fault_sections(faults: list[Finding]) -> Iterator[Markup]:
    yield tag("p", "Earliest first. Mend the first one first: the others often follow from it.")
    header = ("Op", "Layer", "Found", "Expected", "Calls")
    for group in group_repeats(faults):
        first = group[0]
        rows = [
            (tag("code", f.where), f.layer or "", f.found or "", f.expected or "", str(f.count))
            for f in group
        ]
        more = tag("summary", f"{len(rows) - _SHOWN} more")
        yield tag(
            "section",
            tag("h3", verdict(first.rule, passed=False), ": ", first.message),
            tag("p", first.cure or "", " ", tag("a", "Source", href=first.source or "")),
            table(header, rows[:_SHOWN]),
            tag("details", more, table(header, rows[_SHOWN:])) if rows[_SHOWN:] else "",
        )


def _headroom_sections(peaks: list[Peak], faulty: set[str]) -> Iterator[Markup]:
    by_function: dict[str, list[Peak]] = defaultdict(list)
    for peak in peaks:
        by_function[f"{peak.package}:{peak.function}"].append(peak)
    yield tag("h2", "Headroom")
    yield tag(
        "p",
        "How many times each op's largest value could double before it overflows: at 32768 in a "
        "product, at 65504 elsewhere. Masks are left out. Point at a dot for its op.",
    )
    for name, group in by_function.items():
        marked = {peak.op for peak in group if f"{name}:{peak.op}" in faulty}
        rows = (
            (tag("code", p.op), p.type, p.layer or "", f"{p.value:.6g}", f"{p.headroom:.1f}")
            for p in sorted(group, key=lambda peak: peak.headroom)[:_TIGHTEST]
        )
        yield tag(
            "section",
            tag("h3", name),
            tag("div", Markup(headroom_plot(group, marked)), class_="scroll"),
            table(("Least headroom", "Type", "Layer", "Peak", "Doublings"), rows),
        )
