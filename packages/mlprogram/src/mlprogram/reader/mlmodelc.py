"""A `.mlmodelc`, as Apple's compiler writes it. The format is not documented.

`model.mil` is the program as text, one op to a line, and points into the weights. `metadata.json`
gives the signatures. Where it is absent they come from the program, with flexible shapes left open.
"""

import json
import math
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from mlprogram.errors import PackageError, UnsupportedError
from mlprogram.reader.files import refuse_broken_link
from mlprogram.reader.signature import Description, Feature, Signature
from mlprogram.reader.weights import WeightFile

_DTYPES = {"Double": "float64"}
_SPECIFICATION_FOR_OPSET = {"ios15": 6, "ios16": 7, "ios17": 8, "ios18": 9}
_LATEST_SPECIFICATION = 10
_CURE = "Download or compile it again."

_FUNCTION = re.compile(r"\s*func (\w+)<(\w+)>\((.*?)\)")
_RESULTS = re.compile(r"\s*} -> \((.*)\);")
_VARIABLE = re.compile(r"(state<)?(?:tensor<(\w+), \[([^\]]*)\]>|(\w+))>? (\w+)")
# Since iOS 18, `tensor<string, []>("...")` is written `string("...")`.
_BLOB = re.compile(
    r"tensor<[a-z]+(\d+)\w*, \[([\d, ]*)\]>"
    r'\(BLOBFILE\(path = [^"]*"([^"]*)"\), offset = [^(]*\((\d+)\)'
)


def is_compiled(path: Path) -> bool:
    return path.suffix == ".mlmodelc"


def describe_compiled(path: Path, *, check: bool) -> Description:
    if not path.is_dir():
        refuse_broken_link(path)
        raise PackageError(f"{path}: expected a .mlmodelc, but there is no such folder.")
    metadata = path / "metadata.json"
    description = _from_metadata(metadata) if metadata.exists() else _from_program(path)
    if check:
        if not (path / "coremldata.bin").is_file():
            refuse_broken_link(path / "coremldata.bin")
            raise PackageError(f"{path}: it has no coremldata.bin. {_CURE}")
        _check_program(path, description)
    return description


def _lines(model: Path) -> Iterator[str]:
    """The program's lines, and then an error if it stops short of its closing brace."""
    program = model / "model.mil"
    refuse_broken_link(program)
    last = ""
    try:
        with program.open(encoding="utf-8", errors="replace") as file:
            for line in file:
                last = line.rstrip() or last
                yield line
    except OSError as error:
        raise PackageError(f"{program}: {error.strerror}. {_CURE}") from error
    if last != "}":
        raise PackageError(f"{program}: not a program, or cut off. {_CURE}")


def _check_program(model: Path, description: Description) -> None:
    @cache
    def weights(name: str) -> WeightFile:
        relative = Path(name.removeprefix("@model_path/"))
        if relative.is_absolute() or ".." in relative.parts or "\0" in name:
            raise PackageError(f"{model}: the path {name!r} leaves the model. {_CURE}")
        return WeightFile(model / relative)

    functions = set()
    for line in _lines(model):
        if header := _FUNCTION.match(line):
            functions.add(header[1])
        for bits, shape, name, offset in _BLOB.findall(line) if "BLOBFILE" in line else ():
            count = math.prod(map(int, re.findall(r"\d+", shape)))
            weights(name).blob(int(offset), (count * int(bits) + 7) // 8)
    if missing := sorted(set(description.functions) - functions):
        raise PackageError(f"{model}: function {missing[0]!r} has no program. {_CURE}")


def _from_program(model: Path) -> Description:
    functions: dict[str, Signature] = {}
    version, name = 0, ""
    inputs: dict[str, Feature] = {}
    states: dict[str, Feature] = {}
    variables: dict[str, re.Match[str]] = {}
    for line in _lines(model):
        if header := _FUNCTION.match(line):
            name, opset, parameters = header.groups()
            version = max(version, _SPECIFICATION_FOR_OPSET.get(opset, _LATEST_SPECIFICATION))
            variables = {match[5]: match for match in _VARIABLE.finditer(parameters)}
            inputs = {key: _typed(match) for key, match in variables.items() if not match[1]}
            states = {key: _typed(match) for key, match in variables.items() if match[1]}
        elif name and (results := _RESULTS.match(line)):
            # Nested blocks end in the same way, but the function's own results come last.
            outputs = {key: _typed(variables.get(key)) for key in re.findall(r"\w+", results[1])}
            functions[name] = Signature(inputs=inputs, outputs=outputs, states=states)
        else:
            variables |= {match[5]: match for match in _VARIABLE.finditer(line.partition(" = ")[0])}
    if not functions:
        raise PackageError(f"{model / 'model.mil'}: it holds no function. {_CURE}")
    return Description(
        specification_version=version,
        default_function="main" if "main" in functions else next(iter(functions)),
        functions=functions,
    )


def _typed(variable: re.Match[str] | None) -> Feature:
    if variable is None:
        return Feature(dtype="unknown")
    sizes = (variable[3] or "").split(", ")
    return Feature(
        dtype=(variable[2] or variable[4]).replace("fp", "float"),
        shape=tuple(map(int, sizes)) if all(map(str.isdecimal, sizes)) else None,
    )


def _from_metadata(metadata: Path) -> Description:
    try:
        (model,) = json.loads(metadata.read_bytes())
        kind = model.get("modelType", {}).get("name", "mlProgram").removeprefix("MLModelType_")
        if kind != "mlProgram":
            raise UnsupportedError(
                f"{metadata.parent}: expected an ML Program, found a model of type {kind}. "
                'Convert it with convert_to="mlprogram".'
            )
        functions = {entry["name"]: _signature(entry) for entry in model.get("functions", [])}
        return Description(
            specification_version=int(model["specificationVersion"]),
            default_function=model.get("defaultFunctionName", "main"),
            functions=functions or {"main": _signature(model)},
        )
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise PackageError(f"{metadata}: cannot be read ({error}). {_CURE}") from error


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
