"""Probes: short lists of calls with upstream's results, which anyone can replay on a device.

`probes/<name>.json` lists the calls, and `probes/<name>.bin` holds their arrays back to back.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np

from bundle_spec.spec.manifest import SPEC_VERSION, probe_data
from bundle_spec.spec.privacy import PRIVATE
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


@dataclass(frozen=True)
class Lookup:
    """An input whose `values` are these `rows` of a sidecar. A replay reads them again."""

    values: Array
    sidecar: str
    rows: Sequence[int]


class Probe:
    """Collects calls, then writes them into a bundle. A `private` one is kept but never listed."""

    def __init__(
        self, name: str, description: str, *, reference: str | None = None, private: bool = False
    ) -> None:
        self.path = f"{PRIVATE}/probes/{name}.json" if private else f"probes/{name}.json"
        self.data = bytearray()
        self.document: dict[str, Any] = {
            "spec_version": SPEC_VERSION,
            "description": description,
            **({"reference": reference} if reference else {}),
            "data": probe_data(self.path),
            "calls": [],
        }
        self._offsets: dict[bytes, int] = {}

    def call(
        self,
        graph: str,
        inputs: Mapping[str, Array | Output | Lookup],
        *,
        function: str | None = None,
        state: str | None = None,
        state_from: str | None = None,
        expected: Mapping[str, tuple[Array, Tolerance]] | None = None,
        writes: Mapping[str, tuple[int, range]] | None = None,
    ) -> int:
        """Add a call, and return its index.

        `state` labels a state, which starts at zero where the label first appears. `state_from`
        labels another graph's state, to be handed over just before this call. `writes` gives a
        state's axis and the rows along it that the call changes; it must keep the others.
        """
        written = {
            name: {"axis": axis, "start": rows.start, "end": rows.stop}
            for name, (axis, rows) in (writes or {}).items()
        }
        step = {
            "graph": graph,
            "function": function,
            "state": state,
            "state_from": state_from,
            "inputs": {name: self._input(value) for name, value in inputs.items()},
            "expected": {
                name: {**self._store(array), "tolerance": tolerance}
                for name, (array, tolerance) in (expected or {}).items()
            },
            "writes": written or None,
        }
        calls = self.document["calls"]
        calls.append({key: value for key, value in step.items() if value is not None})
        return len(calls) - 1

    def write(self, draft: Draft) -> None:
        draft.path(self.document["data"]).write_bytes(self.data)
        draft.write_json(self.path, self.document)
        if not self.path.startswith(PRIVATE):
            draft.manifest["probes"] = sorted({*draft.manifest.get("probes", []), self.path})

    def _input(self, value: Array | Output | Lookup) -> dict[str, Any]:
        if isinstance(value, Output):
            return {"call": value.call, "output": value.name}
        if isinstance(value, Lookup):
            lookup = {"sidecar": value.sidecar, "rows": [int(row) for row in value.rows]}
            return {**self._store(value.values), "lookup": lookup}
        return self._store(value)

    def _store(self, array: Array) -> dict[str, Any]:
        """Every array is stored four bytes wide, so that a reader can map it as it is."""
        array = np.asarray(array)
        dtype = "float32" if array.dtype.kind == "f" else "int32"
        stored = array.astype(np.dtype(dtype).newbyteorder("<")).tobytes()
        if stored not in self._offsets:  # every chunk of a model takes the same masks
            self._offsets[stored] = len(self.data)
            self.data += stored
        return {"dtype": dtype, "shape": list(array.shape), "offset": self._offsets[stored]}
