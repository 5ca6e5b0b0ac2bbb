"""The folder: `Manifest.json` names the model file, and the model file names its weights."""

import json
import os
from pathlib import Path, PurePosixPath
from typing import Any

from google.protobuf.message import DecodeError

from mlprogram.errors import PackageError, UnsupportedError
from mlprogram.reader import proto
from mlprogram.reader.compiled import describe_compiled, is_compiled
from mlprogram.reader.decode import Decoder
from mlprogram.reader.program import Function
from mlprogram.reader.signature import Description, read_signature
from mlprogram.reader.weights import WeightFile

StrPath = str | os.PathLike[str]

_CURE = "Download or build the package again."


class Package:
    """An ML Program package. Functions are decoded on request, since one can be large."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        self.model_file = _find_model_file(self.path)
        self.spec = _parse(self.model_file)
        self.description = _describe(self.spec)
        self._weight_files: dict[str, WeightFile] = {}

    def function(self, name: str) -> Function:
        """Decode a function, checking that each of its weights lies within its file."""
        if name not in self.spec.mlProgram.functions:
            raise PackageError(f"{self.model_file}: function {name!r} has no program. {_CURE}")
        decoder = Decoder(str(self.model_file), self._weight_file)
        return decoder.function(name, self.spec.mlProgram.functions[name])

    def _weight_file(self, name: str) -> WeightFile:
        if name not in self._weight_files:
            relative = name.removeprefix("@model_path/")
            path = _inside(self.model_file.parent, relative, named_by=self.model_file)
            self._weight_files[name] = WeightFile(path)
        return self._weight_files[name]


def describe(path: StrPath, *, check: bool = False) -> Description:
    """Read the functions and signatures of a `.mlpackage` or a `.mlmodelc`.

    With `check`, also read the whole program, so that damage to it or its weights is an error.
    """
    if is_compiled(Path(path)):
        return describe_compiled(Path(path), check=check)
    package = Package(path)
    if check:
        for name in package.description.functions:
            package.function(name)
    return package.description


def _find_model_file(package: Path) -> Path:
    manifest = package / "Manifest.json"
    if not manifest.is_file():
        found = "it has no Manifest.json" if package.is_dir() else "there is no such folder"
        raise PackageError(f"{package}: expected a .mlpackage, but {found}.")
    try:
        content = json.loads(manifest.read_bytes())
        relative = content["itemInfoEntries"][content["rootModelIdentifier"]]["path"]
        return _inside(package / "Data", relative, named_by=manifest)
    except (ValueError, LookupError, TypeError, RecursionError, OSError) as error:
        raise PackageError(f"{manifest}: it names no root model ({error}). {_CURE}") from error


def _inside(folder: Path, relative: str, *, named_by: Path) -> Path:
    path = PurePosixPath(relative)
    if path.is_absolute() or ".." in path.parts or "\0" in relative:
        raise PackageError(f"{named_by}: the path {relative!r} leaves the package. {_CURE}")
    return folder / path


def _parse(model_file: Path) -> Any:
    spec = proto.module("Model").Model()
    try:
        spec.ParseFromString(model_file.read_bytes())
    except OSError as error:
        raise PackageError(f"{model_file}: {error.strerror}. {_CURE}") from error
    except DecodeError as error:
        raise PackageError(f"{model_file}: not a Core ML model, or cut off. {_CURE}") from error
    kind = spec.WhichOneof("Type")
    if kind is None:
        raise PackageError(f"{model_file}: it holds no model, or is cut off. {_CURE}")
    if kind != "mlProgram":
        raise UnsupportedError(
            f"{model_file}: expected an ML Program, found a model of type {kind}. "
            'Convert it with convert_to="mlprogram".'
        )
    return spec


def _describe(spec: Any) -> Description:
    functions = {entry.name: read_signature(entry) for entry in spec.description.functions}
    return Description(
        specification_version=spec.specificationVersion,
        default_function=spec.description.defaultFunctionName if functions else "main",
        functions=functions or {"main": read_signature(spec.description)},
    )
