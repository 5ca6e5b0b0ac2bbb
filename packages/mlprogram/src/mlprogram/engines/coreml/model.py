"""The `coreml` engine: Core ML itself, through coremltools 9.0.

It uses `CompiledMLModel`. `MLModel` would rewrite the package's manifest, compile on every load,
and only warn when the load fails.
"""

import sys
import threading
from collections import deque
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np

from mlprogram.dtypes import compute_dtype
from mlprogram.engines.base import Model, State
from mlprogram.engines.coreml.compiler import (
    compiled_copy,
    macos_version,
    refuse_forked,
    require_core_ml,
)
from mlprogram.errors import Error, PackageError, UnsupportedError
from mlprogram.reader.mlmodelc import is_compiled
from mlprogram.reader.signature import Description
from mlprogram.types import Array, ComputeUnits

COMPUTE_UNIT_NAMES: dict[ComputeUnits, str] = {
    "all": "ALL",
    "cpuOnly": "CPU_ONLY",
    "cpuAndGPU": "CPU_AND_GPU",
    "cpuAndNeuralEngine": "CPU_AND_NE",
}
_MACOS_FOR_SPECIFICATION = {6: 12, 7: 13, 8: 14, 9: 15, 10: 26}


class CoreMLModel(Model):
    engine = "coreml"

    def __init__(
        self, path: Path, description: Description, function: str, compute_units: ComputeUnits
    ) -> None:
        super().__init__(path, function, description.functions[function])
        ct = require_core_ml('engine="coreml"')
        _check_os(path, description.specification_version)
        compiled = path if is_compiled(path) else compiled_copy(path)
        is_default = function == description.default_function
        try:
            self._model = ct.models.CompiledMLModel(
                str(compiled),
                compute_units=ct.ComputeUnit[COMPUTE_UNIT_NAMES[compute_units]],
                function_name=None if is_default else function,
            )
        except Exception as error:  # coremltools raises bare Exceptions
            raise PackageError(
                f"{self.path}: Core ML could not load it for {compute_units}: {error} "
                "Try other compute units, and lint the package."
            ) from error

    def make_state(self) -> State:
        refuse_forked("Making a state")
        # Before macOS 15 there is no state API, and no package that needs it loads.
        return _CoreMLState(self, self._model.make_state() if self.signature.states else None)

    def _predict(self, inputs: dict[str, Any], state: "_CoreMLState | None") -> dict[str, Any]:
        refuse_forked("A prediction")
        # Our own writable, dense copies. None is fp16, which coremltools would swap for a
        # temporary that we could not keep alive.
        arrays = {
            name: _lend(value, self.signature.inputs[name].dtype) for name, value in inputs.items()
        }
        try:
            return self._model.predict(arrays, state=state.native if state else None)
        except RuntimeError as error:
            raise Error(f"{self.path}: Core ML failed to run it: {error}") from error


class _CoreMLState(State):
    def __init__(self, model: Model, native: Any) -> None:
        super().__init__(model)
        self.native = native

    def _read(self, name: str) -> Array:
        refuse_forked("Reading a state")
        return self.native.read_state(name)

    def _write(self, name: str, value: Array) -> None:
        refuse_forked("Writing a state")
        self.native.write_state(name, np.array(value, order="C"))


def _check_os(path: Path, version: int) -> None:
    needed, running = _MACOS_FOR_SPECIFICATION.get(version), macos_version()
    # A Python built against an older SDK is told 10.16 for any later system, or 16 for 26.
    if needed and running and 11 <= running[0] < min(needed, 16):
        raise UnsupportedError(
            f"{path}: it needs macOS {needed}, and this is {'.'.join(map(str, running))}. "
            'Update macOS, or use engine="numpy".'
        )


class _Loans:
    """Keeps each input alive until Core ML has let go of it.

    Core ML releases inputs about a second after a call, on its own thread and without the GIL.
    If that drops the last reference, it corrupts the heap (apple/coremltools#2827).
    """

    SECONDS = 5.0

    def __init__(self) -> None:
        self._arrays: deque[tuple[float, Array]] = deque()
        self._lock = threading.Lock()

    def add(self, array: Array) -> None:
        now = monotonic()
        with self._lock:
            while self._arrays and self._arrays[0][0] < now:
                _, old = self._arrays.popleft()
                if sys.getrefcount(old) > 2:  # `old`, the argument, and Core ML
                    self._arrays.append((now + self.SECONDS, old))
            self._arrays.append((now + self.SECONDS, array))


_loans = _Loans()


def _lend(value: Any, dtype: str) -> Any:
    if dtype == "image":  # Core ML copies its pixels
        return value
    # int8 arrays pass only if coremltools was built with the macOS 26 SDK; Core ML narrows int32.
    array = np.array(value, compute_dtype("int32" if dtype == "int8" else dtype), order="C")
    _loans.add(array)
    return array
