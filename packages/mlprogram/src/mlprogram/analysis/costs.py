"""What a function costs on any device, counted from its program."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from mlprogram.analysis.dataflow import Dataflow, reading
from mlprogram.analysis.loops import repeats
from mlprogram.dtypes import SUB_BYTE_BITS, storage_dtype
from mlprogram.reader.mlpackage.package import Package
from mlprogram.reader.program import Constant, Op, Type
from mlprogram.types import ModelSource

_LEAST_WEIGHT = 10  # values; coremltools too takes anything smaller for an op's setting


@dataclass(frozen=True, kw_only=True)
class Cost:
    """One call of one function.

    `weight_bytes` are as stored, so compressed, and count a weight once however often it is used.
    `ops` leaves out constants. If `exact` is false, `multiply_adds` is a lower bound: a flexible
    axis was counted as 1, or the ops of a branch, or of a loop whose inputs end it, as run once.
    """

    weight_bytes: int
    state_bytes: int
    multiply_adds: int
    ops: int
    exact: bool


def count_cost(path: ModelSource) -> dict[str, Cost]:
    """The cost of each function of a `.mlpackage` or a `.mlmodelc`. No weight is read."""
    package = Package(path, weights="optional")
    costs = {}
    for name in package.description.functions:
        with reading(package.path, name):
            costs[name] = _cost(Dataflow(package.function(name)))
    return costs


def _cost(flow: Dataflow) -> Cost:
    weights = {
        argument.key: argument.type
        for op in flow.function.body.walk()
        for arguments in op.inputs.values()
        for argument in arguments
        if isinstance(argument, Constant) and _is_weight(argument.type)
    }
    states = (each.type for each in flow.function.body.inputs if each.type.kind == "state")
    factors = _all_factors(flow).values()
    return Cost(
        weight_bytes=sum(map(byte_size, weights.values())),
        state_bytes=sum(map(byte_size, states)),
        multiply_adds=sum(map(_product, factors)),
        ops=len(flow.ops),
        exact=not any(None in each for each in factors),
    )


def multiply_adds(flow: Dataflow) -> dict[Op, int]:
    """Those of each product, convolution, attention and recurrent layer, in one call."""
    return {op: count for op, each in _all_factors(flow).items() if (count := _product(each))}


def _all_factors(flow: Dataflow) -> dict[Op, tuple[int | None, ...]]:
    times = repeats(flow)
    return {op: (*_factors(op, flow), times.get(op, 1)) for op in flow.ops}


def byte_size(type: Type) -> int:
    bits = SUB_BYTE_BITS.get(type.dtype) or 8 * storage_dtype(type.dtype).itemsize
    return (_product(type.shape or ()) * bits + 7) // 8


def contraction(op: Op, flow: Dataflow) -> int | None:
    """The length of the axis that a `linear`, `matmul` or `einsum` sums over."""
    operand = {"einsum": "values", "linear": "weight", "matmul": "x"}[op.type]
    x = flow.shape(op, operand) or (None,)
    return x[-2] if len(x) > 1 and flow.value(op, "transpose_x") else x[-1]


def _factors(op: Op, flow: Dataflow) -> tuple[int | None, ...]:
    """Lengths whose product is the op's multiply-adds."""
    result = (op.outputs[0].type.shape or ()) if op.outputs else ()
    match op.type:
        case "einsum" | "linear" | "matmul":
            return (*result, contraction(op, flow))
        case "conv" | "conv_quantized":
            return (*result, *flow.shape(op, "weight")[1:])
        case "conv_transpose":
            return (*flow.shape(op, "x"), *flow.shape(op, "weight")[1:])
        case "scaled_dot_product_attention":
            keys, values = flow.shape(op, "key"), flow.shape(op, "value")
            return (*result[:-1], *keys[-2:-1], _product(keys[-1:]) + _product(values[-1:]))
        case "gru" | "lstm" | "rnn":
            matrices = [name for name in op.inputs if name.startswith("weight_")]
            return (*flow.shape(op, "x")[:2], sum(_product(flow.shape(op, m)) for m in matrices))
    return (0,)


def _product(sizes: Iterable[int | None]) -> int:
    return math.prod(1 if size is None else size for size in sizes)


def _is_weight(type: Type) -> bool:
    is_numeric = type.kind == "tensor" and type.dtype != "string"
    return is_numeric and _product(type.shape or ()) >= _LEAST_WEIGHT
