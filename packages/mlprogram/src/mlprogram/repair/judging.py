"""Whether a repaired package, as it was saved, may be kept."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlprogram.analysis.lint import assess
from mlprogram.comparison import compare
from mlprogram.errors import InputError
from mlprogram.findings import Finding
from mlprogram.reader.mlpackage.package import Package
from mlprogram.repair.draft import Draft, Values
from mlprogram.types import Array

_LEAST_COSINE = 0.999
_MOST_ERROR = 0.05  # of the RMS. A cosine is blind to a wrong gain
_SHARE_NOISE = 1e-6


@dataclass(frozen=True)
class Verdict:
    findings: list[Finding]
    cosines: dict[str, float]
    shares: dict[str, tuple[float, float]]


def for_each_call(
    draft: Draft, inputs: Sequence[Values], outputs: Sequence[Values]
) -> list[Values]:
    """A person's outputs, checked before any work is done, in the order of the draft's calls."""
    if len(outputs) != len(inputs):
        raise InputError(
            f"outputs: expected {len(inputs)}, one for each of the inputs; found {len(outputs)}."
        )
    by_call = {id(given): each for given, each in zip(inputs, outputs, strict=True)}
    for call in draft.calls:
        known = draft.package.description.functions[call.function].outputs
        names = by_call[id(call.values)].keys()
        if not names or not names <= known.keys():
            raise InputError(
                f"outputs: expected some of {', '.join(known)}; found {', '.join(names) or 'none'}."
            )
    return [by_call[id(call.values)] for call in draft.calls]


def judge(
    draft: Draft, saved: Package, expected: Sequence[Values], *, may_leave_engine: bool
) -> Verdict:
    trace, found = draft.trace({name: saved.function(name) for name in draft.functions})
    cosines: dict[str, float] = {}
    differing = set()
    for place, (cosine, error) in _distances(draft, found, expected):
        cosines[place] = min(cosine, cosines.get(place, 1.0))
        if not (cosine >= _LEAST_COSINE and error <= _MOST_ERROR):
            differing.add(place)
    findings = trace.faults or [
        _differs(draft, saved, each, expected) for each in sorted(differing)
    ]
    if not cosines and not findings:
        findings.append(_finding(draft, "fix-unchecked", "no output has a finite value to compare"))

    before, after = (assess(each.path).functions for each in (draft.package, saved))
    shares = {name: (before[name].share, after[name].share) for name in draft.functions}
    for name, (old, new) in shares.items():
        if new < old - _SHARE_NOISE and not may_leave_engine:
            message = f"less of {name} could run on the Neural Engine"
            details = {"expected": f"{old:.1%}", "found": f"{new:.1%}"}
            findings.append(_finding(draft, "fix-share", message, **details))
    for name in draft.originals.keys() - draft.functions.keys():
        message = f"no call fits the function {name}, so it is as it was"
        findings.append(_finding(draft, "fix-untried", message, severity="warning"))
    return Verdict([*findings, *trace.warnings], cosines, shares)


def _finding(draft: Draft, rule: str, message: str, **details: Any) -> Finding:
    return Finding(rule=rule, where=draft.package.path.name, message=message, **details)


def _differs(draft: Draft, saved: Package, place: str, expected: Sequence[Values]) -> Finding:
    """With no fault to blame, either fp32 differs too, or some op loses too much by rounding."""
    function, output = place.split(":", 1)
    errors = (
        d[1] for each, d in _distances(draft, draft.fp32_outputs(), expected) if each == place
    )
    message = f"{output} differs from what was expected"
    if not (error := max(errors)) <= _MOST_ERROR:
        cure = "Check the expected outputs, and the conversion itself: fp16 is not the cause."
        return _finding(draft, "fix-differs", f"{message}, by {error:.1%} even in fp32", cure=cure)
    calls = [call.values for call in draft.calls if call.function == function]
    worst = compare(saved.path, saved.path, calls, function=function, engine="numpy-fp16").ops[0]
    return Finding(
        rule="fix-differs",
        where=worst.where.replace(saved.path.name, draft.package.path.name, 1),
        layer=worst.layer,
        message=f"{message}, and this op loses the most to fp16",
        found=f"an error of {worst.own_error:.1%} ({worst.type})",
    )


def _distances(
    draft: Draft, found: Sequence[Values], expected: Sequence[Values]
) -> Iterator[tuple[str, tuple[float, float]]]:
    """Each output's cosine and relative error, where the expected value is finite."""
    for call, ours, theirs in zip(draft.calls, found, expected, strict=True):
        for name in theirs:
            a, b = _numbers(ours[name], like=theirs[name]), _numbers(theirs[name])
            if a is None or b is None:
                continue
            if a.size != b.size:
                raise InputError(f"outputs: {name}: expected {a.size} values, found {b.size}.")
            a, b = a[np.isfinite(b)], b[np.isfinite(b)]
            if b.size:
                yield f"{call.function}:{name}", _distance(a, b)


def _distance(found: Array, expected: Array) -> tuple[float, float]:
    if np.array_equal(found, expected):
        return 1.0, 0.0
    with np.errstate(all="ignore"):
        size = np.linalg.norm(expected)
        cosine = float(found @ expected / (np.linalg.norm(found) * size))
        return np.nan_to_num(cosine).item(), float(np.linalg.norm(found - expected) / size)


def _numbers(output: Any, like: Any = None) -> Array | None:
    """None for a class's label. An image has as many channels as the one that it is `like`."""
    if isinstance(output, dict):
        output = list(output.values())
    elif getattr(output, "mode", None) == "RGBA" and np.shape(like)[-1:] == (3,):
        output = output.convert("RGB")
    array = np.asarray(output)
    return array.astype(np.float64).reshape(-1) if array.dtype.kind in "biuf" else None
