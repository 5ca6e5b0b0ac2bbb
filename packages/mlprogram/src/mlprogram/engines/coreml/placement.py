"""Where Core ML means to run each op, from its compute plan. macOS only."""

import json
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mlprogram.engines.coreml.compiler import compile_package, compiled_copy, require_core_ml
from mlprogram.engines.coreml.model import COMPUTE_UNIT_NAMES
from mlprogram.errors import PackageError
from mlprogram.reader.mlpackage.package import Package
from mlprogram.toolchain import import_coremltools
from mlprogram.types import ComputeUnits, StrPath

_AUTHOR = "com.apple.CoreML"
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
    """This Mac's plan for each function of a `.mlpackage` or a `.mlmodelc`.

    coremltools can ask only for the default function's, so each other is compiled by itself.
    """
    require_core_ml("Reading a compute plan")
    package = Package(path)
    placements = {}
    for name in package.description.functions:
        if name == package.description.default_function:
            compiled = package.path if package.compiled else compiled_copy(package.path)
            placements[name] = _planned(package.path, compiled, name, compute_units)
            continue
        with tempfile.TemporaryDirectory() as scratch:
            alone = Path(scratch, f"{package.path.stem}.mlpackage")
            _write_alone(package, name, alone)
            compile_package(alone, compiled := alone.with_suffix(".mlmodelc"))
            placements[name] = _planned(f"{package.path}:{name}", compiled, "main", compute_units)
    return placements


def _write_alone(package: Package, function: str, path: Path) -> None:
    """A plain package whose `main` is this function. Its weights are links to the original's."""
    spec = type(package.spec)(specificationVersion=package.spec.specificationVersion)
    (described,) = (each for each in package.spec.description.functions if each.name == function)
    for field, value in described.ListFields():
        if field.name in ("input", "output", "state"):
            getattr(spec.description, field.name).extend(value)
        elif field.name != "name":  # a classifier's outputs
            setattr(spec.description, field.name, value)
    spec.mlProgram.version = 1
    spec.mlProgram.functions["main"].CopyFrom(package.message(function))

    folder = path / "Data" / _AUTHOR
    folder.mkdir(parents=True)
    (folder / "model.mlmodel").write_bytes(spec.SerializeToString())
    package.function(function)  # which finds its weight files
    for relative in package.weight_files:
        (folder / relative).parent.mkdir(parents=True, exist_ok=True)
        (folder / relative).symlink_to((package.model_file.parent / relative).resolve())
    items = {each.name: str(uuid.uuid4()).upper() for each in folder.iterdir()}
    entries = {
        key: {"author": _AUTHOR, "description": name, "name": name, "path": f"{_AUTHOR}/{name}"}
        for name, key in items.items()
    }
    manifest = {
        "fileFormatVersion": "1.0.0",
        "itemInfoEntries": entries,
        "rootModelIdentifier": items["model.mlmodel"],
    }
    (path / "Manifest.json").write_text(json.dumps(manifest))


def _planned(label: StrPath, compiled: Path, name: str, compute_units: ComputeUnits) -> Placement:
    ct = import_coremltools()
    units = ct.ComputeUnit[COMPUTE_UNIT_NAMES[compute_units]]
    try:
        plan = ct.models.compute_plan.MLComputePlan.load_from_path(str(compiled), units)
    except Exception as error:  # coremltools raises bare Exceptions
        raise PackageError(
            f"{label}: Core ML gave no compute plan for {compute_units}: {error} "
            "It needs macOS 14.4 or later, and a package that loads: lint it."
        ) from error
    planned = plan.model_structure.program.functions if plan.model_structure.program else {}
    return _placement(plan, list(_walk(planned[name].block)) if name in planned else [])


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
