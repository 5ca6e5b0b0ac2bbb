"""Whether a probe's calls can be made, told from the manifest alone."""

import math
from collections.abc import Iterator
from typing import Any

from bundle_spec.spec import schema, signatures
from bundle_spec.spec.manifest import Feature, Function, Manifest, probe_data
from bundle_spec.spec.rules import broken
from mlprogram import Finding

_Fault = tuple[tuple[str, ...], str, str]
"""The keys within a call, what was expected there, and what was found."""


def probe_faults(manifest: Manifest, path: str, probe: Any, data_size: int) -> Iterator[Finding]:
    if violations := schema.builtin_violations(probe, "probe"):
        yield from (each.finding("probe-schema", path) for each in violations)
        return
    if probe["data"] != probe_data(path):
        yield broken("probe-data", f"{path}#/data", expected=probe_data(path), found=probe["data"])
    calls = _Calls(manifest)
    for index, call in enumerate(probe["calls"]):
        for keys, expected, found in calls.add(call):
            where = f"{path}#{schema.to_pointer('calls', index, *keys)}"
            yield broken("probe-call", where, expected=expected, found=found)
    arrays = (
        array
        for call in probe["calls"]
        for array in (*call["inputs"].values(), *call["expected"].values())
        if "call" not in array  # an earlier call's output is not stored
    )
    ends = (array["offset"] + 4 * math.prod(array["shape"]) for array in arrays)
    if (end := max(ends, default=0)) > data_size:
        expected, found = f"{end:,} bytes", f"{data_size:,} bytes"
        yield broken("probe-data", probe_data(path), expected=expected, found=found)


class _Calls:
    """Follows a probe's calls as a replay would."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._earlier: list[Function | None] = []
        self._states: dict[str, tuple[str, Function]] = {}

    def add(self, call: Any) -> list[_Fault]:
        function = signatures.function_of(self._manifest, call["graph"], call.get("function"))
        faults: list[_Fault]
        if function is None:
            faults = [((), "a declared function", f"{call['graph']} {call.get('function', '')}")]
        else:
            checks = (self._inputs, self._lookups, self._outputs, self._state, self._writes)
            faults = [fault for check in checks for fault in check(call, function)]
        self._earlier.append(function)
        return faults

    def _inputs(self, call: Any, function: Function) -> Iterator[_Fault]:
        for name in {**function["inputs"], **call["inputs"]}:
            feature, given = function["inputs"].get(name), self._given(call["inputs"].get(name))
            if feature is None:
                yield ("inputs", name), f"one of {', '.join(function['inputs'])}", name
            elif name not in call["inputs"] and feature.get("optional"):
                continue
            elif given is None or not signatures.overlap(feature, given):
                yield ("inputs", name), signatures.show(feature), signatures.show(given)

    def _given(self, entry: Any) -> Feature | None:
        if entry is None:
            return None
        if "call" not in entry:
            return Feature(dtype=entry["dtype"], shape=entry["shape"])
        source = self._earlier[entry["call"]] if entry["call"] < len(self._earlier) else None
        return source["outputs"].get(entry["output"]) if source else None

    def _lookups(self, call: Any, function: Function) -> Iterator[_Fault]:
        for name, entry in call["inputs"].items():
            if "call" in entry or "lookup" not in entry:
                continue
            path, rows = entry["lookup"]["sidecar"], entry["lookup"]["rows"]
            keys, sidecar = ("inputs", name, "lookup"), self._manifest.get("sidecars", {}).get(path)
            shape = sidecar["shape"] if sidecar else []
            if not shape:
                yield keys, "a declared sidecar with rows", path
            elif max(rows) >= shape[0]:
                yield keys, f"rows below {shape[0]}", str(max(rows))
            elif (count := len(rows) * math.prod(shape[1:])) != math.prod(entry["shape"]):
                yield keys, f"rows of {math.prod(entry['shape'])} values in all", str(count)

    def _writes(self, call: Any, function: Function) -> Iterator[_Fault]:
        for name, write in call.get("writes", {}).items():
            if name not in function["states"]:
                yield ("writes", name), f"one of {', '.join(function['states'])}", name
                continue
            shape, axis = function["states"][name].get("shape", []), write["axis"]
            if axis >= len(shape) or not write["start"] < write["end"] <= shape[axis]:
                yield ("writes", name), f"rows of {shape}", schema.brief(write)

    def _outputs(self, call: Any, function: Function) -> Iterator[_Fault]:
        for name in call["expected"]:
            if name not in function["outputs"]:
                yield ("expected", name), f"one of {', '.join(function['outputs'])}", name

    def _state(self, call: Any, function: Function) -> Iterator[_Fault]:
        if "state" not in call:
            if function["states"]:
                yield ("state",), "a label, since the function keeps state", "nothing"
            return
        if "state_from" in call:
            source, _ = self._states.get(call["state_from"], (None, None))
            links = self._manifest.get("links", [])
            linked = {(link["source"]["graph"], link["target"]["graph"]) for link in links}
            if (source, call["graph"]) not in linked:
                yield ("state_from",), "the earlier state of a linked graph", call["state_from"]
        _, owner = self._states.setdefault(call["state"], (call["graph"], function))
        if owner is not function:
            yield ("state",), "a label that no other function uses", call["state"]
