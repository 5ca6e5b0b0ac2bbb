"""What every `verify` does around its own comparisons."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import bundle_spec
import mlprogram
from bundle_spec import BundleError, Probe, Session
from bundle_spec.console import has_errors
from bundle_spec.internal import ComputeUnitsChoice, locate
from bundle_spec.spec import Comparison, config_hashes
from mlprogram import Engine, Finding
from mlprogram.types import StrPath

Evidence = tuple[Sequence[Comparison], Sequence[Probe]]


@dataclass(frozen=True, kw_only=True)
class Verification:
    """`findings` has what made the bundle invalid, or the faults seen under `numpy-fp16`."""

    passed: bool
    comparisons: tuple[Comparison, ...]
    findings: tuple[Finding, ...]


def run_verification(
    bundle: StrPath,
    compare: Callable[[Session], Evidence],
    *,
    engine: Engine = "auto",
    compute_units: ComputeUnitsChoice = None,
    record: bool = True,
    report: Path | None = None,
) -> Verification:
    """Run `compare` on a valid bundle, then record its figures and, if they pass, its probes.

    A report plots fp16 headroom, so asking for one makes `auto` mean `numpy-fp16`.
    """
    root = locate(bundle)
    # The recorded digest comes from the manifest, so the files must be the ones that it lists.
    if has_errors(findings := bundle_spec.validate(root)):
        return Verification(passed=False, comparisons=(), findings=tuple(findings))

    traced = engine == "numpy-fp16" or (engine == "auto" and report is not None)
    trace = mlprogram.Trace() if traced else None
    session = Session(root, engine=engine, compute_units=compute_units, trace=trace)
    comparisons, probes = compare(session)
    faults = tuple(trace.faults) if trace else ()
    passed = bool(comparisons) and all(c["passed"] for c in comparisons) and not has_errors(faults)

    if record:
        recorded = [Comparison(**c) for c in comparisons]
        for comparison in recorded if has_errors(faults) else ():
            comparison["passed"] = False
        with bundle_spec.edit(session.path) as draft:
            if config_hashes(draft.manifest) != config_hashes(session.manifest):
                raise BundleError(f"{root}: it changed during the comparison. Verify it again.")
            draft.add_verification(session.digest, recorded)
            for probe in probes if passed else ():
                probe.write(draft)
    if report is not None:
        from bundle_spec.internal import write_report

        title = f"{session.manifest['name']} {session.manifest['version']}"
        write_report(report, title=title, comparisons=list(comparisons), trace=trace)
    return Verification(passed=passed, comparisons=tuple(comparisons), findings=faults)
