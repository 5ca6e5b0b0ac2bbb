"""What the `numpy-fp16` engine saw while it ran."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mlprogram.faults import THIN_HEADROOM
from mlprogram.findings import LEAST_HEADROOM, Finding, Peak, Rule
from mlprogram.report import fault_summary, trace_sections, write_page
from mlprogram.types import StrPath


@dataclass(slots=True, eq=False)
class Gauge:
    """The running record of one op, or of one input."""

    name: str
    type: str
    layer: str | None
    limit: float
    peak: float | None = None


@dataclass(frozen=True, slots=True)
class Occurrence:
    """A fault in one call. Of several at one op, the one with the greatest `size` is kept."""

    rule: Rule
    found: str
    expected: str | None = None
    size: float = 0.0


@dataclass(slots=True)
class _Fault:
    worst: Occurrence
    gauge: Gauge
    calls: int = 0


Site = tuple[Path, str]
"""A package, and one of its functions."""


class Trace:
    """Pass one to `load`, or the same one to several. It gathers over all their calls."""

    def __init__(self) -> None:
        self._gauges: dict[Site, dict[str, Gauge]] = {}
        self._faults: dict[tuple[Site, str, str], _Fault] = {}

    @property
    def faults(self) -> list[Finding]:
        """One finding for each op and kind of fault, earliest first: later ones often follow."""
        labels = self._labels()
        return [
            fault.worst.rule.finding(
                f"{labels[package]}:{function}:{op}",
                layer=fault.gauge.layer,
                expected=fault.worst.expected,
                found=f"{fault.worst.found} ({fault.gauge.type})",
                count=fault.calls,
            )
            for ((package, function), op, _), fault in self._faults.items()
        ]

    @property
    def peaks(self) -> list[Peak]:
        """Each fp16 op that computes, in program order. Ops that only move values are left out."""
        labels = self._labels()
        return [
            Peak(
                package=labels[package],
                function=function,
                op=gauge.name,
                type=gauge.type,
                layer=gauge.layer,
                value=gauge.peak,
                limit=gauge.limit,
            )
            for (package, function), gauges in self._gauges.items()
            for gauge in dict.fromkeys(gauges.values())  # an op's outputs share one
            if gauge.peak is not None
        ]

    @property
    def warnings(self) -> list[Finding]:
        """The ops that have not overflowed but nearly did, the nearest first."""
        thin = (peak for peak in self.peaks if 0 < peak.headroom < LEAST_HEADROOM)
        return [
            THIN_HEADROOM.finding(
                f"{peak.package}:{peak.function}:{peak.op}",
                layer=peak.layer,
                expected=f"at most {peak.limit / 2**LEAST_HEADROOM:g}",
                found=f"{peak.value:g} ({peak.type})",
            )
            for peak in sorted(thin, key=lambda peak: peak.headroom)
        ]

    def write_html(self, path: StrPath, *, title: str = "fp16 trace") -> None:
        """Write one self-contained page with the faults, and each op's headroom."""
        faults = self.faults
        write_page(path, title, [*fault_summary(faults), *trace_sections(faults, self.peaks)])

    def _gauges_for(self, site: Site, fresh: Mapping[str, Gauge]) -> dict[str, Gauge]:
        """A function's gauges by tensor. One that is loaded again goes on with those it had."""
        gauges = self._gauges.setdefault(site, {})
        return {name: gauges.setdefault(name, gauge) for name, gauge in fresh.items()}

    def _record(self, site: Site, gauge: Gauge, occurrence: Occurrence) -> None:
        key = (site, gauge.name, occurrence.rule.id)
        fault = self._faults.setdefault(key, _Fault(occurrence, gauge))
        fault.calls += 1
        if occurrence.size > fault.worst.size:
            fault.worst = occurrence

    def _labels(self) -> dict[Path, str]:
        packages = {package for package, _ in self._gauges}
        shared = os.path.commonpath([package.parent for package in packages]) if packages else ""
        return {package: package.relative_to(shared).as_posix() for package in packages}
