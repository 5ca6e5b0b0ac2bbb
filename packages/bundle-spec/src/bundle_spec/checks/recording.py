"""A probe from a person's own arrays: inputs, and what the original model gave for them."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bundle_spec.checks.arrays import read_arrays
from bundle_spec.checks.probe_values import pack_image
from bundle_spec.errors import BundleError
from bundle_spec.spec import signatures
from bundle_spec.spec.manifest import Feature, Function, Link, Manifest, Tensor
from bundle_spec.writing.probe import Probe, Tolerance
from mlprogram import InputError
from mlprogram.types import Array

_log = logging.getLogger(__name__)

_MIN_COSINE = 0.999
_ERROR_SHARE = 0.05  # of the greatest expected value; a cosine is blind to a wrong gain

Target = tuple[str, str]
"""A graph, and one of its functions."""


@dataclass(frozen=True, kw_only=True)
class Call:
    """Two `.npz` files. With no `graph` or `function`, it is the one that takes the inputs."""

    inputs: Path
    outputs: Path
    graph: str | None = None
    function: str | None = None


def record_probe(
    manifest: Manifest,
    calls: Sequence[Call],
    *,
    name: str | None,
    reference: str,
    tolerance: Tolerance,
    publish: bool,
) -> Probe:
    """The calls to one function share a state. Links that they need are added to `manifest`."""
    if name is None:
        name = re.sub(r"[^\w.-]+", "-", calls[0].inputs.stem).strip(".-") or "probe"
    elif not re.fullmatch(r"\w[\w.-]*", name):
        raise InputError(f"--name: expected letters, digits, '.', '-' and '_'; found {name!r}.")
    probe = Probe(
        name, f"Calls with the results of {reference}.", reference=reference, private=not publish
    )
    stateful: list[Target] = []  # in the order of their calls
    for call in calls:
        inputs = read_arrays(call.inputs)
        graph, function = target = _target(manifest, call, inputs)
        signature = _function(manifest, target)
        source = _hands_over(manifest, stateful, target)
        probe.call(
            graph,
            {
                key: _input(call.inputs, key, inputs[key], signature["inputs"][key])
                for key in inputs
            },
            function=function,
            state="/".join(target) if signature["states"] else None,
            state_from="/".join(source) if source else None,
            expected=_expected(call.outputs, signature, tolerance),
        )
        if signature["states"]:
            stateful.append(target)
    if not any(each["expected"] for each in probe.document["calls"]):
        raise BundleError(f"{calls[-1].outputs}: it holds no output to compare with.")
    return probe


def _function(manifest: Manifest, target: Target) -> Function:
    return manifest["graphs"][target[0]]["functions"][target[1]]


def _target(manifest: Manifest, call: Call, inputs: Mapping[str, Array]) -> Target:
    every = [(g, f) for g, graph in manifest["graphs"].items() for f in graph["functions"]]
    named = [(g, f) for g, f in every if call.graph in (None, g) and call.function in (None, f)]
    if not named:
        asked = "/".join(each or "*" for each in (call.graph, call.function))
        raise BundleError(f"No graph and function {asked}. It has: {_listed(every)}.")
    fitting = [each for each in named if _takes(_function(manifest, each), inputs)]
    if len(fitting) > 1:
        raise BundleError(
            f"{call.inputs}: its arrays fit {_listed(fitting)}. Choose with --graph or --function."
        )
    if not fitting:
        given = ", ".join(f"{key} {list(array.shape)}" for key, array in inputs.items())
        wanted = (
            f"{'/'.join(each)} takes "
            + ", ".join(f"{key} {signatures.show(feature)}" for key, feature in features.items())
            for each in named[:8]
            for features in [_function(manifest, each)["inputs"]]
        )
        raise BundleError(
            f"{call.inputs}: no function takes {given or 'nothing'}. {'; '.join(wanted)}."
        )
    return fitting[0]


def _listed(targets: Sequence[Target]) -> str:
    return ", ".join(map("/".join, targets))


def _takes(function: Function, inputs: Mapping[str, Array]) -> bool:
    features = function["inputs"]
    needed = {key for key, feature in features.items() if not feature.get("optional")}
    return needed <= inputs.keys() <= features.keys() and all(
        _fits(features[key], array) for key, array in inputs.items()
    )


def _fits(feature: Feature, array: Array) -> bool:
    shape = array.shape[:2] if feature["dtype"] == "image" else array.shape
    return signatures.overlap(feature, Feature(dtype="", shape=list(shape) or [1]))


def _hands_over(manifest: Manifest, earlier: Sequence[Target], target: Target) -> Target | None:
    """The function whose state this call goes on from, if that is not its own.

    That is the latest one linked to it. Two functions of one model that keep the same states are
    taken to be linked, as a prefill and a decode are.
    """
    states = _function(manifest, target)["states"]
    for source in reversed(earlier) if states else ():
        if source == target:
            break
        ends = ((link["source"], link["target"]) for link in manifest.get("links", []))
        if any(
            (a["graph"], b["graph"]) == (source[0], target[0]) and b["tensor"] in states
            for a, b in ends
        ):
            return source
        if source[0] == target[0] and _function(manifest, source)["states"] == states:
            _log.info("Linking the states of %s to %s.", "/".join(source), "/".join(target))
            for name in states:
                a, b = (Tensor(graph=g, function=f, tensor=name) for g, f in (source, target))
                manifest.setdefault("links", []).append(Link(source=a, target=b))
            return source
    return None


def _expected(
    path: Path, function: Function, tolerance: Tolerance
) -> dict[str, tuple[Array, Tolerance]]:
    expected = {}
    for key, array in read_arrays(path).items():
        if (feature := function["outputs"].get(key)) is None:
            known = ", ".join(function["outputs"])
            raise BundleError(f"{path}: expected outputs among {known}, found {key!r}.")
        array = _storable(path, key, array, feature)
        if not np.isfinite(array).all() and set(tolerance) != {"max_kl"}:
            raise BundleError(f"{path}: {key} holds an infinity, which only --max-kl can compare.")
        expected[key] = array, _bounds(array, tolerance)
    return expected


def _bounds(array: Array, chosen: Tolerance) -> Tolerance:
    """`min_agreement` is for integers, and the others for floating-point values."""
    if array.dtype.kind != "f":
        return Tolerance(min_agreement=chosen.get("min_agreement", 1.0))
    bounds = chosen.copy()
    bounds.pop("min_agreement", None)
    error = float(f"{_ERROR_SHARE * np.abs(array).max():.3g}")
    return bounds or Tolerance(min_cosine=_MIN_COSINE, max_error=error)


def _input(path: Path, key: str, array: Array, feature: Feature) -> Array:
    is_image = feature["dtype"] == "image"
    return pack_image(path, key, array) if is_image else _storable(path, key, array, feature)


def _storable(path: Path, key: str, array: Array, feature: Feature) -> Array:
    """As float32 or int32, whichever the feature is nearer to."""
    if feature["dtype"] in ("string", "int64"):
        raise BundleError(f"{path}: {key} is a class's label. Give its probabilities alone.")
    if array.dtype.kind not in "fiub" or not math.prod(array.shape):
        raise BundleError(
            f"{path}: {key}: expected numbers, found {array.dtype} {list(array.shape)}."
        )
    is_real = not feature["dtype"].startswith("int")
    with np.errstate(all="ignore"):
        stored = np.atleast_1d(array.astype(np.float32 if is_real else np.int32))
    if np.isnan(array).any() or (not is_real and (stored != array).any()):
        kind = "NaN" if is_real else "values that are no int32"
        raise BundleError(f"{path}: {key} holds {kind}.")
    return stored
