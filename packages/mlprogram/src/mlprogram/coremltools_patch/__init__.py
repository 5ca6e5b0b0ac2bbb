"""Makes coremltools predict on any machine.

Only its native layer for macOS is replaced. Its own Python classes run on top unchanged, so each
accepts and refuses what it does on a Mac.
"""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from mlprogram.errors import InputError
from mlprogram.types import Engine

ENGINES: tuple[Engine, ...] = ("numpy-fp16", "numpy", "native")
ENGINE_VARIABLE = "MLPROGRAM_PATCH_ENGINE"

_NATIVE_LAYER = "coremltools.libcoremlpython"
_MACOS = (26, 0)


def patch_coremltools(*, engine: Engine = "numpy-fp16") -> None:
    """Have coremltools predict on `engine`, in this process. On a Mac this does nothing.

    Call it before or after importing coremltools, but before a model is loaded or converted.
    """
    if engine not in ENGINES:
        raise InputError(f"engine: expected one of {', '.join(ENGINES)}; found {engine!r}.")
    if sys.platform != "darwin":
        replace_core_ml(engine)


def replace_core_ml(engine: Engine) -> None:
    """As `patch_coremltools`, on a Mac too."""
    if "coremltools" in sys.modules:
        _install(_native_layer(engine))
    else:
        # Importing it now would load NumPy and torch before a script has set their variables.
        sys.meta_path[:] = [each for each in sys.meta_path if not isinstance(each, _OnImport)]
        sys.meta_path.insert(0, _OnImport(engine))


class _OnImport:
    """Has coremltools' own loader install the patch."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._is_searching = False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != "coremltools" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                layer = _native_layer(self._engine)
                execute(module)
                _install(layer)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def _native_layer(engine: Engine) -> ModuleType:
    from mlprogram.coremltools_patch import proxies

    layer = sys.modules[_NATIVE_LAYER] = ModuleType(_NATIVE_LAYER)
    vars(layer).update(
        _MLModelProxy=type("ModelProxy", (proxies.ModelProxy,), {"engine": engine}),
        _MLModelAssetProxy=proxies.AssetProxy,
        _MLCPUComputeDeviceProxy=proxies.DeviceProxy,
        _MLGPUComputeDeviceProxy=proxies.DeviceProxy,
        _MLNeuralEngineComputeDeviceProxy=proxies.DeviceProxy,
        _MLComputePlanProxy=None,
    )
    return layer


def _install(layer: ModuleType) -> None:
    """Each module has its own copies of these names, taken when it was imported.

    Among them are coremltools' helpers for tests, which off a Mac pass without comparing anything.
    """
    names = {name: each for name, each in vars(layer).items() if name.startswith("_ML")}
    names |= {"_IS_MACOS": True, "_is_macos": lambda: True}
    names |= {"_MACOS_VERSION": _MACOS, "_macos_version": lambda: _MACOS}
    for name, module in list(sys.modules.items()):
        if name.startswith("coremltools.") and module is not None:
            vars(module).update({key: names[key] for key in names.keys() & vars(module).keys()})
