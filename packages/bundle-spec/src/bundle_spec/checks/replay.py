"""Runs a bundle's probes, and compares what comes out with what upstream gave."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import mlprogram
from bundle_spec.checks import machine
from bundle_spec.checks.player import Player
from bundle_spec.errors import BundleError
from bundle_spec.progress import progress
from bundle_spec.session import Session
from bundle_spec.spec.digests import current_replays, is_current, replay_digest, sidecar_digest
from bundle_spec.spec.manifest import Comparison, Replay, probe_data
from bundle_spec.spec.privacy import PRIVATE
from bundle_spec.spec.probe_calls import probe_faults
from bundle_spec.spec.rules import is_blocking
from bundle_spec.writing.transaction import edit
from mlprogram import Finding

_log = logging.getLogger(__name__)

Probes = Mapping[str, tuple[Any, bytes]]
"""By path, each probe's document and its data."""


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """One engine's run. `comparisons` has the worst figures of each output of each probe."""

    findings: list[Finding]
    faults: list[Finding]
    comparisons: list[Comparison]
    run: Replay
    trace: mlprogram.Trace | None = None

    @property
    def warnings(self) -> list[Finding]:
        """Thin headroom, which a fault would make meaningless."""
        return self.trace.warnings if self.trace and not self.faults else []


def replay(session: Session, *, repeats: int = 1, fp16: bool = True) -> list[Finding]:
    """The first difference in each probe that has one, then any errors of the fp16 trace.

    Each probe runs `repeats` times on the same loaded models, since some faults of Core ML show
    only after hundreds of calls. A copy of one variant runs the probes whose graphs it has.
    Where `auto` computes in fp32, `fp16` runs them once more under `numpy-fp16`.
    """
    outcomes = run_engines(session, repeats=repeats, fp16=fp16)
    faults = [fault for each in outcomes for fault in each.faults if is_blocking(fault)]
    return [finding for each in outcomes for finding in each.findings] + faults


def run_engines(
    session: Session, probes: Probes | None = None, *, repeats: int = 1, fp16: bool = True
) -> list[Outcome]:
    """The session's own run and, if that passed in fp32 where nobody chose it, one in fp16.

    A run that ends in NaN or infinity is followed by a traced one too, which names the op.
    """
    probes = read_probes(session) if probes is None else probes
    first = run_probes(session, probes, repeats=repeats)
    if session.trace is None and has_non_finite(first.comparisons):
        _log.info("An output is not finite. Running the probes in fp16, to find the op.")
        traced = run_probes(session.traced(), probes)
        return [first, replace(traced, findings=[])]  # the second run's findings repeat the first's
    rounded = run_in_fp16(session, probes) if fp16 and first.run["passed"] else None
    return [first, rounded] if rounded else [first]


def run_in_fp16(session: Session, probes: Probes) -> Outcome | None:
    """None if the session's own engine was chosen or computes in fp16, or no graph rounds."""
    graphs = session.manifest["graphs"]
    rounding = {
        path: (probe, data)
        for path, (probe, data) in probes.items()
        if any(graphs[call["graph"]].get("precision") != "float32" for call in probe["calls"])
    }
    if not (rounding and session.hides_fp16):
        return None
    _log.info("That passed in fp32. Running the probes in fp16.")
    return run_probes(session.traced(), rounding, every_fault=False)


def has_non_finite(comparisons: Iterable[Comparison]) -> bool:
    figures = (f for row in comparisons if not row["passed"] for f in row["figures"].values())
    return any(figure["value"] is None for figure in figures)


def run_probes(
    session: Session, probes: Probes | None = None, *, repeats: int = 1, every_fault: bool = True
) -> Outcome:
    """Without `every_fault`, the Neural Engine's count only in graphs that may run on it."""
    if repeats < 1:
        raise mlprogram.InputError(f"repeats: expected at least 1, found {repeats}.")
    probes = read_probes(session) if probes is None else probes
    players = [Player(session, path, *each) for path, each in probes.items()]
    with progress("Replaying probes", repeats * sum(len(p.calls) for p in players)) as advance:
        findings = [finding for player in players if (finding := player.repeat(repeats, advance))]
    # Emulated values stay right where a device's would not, so a traced fault fails the run too.
    faults = list(session.trace.faults) if session.trace else []
    faults = [fault for fault in faults if every_fault or _can_arise(session, fault)]
    engines = {graph: engine for player in players for graph, engine in player.engines.items()}
    units = {graph: session.compute_units(graph) for graph in engines}
    for call in (call for player in players for call in player.calls):
        # A graph counts as run on the Neural Engine only if each of its functions was.
        used = session.compute_units(call["graph"], call.get("function"))
        if units.get(call["graph"]) == "cpuAndNeuralEngine":
            units[call["graph"]] = used
    run = Replay(
        digest=replay_digest(session.manifest),
        sidecar_digest=sidecar_digest(session.manifest),
        engine=", ".join(sorted(set(engines.values()))),
        compute_units=units,
        devices=machine.devices(),
        os=machine.system(),
        chip=machine.chip(),
        repeats=repeats,
        passed=not findings and not any(map(is_blocking, faults)),
    )
    comparisons = [each for player in players for each in player.comparisons.values()]
    return Outcome(
        findings=findings, faults=faults, comparisons=comparisons, run=run, trace=session.trace
    )


def _can_arise(session: Session, fault: Finding) -> bool:
    units = {
        session.compute_units(name)
        for name, graph in session.manifest["graphs"].items()
        for path in graph["formats"].values()
        if fault.where.startswith(f"{PurePosixPath(str(path)).name}:")
    }
    return not (fault.rule.startswith("ane-") and units and units <= {"cpuOnly", "cpuAndGPU"})


def read_probes(session: Session) -> Probes:
    return {
        path: (probe, session.read(probe["data"], Path.read_bytes))
        for path, probe in runnable_probes(session).items()
    }


def runnable_probes(session: Session) -> dict[str, Any]:
    """The probes that are on disk with all of their graphs, by path."""
    probes = {}
    private = sorted(session.file(PRIVATE).glob("probes/[!.]*.json"))
    for path in [
        *session.manifest.get("probes", []),
        *(f"{PRIVATE}/probes/{p.name}" for p in private),
    ]:
        if session.is_left_out(path):
            continue
        probe, size = session.read_json(path), session.file(probe_data(path)).stat().st_size
        for fault in probe_faults(session.manifest, path, probe, size):
            raise BundleError(
                f"{session.path / fault.where}: expected {fault.expected}, found {fault.found}. "
                "`coreml-bundle validate` lists every fault."
            )
        graphs = (session.manifest["graphs"][call["graph"]] for call in probe["calls"])
        if not any(all(map(session.is_left_out, each["formats"].values())) for each in graphs):
            probes[path] = probe
    return probes


def record_run(session: Session, *runs: Replay) -> None:
    """Store runs in place of any like them, and drop the runs of other files."""

    def setting(each: Replay) -> object:
        return each["engine"], each["compute_units"], each["os"], each["chip"]

    with edit(session.path) as draft:
        if not all(is_current(draft.manifest, run) for run in runs):
            raise BundleError(f"{session.path}: it changed during the replay. Replay it again.")
        settings = list(map(setting, runs))
        kept = (each for each in current_replays(draft.manifest) if setting(each) not in settings)
        draft.manifest["replays"] = [*kept, *runs]
