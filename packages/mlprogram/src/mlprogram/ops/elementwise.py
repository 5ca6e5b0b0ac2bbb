"""Ops that work on each element alone, with broadcasting."""

from collections.abc import Callable

import numpy as np

from mlprogram.ops.registry import op, register
from mlprogram.types import Array

_UNARY = {
    "abs": np.abs,
    "acos": np.arccos,
    "asin": np.arcsin,
    "atan": np.arctan,
    "atanh": np.arctanh,
    "ceil": np.ceil,
    "cos": np.cos,
    "cosh": np.cosh,
    "exp": np.exp,
    "exp2": np.exp2,
    "floor": np.floor,
    "logical_not": np.logical_not,
    "round": np.rint,
    "sign": np.sign,
    "sin": np.sin,
    "sinh": np.sinh,
    "sqrt": np.sqrt,
    "square": np.square,
    "tan": np.tan,
    "tanh": np.tanh,
}
_BINARY = {
    "add": np.add,
    "equal": np.equal,
    "floor_div": np.floor_divide,
    "greater": np.greater,
    "greater_equal": np.greater_equal,
    "less": np.less,
    "less_equal": np.less_equal,
    "logical_and": np.logical_and,
    "logical_or": np.logical_or,
    "logical_xor": np.logical_xor,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "mod": np.fmod,  # as Core ML runs it; coremltools folds constants as Python's % does
    "mul": np.multiply,
    "not_equal": np.not_equal,
    "pow": np.power,
    "real_div": np.true_divide,
    "sub": np.subtract,
}


def _unary(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    def handler(x: Array) -> Array:
        return function(x)

    return handler


def _binary(function: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    def handler(x: Array, y: Array) -> Array:
        return function(x, y)

    return handler


for _name, _one in _UNARY.items():
    register(_name, _unary(_one))
for _name, _two in _BINARY.items():
    register(_name, _binary(_two))


@op
def cast(x: Array, dtype: str) -> Array:
    return x  # every result is converted to its declared dtype


@op
def clip(x: Array, alpha: Array, beta: Array) -> Array:
    return np.clip(x, alpha, beta)


@op
def inverse(x: Array, epsilon: float = 1e-4) -> Array:
    return 1 / (x + epsilon)


@op
def log(x: Array, epsilon: float = 1e-45) -> Array:
    return np.log(x + epsilon)


@op
def rsqrt(x: Array, epsilon: float = 1e-12) -> Array:
    return 1 / np.sqrt(x + epsilon)


@op
def select(cond: Array, a: Array, b: Array) -> Array:
    return np.where(cond, a, b)


@op
def threshold(x: Array, alpha: Array) -> Array:
    return np.maximum(x, alpha)
