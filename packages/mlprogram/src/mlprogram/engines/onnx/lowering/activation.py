"""Activation functions."""

from mlprogram.engines.onnx.graph import Value, node
from mlprogram.engines.onnx.lowering.registry import lowering
from mlprogram.engines.onnx.lowering.transposes import swapped


@lowering
def gelu(x: Value, mode: str) -> Value:
    if mode == "SIGMOID_APPROXIMATION":
        return node("com.microsoft.QuickGelu", x, alpha=1.702)
    return node("Gelu", x, approximate={"EXACT": "none", "TANH_APPROXIMATION": "tanh"}[mode])


@lowering
def leaky_relu(x: Value, alpha: float) -> Value:
    return node("LeakyRelu", x, alpha=alpha)


@lowering
def relu(x: Value) -> Value:
    return node("Max", x, 0.0)


@lowering
def silu(x: Value) -> Value:
    return node("com.microsoft.QuickGelu", x, alpha=1.0)


@lowering
def softmax(x: Value, axis: int) -> Value:
    if axis % x.rank == x.rank - 2:  # the kernel works along the last axis, and would copy twice
        return swapped(node("Softmax", swapped(x, x.rank), axis=-1), x.rank)
    return node("Softmax", x, axis=axis % x.rank - x.rank)
