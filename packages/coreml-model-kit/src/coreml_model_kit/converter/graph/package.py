"""From functions written with Tensors to a `.mlpackage`, the same bytes each time."""

import io
import json
import shutil
import tempfile
import uuid
from collections.abc import Callable, Mapping
from contextlib import redirect_stderr
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import mlprogram
from coreml_model_kit.converter.graph.builder import ct, mil, writing_function
from coreml_model_kit.converter.graph.state import State
from coreml_model_kit.converter.graph.tensor import DType, Tensor
from coreml_model_kit.defaults import CacheWrite
from coreml_model_kit.scratch import as_temporary_folder
from mlprogram.internal import keeping_interrupts
from mlprogram.types import Shape

_UNWANTED_PASSES = {
    # These fold a neighbour into the weights. That stores a copy for each function, and undoes
    # scaling that is there to keep fp16 from overflowing.
    "common::fuse_conv_batchnorm",
    "common::fuse_conv_scale",
    "common::fuse_linear_bias",
    "common::fuse_matmul_weight_bias",
    # Quadratic in the number of ops, and only of use to a traced graph.
    "common::reduce_transposes",
}
_TARGET = ct.target.iOS18  # the first with state and with several functions in one package


@dataclass(frozen=True)
class Range:
    """An axis of any length from `low` to `high`."""

    low: int
    high: int


@dataclass(frozen=True)
class Input:
    dtype: DType
    shape: tuple[int | Range, ...]
    other_shapes: tuple[Shape, ...] = ()  # a list of fixed shapes suits the Neural Engine best


@dataclass(frozen=True, kw_only=True)
class Function:
    """`forward(inputs, states)` gets Tensors and States by name, and returns the outputs."""

    inputs: Mapping[str, Input]
    states: Mapping[str, Shape] = field(default_factory=dict)
    forward: Callable[[Mapping[str, Tensor], Mapping[str, State]], Mapping[str, Tensor]]


class _Program(mil.Program):  # type: ignore[misc,name-defined]
    def __str__(self) -> str:
        """coremltools prints every op six times in a conversion, for a log that is off."""
        return f"a program with {', '.join(self.functions)}"


def save_package(
    path: Path,
    functions: Function | Mapping[str, Function],
    *,
    optimize: bool = True,
    cache_write: CacheWrite = "slice",
) -> None:
    """Write a package. Several functions share their weights, and the first is the default.

    Without `optimize` the ops are saved as written, several times faster. That suits a graph with
    no dead op and no negative index into a gather. Several functions then also keep their programs
    small, by writing each axis, shape and number once.
    """
    several = not isinstance(functions, Function)
    named = {"main": functions} if isinstance(functions, Function) else functions
    mil.Builder.name_count.clear()  # or names would depend on earlier graphs in this process
    program = _Program()
    names = {}
    for name, function in named.items():
        written, names[name] = _write(
            function, cache_write, share_weights=several, share_settings=several and not optimize
        )
        program.add_function(name, written)
    program.default_function_name = next(iter(named))
    program.export_as_multifunction = several

    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        converted = Path(scratch, "model.mlpackage")
        try:
            with as_temporary_folder(Path(scratch)):  # coremltools writes the weights there first
                spec = _convert(program, converted, optimize=optimize)
        except RuntimeError as error:  # how its native writers fail
            raise mlprogram.Error(
                f"{path.name}: coremltools could not write it ({error}). Is that disk full?"
            ) from error
        _make_reproducible(converted, spec)
        _follow_umask(converted)
        _check_saved(converted, names)
        converted.rename(path)


def _convert(program: Any, path: Path, *, optimize: bool) -> Any:
    """Write the package, and return its protobuf."""
    passes = ct.PassPipeline() if optimize else ct.PassPipeline.EMPTY
    passes.remove_passes(_UNWANTED_PASSES)
    # coremltools checks the whole program after each of 120 passes, which is much of a
    # conversion's time. Checking the result is enough.
    validate, program.validate = program.validate, lambda **_: None
    with redirect_stderr(io.StringIO()), keeping_interrupts():  # hides coremltools' bars
        model = ct.convert(
            program,
            minimum_deployment_target=_TARGET,
            compute_precision=ct.precision.FLOAT32,  # meaning: add no casts to ours
            pass_pipeline=passes,
            skip_model_load=True,
            package_dir=str(path),
        )
    validate(check_essential_scope=True)
    return model.get_spec()


def _write(
    function: Function, cache_write: CacheWrite, *, share_weights: bool, share_settings: bool
) -> tuple[Any, set[str]]:
    """The MIL function, and the names that its features must keep."""
    types = [ct.TensorType(name=name, shape=_shape(spec)) for name, spec in function.inputs.items()]
    placeholders = {
        name: mil.Builder.TensorSpec(
            type.shape.symbolic_shape, mil.types.string_to_builtin(spec.dtype)
        )
        for (name, spec), type in zip(function.inputs.items(), types, strict=True)
    } | {
        name: mil.Builder.StateTensorSpec(shape, mil.types.fp16)
        for name, shape in function.states.items()
    }
    written = mil.Function(placeholders, opset_version=_TARGET)
    with written, writing_function(share_weights=share_weights, share_settings=share_settings):
        states = {name: State(written.inputs[name], cache_write) for name in function.states}
        outputs = function.forward(
            {name: Tensor(written.inputs[name]) for name in function.inputs}, states
        )
        if lost := [name for name, state in states.items() if state.unwritten]:
            raise ValueError(f"the last layer of {lost} was never stored, so none was written")
        results: list[Any] = []
        for name, value in outputs.items():
            # Renamed where it can be: an identity after an argmax is an int32 op, and the Neural
            # Engine's compiler has rejected a whole program for one of those.
            variable = value.variable
            if variable.op is None or variable.child_ops or any(variable is r for r in results):
                variable = mil.Builder.identity(x=variable, name=name)
            variable.set_name(name)
            results.append(variable)
        written.set_outputs(results)
    written.set_input_types(tuple(types))  # without it, every range silently becomes 1..2
    return written, {*placeholders, *outputs}


def _shape(spec: Input) -> Any:
    if spec.other_shapes:
        return ct.EnumeratedShapes([spec.shape, *spec.other_shapes])
    return [ct.RangeDim(a.low, a.high) if isinstance(a, Range) else a for a in spec.shape]


def _make_reproducible(package: Path, spec: Any) -> None:
    """Take out the date, the order of protobuf maps, and the manifest's random identifiers."""
    spec.description.metadata.userDefined.pop("com.github.apple.coremltools.conversion_date", None)
    manifest = json.loads((package / "Manifest.json").read_bytes())
    entries = manifest["itemInfoEntries"]
    root = manifest["rootModelIdentifier"]
    (package / "Data" / entries[root]["path"]).write_bytes(
        spec.SerializeToString(deterministic=True)
    )

    fixed = {
        old: str(uuid.uuid5(uuid.NAMESPACE_URL, e["path"])).upper() for old, e in entries.items()
    }
    manifest["itemInfoEntries"] = {fixed[old]: entry for old, entry in entries.items()}
    manifest["rootModelIdentifier"] = fixed[root]
    (package / "Manifest.json").write_text(json.dumps(manifest, indent=4, sort_keys=True) + "\n")


def _follow_umask(package: Path) -> None:
    """coremltools copies its temporary files with their modes, which let no other user read."""
    for path in package.rglob("*"):
        shutil.copymode(package if path.is_dir() else package / "Manifest.json", path)


def _check_saved(package: Path, names: Mapping[str, set[str]]) -> None:
    """It is whole, and has its names: coremltools renames some, such as `state`, unasked."""
    for name, saved in mlprogram.describe(package, check=True).functions.items():
        if lost := names[name] - {*saved.inputs, *saved.outputs, *saved.states}:
            raise ValueError(f"coremltools renamed {sorted(lost)} in {name}; choose other names")
