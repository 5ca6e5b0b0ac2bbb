"""Two forms of a model or of a bundle, compared op by op."""

from collections.abc import Collection, Iterator, Sequence
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

import mlprogram
from bundle_spec.checks.arrays import read_arrays
from bundle_spec.checks.lint import single_model
from bundle_spec.checks.probe_values import probe_input
from bundle_spec.checks.replay import runnable_probes
from bundle_spec.errors import BundleError
from bundle_spec.progress import tracked
from bundle_spec.session import Session
from mlprogram import Comparison, Engine
from mlprogram.internal import Allowance, Lockstep, Stepper, combine
from mlprogram.types import Array


def compare_on_files(
    forms: tuple[str, str],
    files: Sequence[Path],
    function: str | None,
    engines: tuple[Engine, Engine],
) -> Comparison:
    """Each file is one call, and the calls share a state. Pairs have the reference's first."""
    names = read_arrays(files[0]).keys()
    reference, candidate = (single_model(f) or _graph_taking(f, names, function) for f in forms)
    return mlprogram.compare(
        reference,
        candidate,
        map(read_arrays, files),
        function=function,
        reference_engine=engines[0],
        engine=engines[1],
    )


def _graph_taking(bundle: str, names: Collection[str], function: str | None) -> Path:
    session = Session(bundle, engine="numpy")
    fitting = [
        session.model_path(name)
        for name, graph in session.manifest["graphs"].items()
        if (entry := graph["functions"].get(function or graph["default_function"]))
        and {k for k, v in entry["inputs"].items() if not v.get("optional")} <= set(names)
        and set(names) <= {*entry["inputs"], *entry["states"]}
    ]
    if len(fitting) != 1:
        raise BundleError(
            f"{bundle}: expected one graph that takes {', '.join(names) or 'nothing'}, found "
            f"{len(fitting)}. Give the path of the model in place of the bundle."
        )
    return fitting[0]


def compare_on_probes(forms: tuple[str, str], engines: tuple[Engine, Engine]) -> Comparison:
    """Both bundles run the reference's probes, or the candidate's if it alone has any."""
    if model := next(filter(single_model, forms), None):
        raise BundleError(f"{model}: a single model has no probes. Give --inputs FILE.npz.")
    sessions = Session(forms[0], engine="numpy"), Session(forms[1], engine="numpy")
    allowance = Allowance()
    pairs = []

    @cache
    def pair(graph: str, function: str) -> Lockstep:
        first, second = (
            Stepper(session.model_path(graph), function, engine, allowance)
            for session, engine in zip(sessions, engines, strict=True)
        )
        label = second.path.relative_to(sessions[1].path).as_posix()
        pairs.append(Lockstep(first, second, label))
        return pairs[-1]

    for path, calls, data in _shared_probes(sessions):
        states: dict[str | None, tuple[str, Any]] = {}
        outputs: list[tuple[dict[str, Array], ...]] = []
        for call in tracked(calls, f"Comparing on {PurePosixPath(path).stem}"):
            graph, label = call["graph"], call.get("state")
            default = sessions[0].manifest["graphs"][graph]["default_function"]
            both = pair(graph, call.get("function", default))
            if label is None or label not in states:
                states[label] = graph, (both.reference.make_state(), both.candidate.make_state())
            if "state_from" in call:
                source, handed = states[call["state_from"]]
                for session, old, new in zip(sessions, handed, states[label][1], strict=True):
                    session.hand_over(source, old, graph, new)
            # Each side reads its own earlier outputs, so error accumulates from graph to graph.
            first, second = (
                {
                    name: outputs[each["call"]][side][each["output"]]
                    if "call" in each
                    else probe_input(data, each, name, both.reference.signature)
                    for name, each in call["inputs"].items()
                }
                for side in (0, 1)
            )
            outputs.append(both.predict((first, second), states[label][1]))
    return combine(each.result() for each in pairs)


def _shared_probes(sessions: tuple[Session, Session]) -> Iterator[tuple[str, Any, bytes]]:
    for owner in sessions:
        probes = {
            path: probe
            for path, probe in runnable_probes(owner).items()
            if all(each.has_graph(call["graph"]) for each in sessions for call in probe["calls"])
        }
        for path, probe in probes.items():
            yield path, probe["calls"], owner.file(probe["data"]).read_bytes()
        if probes:
            return
    raise BundleError(
        f"{sessions[0].path} and {sessions[1].path}: neither has a probe for the graphs that they "
        "share. The model's `verify` command records probes; or give --inputs FILE.npz."
    )
