"""Core ML's rules for the names, dtypes and shapes of inputs."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mlprogram.errors import InputError
from mlprogram.reader.signature import Feature
from mlprogram.types import Array, Shape

_ACCEPTED_DTYPES = frozenset(map(np.dtype, ("float16", "float32", "float64", "int8", "int32")))
_IMAGE_MODES = {"rgb": "RGB", "bgr": "RGB", "grayscale": "L", "grayscale_float16": "F"}


def check_inputs(
    features: Mapping[str, Feature], inputs: Mapping[str, Any], where: str
) -> dict[str, Any]:
    """The inputs as arrays and PIL images, or an error if Core ML would refuse them."""
    if unknown := [name for name in inputs if name not in features]:
        raise InputError(f"{where}: no input {unknown[0]!r}. It takes: {', '.join(features)}.")
    if missing := [n for n, f in features.items() if n not in inputs and not f.optional]:
        raise InputError(f"{where}: input {missing[0]!r} is missing.")
    checked: dict[str, Any] = {}
    shapes: dict[str, Shape] = {}
    for name, value in inputs.items():
        feature, place = features[name], f"{where}: input {name!r}"
        if feature.dtype == "image":
            checked[name] = _image(feature, value, place)
            shapes[name] = (value.height, value.width)
        else:
            checked[name] = _array(feature, value, place)
            shapes[name] = checked[name].shape
        if not _fits(feature, shapes[name]):
            found = list(shapes[name])
            raise InputError(f"{place}: expected shape {_shapes(feature)}, found {found}.")
    _check_pairing(features, shapes, where)
    return checked


def _array(feature: Feature, value: Any, where: str) -> Array:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{where}: expected an array of {feature.dtype}: {error}") from error
    if array.dtype not in _ACCEPTED_DTYPES:
        raise InputError(
            f"{where}: expected {feature.dtype}, found {array.dtype}, which Core ML refuses. "
            f"Pass it as .astype(np.{feature.dtype})."
        )
    return array


def _image(feature: Feature, value: Any, where: str) -> Any:
    mode = getattr(value, "mode", None)
    if not isinstance(mode, str):
        raise InputError(f"{where}: expected a PIL image, found {type(value).__name__}.")
    wanted = _IMAGE_MODES.get(feature.color or "", mode)
    if mode != wanted:
        raise InputError(
            f"{where}: expected an image of mode {wanted}, found {mode}. "
            f'Pass it as .convert("{wanted}").'
        )
    return value


def _fits(feature: Feature, shape: Shape) -> bool:
    if feature.enumerated:
        return shape in feature.enumerated
    if feature.ranges:
        return len(shape) == len(feature.ranges) and all(
            low <= size and (high is None or size <= high)
            for size, (low, high) in zip(shape, feature.ranges, strict=True)
        )
    return feature.shape is None or shape == feature.shape


def _shapes(feature: Feature) -> str:
    if feature.ranges:
        axes = (str(low) if low == high else f"{low}..{high or ''}" for low, high in feature.ranges)
        return f"[{', '.join(axes)}]"
    return " or ".join(str(list(shape or ())) for shape in feature.enumerated or [feature.shape])


def _check_pairing(features: Mapping[str, Feature], shapes: dict[str, Shape], where: str) -> None:
    """Enumerated shapes of several inputs pair up by index, not in every combination."""
    indices = {
        name: {i for i, shape in enumerate(features[name].enumerated) if shape == given}
        for name, given in shapes.items()
        if len(features[name].enumerated) > 1
    }
    if indices and not set.intersection(*indices.values()):
        found = ", ".join(f"{name} has entry {min(fits)}" for name, fits in indices.items())
        raise InputError(
            f"{where}: enumerated shapes pair up by their place in each input's list, "
            f"but {found}. Use the same entry for all of them."
        )
