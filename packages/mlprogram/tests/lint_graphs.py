"""Small packages for the lint's and the fp16 engine's tests, written op for op as given."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mlprogram.reader.mlpackage.package import Package
from mlprogram.toolchain import import_coremltools

ct = import_coremltools()
mil = ct.converters.mil.mil
mb, types = mil.Builder, mil.types
half = np.float16


def weights(*shape, scale=1.0):
    return (np.random.default_rng(shape).normal(size=shape) * scale).astype(half)


def tensor(*shape, dtype=types.fp16):
    return mb.TensorSpec(shape, dtype=dtype)


def state(*shape):
    return mb.StateTensorSpec(shape, dtype=types.fp16)


def flexible(shape):
    """An input with a `ct.Shape` of ranges, or with `ct.EnumeratedShapes`."""
    return ct.TensorType(shape=shape, dtype=half)


def ranged(low, high, *rest):
    return flexible((ct.RangeDim(low, high), *rest))


def listed(*lengths):
    return flexible(ct.EnumeratedShapes([(1, length) for length in lengths]))


@dataclass
class Graph:
    """`body` takes `inputs` in order. `change` then edits the saved protobuf.

    An edit makes what the converter refuses to, but another tool might write.
    """

    body: Any
    inputs: list = field(default_factory=lambda: [tensor(1, 32)])
    change: Any = None
    functions: tuple = ()  # the inputs of further functions with the same body

    def save(self, path):
        program, declared = self._program(self.inputs)
        for index, inputs in enumerate(self.functions):
            program.add_function(f"other{index}", self._program(inputs)[0].functions["main"])
            program.export_as_multifunction = True
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ct.convert(
                program,
                inputs=declared or None,
                minimum_deployment_target=ct.target.iOS18,
                compute_precision=ct.precision.FLOAT32,
                pass_pipeline=ct.PassPipeline.EMPTY,
                skip_model_load=True,
            ).save(str(path))
        if self.change:
            package = Package(path)
            self.change(package.spec)
            package.model_file.write_bytes(package.spec.SerializeToString())
        return path

    def _program(self, inputs):
        names = self.body.__code__.co_varnames
        declared, specs = [], []
        for name, each in zip(names, inputs, strict=False):
            if isinstance(each, ct.TensorType):
                declared.append(ct.TensorType(name=name, shape=each.shape, dtype=half))
                each = tensor(*each.shape.symbolic_shape)
            specs.append(each)
        return mb.program(specs, opset_version=ct.target.iOS18)(self.body), declared


def accumulate(x, total):
    """Adds `x` to a state, and returns twice the sum."""
    value = mb.add(x=mb.read_state(input=total), y=x)
    return mb.mul(x=mb.coreml_update_state(state=total, value=value), y=half(2), name="y")


def project(x, outputs=32, name=None):
    named = {"name": name} if name else {}
    return mb.linear(x=x, weight=weights(outputs, x.shape[-1], scale=0.1), **named)


def plain_norm(x):
    mean = mb.reduce_mean(x=mb.mul(x=x, y=x, name="block_0_norm_mul"), axes=[-1], keep_dims=True)
    return mb.mul(x=x, y=mb.rsqrt(x=mb.add(x=mean, y=half(1e-6))), name="y")


def scaled_norm(x):
    peak = mb.reduce_max(x=mb.abs(x=x), axes=[-1], keep_dims=True)
    return plain_norm(mb.real_div(x=x, y=mb.maximum(x=peak, y=half(1))))


def plain_log_softmax(x):
    return mb.log(x=mb.softmax(x=x), name="y")


def spelled_log_softmax(x):
    z = mb.sub(x=x, y=mb.reduce_max(x=x, axes=[-1], keep_dims=True))
    total = mb.reduce_sum(x=mb.exp(x=z), axes=[-1], keep_dims=True)
    return mb.sub(x=z, y=mb.log(x=total), name="y")
