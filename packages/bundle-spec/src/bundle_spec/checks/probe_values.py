"""Between a probe, which holds only arrays of numbers, and what a model takes and gives.

An image input is stored as [height, width]. A colour pixel is one int32, 0xFFRRGGBB, so its bytes
are Core ML's own 32BGRA. A grey one is an int32 from 0 to 255, or else a float32.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from bundle_spec.errors import BundleError
from mlprogram import Signature
from mlprogram.internal import as_image
from mlprogram.types import Array


def pack_image(path: Path, name: str, pixels: Array) -> Array:
    """`pixels` is as `np.asarray` gives a PIL image."""
    is_colour = pixels.ndim == 3 and pixels.shape[2] == 3
    if pixels.dtype == np.uint8 and is_colour:
        opaque = np.full((*pixels.shape[:2], 1), 255, np.uint8)
        return np.concatenate([pixels[..., ::-1], opaque], axis=2).view("<i4")[..., 0]
    if pixels.ndim == 2 and (pixels.dtype == np.uint8 or pixels.dtype.kind == "f"):
        return pixels.astype(np.int32 if pixels.dtype == np.uint8 else np.float32)
    raise BundleError(
        f"{path}: {name} is an image: expected uint8 [height, width, 3] or [height, width], as "
        f"np.asarray(image) gives; found {pixels.dtype} {list(pixels.shape)}."
    )


def _unpack_image(name: str, stored: Array) -> Any:
    if stored.dtype.kind == "f":
        return as_image(name, stored)
    if stored.min() >= 0:
        return as_image(name, stored.astype(np.uint8))
    return as_image(name, stored.view(np.uint8).reshape(*stored.shape, 4)[..., 2::-1])


def probe_array(data: bytes, entry: Any) -> Array:
    dtype = np.dtype(entry["dtype"]).newbyteorder("<")
    values = np.frombuffer(data, dtype, math.prod(entry["shape"]), entry["offset"])
    return values.reshape(entry["shape"])


def probe_input(data: bytes, entry: Any, name: str, signature: Signature) -> Any:
    array = probe_array(data, entry)
    return _unpack_image(name, array) if signature.inputs[name].dtype == "image" else array


def as_numbers(output: Any, labels: Callable[[], list[Any]]) -> Array:
    """An image as its pixels, and a classifier's probabilities in the order of its `labels`."""
    if isinstance(output, np.ndarray):
        return output
    if isinstance(output, dict):
        return np.array([output[label] for label in labels()], np.float32)
    return np.asarray(output.convert("RGB") if output.mode == "RGBA" else output, np.float32)
