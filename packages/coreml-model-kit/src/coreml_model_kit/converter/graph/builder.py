"""The one door to the MIL Builder: it names each op after its layer, and stores weights once.

While no function is being written, an op is computed at once in NumPy, in fp32. So the code that
writes a graph can also run on arrays.
"""

import hashlib
import importlib
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from coreml_model_kit.converter.compression.forms import Palettized, Quantized, Weight
from mlprogram.internal import import_coremltools, run_op
from mlprogram.types import Array

ct = import_coremltools()
mil = importlib.import_module("coremltools.converters.mil.mil")

# The Builder's own, for which it would write a constant at each op.
_DEFAULTS = {
    "concat": {"interleave": False},
    "matmul": {"transpose_x": False, "transpose_y": False},
}


@dataclass
class _Function:
    """What is known of the function being written."""

    share_weights: bool
    share_settings: bool
    scopes: list[str] = field(default_factory=list)
    names: Counter[str] = field(default_factory=Counter)
    # By id; the weight is held too, so that its id is not reused.
    constants: dict[int, tuple[Weight, Any]] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)  # by their `repr`


_function: ContextVar[_Function | None] = ContextVar("function", default=None)


@contextmanager
def writing_function(*, share_weights: bool, share_settings: bool) -> Iterator[None]:
    """With `share_settings`, ops that take the same axis, shape or number take one constant."""
    token = _function.set(_Function(share_weights, share_settings))
    try:
        yield
    finally:
        _function.reset(token)


@contextmanager
def scope(name: object) -> Iterator[None]:
    """Name the ops inside after a layer, so that a fault or a lint finding can point at it."""
    function = _function.get()
    scopes = function.scopes if function else []
    scopes.append(re.sub(r"\W", "_", str(name)))
    try:
        yield
    finally:
        scopes.pop()


def add_op(op_type: str, **arguments: Any) -> Any:
    """Add an op named like `h_3_attn_matmul_1`, and return its variable or variables."""
    if not (function := _function.get()):
        return arguments["val"] if op_type == "const" else run_op(op_type, **arguments)
    if function.share_settings and op_type == "const" and not np.ndim(arguments["val"]):
        return _setting(function, arguments["val"])
    if function.share_settings and op_type != "const":
        arguments = _with_shared_settings(function, op_type, arguments)
    stem = "_".join([*function.scopes, op_type])
    name = f"{stem}_{function.names[stem]}"
    function.names[stem] += 1
    return getattr(mil.Builder, op_type)(**arguments, name=name)


def _with_shared_settings(
    function: _Function, op_type: str, arguments: dict[str, Any]
) -> dict[str, Any]:
    """The Builder would write a constant for each, and those would be half of the program."""
    shared = {
        name: _setting(function, value) if _can_share(name, value) else value
        for name, value in (_DEFAULTS.get(op_type, {}) | arguments).items()
    }
    if op_type == "concat":  # of a slice's bounds, say, which are mostly the same few numbers
        shared["values"] = [
            _setting(function, value) if isinstance(value, np.ndarray) else value
            for value in arguments["values"]
        ]
    if op_type == "linear" and "bias" not in shared:  # it would store zeros for each such op
        weight = arguments["weight"]
        shared["bias"] = add_weight(_zeros(weight.shape[0], weight.dtype))
    return shared


def _can_share(name: str, value: Any) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, int | float | str) for item in items):
        return False
    # coremltools writes over a slice's negative bounds, with their places in that op's input.
    return name not in ("begin", "end") or min(items) >= 0


def _setting(function: _Function, value: Any) -> Any:
    if (key := f"{type(value)} {value!r}") not in function.settings:
        name = f"k{len(function.settings)}"
        function.settings[key] = mil.Builder.const(val=value, name=name)
    return function.settings[key]


@cache
def _zeros(count: int, dtype: Any) -> Array:
    return np.zeros(count, mil.types.nptype_from_builtin(dtype))


def add_weight(weight: Weight) -> Any:
    """The variable for a weight. A weight that is used twice, such as a tied head, has one."""
    if not (function := _function.get()):
        return np.asarray(weight, np.float32)
    constants = function.constants
    if id(weight) not in constants:
        constants[id(weight)] = (weight, _expand(weight))
    return constants[id(weight)][1]


def _expand(weight: Weight) -> Any:
    ones = (1,) * len(weight.shape)
    if isinstance(weight, Palettized):
        indices = _store(_as_type(weight.indices, f"uint{weight.bits}"))
        palette = _store(weight.palette.reshape(-1, *ones[1:], 2**weight.bits, 1))
        return add_op("constexpr_lut_to_dense", indices=indices, lut=palette)
    if isinstance(weight, Quantized):
        data = _store(_as_type(weight.values, f"int{weight.bits}"))
        scale = _store(weight.scales.reshape(-1, *ones[1:]))
        return add_op("constexpr_blockwise_shift_scale", data=data, scale=scale)
    return _store(weight)


def _as_type(array: Array, dtype: str) -> Array:
    """coremltools marks sub-byte types in a dtype's metadata."""
    return array.view(mil.types.nptype_from_builtin(mil.types.string_to_builtin(dtype)))


def _store(array: Array) -> Any:
    variable = add_op("const", val=array)
    if (function := _function.get()) and function.share_weights:
        # Constants with one id share their bytes unchecked, so the id comes from the content.
        digest = hashlib.blake2b(np.ascontiguousarray(array).data).hexdigest()
        variable.op.weight_id = f"{variable.sym_type.__type_info__()} {digest}"
    return variable
