"""The op table.

A handler is a plain function with the op's own parameter names and defaults. Its annotations say
how it wants each argument, so `axis: int` gets an int rather than a rank-0 array.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from mlprogram.arrays import Array, compute_dtype
from mlprogram.reader.program import Op

Arrays = tuple[Array, ...]
Ints = tuple[int, ...]
Bools = tuple[bool, ...]
_Function = TypeVar("_Function", bound=Callable[..., Any])
_Converter = Callable[[Sequence[Any]], Any]

_CONVERTERS: dict[Any, _Converter] = {
    Any: lambda values: values[0],
    Array: lambda values: values[0],
    Arrays: tuple,
    Ints: lambda values: tuple(values[0].reshape(-1).tolist()),
    Bools: lambda values: tuple(values[0].reshape(-1).tolist()),
    int: lambda values: int(values[0].item()),
    float: lambda values: float(values[0].item()),
    bool: lambda values: bool(values[0].item()),
    str: lambda values: str(values[0].item()),
}
_CONVERTERS |= {kind | None: convert for kind, convert in _CONVERTERS.items()}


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
    takes_context: bool

    def convert(self, parameter: str, values: Sequence[Any]) -> Any:
        """The values bound to one parameter, in the form that the handler asks for."""
        return self.converters[parameter](values)

    def run(self, arguments: Mapping[str, Any], context: Context) -> list[Any]:
        """One value for each output. A handler returns a tuple if the op has several."""
        if self.takes_context:
            arguments = {**arguments, "context": context}
        returned = self.function(**arguments)
        results = returned if isinstance(returned, tuple) else (returned,)
        return [
            np.asarray(result, compute_dtype(output.type.dtype))
            if output.type.kind == "tensor"
            else result
            for output, result in zip(context.op.outputs, results, strict=True)
        ]


HANDLERS: dict[str, Handler] = {}


def op(function: _Function) -> _Function:
    """Register a handler under its own name, less any trailing underscore."""
    register(function.__name__.rstrip("_"), function)
    return function


def register(name: str, function: Callable[..., Any]) -> None:
    if name in HANDLERS:
        raise ValueError(f"{name} is registered twice")
    parameters = inspect.signature(function).parameters
    converters = {
        key: _CONVERTERS[parameter.annotation]
        for key, parameter in parameters.items()
        if key != "context"
    }
    HANDLERS[name] = Handler(function, converters, "context" in parameters)
