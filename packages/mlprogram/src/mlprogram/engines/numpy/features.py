"""Between what a caller passes and gets, and the tensors of a program. For portable engines."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mlprogram.dtypes import compute_dtype, round_to_fp16
from mlprogram.errors import UnsupportedError
from mlprogram.reader.program import Function
from mlprogram.reader.signature import Feature, Signature
from mlprogram.types import Array

Round = Callable[[Array], Array]
"""An engine's quickest way to `round_to_fp16`."""


def program_inputs(
    function: Function, signature: Signature, inputs: Mapping[str, Any], round: Round
) -> dict[str, Array]:
    """Checked inputs as new arrays in the program's dtypes. Optional ones get their defaults."""
    tensors = {}
    for variable in function.body.inputs:
        if (feature := signature.inputs.get(variable.name)) is None:
            continue
        value = inputs.get(variable.name)
        if value is None:
            value = np.full(feature.shape or (), feature.default)
        elif feature.color is not None:
            value = _pixels(value, feature.color, len(variable.type.shape or ()))
        value = _held_as(value, variable.type.dtype, round)
        tensors[variable.name] = value.reshape(()) if variable.type.shape == () else value
    return tensors


def caller_outputs(
    signature: Signature, results: Mapping[str, Any], round: Round
) -> dict[str, Any]:
    """A program's results as coremltools returns them. None shares memory with the engine."""
    return {name: _output(results[name], each, round) for name, each in signature.outputs.items()}


def _output(value: Any, feature: Feature, round: Round) -> Any:
    if feature.color is not None:
        return _image(value, feature.color)
    if feature.dtype == "dictionary":
        return value
    if feature.dtype in ("string", "int64"):  # a class label
        return value.item()
    return np.atleast_1d(_held_as(value, feature.dtype, round))


def _held_as(array: Array, dtype: str, round: Round) -> Array:
    """A dense copy of `array` that holds only what a feature of this dtype can."""
    rounded = round(array) if dtype == "float16" else array
    return rounded.astype(compute_dtype(dtype), order="C", copy=rounded is array)


def _pixels(image: Any, color: str, rank: int) -> Array:
    """[1, channels, height, width], or as many of the last axes as the program takes."""
    planes = np.moveaxis(np.atleast_3d(np.asarray(image)), -1, 0)
    if color == "bgr":
        planes = planes[::-1]
    elif color == "grayscale_float16":
        planes = round_to_fp16(planes)
    return planes.reshape((1, *planes.shape)[-rank:])


def _image(tensor: Array, color: str) -> Any:
    try:
        from PIL import Image
    except ImportError as error:
        raise UnsupportedError("An image output needs Pillow: pip install pillow") from error
    planes = tensor.reshape(-1, *tensor.shape[-2:])
    if color == "grayscale_float16":
        return Image.fromarray(round_to_fp16(planes[0]))
    planes = np.rint(np.clip(planes, 0, 255)).astype(np.uint8)
    if color == "grayscale":
        return Image.fromarray(planes[0])
    rgb = np.moveaxis(planes[::-1] if color == "bgr" else planes, 0, -1)
    return Image.fromarray(rgb).convert("RGBA")  # as coremltools returns colour images
