"""A double of coremltools' native macOS layer, which refuses what that layer refuses.

coremltools' own Python classes run on top of it unchanged. The arithmetic is the `numpy` engine's,
so it shows that calls are well formed, and nothing about a device.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import mlprogram
from mlprogram.toolchain import import_coremltools


class FakeMac:
    """Set `version` or `load_error` to change the machine. The lists record its work."""

    def __init__(self, monkeypatch, folder):
        self.folder = folder
        self.version = "15.5"
        self.load_error = None
        self.compiled = []
        self.loads = []  # (compute units, function name)
        self.on_input = lambda array: None  # sees each array that reaches Core ML

        ct = import_coremltools()
        proxy = type("Proxy", (_ModelProxy,), {"machine": self, "compileModel": self.compile})
        native = SimpleNamespace(_MLModelProxy=proxy)
        monkeypatch.setitem(sys.modules, "coremltools.libcoremlpython", native)
        monkeypatch.setattr(ct.models._compiled_model, "_MLModelProxy", proxy)
        for module in (ct.models._compiled_model, ct.models.utils):
            monkeypatch.setattr(module, "_macos_version", lambda: (15, 5))
        # Only the engines are told: other libraries would reach for a Mac's system calls.
        darwin = SimpleNamespace(platform="darwin")
        monkeypatch.setattr("mlprogram.engines.sys", darwin)
        monkeypatch.setattr("mlprogram.engines.coreml.compiler.sys", darwin)
        monkeypatch.setattr("platform.mac_ver", lambda: (self.version, ("", "", ""), "arm64"))
        monkeypatch.setenv("MLPROGRAM_CACHE", str(folder / "cache"))

    def compile(self, package):
        """The path of a new `.mlmodelc`, with the signatures laid out as Apple's compiler does."""
        if any(path.is_symlink() for path in Path(package).rglob("*")):
            raise RuntimeError("Error opening weight.bin")
        self.compiled.append(package)
        scratch = Path(tempfile.mkdtemp(dir=self.folder))
        source = shutil.copytree(package, scratch / "source.mlpackage")
        compiled = scratch / "model.mlmodelc"
        shutil.copytree(source / "Data/com.apple.CoreML/weights", compiled / "weights")
        (compiled / "analytics").mkdir()
        for name in ("coremldata.bin", "analytics/coremldata.bin"):
            (compiled / name).write_text(str(source))
        description = mlprogram.describe(source)
        functions = "".join(f"func {n}<ios18>() {{\n}} -> ();\n" for n in description.functions)
        (compiled / "model.mil").write_text(f"program(1.3)\n{{\n{functions}}}\n")
        (compiled / "metadata.json").write_text(json.dumps([_metadata(description)]))
        return str(compiled)


def _metadata(description):
    def schema(features, kind):
        return [
            {
                "name": name,
                "type": kind,
                "dataType": feature.dtype.capitalize(),
                "shape": str(list(feature.shape or ())),
                "isOptional": "0",
                **({"shapeRange": json.dumps(feature.ranges)} if feature.ranges else {}),
            }
            for name, feature in features.items()
        ]

    functions = {
        name: {
            "inputSchema": schema(signature.inputs, "MultiArray"),
            "outputSchema": schema(signature.outputs, "MultiArray"),
            "stateSchema": schema(signature.states, "State"),
        }
        for name, signature in description.functions.items()
    }
    metadata = {
        "metadataOutputVersion": "3.0",
        "specificationVersion": description.specification_version,
        "modelType": {"name": "MLModelType_mlProgram"},
        **functions[description.default_function],
    }
    if list(functions) != ["main"]:
        metadata["defaultFunctionName"] = description.default_function
        metadata["functions"] = [{"name": name, **each} for name, each in functions.items()]
    return metadata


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
        source = Path(path, "coremldata.bin").read_text()
        self._model = mlprogram.load(source, function_name or None, engine="numpy")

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
