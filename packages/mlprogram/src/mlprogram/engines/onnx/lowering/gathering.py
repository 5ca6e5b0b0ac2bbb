"""Lookups. As in NumPy, a negative index counts from the end, and one out of range is an error."""

from mlprogram.engines.onnx.graph import Value, node
from mlprogram.engines.onnx.lowering.registry import lowering


@lowering
def gather(x: Value, indices: Value, axis: int, batch_dims: int, validate_indices: bool) -> Value:
    if batch_dims or validate_indices:
        raise NotImplementedError
    return node("Gather", x, indices, axis=axis)
