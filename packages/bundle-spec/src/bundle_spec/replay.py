"""Runs a bundle's probes, and compares what comes out with what upstream gave."""

import logging
import math
import platform
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

import mlprogram
from bundle_spec import measure, metrics, schema
from bundle_spec.errors import BundleError
from bundle_spec.manifest import Replay, probe_data
from bundle_spec.metrics import Array
from bundle_spec.probe_check import probe_faults
from bundle_spec.rules import broken
from bundle_spec.session import Session
from bundle_spec.writer import edit
from mlprogram import Finding

_log = logging.getLogger(__name__)

_MEASURES: dict[str, Callable[[Array, Array], float]] = {
    "min_cosine": metrics.cosine,
    "max_error": metrics.max_error,
    "min_agreement": metrics.agreement,
    "max_kl": lambda found, expected: float(metrics.kl_divergence(found, expected).mean()),
}
_REPEATS_PER_NOTICE = 50


def replay(session: Session, *, repeats: int = 1) -> list[Finding]:
    """The first difference in each probe that has one.

    Each probe runs `repeats` times on the same loaded models, since some faults of Core ML show
    only after hundreds of calls. A copy of one variant runs the probes whose graphs it has.
    """
    differences = (
        next(_repeat(session, path, probe, repeats), None)
        for path, probe in runnable_probes(session).items()
    )
    return [finding for finding in differences if finding is not None]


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


def _repeat(session: Session, path: str, probe: Any, repeats: int) -> Iterator[Finding]:
    data = session.file(probe["data"]).read_bytes()
    for repeat in range(1, repeats + 1):
        for index, name, expected, found in _differences(session, probe, data):
            when = f" in repeat {repeat}" if repeats > 1 else ""
            yield broken(
                "probe-differs",
                f"{path}#{schema.to_pointer('calls', index, 'expected', name)}",
                f"call {index}, to {probe['calls'][index]['graph']}, gave another {name}{when}",
                expected=expected,
                found=found,
            )
        if repeat % _REPEATS_PER_NOTICE == 0:  # so that a crash leaves a trace of how far it got
            _log.info("%s: %d of %d", path, repeat, repeats)


def _differences(session: Session, probe: Any, data: bytes) -> Iterator[tuple[int, str, str, str]]:
    """The call, the output, the bound and the figure, wherever a bound does not hold."""
    states: dict[str, tuple[str, mlprogram.Model, mlprogram.State]] = {}
    outputs: list[dict[str, Array]] = []

    def array(entry: Any) -> Array:
        if "call" in entry:
            return outputs[entry["call"]][entry["output"]]
        dtype = np.dtype(entry["dtype"]).newbyteorder("<")
        values = np.frombuffer(data, dtype, math.prod(entry["shape"]), entry["offset"])
        return values.reshape(entry["shape"])

    for index, call in enumerate(probe["calls"]):
        model, state = session.model(call["graph"], call.get("function")), None
        if "state" in call:
            if call["state"] not in states:
                states[call["state"]] = call["graph"], model, model.make_state()
            _, model, state = states[call["state"]]  # the session may have unloaded it since
            if "state_from" in call:
                source, _, handed = states[call["state_from"]]
                session.hand_over(source, handed, call["graph"], state)
        inputs = {name: array(entry) for name, entry in call["inputs"].items()}
        outputs.append(model.predict(inputs, state=state))
        for name, entry in call["expected"].items():
            for expected, found in _compare(outputs[-1][name], array(entry), entry["tolerance"]):
                yield index, name, expected, found


def _compare(
    found: Array, expected: Array, tolerance: Mapping[str, float]
) -> Iterator[tuple[str, str]]:
    if np.squeeze(found).shape != np.squeeze(expected).shape:
        yield f"shape {list(expected.shape)}", f"shape {list(found.shape)}"
        return
    for key in filter(tolerance.__contains__, _MEASURES):
        with np.errstate(all="ignore"):
            value = _MEASURES[key](found.reshape(expected.shape), expected)
        if not (value >= tolerance[key] if key.startswith("min") else value <= tolerance[key]):
            yield f"{key} {tolerance[key]}", f"{value:.6g}"


def describe_run(session: Session, *, repeats: int, passed: bool) -> Replay:
    """What a replay on this session ran on."""
    calls = [call for probe in runnable_probes(session).values() for call in probe["calls"]]
    engines = {session.model(call["graph"], call.get("function")).engine for call in calls}
    return Replay(
        digest=measure.replay_digest(session.manifest),
        engine=", ".join(sorted(engines)),
        compute_units={call["graph"]: session.compute_units(call["graph"]) for call in calls},
        os=_os(),
        chip=_chip(),
        repeats=repeats,
        passed=passed,
    )


def record_run(session: Session, run: Replay) -> None:
    """Store a run in place of any like it, and drop the runs of other files."""

    def setting(each: Replay) -> object:
        return each["engine"], each["compute_units"], each["os"], each["chip"]

    with edit(session.path) as draft:
        if measure.replay_digest(draft.manifest) != run["digest"]:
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
