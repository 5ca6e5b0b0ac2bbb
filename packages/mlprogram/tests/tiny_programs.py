"""Small packages written with Apple's own builder, and a way to damage them."""

import shutil
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np

from mlprogram.toolchain import import_coremltools

ct = import_coremltools()
mb = ct.converters.mil.Builder
types = ct.converters.mil.mil.types

MODEL = "Data/com.apple.CoreML/model.mlmodel"
WEIGHTS = "Data/com.apple.CoreML/weights/weight.bin"


def tensor(*shape, dtype="fp32"):
    return mb.TensorSpec(shape, dtype=types.string_to_builtin(dtype))


def state(*shape):
    return mb.StateTensorSpec(shape, dtype=types.fp16)


def symbol():
    return ct.converters.mil.mil.get_new_symbol()


def noise(*shape, seed=0):
    """float32 values that fp16 holds exactly."""
    return np.random.default_rng(seed).normal(size=shape).astype(np.float16).astype(np.float32)


def save(path, build, *specs, target="iOS18", **options):
    """Convert `build` as it is written, with no passes, into a package beside `path`."""
    target = ct.target[target]
    options = {"pass_pipeline": ct.PassPipeline.EMPTY, **options}
    # A full garbage collection would take longer than the rest of the conversion.
    with mock.patch.object(ct.converters._converters_entry, "gc", SimpleNamespace(collect=int)):
        model = ct.convert(
            mb.program(list(specs), opset_version=target)(build),
            minimum_deployment_target=target,
            compute_precision=ct.precision.FLOAT32,
            skip_model_load=True,
            **options,
        )
    return shutil.copytree(model.package_path, path / "model.mlpackage")


@contextmanager
def editing(package):
    """Gives the spec, its function's block, and that block's last op of each type."""
    spec = ct.proto.Model_pb2.Model.FromString((package / MODEL).read_bytes())
    function = spec.mlProgram.functions["main"]
    block = function.block_specializations[function.opset]
    ops = {op.type: op for op in block.operations}
    yield SimpleNamespace(spec=spec, function=function, block=block, ops=ops)
    (package / MODEL).write_bytes(spec.SerializeToString())
