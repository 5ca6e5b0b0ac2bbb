"""The folder: `Manifest.json` names the model file, and the model file names its weights."""

import json
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from mlprogram.errors import PackageError, UnsupportedError, damaged
from mlprogram.reader.files import inside, open_file, refuse_broken_link
from mlprogram.reader.integrity import check_function
from mlprogram.reader.mlpackage import proto, wire
from mlprogram.reader.mlpackage.decode import Decoder
from mlprogram.reader.program import Function
from mlprogram.reader.signature import Description, read_signature
from mlprogram.reader.weights import WeightFile
from mlprogram.types import StrPath


class Package:
    """An ML Program package. Functions are decoded on request, since one can be large.

    With `weights_only` its functions have only the ops that name a weight file, which is enough
    to check the weights in a fraction of the time and memory.
    """

    def __init__(self, path: StrPath, *, weights_only: bool = False) -> None:
        self.path = Path(path)
        self.model_file = _find_model_file(self.path)
        self.spec = _parse(self.model_file, weights_only)
        self._weights_only = weights_only
        self.description = _describe(self.spec)
        self._weight_files: dict[str, WeightFile] = {}
        if self.description.default_function not in self.description.functions:
            raise damaged(self.model_file, "its default function is not one of its functions")

    def function(self, name: str) -> Function:
        """Decode a function, checking its names, and that each weight lies within its file."""
        if name not in self.spec.mlProgram.functions or name not in self.description.functions:
            raise damaged(self.model_file, f"function {name!r} has no program")
        decoder = Decoder(str(self.model_file), self._weight_file)
        function = decoder.function(name, self.spec.mlProgram.functions[name])
        if not self._weights_only:
            check_function(function, self.description.functions[name], str(self.model_file))
        return function

    def _weight_file(self, name: str) -> WeightFile:
        if name not in self._weight_files:
            relative = name.removeprefix("@model_path/")
            path = inside(self.model_file.parent, relative, named_by=self.model_file)
            self._weight_files[name] = WeightFile(path)
        return self._weight_files[name]


def _find_model_file(package: Path) -> Path:
    manifest = package / "Manifest.json"
    if not manifest.is_file():
        refuse_broken_link(manifest)
        found = "it has no Manifest.json" if package.is_dir() else "there is no such folder"
        raise PackageError(f"{package}: expected a .mlpackage, but {found}.")
    try:
        with open_file(manifest) as file:
            content = json.load(file)
        relative = content["itemInfoEntries"][content["rootModelIdentifier"]]["path"]
        return inside(package / "Data", relative, named_by=manifest)
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise damaged(manifest, f"it names no root model ({error})") from error


def _parse(model_file: Path, weights_only: bool) -> Any:
    spec = proto.module("Model").Model()
    try:
        with open_file(model_file) as file:
            spec.ParseFromString(wire.only_weights(file.read()) if weights_only else file.read())
    except (DecodeError, ValueError) as error:
        raise damaged(model_file, "not a Core ML model, or cut off") from error
    kind = spec.WhichOneof("Type")
    if kind is None:
        raise damaged(model_file, "it holds no model, or is cut off")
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
