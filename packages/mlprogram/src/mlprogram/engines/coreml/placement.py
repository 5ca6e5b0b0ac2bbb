"""Where Core ML means to run each op, from its compute plan. macOS only."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mlprogram.engines.coreml.compiler import compiled_copy, require_core_ml
from mlprogram.engines.coreml.model import COMPUTE_UNIT_NAMES
from mlprogram.errors import PackageError
from mlprogram.reader.describe import describe
from mlprogram.reader.mlmodelc import is_compiled
from mlprogram.types import ComputeUnits, StrPath

_DEVICES = {
    "MLNeuralEngineComputeDevice": "neural_engine",
    "MLGPUComputeDevice": "gpu",
    "MLCPUComputeDevice": "cpu",
}


@dataclass(frozen=True, kw_only=True)
class PlacedOp:
    """`device` is "neural_engine", "gpu" or "cpu", and `supported` those that could take the op."""

    name: str
    type: str
    device: str
    supported: tuple[str, ...]
    share: float


@dataclass(frozen=True, kw_only=True)
class Placement:
    """One function. `shares` divides Core ML's estimate of its cost among the three devices.

    It is empty if Core ML gave no estimate.
    """

    shares: Mapping[str, float]
    ops: tuple[PlacedOp, ...]


def read_placement(
    path: StrPath, *, compute_units: ComputeUnits = "cpuAndNeuralEngine"
) -> dict[str, Placement]:
    """This Mac's plan for each function of a `.mlpackage` or a `.mlmodelc`."""
    ct = require_core_ml("Reading a compute plan")
    path = Path(path)
    functions = describe(path).functions
    compiled = path if is_compiled(path) else compiled_copy(path)
    units = ct.ComputeUnit[COMPUTE_UNIT_NAMES[compute_units]]
    try:
        plan = ct.models.compute_plan.MLComputePlan.load_from_path(str(compiled), units)
    except Exception as error:  # coremltools raises bare Exceptions
        raise PackageError(
            f"{path}: Core ML gave no compute plan for {compute_units}: {error} "
            "It needs macOS 14.4 or later, and a package that loads: lint it."
        ) from error
    planned = plan.model_structure.program.functions if plan.model_structure.program else {}
    return {
        name: _placement(plan, list(_walk(planned[name].block)) if name in planned else [])
        for name in functions
    }


def _walk(block: Any) -> Iterator[Any]:
    for operation in block.operations:
        yield operation
        for inner in operation.blocks:
            yield from _walk(inner)


def _placement(plan: Any, operations: list[Any]) -> Placement:
    ops = []
    for operation in operations:
        usage = plan.get_compute_device_usage_for_mlprogram_operation(operation)
        if usage is None:  # a constant
            continue
        cost = plan.get_estimated_cost_for_mlprogram_operation(operation)
        ops.append(
            PlacedOp(
                name=operation.outputs[0].name if operation.outputs else operation.operator_name,
                type=operation.operator_name.rpartition(".")[2],  # "ios18.linear"
                device=_device(usage.preferred_compute_device),
                supported=tuple(map(_device, usage.supported_compute_devices)),
                share=0.0 if cost is None else cost.weight,
            )
        )
    total = sum(op.share for op in ops)
    if not total:
        return Placement(shares={}, ops=tuple(ops))
    # Core ML's weights need not add up to 1 within one function.
    return Placement(
        shares={
            d: sum(op.share for op in ops if op.device == d) / total for d in _DEVICES.values()
        },
        ops=tuple(replace(op, share=op.share / total) for op in ops),
    )


def _device(device: Any) -> str:
    name = type(device).__name__
    return _DEVICES.get(name, name)
