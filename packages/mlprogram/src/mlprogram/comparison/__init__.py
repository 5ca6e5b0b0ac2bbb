"""Two forms of one model, run side by side, to find the op that makes them differ."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from mlprogram.comparison.lockstep import Lockstep
from mlprogram.comparison.stepping import Allowance, Stepper
from mlprogram.differences import Comparison, combine
from mlprogram.errors import InputError, UnsupportedError
from mlprogram.reader.signature import Feature
from mlprogram.types import Engine, StrPath


def compare(
    reference: StrPath,
    candidate: StrPath,
    inputs: Mapping[str, Any] | Iterable[Mapping[str, Any]],
    *,
    function: str | None = None,
    engine: Engine = "numpy",
    reference_engine: Engine = "numpy",
) -> Comparison:
    """Each op's own error in `candidate`, and the error that has accumulated up to it.

    `inputs` is one call, or several that share a state. A value under a state's name is written
    to that state before the call. `engine` runs the candidate: give one path twice to compare
    two engines.
    """
    allowance = Allowance()
    first = Stepper(reference, function, reference_engine, allowance)
    second = Stepper(candidate, function, engine, allowance)
    pair = Lockstep(first, second, second.path.absolute().name)
    states = first.make_state(), second.make_state()
    calls = 0
    for call in [inputs] if isinstance(inputs, Mapping) else inputs:
        given = {}
        for name, value in call.items():
            if name in first.signature.states:
                for state in states:
                    state.write_state(name, _as_state(name, value))
            else:
                given[name] = _as_input(name, value, first.signature.inputs.get(name))
        pair.predict((given, given), states)
        calls += 1
    if not calls:
        raise InputError("inputs: expected at least one call, found none.")
    return combine([pair.result()])


def _as_state(name: str, value: Any) -> Any:
    if (array := np.asarray(value)).dtype.kind not in "biuf":
        raise InputError(f"state {name!r}: expected numbers, found {array.dtype}.")
    return array.astype(np.float32)


def _as_input(name: str, value: Any, feature: Feature | None) -> Any:
    """Saved arrays are often int64 or bool, which Core ML refuses, or the pixels of an image."""
    if feature is None or not isinstance(value, np.ndarray):
        return value
    if feature.dtype == "image":
        return _as_image(name, value)
    if value.dtype.kind in "biu" and np.array_equal(narrow := value.astype(np.int32), value):
        return narrow
    return value


def _as_image(name: str, pixels: Any) -> Any:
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
