"""The folder: `Manifest.json` names the model file, and the model file names its weights."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from google.protobuf.message import DecodeError

from mlprogram.errors import InputError, PackageError, damaged, not_a_program
from mlprogram.reader.files import inside, is_absent, open_file, refuse_broken_link
from mlprogram.reader.integrity import check_function
from mlprogram.reader.mlmodelc import is_compiled, layout
from mlprogram.reader.mlmodelc.model import CompiledModel
from mlprogram.reader.mlpackage import proto, wire
from mlprogram.reader.mlpackage.decode import ProtoReader
from mlprogram.reader.program import Function
from mlprogram.reader.signature import Feature, read_description
from mlprogram.reader.weights import AbsentWeightFile, WeightFile
from mlprogram.types import ModelSource


class Package:
    """An ML Program, packaged or `compiled`. Functions are decoded on request: one can be large.

    With `weights_only` its functions have only the ops that name a weight file, which is enough
    to check the weights in a fraction of the time and memory. `weights` says whether those files
    must be there, may be absent from a compiled model, or are not opened at all.
    """

    def __init__(
        self,
        path: ModelSource,
        *,
        weights_only: bool = False,
        weights: Literal["required", "optional", "unread"] = "required",
    ) -> None:
        self.path = path_of(path)
        self.compiled = CompiledModel(self.path) if is_compiled(self.path) else None
        if self.compiled:
            self.model_file = self.path / layout.PROGRAM
            self.spec, self.description = self.compiled.spec, self.compiled.description
        else:
            self.model_file = _find_model_file(self.path)
            self.spec = _parse(self.model_file, weights_only)
            self.description = read_description(self.spec)
        self.weight_files: dict[str, WeightFile | AbsentWeightFile] = {}
        """Those that the functions decoded so far name, by their paths from the model file."""
        self._weights_only, self._weights = weights_only, weights
        if self.description.default_function not in self.description.functions:
            raise damaged(self.model_file, "its default function is not one of its functions")

    def function(self, name: str) -> Function:
        """Decode a function, checking its names, and that each weight lies within its file."""
        function = ProtoReader(str(self.model_file), self._weight_file).function(
            name, self.message(name)
        )
        if not self._weights_only:
            signature = self.description.functions[name]
            if self.compiled and self.compiled.is_classifier:
                outputs = dict.fromkeys(function.body.outputs, Feature(dtype="unknown"))
                signature = replace(signature, outputs=outputs)
            check_function(function, signature, str(self.model_file))
        return function

    def message(self, name: str) -> Any:
        """A function as a protobuf message."""
        names = self.compiled.text.functions if self.compiled else self.spec.mlProgram.functions
        if name not in names or name not in self.description.functions:
            raise damaged(self.model_file, f"function {name!r} has no program")
        if self.compiled is None:
            return self.spec.mlProgram.functions[name]
        return (self.compiled.text.weights if self._weights_only else self.compiled.function)(name)

    @property
    def absent_weights(self) -> list[AbsentWeightFile]:
        return [each for each in self.weight_files.values() if isinstance(each, AbsentWeightFile)]

    def check(self) -> None:
        """Read everything, so that any damage is an error."""
        for name in self.description.functions:
            self.function(name)
        if self.compiled:
            self.compiled.check_files()

    def _weight_file(self, name: str) -> WeightFile | AbsentWeightFile:
        relative = name.removeprefix("@model_path/")
        if relative not in self.weight_files:
            path = inside(self.model_file.parent, relative, named_by=self.model_file)
            may_lack = self._weights == "optional" and self.compiled is not None
            is_unread = self._weights == "unread" or (may_lack and is_absent(path))
            self.weight_files[relative] = (
                AbsentWeightFile(relative) if is_unread else WeightFile(path)
            )
        return self.weight_files[relative]


def path_of(model: ModelSource) -> Path:
    """coremltools keeps every ML Program on disk, even one that it has only just converted."""
    if isinstance(model, str | os.PathLike):
        return Path(model)
    path = getattr(model, "package_path", None) or getattr(model, "path_or_asset", None)
    if isinstance(path, str):
        return Path(path)
    if hasattr(model, "get_spec"):
        raise not_a_program("MLModel", model.get_spec().WhichOneof("Type"))
    raise InputError(f"expected a path or an MLModel, found {type(model).__name__}.")


def _find_model_file(package: Path) -> Path:
    manifest = package / "Manifest.json"
    if package.suffix == ".mlmodel" and package.is_file():
        _parse(package, weights_only=True)  # which names an older kind of model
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
        raise not_a_program(model_file, kind)
    return spec
