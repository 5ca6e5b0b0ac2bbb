"""What a manifest reads off a package or a compiled model: its functions, and the least OS."""

from pathlib import Path

import mlprogram
from bundle_spec.spec.manifest import Feature, Function, Graph, Manifest
from mlprogram.internal import OUR_COMPILER, Package

# Decoding every op takes about half a second for each MiB of program.
MAX_DECODED_BYTES = 2**20

_OS_FOR_SPECIFICATION = {
    6: {"ios": "15.0", "macos": "12.0"},
    7: {"ios": "16.0", "macos": "13.0"},
    8: {"ios": "17.0", "macos": "14.0"},
    9: {"ios": "18.0", "macos": "15.0"},
    10: {"ios": "26.0", "macos": "26.0"},
}


def describe(model: Path, *, check: bool = False, whole: bool = False) -> mlprogram.Description:
    """As `mlprogram.describe`, in little memory.

    Of a large program only the weights are checked, unless the `whole` is asked for.
    """
    package = Package(model, weights_only=True)
    if check:
        program = package.model_file
        if whole or (program.is_file() and program.stat().st_size <= MAX_DECODED_BYTES):
            Package(model).check()
        else:
            package.check()
    return package.description


def compiler_of(model: Path) -> str | None:
    """Such as "coremlc 3500.32.1", if a compiled model says what made it."""
    compiled = Package(model).compiled
    return compiled.compiler if compiled else None


def measure_compiler(graph: Graph, model: Path) -> None:
    if compiler := compiler_of(model):
        graph["compiled_by"] = compiler
    else:
        graph.pop("compiled_by", None)


def is_portably_compiled(graph: Graph) -> bool:
    return graph.get("compiled_by", "").partition(" ")[0] == OUR_COMPILER


def measure_functions(description: mlprogram.Description) -> dict[str, Function]:
    return {
        name: Function(
            inputs={key: _feature(each) for key, each in signature.inputs.items()},
            outputs={key: _feature(each) for key, each in signature.outputs.items()},
            states={key: _feature(each) for key, each in signature.states.items()},
        )
        for name, signature in description.functions.items()
    }


def _feature(feature: mlprogram.Feature) -> Feature:
    entry = Feature(dtype=feature.dtype)
    if feature.shape is not None:
        entry["shape"] = list(feature.shape)
    if feature.ranges:
        entry["ranges"] = [list(bounds) for bounds in feature.ranges]
    if feature.enumerated:
        entry["enumerated"] = [list(shape) for shape in feature.enumerated]
    if feature.optional:
        entry["optional"] = True
    return entry


def minimum_os(specification_version: int = 0) -> dict[str, str]:
    """The first systems that load a model. By default, the first that load any ML Program."""
    known = _OS_FOR_SPECIFICATION
    return dict(known[min(max(specification_version, min(known)), max(known))])


def raise_minimum_os(manifest: Manifest, description: mlprogram.Description) -> None:
    declared = manifest["minimum_os"]
    for system, needed in minimum_os(description.specification_version).items():
        declared[system] = max(declared.get(system, "0"), needed, key=os_order)


def os_order(version: str) -> tuple[int, ...]:
    """A sort key under which "18" equals "18.0"."""
    return (*map(int, version.split(".")), 0, 0)[:3]
