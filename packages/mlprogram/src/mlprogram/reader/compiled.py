"""A `.mlmodelc`, as Apple's compiler writes it. The format is not documented.

`metadata.json` gives the signatures, and `model.mil`, which is text, points into the weights.
"""

import json
from pathlib import Path
from typing import Any

from mlprogram.errors import PackageError
from mlprogram.reader.signature import Description, Feature, Signature

_DTYPES = {"Double": "float64"}


def is_compiled(path: Path) -> bool:
    return path.suffix == ".mlmodelc"


def describe_compiled(path: Path, *, check: bool) -> Description:
    metadata = path / "metadata.json"
    try:
        (model,) = json.loads(metadata.read_bytes())
        functions = {entry["name"]: _signature(entry) for entry in model.get("functions", [])}
        description = Description(
            specification_version=int(model["specificationVersion"]),
            default_function=model.get("defaultFunctionName", "main"),
            functions=functions or {"main": _signature(model)},
        )
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise PackageError(f"{metadata}: cannot be read ({error}). Compile it again.") from error
    for name in ("coremldata.bin", "model.mil") if check else ():
        if not (path / name).is_file():
            raise PackageError(f"{path}: it has no {name}. Compile it again.")
    return description


def _signature(entry: Any) -> Signature:
    inputs, outputs, states = (
        {feature["name"]: _feature(feature) for feature in entry.get(f"{kind}Schema", [])}
        for kind in ("input", "output", "state")
    )
    return Signature(inputs=inputs, outputs=outputs, states=states)


def _feature(entry: Any) -> Feature:
    """Shapes and flags are JSON inside strings: "[1, 4]", "0"."""
    optional = entry.get("isOptional") == "1"
    if entry["type"] not in ("MultiArray", "State"):
        return Feature(dtype=entry["type"].lower(), optional=optional)
    ranges = json.loads(entry.get("shapeRange", "[]"))
    return Feature(
        dtype=_DTYPES.get(entry["dataType"], entry["dataType"].lower()),
        shape=tuple(json.loads(entry["shape"])) or None,
        ranges=tuple((low, None if high < 0 else high) for low, high in ranges),
        enumerated=tuple(map(tuple, json.loads(entry.get("enumeratedShapes", "[]")))),
        optional=optional,
    )
