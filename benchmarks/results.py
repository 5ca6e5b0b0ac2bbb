"""From samples to a result for each row, and the table that shows them."""

from dataclasses import dataclass, field
from functools import partial
from statistics import median
from typing import Literal

import numpy as np

from benchmarks.rows import Figure, Row, Sample
from benchmarks.workers import Samples


@dataclass(frozen=True, kw_only=True)
class Result:
    """`ours` and `peer` are medians, and `ratio` is the median of `ratios`, one for each round."""

    name: str
    work: str
    beside: str
    measure: str
    goal: float | None
    verdict: Literal["met", "missed", "reported", "missing", "failed"]
    reason: str | None = None
    ours: float | None = None
    peer: float | None = None
    ratio: float | None = None
    ratios: list[float] = field(default_factory=list)
    ours_peak_mib: float | None = None
    peer_peak_mib: float | None = None
    floor_seconds: float | None = None
    correlation: float | None = None
    peer_setup: str | None = None


def judge(row: Row, samples: Samples, bandwidth: float) -> Result:
    result = partial(
        Result,
        name=row.name,
        work=row.work,
        beside=row.peer.label,
        measure=row.ours.measure,
        goal=row.goal,
    )
    for side in (figure.side for figure in row.figures):
        if side in samples.failed:
            return result(verdict="failed", reason=samples.failed[side])
        if side in samples.missing:
            return result(verdict="missing", reason=samples.missing[side])

    our_runs = samples.runs[row.ours.side, row.ours.job]
    ours = [run.measures[row.ours.measure] for run in our_runs]
    if isinstance(row.peer, Figure):
        peer_runs = samples.runs[row.peer.side, row.peer.job]
        peer = [run.measures[row.peer.measure] for run in peer_runs]
    else:
        peer_runs, peer = [], [row.peer.value] * len(ours)
    ratios = [mine / theirs for mine, theirs in zip(ours, peer, strict=False)]
    ratio, read = median(ratios), our_runs[0].weight_bytes
    return result(
        verdict="reported" if row.goal is None else "met" if ratio <= row.goal else "missed",
        ours=median(ours[: len(ratios)]),
        peer=median(peer[: len(ratios)]),
        ratio=ratio,
        ratios=ratios,
        ours_peak_mib=_peak(our_runs),
        peer_peak_mib=_peak(peer_runs),
        floor_seconds=read / bandwidth if read and row.ours.measure == "seconds" else None,
        correlation=_correlation(our_runs[0], peer_runs[0]) if peer_runs else None,
        peer_setup=peer_runs[0].setup if peer_runs else None,
    )


def _peak(runs: list[Sample]) -> float | None:
    return max((run.measures["peak_mib"] for run in runs), default=None)


def _correlation(ours: Sample, peer: Sample) -> float | None:
    """Not the cosine: logits share an offset that would make any two look alike."""
    if ours.output is None or peer.output is None:
        return None
    return float(np.corrcoef(ours.output.ravel(), peer.output.ravel())[0, 1])


def table(results: list[Result]) -> str:
    header = [
        "Row",
        "Beside",
        "Ours",
        "Peer",
        "Ratio (range)",
        "Goal",
        "Peak MiB",
        "Floor",
        "Correlation",
    ]
    notes = [f"\n{each.name} was not measured: {each.reason}" for each in results if each.reason]
    notes += [f"\n{each.name}'s peer: {each.peer_setup}" for each in results if each.peer_setup]
    return "\n".join([markdown([header, *map(_cells, results)]), *notes])


def markdown(lines: list[list[str]]) -> str:
    """Padded, so that it reads in a terminal too. The first line is the header."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    ruled = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in ruled)


def _cells(result: Result) -> list[str]:
    ratio = ""
    if result.ratios:
        spread = f" ({min(result.ratios):.3g}-{max(result.ratios):.3g})"
        ratio = f"{result.ratio:.3g}{spread if len(set(result.ratios)) > 1 else ''}"
    peaks = (result.ours_peak_mib, result.peer_peak_mib)
    return [
        result.name,
        result.beside,
        _quantity(result.ours, result.measure),
        _quantity(result.peer, result.measure),
        ratio,
        result.verdict if result.goal is None else f"{result.goal:g} {result.verdict}",
        " / ".join(f"{peak:.0f}" for peak in peaks if peak),
        _quantity(result.floor_seconds, "seconds"),
        "" if result.correlation is None else f"{result.correlation:.5f}",
    ]


def _quantity(value: float | None, measure: str) -> str:
    if value is None:
        return ""
    if measure.endswith("seconds"):
        return f"{1000 * value:.3g} ms" if value < 0.9995 else f"{value:.3g} s"
    return f"{value:.0f} MiB" if measure.endswith("mib") else f"{value:.4g}"
