"""`metadata.json`, the summary that Xcode shows."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from mlprogram.reader.mlpackage.package import Package
from mlprogram.reader.program import Constant, Function, Op
from mlprogram.reader.signature import Feature, read_signature
from mlprogram.writer.opsets import counted_as

_SYSTEMS = ("macOS", "tvOS", "visionOS", "watchOS", "iOS", "macCatalyst")
_AVAILABILITY = {
    6: (12, 15, 1, 8, 15, 15),
    7: (13, 16, 1, 9, 16, 16),
    8: (14, 17, 1, 10, 17, 17),
    9: (15, 18, 2, 11, 18, 18),
}
_COLORS = {
    "rgb": "RGB",
    "bgr": "BGR",
    "grayscale": "Grayscale",
    "grayscale_float16": "Grayscale16Half",
}


def summarize(function: Function) -> dict[str, Any]:
    """What the file says of a function's program."""
    ops = list(function.body.walk())
    counts = Counter(counted_as(op.type, function.opset) for op in ops if op.type != "const")
    computed = {each.type.dtype for op in ops for each in op.outputs} - {"bool", "string"}
    precisions = {
        "computePrecision": _precision(map(_dtype, computed)),
        "storagePrecision": _precision(form for op in ops for form in _stored_forms(op)),
    }
    return {
        "mlProgramOperationTypeHistogram": dict(sorted(counts.items())),
        **{key: each for key, each in precisions.items() if each},
    }


def metadata(package: Package, name: str, summaries: Mapping[str, dict[str, Any]]) -> bytes:
    """`name` is the model's, without a suffix, and `summaries` has each function's."""
    described, default = package.spec.description, package.description.default_function
    version, about = package.description.specification_version, described.metadata
    parts = {each.name: each for each in described.functions} or {default: described}
    functions = {key: _schemas(part) | summaries[key] for key, part in parts.items()}
    notes = {
        "shortDescription": about.shortDescription,
        "version": about.versionString,
        "author": about.author,
        "license": about.license,
    }
    releases = (f"{each}.0" for each in _AVAILABILITY.get(version, ()))
    model = {
        "metadataOutputVersion": "3.0",
        "modelType": {"name": "MLModelType_mlProgram"},
        "specificationVersion": version,
        "availability": dict(zip(_SYSTEMS, releases, strict=False)),
        "generatedClassName": re.sub(r"\W", "_", name),
        "method": "predict",
        "isUpdatable": "0",
        "modelParameters": [],
        "userDefinedMetadata": dict(sorted(about.userDefined.items())),
        **{key: text for key, text in notes.items() if text},
        **functions[default],
    }
    if described.functions:
        model["defaultFunctionName"] = default
        model["functions"] = [{"name": key, **each} for key, each in functions.items()]
    return json.dumps([model], indent=2, ensure_ascii=False).encode()


def _stored_forms(op: Op) -> Iterator[str]:
    """The dtypes that an op keeps in a weight file, and how it is compressed."""
    held = {key: each for key, (each, *_) in op.inputs.items() if isinstance(each, Constant)}
    if op.type == "constexpr_lut_to_dense" and "lut" in held:
        shape = held["lut"].type.shape or (0,)
        entries = shape[-2] if len(shape) > 1 else shape[0]
        yield f"Palettized ({((entries or 1) - 1).bit_length()} bits)"
    if op.type == "constexpr_sparse_to_dense":
        yield "Sparse"
    for key, constant in held.items():
        is_packed = "shape" in held and key in ("indices", "mask")  # bytes, before iOS 18
        if constant.is_stored and not is_packed:
            yield _dtype(constant.type.dtype)


def _dtype(dtype: str) -> str:
    return dtype.capitalize().replace("Uint", "UInt")


def _precision(forms: Iterable[str]) -> str:
    names = sorted(set(forms))
    return f"Mixed ({', '.join(names)})" if len(names) > 1 else "".join(names)


def _schemas(part: Any) -> dict[str, Any]:
    signature = read_signature(part)
    return {
        f"{kind}Schema": [
            {"name": each.name, "shortDescription": each.shortDescription}
            | _feature(getattr(signature, f"{kind}s")[each.name], is_state=kind == "state")
            for each in getattr(part, kind)
        ]
        for kind in ("input", "output", "state")
    }


def _feature(feature: Feature, *, is_state: bool) -> dict[str, str]:
    """Every value is a string. An image's sizes have the width first."""
    order, noun = (-1, "size") if feature.color else (1, "shape")
    shape = (feature.shape or ())[::order]
    if feature.color:
        type, space = "Image", _COLORS[feature.color]
        is_color = feature.color in ("rgb", "bgr")
        label = "Color" if is_color else space
        entry = {"colorspace": space, "isColor": str(int(is_color))}
        entry |= {"width": str(shape[0]), "height": str(shape[1])}
    else:
        type = "State" if is_state else "MultiArray"
        label = _dtype(feature.dtype).replace("Float64", "Double")
        entry = {"dataType": label, "shape": json.dumps(shape)}
    formatted = f"{type} ({f'{label} {_times(shape)}'.strip()}){'?' * feature.optional}"
    entry |= {"type": type, "formattedType": formatted, "isOptional": str(int(feature.optional))}
    if ranges := feature.ranges[::order]:
        entry[f"{noun}Range"] = json.dumps(ranges)
        entry[f"{noun}Flexibility"] = _times(a if a == b else f"{a}...{b}" for a, b in ranges)
    elif shapes := [each[::order] for each in feature.enumerated]:
        entry[f"enumerated{noun.capitalize()}s"] = json.dumps(shapes)
        entry[f"{noun}Flexibility"] = " | ".join(map(_times, shapes))
    if not is_state:
        entry[f"has{noun.capitalize()}Flexibility"] = str(int(f"{noun}Flexibility" in entry))
    return entry


def _times(sizes: Iterable[object]) -> str:
    return " × ".join(map(str, sizes))
