"""Ops that work on each element alone, with broadcasting."""

from functools import partial

from mlprogram.engines.onnx.encoding import ELEMENT_TYPES
from mlprogram.engines.onnx.graph import Value, node
from mlprogram.engines.onnx.lowering.registry import LOWERINGS, lowering

_SAME_IN_ONNX = {
    "abs": "Abs",
    "add": "Add",
    "ceil": "Ceil",
    "cos": "Cos",
    "equal": "Equal",
    "erf": "Erf",
    "exp": "Exp",
    "floor": "Floor",
    "greater": "Greater",
    "greater_equal": "GreaterOrEqual",
    "less": "Less",
    "less_equal": "LessOrEqual",
    "maximum": "Max",
    "minimum": "Min",
    "mul": "Mul",
    "pow": "Pow",
    "real_div": "Div",
    "round": "Round",
    "sigmoid": "Sigmoid",
    "sign": "Sign",
    "sin": "Sin",
    "sqrt": "Sqrt",
    "sub": "Sub",
    "tanh": "Tanh",
}


def _same(op: str, x: Value, y: Value | None = None) -> Value:
    return node(op, x, y)


LOWERINGS.update({name: partial(_same, op) for name, op in _SAME_IN_ONNX.items()})


@lowering
def cast(x: Value, dtype: str) -> Value:
    """fp16 is held as fp32, so a cast between the two is nothing."""
    wanted = {"fp16": "float32", "fp32": "float32", "int32": "int32", "bool": "bool"}[dtype]
    if wanted == "int32" and x.dtype.kind == "f":  # they differ on what is out of range
        raise NotImplementedError
    return x if x.dtype == wanted else node("Cast", x, to=ELEMENT_TYPES[wanted])


@lowering
def clip(x: Value, alpha: Value, beta: Value) -> Value:
    return node("Min", node("Max", x, alpha), beta)


@lowering
def inverse(x: Value, epsilon: float) -> Value:
    return node("Reciprocal", x + epsilon)


@lowering
def log(x: Value, epsilon: float) -> Value:
    return node("Log", x + epsilon)


@lowering
def not_equal(x: Value, y: Value) -> Value:
    return node("Not", node("Equal", x, y))


@lowering
def rsqrt(x: Value, epsilon: float) -> Value:
    return node("Reciprocal", node("Sqrt", x + epsilon))


@lowering
def select(cond: Value, a: Value, b: Value) -> Value:
    if a.dtype == bool:
        raise NotImplementedError
    return node("Where", cond, a, b)


@lowering
def square(x: Value) -> Value:
    return x * x


@lowering
def threshold(x: Value, alpha: Value) -> Value:
    return node("Max", x, alpha)
