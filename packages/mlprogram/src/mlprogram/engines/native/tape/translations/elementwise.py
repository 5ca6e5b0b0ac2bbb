"""Ops that work on each element alone, and activation functions."""

import math
from functools import partial

from mlprogram.engines.native.tape.tensors import BOOL, FLOAT, INT, Tensor
from mlprogram.engines.native.tape.translations.registry import TRANSLATIONS, translation

_SAME = (
    *("abs", "cos", "erf", "exp", "floor", "round", "sigmoid", "sin", "sqrt", "tanh"),
    *("add", "equal", "floor_div", "less", "less_equal", "maximum", "minimum", "mul", "sub"),
)
_OPERATIONS = {name: name.upper() for name in _SAME} | {
    "logical_and": "MINIMUM",
    "logical_or": "MAXIMUM",
    "real_div": "DIV",
}


def _same(operation: str, x: Tensor, y: Tensor | None = None) -> Tensor:
    return x.apply(operation) if y is None else x.apply(operation, y)


TRANSLATIONS.update({name: partial(_same, each) for name, each in _OPERATIONS.items()})


@translation
def cast(x: Tensor, dtype: str) -> Tensor:
    """fp16 is held as fp32, so a cast between the two is nothing."""
    if dtype in ("fp16", "fp32"):
        return x if x.dtype == FLOAT else x.apply("TO_FLOAT", dtype=FLOAT)
    if dtype == "bool":
        return logical_not(x.apply("EQUAL", 0))
    if dtype != "int32":
        raise NotImplementedError
    if x.dtype == BOOL:
        return x.apply("MAXIMUM", 0, dtype=INT)
    return x if x.dtype == INT else x.apply("TO_INT", dtype=INT)


@translation
def clip(x: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
    return x.apply("MAXIMUM", alpha).apply("MINIMUM", beta)


@translation
def gelu(x: Tensor, mode: str) -> Tensor:
    if mode == "SIGMOID_APPROXIMATION":
        return x * (x * 1.702).apply("SIGMOID")
    curves = {
        "EXACT": (x * math.sqrt(0.5)).apply("ERF"),
        "TANH_APPROXIMATION": (x * math.sqrt(2 / math.pi) * (x * 0.044715 * x + 1)).apply("TANH"),
    }
    return (curves[mode] + 1) * 0.5 * x


@translation
def greater(x: Tensor, y: Tensor) -> Tensor:
    return y.apply("LESS", x)


@translation
def greater_equal(x: Tensor, y: Tensor) -> Tensor:
    return y.apply("LESS_EQUAL", x)


@translation
def inverse(x: Tensor, epsilon: float) -> Tensor:
    return 1 / (x + epsilon)


@translation
def leaky_relu(x: Tensor, alpha: float) -> Tensor:
    return select(x.apply("LESS", 0), x * alpha, x)


@translation
def log(x: Tensor, epsilon: float) -> Tensor:
    return (x + epsilon).apply("LOG")


@translation
def logical_not(x: Tensor) -> Tensor:
    return x.apply("EQUAL", 0)


@translation
def not_equal(x: Tensor, y: Tensor) -> Tensor:
    return logical_not(x.apply("EQUAL", y))


@translation
def pow(x: Tensor, y: Tensor) -> Tensor:
    return x * x if y.op == "const" and y.shape == () and y.detail == 2 else x.apply("POW", y)


@translation
def relu(x: Tensor) -> Tensor:
    return x.apply("MAXIMUM", 0)


@translation
def rsqrt(x: Tensor, epsilon: float) -> Tensor:
    return 1 / (x + epsilon).apply("SQRT")


@translation
def select(cond: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if cond.dtype != BOOL:
        raise NotImplementedError
    return cond.apply("SELECT", a, b)


@translation
def silu(x: Tensor) -> Tensor:
    return x / ((x * -1).apply("EXP") + 1)


@translation
def square(x: Tensor) -> Tensor:
    return x * x


@translation
def threshold(x: Tensor, alpha: Tensor) -> Tensor:
    return x.apply("MAXIMUM", alpha)
