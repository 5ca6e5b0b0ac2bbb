"""The table of lowerings.

A lowering takes the arguments of its op's NumPy handler, with Values for arrays and with the
handler's defaults filled in. It raises NotImplementedError for a form that it leaves to NumPy.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from mlprogram import ops
from mlprogram.dtypes import compute_dtype
from mlprogram.engines.numpy.plan import Operand, Step, defaults
from mlprogram.engines.onnx.graph import Value, constant

_Function = TypeVar("_Function", bound=Callable[..., Any])

LOWERINGS: dict[str, Callable[..., Any]] = {}

_MOVING = {
    *("cast", "concat", "expand_dims", "gather", "identity", "reshape", "select"),
    *("slice_by_index", "slice_by_size", "split", "squeeze", "stack", "tile", "transpose"),
}
_EXACT = {
    *("add", "maximum", "minimum", "mul", "sub"),
    *("equal", "greater", "greater_equal", "less", "less_equal", "not_equal"),
}
_DTYPES = {
    **dict.fromkeys(_MOVING, ("float32", "int32", "bool")),
    **dict.fromkeys(_EXACT, ("float32", "int32")),
    "scaled_dot_product_attention": ("float32", "bool"),
}
"""Other ops take only floats: the two libraries divide, round and sum integers differently."""


def lowering(function: _Function) -> _Function:
    LOWERINGS[function.__name__] = function
    return function


def lower(step: Step, find: Callable[[str], Value]) -> tuple[Value, ...] | None:
    """A step's results, or None if NumPy must run it. `find` gives a variable's value."""
    types = [output.type for output in step.op.outputs]
    if step.op.type not in LOWERINGS or any(
        type.dtype not in ("float16", "float32", "int32", "bool") or 0 in (type.shape or ())
        for type in types
    ):
        return None
    try:
        returned = LOWERINGS[step.op.type](**_arguments(step, find))
        results = returned if isinstance(returned, tuple) else (returned,)
        for result, type in zip(results, types, strict=True):
            if result.shape is None:
                result.shape, result.dtype = type.shape, compute_dtype(type.dtype)
    except (NotImplementedError, *ops.FAILURES):  # NumPy explains arguments that make no sense
        return None
    return results


def _arguments(step: Step, find: Callable[[str], Value]) -> dict[str, Any]:
    def tensor(operand: Operand) -> Value:
        value = find(operand) if isinstance(operand, str) else constant(operand)
        if value.dtype.name not in _DTYPES.get(step.op.type, ("float32",)) or 0 in value.sizes:
            raise NotImplementedError
        return value

    converters = ops.HANDLERS[step.op.type].converters
    arguments = defaults(step.op.type) | {name: tensor(each) for name, each in step.direct}
    for name, given in (*step.fixed.items(), *step.variable.items()):
        if converters[name] is tuple:
            arguments[name] = tuple(tensor(each) for each in given)
        elif isinstance(given, np.ndarray):
            arguments[name] = tensor(given)
        elif name in step.fixed:
            arguments[name] = given
        elif (step.op.type, name) == ("reshape", "shape"):
            arguments[name] = tensor(given[0])
        else:
            raise NotImplementedError(f"{name} is not known until the call")
    return arguments
