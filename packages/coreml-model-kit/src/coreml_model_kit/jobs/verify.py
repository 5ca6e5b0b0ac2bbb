"""What every `verify` does around its own comparisons."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import bundle_spec
import mlprogram
from bundle_spec import BundleError, ComputeUnitsChoice, Probe, Session, locate
from bundle_spec.console import has_errors
from bundle_spec.internal import has_non_finite, run_in_fp16
from bundle_spec.spec import Comparison, Figure, config_hashes, content_digest
from mlprogram import Engine, Finding, NotFiniteError
from mlprogram.types import StrPath

Evidence = tuple[Sequence[Comparison], Sequence[Probe]]
Job = Callable[[Session], Evidence]

YOUR_TEXT = "your text: "

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Verification:
    """`findings` has what made the bundle invalid, or the faults seen under `numpy-fp16`."""

    passed: bool
    comparisons: tuple[Comparison, ...]
    findings: tuple[Finding, ...]


@dataclass(frozen=True)
class _Run:
    comparisons: Sequence[Comparison]
    probes: Sequence[Probe] = ()
    faults: Sequence[Finding] = ()
    trace: mlprogram.Trace | None = None

    @property
    def passed(self) -> bool:
        return all(row["passed"] for row in self.comparisons) and not has_errors(self.faults)


def run_verification(
    bundle: StrPath,
    job: Job,
    *,
    on_your_text: Job | None = None,
    engine: Engine = "auto",
    compute_units: ComputeUnitsChoice = None,
    record: bool = True,
    report: Path | None = None,
) -> Verification:
    """Run `job` on a valid bundle, then record its figures and, if they pass, its probes.

    `on_your_text` compares on the user's own text, and must pass too. A bundle gets published, so
    that job's figures and probes are never recorded, only a failure. A report plots fp16 headroom,
    so asking for one makes `auto` mean `numpy-fp16`.
    """
    root = locate(bundle)
    # The recorded digest comes from the manifest, so the files must be the ones that it lists.
    if has_errors(findings := bundle_spec.validate(root)):
        return Verification(passed=False, comparisons=(), findings=tuple(findings))

    traced = engine == "numpy-fp16" or (engine == "auto" and report is not None)
    trace = mlprogram.Trace() if traced else None
    session = Session(root, engine=engine, compute_units=compute_units, trace=trace)
    # First, since a text that cannot be used should be refused before the long part.
    yours = _run(session, on_your_text) if on_your_text else _Run(())
    ours = _run(session, job)
    if ours.passed and yours.passed:
        ours = _with_probes_in_fp16(session, ours)

    shown: list[Comparison] = [
        {**row, "subject": YOUR_TEXT + row["subject"]} for row in yours.comparisons
    ]
    comparisons = (*ours.comparisons, *shown)
    faults = {(each.rule, each.where): each for each in (*yours.faults, *ours.faults)}
    passed = bool(ours.comparisons) and ours.passed and yours.passed
    if record:
        failures: list[Comparison] = [{**row, "figures": {}} for row in shown if not row["passed"]]
        is_faulty = has_errors(faults.values())
        _record(session, [*ours.comparisons, *failures], ours.probes if passed else (), is_faulty)
    if report is not None:
        from bundle_spec.internal import write_report

        title = f"{session.manifest['name']} {session.manifest['version']}"
        write_report(report, title=title, comparisons=comparisons, trace=ours.trace or yours.trace)
    return Verification(passed=passed, comparisons=comparisons, findings=tuple(faults.values()))


def _run(session: Session, job: Job) -> _Run:
    """A NaN or an infinity fails the job. Only a trace names the op, so it runs again with one."""
    (comparisons, probes), trace = _try(session, job), session.trace
    if trace is None and has_non_finite(comparisons):
        _log.info("A result is not finite. Running again in emulated fp16, to find the op.")
        _try(traced := session.traced(), job)
        trace = traced.trace
    faults = list(trace.faults) if trace else []
    if has_non_finite(comparisons) and not has_errors(faults):
        faults.append(
            Finding(
                rule="verify-not-finite",
                where=str(session.path),
                message="a result is NaN or infinite, but no op fails in emulated fp16",
                cure="Try other --compute-units, or another --engine.",
            )
        )
    return _Run(comparisons, probes, faults, trace)


def _try(session: Session, job: Job) -> Evidence:
    try:
        return job(session)
    except NotFiniteError:
        figures = {"largest_value": Figure(value=None)}
        row = Comparison(
            subject="outputs",
            reference="finite numbers",
            engine=session.engine,
            figures=figures,
            passed=False,
        )
        return [row], []


def _with_probes_in_fp16(session: Session, run: _Run) -> _Run:
    """Replay the probes in emulated fp16, since a graph that passes in fp32 can overflow there."""
    probes = {probe.path: (probe.document, bytes(probe.data)) for probe in run.probes}
    if (outcome := run_in_fp16(session, probes)) is None:
        return run
    return replace(run, faults=[*outcome.findings, *outcome.faults])


def _record(
    session: Session, comparisons: Sequence[Comparison], probes: Sequence[Probe], is_faulty: bool
) -> None:
    rows: list[Comparison] = [
        {**row, "passed": row["passed"] and not is_faulty} for row in comparisons
    ]
    with bundle_spec.edit(session.path) as draft:
        is_same = content_digest(draft.manifest) == session.digest
        if not is_same or config_hashes(draft.manifest) != config_hashes(session.manifest):
            raise BundleError(f"{session.path}: it changed during the comparison. Verify it again.")
        draft.add_verification(session.digest, rows)
        for probe in probes:
            probe.write(draft)
