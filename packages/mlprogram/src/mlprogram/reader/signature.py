"""What a function takes and returns, as the model's description tells an app."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from mlprogram.types import Shape

_ARRAY_DTYPES = {
    65552: "float16",
    65568: "float32",
    65600: "float64",
    131080: "int8",
    131104: "int32",
}
_COLORS = {10: "grayscale", 20: "rgb", 30: "bgr", 40: "grayscale_float16"}


@dataclass(frozen=True, kw_only=True)
class Feature:
    """An input, an output or a state.

    `dtype` is NumPy's name for an array's; other features give their kind, such as "image".
    `shape` is the default shape, and None where the description leaves it open. A flexible input
    has either `ranges` (each axis's least and greatest length; None is unbounded) or `enumerated`.
    An image has a `color` ("rgb", "bgr", "grayscale" or "grayscale_float16"), and its shapes are
    [height, width]. An `optional` array that is left out is filled with `default`.
    """

    dtype: str
    shape: Shape | None = None
    ranges: tuple[tuple[int, int | None], ...] = ()
    enumerated: tuple[Shape, ...] = ()
    optional: bool = False
    default: float = 0
    color: str | None = None


@dataclass(frozen=True, kw_only=True)
class Signature:
    """A function's features, by name."""

    inputs: Mapping[str, Feature]
    outputs: Mapping[str, Feature]
    states: Mapping[str, Feature]


@dataclass(frozen=True, kw_only=True)
class Description:
    """What an app can know of a model without running it.

    `specification_version` 6, 7, 8, 9 and 10 mean iOS 15, 16, 17, 18 and 26.
    """

    specification_version: int
    default_function: str
    functions: Mapping[str, Signature]


def read_description(spec: Any) -> Description:
    """Read a `Model` message."""
    functions = {entry.name: read_signature(entry) for entry in spec.description.functions}
    return Description(
        specification_version=spec.specificationVersion,
        default_function=spec.description.defaultFunctionName if functions else "main",
        functions=functions or {"main": read_signature(spec.description)},
    )


def read_signature(description: Any) -> Signature:
    """Read a `ModelDescription` or a `FunctionDescription`."""
    return Signature(
        inputs=_features(description.input),
        outputs=_features(description.output),
        states=_features(description.state),
    )


def _features(messages: Iterable[Any]) -> dict[str, Feature]:
    return {message.name: _feature(message.type) for message in messages}


def _feature(message: Any) -> Feature:
    kind = message.WhichOneof("Type") or "unknown"
    if kind == "imageType":
        return _image(message.imageType)
    if kind not in ("multiArrayType", "stateType"):
        return Feature(dtype=kind.removesuffix("Type"), optional=message.isOptional)
    array = message.stateType.arrayType if kind == "stateType" else message.multiArrayType
    default = array.WhichOneof("defaultOptionalValue")
    return Feature(
        dtype=_ARRAY_DTYPES.get(array.dataType, "unknown"),
        shape=tuple(array.shape) or None,
        ranges=tuple(map(_range, array.shapeRange.sizeRanges)),
        enumerated=tuple(tuple(entry.shape) for entry in array.enumeratedShapes.shapes),
        optional=message.isOptional,
        default=getattr(array, default) if default else 0,
    )


def _image(image: Any) -> Feature:
    axes = (image.imageSizeRange.heightRange, image.imageSizeRange.widthRange)
    return Feature(
        dtype="image",
        shape=(image.height, image.width),
        ranges=tuple(map(_range, axes)) if image.HasField("imageSizeRange") else (),
        enumerated=tuple((size.height, size.width) for size in image.enumeratedSizes.sizes),
        color=_COLORS.get(image.colorSpace),
    )


def _range(axis: Any) -> tuple[int, int | None]:
    return axis.lowerBound, None if axis.upperBound < 0 else axis.upperBound
