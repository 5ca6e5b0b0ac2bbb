"""Makes one probe's calls, and holds its inputs, outputs and states to what was recorded."""

import logging
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import mlprogram
from bundle_spec.checks.probe_values import as_numbers, probe_array, probe_input
from bundle_spec.errors import BundleError
from bundle_spec.metrics import agreement, cosine, kl_divergence, max_error
from bundle_spec.progress import Advance
from bundle_spec.session import Session
from bundle_spec.spec import schema
from bundle_spec.spec.manifest import Comparison, Figure
from bundle_spec.spec.rules import broken
from mlprogram import Finding
from mlprogram.internal import class_labels
from mlprogram.types import Array

_log = logging.getLogger(__name__)

_MEASURES: dict[str, Callable[[Array, Array], float]] = {
    "min_cosine": cosine,
    "max_error": max_error,
    "min_agreement": agreement,
    "max_kl": lambda found, expected: float(kl_divergence(found, expected).mean()),
}
_REPEATS_PER_NOTICE = 50
# Room for one rounding to fp16, and for a device that flushes its smallest values to zero.
_is_same = partial(np.isclose, rtol=2**-10, atol=2**-14, equal_nan=True)


class Player:
    """`comparisons` has the worst figures of each output."""

    def __init__(self, session: Session, path: str, probe: Any, data: bytes) -> None:
        self.engines: dict[str, str] = {}
        self.comparisons: dict[str, Comparison] = {}
        self._session = session
        self._path = path
        self.calls = probe["calls"]
        self._data = data

    def repeat(self, repeats: int, advance: Advance) -> Finding | None:
        """The first difference, if there is one."""
        lookups = list(self._look_up())
        for repeat in range(1, repeats + 1):
            when = f" in repeat {repeat}" if repeats > 1 else ""
            if differences := [*lookups, *self._play(when)]:
                return differences[0]
            advance(len(self.calls))
            if repeat % _REPEATS_PER_NOTICE == 0:  # so that a crash shows how far it got
                _log.info("%s: %d of %d", self._path, repeat, repeats)
        return None

    def _look_up(self) -> Iterator[Finding]:
        """An app makes these inputs from the sidecars, so those must still give them."""
        session = self._session
        for index, call in enumerate(self.calls):
            for name, entry in call["inputs"].items():
                if "call" in entry or "lookup" not in entry:
                    continue
                path, rows = entry["lookup"]["sidecar"], np.array(entry["lookup"]["rows"])
                if session.is_left_out(path):
                    continue
                found = session.read_rows(path, rows).reshape(len(rows), -1)
                recorded = self._array(entry).reshape(found.shape)
                for row, column in np.argwhere(~_is_same(found, recorded))[:1]:
                    yield broken(
                        "probe-sidecar",
                        self._at(index, "inputs", name),
                        f"row {rows[row]} of {path} no longer gives the {name} of call {index}",
                        expected=f"{recorded[row, column]:.6g} in column {column}",
                        found=f"{found[row, column]:.6g}",
                    )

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
                name: outputs[each["call"]][each["output"]]
                if "call" in each
                else probe_input(self._data, each, name, model.signature)
                for name, each in call["inputs"].items()
            }
            writes = call.get("writes", {})
            before = {name: state.read_state(name) for name in writes} if state else {}
            outputs.append(model.predict(inputs, state=state))
            self.engines[graph] = model.engine
            for name, write in writes.items():
                assert state
                for found in _misplaced(before.pop(name), state.read_state(name), write):
                    yield broken(
                        "probe-state",
                        self._at(index, "writes", name),
                        f"call {index}, to {graph}, wrote {name} wrongly on {model.engine}{when}",
                        expected=f"a change to rows {write['start']} to {write['end'] - 1} alone",
                        found=found,
                    )
                    break
            for name, entry in call["expected"].items():
                values = as_numbers(outputs[-1][name], partial(self._labels, graph, model.function))
                for expected, found in self._score(graph, name, values, entry):
                    where = self._at(index, "expected", name)
                    message = f"call {index}, to {graph}: {name} differs from the original's"
                    message += f" on {model.engine}{when}"
                    yield broken("probe-differs", where, message, expected=expected, found=found)

    def _labels(self, graph: str, function: str) -> list[Any]:
        package = self._session.manifest["graphs"][graph]["formats"].get("mlpackage")
        if package is None:
            raise BundleError(f"{self._path}: a classifier's labels are read from its .mlpackage.")
        return class_labels(self._session.file(package), function)

    def _at(self, index: int, *keys: str) -> str:
        return f"{self._path}#{schema.to_pointer('calls', index, *keys)}"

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


def _misplaced(before: Array, after: Array, write: Any) -> Iterator[str]:
    """How a call's change to a state differs from `write`. Axis 0 counts layers, as a rule."""
    axis, start, end = write["axis"], write["start"], write["end"]
    within = tuple(each for each in range(1, before.ndim) if each != axis)
    changed = (before != after).any(within).reshape(-1, before.shape[axis])  # [layers, rows]
    others = np.flatnonzero(changed.any(0))
    others = others[(others < start) | (others >= end)]
    old, new = (each.take(others, axis).swapaxes(0, axis) for each in (before, after))
    for row, first, second in zip(others, old, new, strict=True):
        if not _is_same(second, first).all():
            yield f"row {row} changed"
    for layer, row in np.argwhere(~changed[:, start:end]):
        place = f", at index {layer} of axis 0" if axis > 0 else ""
        yield f"row {start + row} is as it was{place}"
