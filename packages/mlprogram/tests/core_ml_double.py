"""A double of coremltools' native macOS layer, which refuses what that layer refuses.

coremltools' own Python classes run on top of it unchanged. The arithmetic is the `numpy` engine's,
so it shows that calls are well formed, and nothing about a device.
"""

import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from compiled_checks import write_unchecked

import mlprogram
from mlprogram.toolchain import import_coremltools


class FakeMac:
    """Set `version`, `devices` or `load_error` to change the machine. The lists record its work."""

    def __init__(self, monkeypatch, folder):
        self.folder = folder
        self.version = "15.5"
        self.devices = ["CPU", "GPU", "NeuralEngine"]
        self.load_error = None
        self.compiled = []
        self.loads = []  # (compute units, function name)
        self.on_input = lambda array: None  # sees each array that reaches Core ML

        ct = import_coremltools()
        proxy = type("Proxy", (_ModelProxy,), {"machine": self, "compileModel": self.compile})
        native = SimpleNamespace(_MLModelProxy=proxy)
        monkeypatch.setitem(sys.modules, "coremltools.libcoremlpython", native)
        monkeypatch.setattr(ct.models._compiled_model, "_MLModelProxy", proxy)
        listing, kinds = SimpleNamespace(), ct.models.compute_device
        listing.get_all_compute_devices = lambda: [
            object.__new__(getattr(kinds, f"ML{name}ComputeDevice")) for name in self.devices
        ]
        monkeypatch.setattr(kinds, "_MLModelProxy", listing)
        for module in (ct.models._compiled_model, ct.models.utils):
            monkeypatch.setattr(module, "_macos_version", lambda: (15, 5))
        # Only the engines are told: other libraries would reach for a Mac's system calls.
        darwin = SimpleNamespace(platform="darwin")
        monkeypatch.setattr("mlprogram.engines.sys", darwin)
        monkeypatch.setattr("mlprogram.engines.coreml.compiler.sys", darwin)
        monkeypatch.setattr("platform.mac_ver", lambda: (self.version, ("", "", ""), "arm64"))
        monkeypatch.setenv("MLPROGRAM_CACHE", str(folder / "cache"))

    def compile(self, package):
        """The path of a new `.mlmodelc`: the portable compiler's, under Apple's compiler's name."""
        if any(path.is_symlink() for path in Path(package).rglob("*")):
            raise RuntimeError("Error opening weight.bin")
        self.compiled.append(package)
        scratch = Path(tempfile.mkdtemp(dir=self.folder))
        source = shutil.copytree(package, scratch / "source.mlpackage")
        write_unchecked(source, compiled := scratch / "model.mlmodelc")
        program = compiled / "model.mil"
        program.write_text(program.read_text().replace("mlprogram-version", "coremlc-version"))
        return str(compiled)


def _check_array(array, dtypes):
    if not isinstance(array, np.ndarray) or array.dtype.name not in dtypes:
        raise RuntimeError("value type not convertible")
    if not array.flags.writeable:
        raise ValueError("array is not writeable")
    if not array.flags.c_contiguous:
        raise RuntimeError("array is not contiguous")


class _ModelProxy:
    machine = None

    def __init__(self, path, compute_units, function_name, hints, asset):
        if not path.endswith(".mlmodelc") or self.machine.load_error:
            raise RuntimeError(self.machine.load_error or "Compile the model first")
        self.machine.loads.append((compute_units, function_name))
        self._model = mlprogram.load(path, function_name or None, engine="numpy")

    def newState(self):  # noqa: N802
        if int(self.machine.version.split(".")[0]) < 15:
            raise RuntimeError("Stateful predictions require macOS 15")
        return _StateProxy(self._model.make_state())

    def predict(self, data, state):
        for array in data.values():
            _check_array(array, ("int32", "float32", "float64"))
            self.machine.on_input(array)
        try:
            return self._model.predict(data, state=state and state.state)
        except mlprogram.Error as error:
            raise RuntimeError(f"Unable to compute the prediction: {error}") from error


class _StateProxy:
    def __init__(self, state):
        self.state = state
        self.read_state = state.read_state

    def write_state(self, name, value):
        _check_array(value, ("float32",))
        self.state.write_state(name, value)
