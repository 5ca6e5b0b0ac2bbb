"""Arrays as people save them, made into a call that Core ML takes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mlprogram.engines.base import State
from mlprogram.errors import InputError, UnsupportedError
from mlprogram.reader.signature import Feature, Signature
from mlprogram.types import Array


def prepare_call(signature: Signature, call: Mapping[str, Any], *states: State) -> dict[str, Any]:
    """The call's inputs. A value under a state's name is written to each of `states` instead."""
    inputs = {}
    for name, value in call.items():
        if name in signature.states:
            for state in states:
                state.write_state(name, _as_state(name, value))
        else:
            inputs[name] = _as_input(name, value, signature.inputs.get(name))
    return inputs


def _as_state(name: str, value: Any) -> Array:
    if (array := np.asarray(value)).dtype.kind not in "biuf":
        raise InputError(f"state {name!r}: expected numbers, found {array.dtype}.")
    return array.astype(np.float32)


def _as_input(name: str, value: Any, feature: Feature | None) -> Any:
    """Saved arrays are often int64 or bool, which Core ML refuses, or the pixels of an image."""
    if feature is None or not isinstance(value, np.ndarray):
        return value
    if feature.dtype == "image":
        return as_image(name, value)
    if value.dtype.kind in "biu" and np.array_equal(narrow := value.astype(np.int32), value):
        return narrow
    return value


def as_image(name: str, pixels: Array) -> Any:
    try:
        from PIL import Image
    except ImportError as error:
        raise UnsupportedError("An image input needs Pillow: pip install pillow") from error
    try:
        return Image.fromarray(pixels)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"input {name!r}: expected an image, as uint8 [height, width, 3] or [height, width]; "
            f"found {pixels.dtype} {list(pixels.shape)}."
        ) from error
