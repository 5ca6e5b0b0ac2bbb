"""Runs a bundle's probes, and compares what comes out with what upstream gave."""

import logging
import math
import platform
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import mlprogram
from bundle_spec.checks.metrics import agreement, cosine, kl_divergence, max_error
from bundle_spec.errors import BundleError
from bundle_spec.session import Session
from bundle_spec.spec import schema
from bundle_spec.spec.digests import replay_digest
from bundle_spec.spec.manifest import Comparison, Figure, Replay, probe_data
from bundle_spec.spec.probe_calls import probe_faults
from bundle_spec.spec.rules import broken, is_blocking
from bundle_spec.writing.transaction import edit
from mlprogram import Finding
from mlprogram.types import Array

_log = logging.getLogger(__name__)

_MEASURES: dict[str, Callable[[Array, Array], float]] = {
    "min_cosine": cosine,
    "max_error": max_error,
    "min_agreement": agreement,
    "max_kl": lambda found, expected: float(kl_divergence(found, expected).mean()),
}
_REPEATS_PER_NOTICE = 50


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """`comparisons` has the worst figures of each output of each probe."""

    findings: list[Finding]
    faults: list[Finding]
    comparisons: list[Comparison]
    run: Replay


def replay(session: Session, *, repeats: int = 1) -> list[Finding]:
    """The first difference in each probe that has one.

    Each probe runs `repeats` times on the same loaded models, since some faults of Core ML show
    only after hundreds of calls. A copy of one variant runs the probes whose graphs it has.
    """
    return run_probes(session, repeats=repeats).findings


def run_probes(session: Session, *, repeats: int = 1) -> Outcome:
    if repeats < 1:
        raise mlprogram.InputError(f"repeats: expected at least 1, found {repeats}.")
    players = [_Player(session, *each) for each in runnable_probes(session).items()]
    findings = [finding for player in players if (finding := player.repeat(repeats))]
    # Emulated values stay right where a device's would not, so a traced fault fails the run too.
    faults = list(session.trace.faults) if session.trace else []
    engines = {graph: engine for player in players for graph, engine in player.engines.items()}
    units = {graph: session.compute_units(graph) for graph in engines}
    for call in (call for player in players for call in player.calls):
        # A graph counts as run on the Neural Engine only if each of its functions was.
        used = session.compute_units(call["graph"], call.get("function"))
        if units.get(call["graph"]) == "cpuAndNeuralEngine":
            units[call["graph"]] = used
    run = Replay(
        digest=replay_digest(session.manifest),
        engine=", ".join(sorted(set(engines.values()))),
        compute_units=units,
        os=_os(),
        chip=_chip(),
        repeats=repeats,
        passed=not findings and not any(map(is_blocking, faults)),
    )
    comparisons = [each for player in players for each in player.comparisons.values()]
    return Outcome(findings=findings, faults=faults, comparisons=comparisons, run=run)


def runnable_probes(session: Session) -> dict[str, Any]:
    """The probes that are on disk with all of their graphs, by path."""
    probes = {}
    may_be_partial = bool(session.manifest.get("variants"))
    for path in session.manifest.get("probes", []):
        if may_be_partial and not session.file(path).exists():
            continue
        probe, size = session.read_json(path), session.file(probe_data(path)).stat().st_size
        for fault in probe_faults(session.manifest, path, probe, size):
            raise BundleError(
                f"{session.path / fault.where}: expected {fault.expected}, found {fault.found}. "
                "`coreml-bundle validate` lists every fault."
            )
        if not may_be_partial or all(session.has_graph(call["graph"]) for call in probe["calls"]):
            probes[path] = probe
    return probes


def probe_array(data: bytes, entry: Any) -> Array:
    dtype = np.dtype(entry["dtype"]).newbyteorder("<")
    values = np.frombuffer(data, dtype, math.prod(entry["shape"]), entry["offset"])
    return values.reshape(entry["shape"])


class _Player:
    """Makes one probe's calls, and keeps the score."""

    def __init__(self, session: Session, path: str, probe: Any) -> None:
        self.engines: dict[str, str] = {}
        self.comparisons: dict[str, Comparison] = {}
        self._session = session
        self._path = path
        self.calls = probe["calls"]
        self._data = session.file(probe["data"]).read_bytes()

    def repeat(self, repeats: int) -> Finding | None:
        """The first difference, if there is one."""
        for repeat in range(1, repeats + 1):
            if differences := list(self._play(f" in repeat {repeat}" if repeats > 1 else "")):
                return differences[0]
            if repeat % _REPEATS_PER_NOTICE == 0:  # so that a crash shows how far it got
                _log.info("%s: %d of %d", self._path, repeat, repeats)
        return None

    def _play(self, when: str) -> Iterator[Finding]:
        states: dict[str, tuple[str, mlprogram.Model, mlprogram.State]] = {}
        outputs: list[dict[str, Array]] = []
        for index, call in enumerate(self.calls):
            graph, label, state = call["graph"], call.get("state"), None
            if label in states:
                _, model, state = states[label]  # the session may have unloaded this model since
            else:
                model = self._session.model(graph, call.get("function"))
                if label is not None:
                    states[label] = graph, model, (state := model.make_state())
            if state is not None and "state_from" in call:
                source, _, handed = states[call["state_from"]]
                self._session.hand_over(source, handed, graph, state)
            inputs = {
                name: outputs[each["call"]][each["output"]] if "call" in each else self._array(each)
                for name, each in call["inputs"].items()
            }
            outputs.append(model.predict(inputs, state=state))
            self.engines[graph] = model.engine
            for name, entry in call["expected"].items():
                for expected, found in self._score(graph, name, outputs[-1][name], entry):
                    where = f"{self._path}#{schema.to_pointer('calls', index, 'expected', name)}"
                    message = f"call {index}, to {graph}, gave another {name} than upstream{when}"
                    yield broken("probe-differs", where, message, expected=expected, found=found)

    def _array(self, entry: Any) -> Array:
        return probe_array(self._data, entry)

    def _score(self, graph: str, name: str, found: Array, entry: Any) -> Iterator[tuple[str, str]]:
        """Each bound that does not hold, with the figure."""
        subject, expected = f"{graph}: {name}", self._array(entry)
        blank = Comparison(
            subject=subject,
            reference=self._path,
            engine=self.engines[graph],
            figures={},
            passed=True,
        )
        comparison = self.comparisons.setdefault(subject, blank)
        if found.size != expected.size:
            comparison["passed"] = False
            yield f"shape {list(expected.shape)}", f"shape {list(found.shape)}"
            return
        for key in filter(entry["tolerance"].__contains__, _MEASURES):
            with np.errstate(all="ignore"):
                value = _MEASURES[key](found.reshape(expected.shape), expected)
            figure = Figure(value=value if math.isfinite(value) else None)
            figure["minimum" if key.startswith("min") else "maximum"] = entry["tolerance"][key]
            earlier = comparison["figures"].get(key, figure)
            comparison["figures"][key] = min(earlier, figure, key=_margin)
            if _margin(figure) < 0:
                comparison["passed"] = False
                yield f"{key} {entry['tolerance'][key]}", f"{value:.6g}"


def _margin(figure: Figure) -> float:
    """How far a figure is within its bound."""
    if (value := figure["value"]) is None:
        return -math.inf
    return value - figure["minimum"] if "minimum" in figure else figure["maximum"] - value


def record_run(session: Session, run: Replay) -> None:
    """Store a run in place of any like it, and drop the runs of other files."""

    def setting(each: Replay) -> object:
        return each["engine"], each["compute_units"], each["os"], each["chip"]

    with edit(session.path) as draft:
        if replay_digest(draft.manifest) != run["digest"]:
            raise BundleError(f"{session.path}: it changed during the replay. Replay it again.")
        earlier = draft.manifest.get("replays", [])
        kept = [e for e in earlier if e["digest"] == run["digest"] and setting(e) != setting(run)]
        draft.manifest["replays"] = [*kept, run]


def _os() -> str:
    return f"macOS {platform.mac_ver()[0]}" if sys.platform == "darwin" else platform.system()


def _chip() -> str:
    name = ""
    if sys.platform == "darwin":
        query = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        name = subprocess.run(query, capture_output=True, text=True, check=False).stdout.strip()
    return name or platform.machine()
