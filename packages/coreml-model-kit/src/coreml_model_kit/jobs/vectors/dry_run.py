"""A session that loads no weights, so that a runtime's own code shows which calls it makes."""

from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

import mlprogram
from bundle_spec import Draft, Session
from mlprogram.types import Array


class Call(NamedTuple):
    """`inputs` is None where a state of this function is written to."""

    graph: str
    function: str
    inputs: Mapping[str, Array] | None


Answer = Callable[[Call], Mapping[str, Array] | None]


class DryRun(Session):
    """Its graphs check their inputs, and pass each call to `answer`.

    An output that `answer` does not give is zeros. Files and sidecars are the bundle's own.
    """

    def __init__(self, folder: Path, *, layout: Callable[[Draft], None] | None = None) -> None:
        super().__init__(folder, layout=layout)
        self.answer: Answer = lambda call: None
        self._describe = cache(mlprogram.describe)

    @classmethod
    def of(cls, draft: Draft) -> Self:
        return cls(draft.folder, layout=lambda other: other.manifest.update(draft.manifest))

    def model(self, graph: str, function: str | None = None) -> mlprogram.Model:
        path = self.model_path(graph)
        function = function or self._describe(path).default_function
        signature = self._describe(path).functions[function]
        return _Model(
            path, function, signature, lambda inputs: self.answer(Call(graph, function, inputs))
        )


class _Model(mlprogram.Model):
    engine = "dry-run"

    def __init__(
        self,
        path: Path,
        function: str,
        signature: mlprogram.Signature,
        report: Callable[[Mapping[str, Array] | None], Mapping[str, Array] | None],
    ) -> None:
        super().__init__(path, function, signature)
        self.report = report

    def make_state(self) -> mlprogram.State:
        return _State(self)

    def _predict(self, inputs: dict[str, Any], state: Any) -> dict[str, Any]:
        zeros = {name: _zeros(feature) for name, feature in self.signature.outputs.items()}
        return {**zeros, **(self.report(inputs) or {})}


class _State(mlprogram.State):
    _model: _Model

    def _read(self, name: str) -> Array:
        return _zeros(self._model.signature.states[name])

    def _write(self, name: str, value: Array) -> None:
        self._model.report(None)


def _zeros(feature: mlprogram.Feature) -> Array:
    return np.zeros(feature.shape or (), np.int32 if feature.dtype == "int32" else np.float32)
