"""Runs a bundle's probes, and compares what comes out with what upstream gave."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import mlprogram
from bundle_spec import metrics
from bundle_spec.metrics import Array
from bundle_spec.session import Session
from mlprogram import Finding

_MEASURES: dict[str, Callable[[Array, Array], float]] = {
    "min_cosine": metrics.cosine,
    "max_error": metrics.max_error,
    "min_agreement": metrics.agreement,
    "max_kl": lambda found, expected: float(metrics.kl_divergence(found, expected).mean()),
}


def replay(session: Session) -> list[Finding]:
    """The first difference in each probe that has one."""
    differences = (
        next(_differences(session, path), None) for path in session.manifest.get("probes", [])
    )
    return [finding for finding in differences if finding is not None]


def _differences(session: Session, path: str) -> Iterator[Finding]:
    probe = session.read_json(path)
    data = session.file(probe["data"]).read_bytes()
    states: dict[str, tuple[str, mlprogram.State]] = {}
    outputs: list[dict[str, Array]] = []

    def array(entry: Any) -> Array:
        if "call" in entry:
            return outputs[entry["call"]][entry["output"]]
        values = np.frombuffer(data, entry["dtype"], math.prod(entry["shape"]), entry["offset"])
        return values.reshape(entry["shape"])

    for index, call in enumerate(probe["calls"]):
        model = session.model(call["graph"], call.get("function"))
        state = None
        if "state" in call:
            if call["state"] not in states:
                states[call["state"]] = (call["graph"], model.make_state())
            _, state = states[call["state"]]
            if "state_from" in call:
                session.hand_over(*states[call["state_from"]], call["graph"], state)
        inputs = {name: array(entry) for name, entry in call["inputs"].items()}
        outputs.append(model.predict(inputs, state=state))
        for name, entry in call["expected"].items():
            for key, bound in entry["tolerance"].items():
                value = _MEASURES[key](outputs[-1][name], array(entry))
                if not (value >= bound if key.startswith("min") else value <= bound):
                    yield Finding(
                        rule="probe-differs",
                        where=f"{path}#/calls/{index}/expected/{name}",
                        message=f"{call['graph']} gave another {name} than upstream",
                        expected=f"{key} {bound}",
                        found=f"{value:.6g}",
                    )
