"""The op table.

A handler is a plain function with the op's own parameter names and defaults. Its annotations say
how it wants each argument, so `axis: int` gets an int rather than a rank-0 array.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, TypeVar

import numpy as np

from mlprogram.dtypes import compute_dtype
from mlprogram.reader.program import Op
from mlprogram.types import Array

Arrays = tuple[Array, ...]
Ints = tuple[int, ...]
Bools = tuple[bool, ...]
_Function = TypeVar("_Function", bound=Callable[..., Any])
_Converter = Callable[[Sequence[Any]], Any]

_AS_IS: _Converter = itemgetter(0)
_CONVERTERS: dict[Any, _Converter] = {
    Any: _AS_IS,
    Array: _AS_IS,
    Arrays: tuple,
    Ints: lambda values: tuple(values[0].reshape(-1).tolist()),
    Bools: lambda values: tuple(values[0].reshape(-1).tolist()),
    int: lambda values: int(values[0].item()),
    float: lambda values: float(values[0].item()),
    bool: lambda values: bool(values[0].item()),
    str: lambda values: str(values[0].item()),
}
_CONVERTERS |= {kind | None: convert for kind, convert in _CONVERTERS.items()}

FAILURES = (ArithmeticError, AttributeError, LookupError, MemoryError, TypeError, ValueError)
"""What a handler raises, mostly through NumPy, for arguments that do not fit its op."""


def explain(failure: Exception) -> str:
    if isinstance(failure, KeyError):
        return f"{failure} is not one of its choices"
    return str(failure).strip(" .") or "there is not enough memory"


@dataclass(frozen=True, slots=True)
class Context:
    """Given to a handler that has a `context` parameter. `blocks` runs the op's nested blocks."""

    op: Op
    opset: int
    blocks: Sequence[Callable[..., list[Any]]] = ()


@dataclass(frozen=True, slots=True)
class Handler:
    function: Callable[..., Any]
    converters: Mapping[str, _Converter]
    required: frozenset[str]
    takes_context: bool

    def convert(self, parameter: str, values: Sequence[Any]) -> Any:
        """The values bound to one parameter, in the form that the handler asks for."""
        return self.converters[parameter](values)

    def takes_as_is(self, parameter: str) -> bool:
        return self.converters[parameter] is _AS_IS

    def run(self, arguments: Mapping[str, Any], context: Context) -> list[Any]:
        """One value for each output. A handler returns a tuple if the op has several."""
        if self.takes_context:
            arguments = {**arguments, "context": context}
        returned = self.function(**arguments)
        outputs = context.op.outputs
        if len(outputs) == 1 and isinstance(returned, np.ndarray):  # the usual case, kept quick
            return [np.asarray(returned, compute_dtype(outputs[0].type.dtype))]
        results = returned if isinstance(returned, tuple) else (returned,)
        return [
            np.asarray(result, compute_dtype(output.type.dtype))
            if output.type.kind == "tensor"
            else result
            for output, result in zip(outputs, results, strict=True)
        ]


HANDLERS: dict[str, Handler] = {}


def op(function: _Function) -> _Function:
    """Register a handler under its own name, less any trailing underscore."""
    register(function.__name__.rstrip("_"), function)
    return function


def register(name: str, function: Callable[..., Any]) -> None:
    if name in HANDLERS:
        raise ValueError(f"{name} is registered twice")
    parameters = dict(inspect.signature(function).parameters)
    takes_context = parameters.pop("context", None) is not None
    converters = {key: _CONVERTERS[each.annotation] for key, each in parameters.items()}
    required = frozenset(key for key, each in parameters.items() if each.default is each.empty)
    HANDLERS[name] = Handler(function, converters, required, takes_context)


def run_op(op_type: str, **arguments: Any) -> Any:
    """One op that needs no context, on arrays and plain values. An op of several outputs gives a
    tuple."""
    handler = HANDLERS[op_type]
    given = {
        name: handler.convert(
            name, value if handler.converters[name] is tuple else [np.asarray(value)]
        )
        for name, value in arguments.items()
    }
    return handler.function(**given)
