"""coremltools' native classes for macOS, on a portable engine. The method names are theirs."""

import shutil
import sys
import tempfile
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import numpy as np

from mlprogram.engines import open_function, portable
from mlprogram.engines.base import Model, State
from mlprogram.engines.numpy.model import Excerpt
from mlprogram.errors import Error, UnsupportedError
from mlprogram.reader.mlmodelc import is_compiled
from mlprogram.types import Array, Engine
from mlprogram.writer.model import write_compiled

_LATEST_SPECIFICATION = 10
_CONVERTIBLE = frozenset(map(np.dtype, ("float32", "float64", "int8", "int32")))


@contextmanager
def _as_core_ml() -> Iterator[None]:
    """Every failure of the native layer reaches Python as a RuntimeError."""
    try:
        yield
    except Error as error:
        raise RuntimeError(str(error)) from error


def _needs_a_mac(*_: Any) -> NoReturn:
    raise RuntimeError("Only Core ML itself can do this, so it needs a Mac.")


class DeviceProxy:
    """The CPU, which is the one device that there is."""


@dataclass(frozen=True)
class AssetProxy:
    path: str


class StateProxy:
    def __init__(self, state: State) -> None:
        self.state = state

    def read_state(self, name: str) -> Array:
        with _as_core_ml():
            return self.state.read_state(name)

    def write_state(self, name: str, value: Array) -> None:
        _check_convertible(name, value)
        with _as_core_ml():
            self.state.write_state(name, np.asarray(value, np.float32))


class ModelProxy:
    engine: ClassVar[Engine]

    def __init__(
        self, path: str, units: str, function: str, hints: object, asset: AssetProxy | None = None
    ) -> None:
        start = time.perf_counter_ns()
        self._path = Path(asset.path if asset else path).absolute()
        self._predict_time: int | None = None
        # The files are opened now, so that the model outlives them as it does on a Mac.
        self._source: Excerpt | UnsupportedError
        with _as_core_ml():
            try:
                package, name = open_function(self._path, function or None)
                self._source = Excerpt(package.path, package.description, package.function(name))
            except UnsupportedError as error:  # a Mac would load it, so only its use is refused
                self._source = error
        self._load_time = time.perf_counter_ns() - start

    @cached_property
    def _model(self) -> Model:
        """Made at first use: most of the models that the converter loads never predict."""
        if isinstance(source := self._source, UnsupportedError):
            raise source
        return portable(source, source.program.name, self.engine, None)

    def predict(self, data: dict[str, Any], state: StateProxy | None = None) -> dict[str, Any]:
        for name, value in data.items():
            _check_convertible(name, value)
        with _as_core_ml():
            model, start = self._model, time.perf_counter_ns()
            # Core ML asks for the inputs that it wants, and never sees the others.
            inputs = {name: data[name] for name in data if name in model.signature.inputs}
            outputs = model.predict(inputs, state.state if state else None)
        self._predict_time = time.perf_counter_ns() - start
        return outputs

    def batchPredict(self, batch: list[dict[str, Any]]) -> list[dict[str, Any]]:  # noqa: N802
        return [self.predict(data) for data in batch]

    def newState(self) -> StateProxy:  # noqa: N802
        with _as_core_ml():
            return StateProxy(self._model.make_state())

    def get_compiled_model_path(self) -> str:
        return str(self._compiled)

    @cached_property
    def _compiled(self) -> Path:
        """As on a Mac, it lasts as long as this model does."""
        if is_compiled(self._path):
            return self._path
        compiled = Path(self.compileModel(str(self._path)))
        weakref.finalize(self, shutil.rmtree, compiled, ignore_errors=True)
        return compiled

    def get_load_duration_in_nano_seconds(self) -> int:
        return self._load_time

    def get_last_predict_duration_in_nano_seconds(self) -> int | None:
        return self._predict_time

    @staticmethod
    def compileModel(package: str) -> str:  # noqa: N802
        compiled = Path(tempfile.mkdtemp(suffix=".mlmodelc"))
        compiled.rmdir()  # only its name is wanted
        with _as_core_ml():
            write_compiled(Path(package), compiled)
        return str(compiled)

    @staticmethod
    def maximum_supported_specification_version() -> int:
        return _LATEST_SPECIFICATION

    @staticmethod
    def create_model_asset_from_path(path: str) -> Any:
        return sys.modules["coremltools.models.model"].MLModelAsset(AssetProxy(path))

    @staticmethod
    def get_all_compute_devices() -> list[Any]:
        return [sys.modules["coremltools.models.compute_device"].MLCPUComputeDevice(DeviceProxy())]

    get_available_compute_devices = get_all_compute_devices
    create_model_asset_from_memory = staticmethod(_needs_a_mac)
    get_compute_plan = get_model_structure = staticmethod(_needs_a_mac)


def _check_convertible(name: str, value: Any) -> None:
    """`MLModel` has turned lists and tensors into arrays by now. `CompiledMLModel` has not."""
    if isinstance(value, np.ndarray):
        if value.dtype in _CONVERTIBLE and value.flags.writeable:
            return
        found = f"an array of {value.dtype}" if value.flags.writeable else "a read-only array"
    elif type(value).__module__.startswith("PIL."):
        return
    else:
        found = f"a {type(value).__name__}"
    raise RuntimeError(
        f"value type not convertible: {name!r} is {found}. "
        "Core ML takes PIL images, and writable NumPy arrays of int32, float32 or float64."
    )
