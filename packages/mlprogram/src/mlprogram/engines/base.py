"""What every engine offers. Calls are checked here, so all engines refuse the same ones."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from mlprogram.engines.inputs import check_inputs
from mlprogram.errors import InputError
from mlprogram.reader.signature import Feature, Signature
from mlprogram.types import Array


class State(ABC):
    """The tensors that a model keeps between calls. They start at zero."""

    def __init__(self, model: "Model") -> None:
        self._model = model

    def read_state(self, name: str) -> Array:
        """A float32 copy of one tensor."""
        self._feature(name)
        return self._read(name)

    def write_state(self, name: str, value: Array) -> None:
        """Replace one tensor. As in Core ML, float16 is refused: pass float32."""
        shape = self._feature(name).shape
        value = np.asarray(value)
        if value.dtype != np.float32 or value.shape != shape:
            raise InputError(
                f"{self._model.path}: state {name!r}: expected float32 {list(shape or ())}, "
                f"found {value.dtype} {list(value.shape)}."
            )
        self._write(name, value)

    def _feature(self, name: str) -> Feature:
        states = self._model.signature.states
        if name not in states:
            known = ", ".join(states) or "none"
            raise InputError(f"{self._model.path}: no state {name!r}. It has: {known}.")
        return states[name]

    @abstractmethod
    def _read(self, name: str) -> Array: ...

    @abstractmethod
    def _write(self, name: str, value: Array) -> None: ...


class Model(ABC):
    """One function of a package, ready to run on one engine."""

    engine: ClassVar[str]

    def __init__(self, path: Path, function: str, signature: Signature) -> None:
        self.path = path
        self.function = function
        self.signature = signature

    @abstractmethod
    def make_state(self) -> State:
        """A new state. Any model on this engine that declares its states alike may use it."""

    def predict(self, inputs: Mapping[str, Any], state: State | None = None) -> dict[str, Any]:
        """Run once. As in coremltools, fp16 outputs come back as float32 and scalars as [1].

        `inputs` is never changed, and a refused call leaves `state` as it was.
        """
        if state is None and self.signature.states:
            raise InputError(f"{self.path}: this model keeps state. Pass state=model.make_state().")
        if state is not None and not self._can_use(state):
            raise InputError(
                f"{self.path}: the state was made for other tensors, or on another engine. "
                "Make a new one, and copy into it with read_state and write_state."
            )
        return self._predict(check_inputs(self.signature.inputs, inputs, str(self.path)), state)

    def _can_use(self, state: object) -> bool:
        if not isinstance(state, State):
            return False
        maker = state._model
        is_alike = maker.engine == self.engine and maker.signature.states == self.signature.states
        return maker is self or is_alike

    @abstractmethod
    def _predict(self, inputs: dict[str, Any], state: Any) -> dict[str, Any]:
        """Run on checked inputs, with None or a state from this model's `make_state`."""
