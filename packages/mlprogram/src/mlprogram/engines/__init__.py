"""The engines, and the choice between them."""

import sys
from pathlib import Path
from typing import get_args

from mlprogram.engines.base import Model
from mlprogram.engines.coreml.model import CoreMLModel
from mlprogram.engines.numpy.model import Excerpt, NumpyModel
from mlprogram.errors import InputError, UnsupportedError
from mlprogram.reader.describe import describe
from mlprogram.reader.mlpackage.package import Package, path_of
from mlprogram.reader.signature import Description
from mlprogram.trace import Trace
from mlprogram.types import ComputeUnits, Engine, ModelSource


def load(
    path: ModelSource,
    function: str | None = None,
    engine: Engine = "auto",
    compute_units: ComputeUnits | None = None,
    trace: Trace | None = None,
) -> Model:
    """Load one function of a `.mlpackage`, a `.mlmodelc` or a model of coremltools'.

    `auto` is Core ML on a Mac. Elsewhere it is `native`, which gives way to `numpy` on a machine
    that cannot have its kernels. With a `trace` it is `numpy-fp16`, the one engine that fills it.
    `compute_units` matters to Core ML alone, where None means all of them.
    """
    function, path = chosen_function(path, function), path_of(path)
    _check_choice("engine", engine, get_args(Engine))
    _check_choice("compute_units", compute_units or "all", get_args(ComputeUnits))
    if trace is not None:
        _check_choice("engine, with a trace", engine, ("auto", "numpy-fp16"))
        engine = "numpy-fp16"

    if uses_core_ml(engine):
        description = describe(path)
        name = _function_name(path, description, function)
        return CoreMLModel(path, description, name, compute_units or "all")
    return portable(*open_function(path, function), engine, trace)


def chosen_function(model: ModelSource, function: str | None) -> str | None:
    """A model of coremltools' was loaded for one function, which is then the default."""
    return (getattr(model, "function_name", None) or None) if function is None else function


def open_function(path: Path, function: str | None) -> tuple[Package, str]:
    """What a portable engine reads a function from, and the function's name."""
    package = Package(path)
    if package.compiled and package.compiled.is_classifier:
        raise UnsupportedError(
            f"{path}: only Core ML can read a compiled classifier's labels. Use its .mlpackage."
        )
    return package, _function_name(path, package.description, function)


def portable(
    package: Package | Excerpt, name: str, engine: Engine, trace: Trace | None
) -> NumpyModel:
    """Two engines are imported on demand, so that a command that runs nothing starts sooner."""
    if engine == "numpy-fp16":
        from mlprogram.engines.fp16.model import Fp16Model

        return Fp16Model(package, name, trace)
    if engine != "numpy":
        from mlprogram.engines.native import kernels
        from mlprogram.engines.native.model import NativeModel

        if library := kernels.library():
            return NativeModel(package, name, library)
    return NumpyModel(package, name)


def uses_core_ml(engine: Engine) -> bool:
    return engine == "coreml" or (engine == "auto" and sys.platform == "darwin")


def _function_name(path: Path, description: Description, function: str | None) -> str:
    name = description.default_function if function is None else function
    _check_choice(f"{path}: function", name, tuple(description.functions))
    return name


def _check_choice(option: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{option}: expected one of {', '.join(choices)}; found {value!r}.")
