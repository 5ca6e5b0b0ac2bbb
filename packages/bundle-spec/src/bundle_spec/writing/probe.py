"""Probes: short lists of calls with upstream's results, which anyone can replay on a device.

`probes/<name>.json` lists the calls, and `probes/<name>.bin` holds their arrays back to back.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np

from bundle_spec.spec.manifest import SPEC_VERSION, probe_data
from bundle_spec.writing.draft import Draft
from mlprogram.types import Array


class Tolerance(TypedDict, total=False):
    """How far a device may be from an expected array. Every bound that is given must hold."""

    min_cosine: float
    max_error: float
    min_agreement: float  # the share of equal elements
    max_kl: float  # the mean over rows of logits


@dataclass(frozen=True)
class Output:
    """An earlier call's output, as an input."""

    call: int
    name: str


class Probe:
    """Collects calls, then writes them into a bundle."""

    def __init__(self, name: str, description: str) -> None:
        self._name = name
        self._description = description
        self._steps: list[dict[str, Any]] = []
        self._data = bytearray()

    def call(
        self,
        graph: str,
        inputs: Mapping[str, Array | Output],
        *,
        function: str | None = None,
        state: str | None = None,
        state_from: str | None = None,
        expected: Mapping[str, tuple[Array, Tolerance]] | None = None,
    ) -> int:
        """Add a call, and return its index.

        `state` labels a state, which starts at zero where the label first appears. `state_from`
        labels another graph's state, to be handed over just before this call.
        """
        step = {
            "graph": graph,
            "function": function,
            "state": state,
            "state_from": state_from,
            "inputs": {
                name: {"call": value.call, "output": value.name}
                if isinstance(value, Output)
                else self._store(value)
                for name, value in inputs.items()
            },
            "expected": {
                name: {**self._store(array), "tolerance": tolerance}
                for name, (array, tolerance) in (expected or {}).items()
            },
        }
        self._steps.append({key: value for key, value in step.items() if value is not None})
        return len(self._steps) - 1

    def write(self, draft: Draft) -> None:
        document = f"probes/{self._name}.json"
        data = probe_data(document)
        draft.path(data).write_bytes(self._data)
        draft.write_json(
            document,
            {
                "spec_version": SPEC_VERSION,
                "description": self._description,
                "data": data,
                "calls": self._steps,
            },
        )
        draft.manifest["probes"] = sorted({*draft.manifest.get("probes", []), document})

    def _store(self, array: Array) -> dict[str, Any]:
        """Every array is stored four bytes wide, so that a reader can map it as it is."""
        array = np.asarray(array)
        dtype = "float32" if array.dtype.kind == "f" else "int32"
        entry = {"dtype": dtype, "shape": list(array.shape), "offset": len(self._data)}
        self._data += array.astype(np.dtype(dtype).newbyteorder("<")).tobytes()
        return entry
