"""Puts a compiled model's files together."""

import base64
import hashlib
import importlib.metadata
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from mlprogram.analysis.lint.registry import Subject
from mlprogram.errors import InputError
from mlprogram.reader.mlmodelc import layout
from mlprogram.reader.mlpackage import proto
from mlprogram.reader.mlpackage.package import Package
from mlprogram.writer import refusals
from mlprogram.writer.metadata import metadata, summarize
from mlprogram.writer.printer import Printer
from mlprogram.writer.rewrites import program_attributes, rewritten, text_version

# By specification version. That for 8 is as two other writers report it; the rest are seen.
_LAYOUT_REVISIONS = {6: 5, 7: 5, 8: 8}
_LATEST_REVISION = 9
_TAG = b"generic"


def write_compiled(source: Path, destination: Path) -> None:
    """Compile a package to `destination`, a new `.mlmodelc` that appears whole or not at all.

    Its weight files are hard links to the package's, or copies where the disk allows no link.
    """
    package = Package(source)
    if package.compiled:
        raise InputError(f"{source}: expected a .mlpackage, found a compiled model.")
    files = compiled_files(package, destination.stem)
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent, prefix=".compile-") as scratch:
        folder = Path(scratch, "model")
        for name in (*files, *package.weight_files):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        for name, data in files.items():
            (folder / name).write_bytes(data)
        for name in package.weight_files:
            weights = (package.model_file.parent / name).resolve()  # Core ML follows no symlink
            try:
                os.link(weights, folder / name)
            except OSError:
                shutil.copyfile(weights, folder / name)
        folder.rename(destination)


def compiled_files(package: Package, name: str) -> dict[str, bytes]:
    """Every file but the weights. `name` is the model's, without a suffix."""
    refusals.check_model(package)
    printer, functions, summaries = Printer(text_version(package)), [], {}
    for function in sorted(package.description.functions):
        subject = Subject(package, function)
        refusals.check_function(package, subject)
        summaries[function] = summarize(subject.function)
        functions.append(printer.function(function, rewritten(package, function)))
    attributes = program_attributes(package, importlib.metadata.version("mlprogram"))
    return {
        layout.PROGRAM: printer.program(attributes, functions).encode(),
        layout.DESCRIPTION: description_file(package.spec),
        layout.ANALYTICS: _analytics_file(package.model_file),
        layout.METADATA: metadata(package, name, summaries),
    }


def description_file(spec: Any) -> bytes:
    description = proto.module("Model").ModelDescription()
    description.CopyFrom(spec.description)
    description.metadata.SetInParent()
    data, version = description.SerializeToString(deterministic=True), spec.specificationVersion
    revision = _LAYOUT_REVISIONS.get(version, _LATEST_REVISION)
    head = layout.HEAD.pack(layout.ML_PROGRAM, revision, len(_TAG)) + _TAG
    trailer = layout.TRAILER.pack(layout.ML_PROGRAM, 0) * (len(description.functions) or 1)
    return head + layout.MIDDLE.pack(version, len(data)) + data + trailer


def _analytics_file(model_file: Path) -> bytes:
    def string(text: str) -> bytes:
        return layout.COUNT.pack(len(text)) + text.encode()

    digest = base64.b64encode(hashlib.sha256(model_file.read_bytes()).digest()).decode()
    sections = {
        "NeuralNetworkModelDetails": {"containsCustomLayer": "0", "modelDimension": "0"},
        "SpecificationDetails": {"modelHash": digest, "modelName": "model"},
    }
    return b"".join(
        string(name)
        + layout.COUNT.pack(len(entries))
        + b"".join(string(key) + string(value) for key, value in entries.items())
        for name, entries in sections.items()
    )
