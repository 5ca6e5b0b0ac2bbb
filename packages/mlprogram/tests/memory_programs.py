"""Programs that are made in memory, for tests that need hundreds. Converting one takes a second."""

import struct
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from mlprogram import Feature, Signature
from mlprogram.dtypes import SUB_BYTE_BITS
from mlprogram.reader.program import Block, Constant, Function, Op, Type, Variable
from mlprogram.reader.weights import Blob, WeightFile


def literal(value, dtype="int32"):
    array = np.array(value, dtype)
    return Constant(Type("string" if dtype is str else dtype, array.shape), object(), array.copy)


def stored(folder, values, dtype):
    """A constant in a weight file of its own, which ends where it does."""
    data = values.tobytes()
    if bits := SUB_BYTE_BITS.get(dtype):
        stream = np.unpackbits(values.view(np.uint8).reshape(-1, 1), 1, bits, "little")
        data = np.packbits(stream, bitorder="little").tobytes()
    path = folder / "weight.bin"
    path.write_bytes(struct.pack("<II56x", 1, 2) + data)
    blob = Blob(WeightFile(path), 64, len(data), b"")
    path.unlink()
    return Constant(Type(dtype, values.shape), object(), values.copy, is_stored=True, blob=blob)


class Program:
    """`inputs` are arrays, and `states` shapes. The last op's result is the output."""

    def __init__(self, states=None, **inputs):
        self.inputs, self.states, self.ops = inputs, states or {}, []

    def add(self, op_type, type=Type("float32", None), **given):  # noqa: B008
        """A string names a variable. Other values than constants become literals."""

        def argument(value):
            if isinstance(value, str | Constant):
                return value
            return literal(
                value, {"f": "float32", "i": "int32", "b": "bool"}[np.array(value).dtype.kind]
            )

        name = f"v{len(self.ops)}"
        inputs = {
            key: tuple(map(argument, value if isinstance(value, tuple) else (value,)))
            for key, value in given.items()
            if value is not None
        }
        self.ops.append(Op(op_type, name, inputs, (Variable(name, type),) if type else ()))
        return name

    def load(self, engine):
        types = {name: Type(each.dtype.name, each.shape) for name, each in self.inputs.items()}
        types |= {name: Type("float16", shape, "state") for name, shape in self.states.items()}
        (output,) = self.ops[-1].outputs
        features = {name: Feature(dtype=t.dtype, shape=t.shape) for name, t in types.items()}
        signature = Signature(
            inputs={name: features[name] for name in self.inputs},
            outputs={output.name: Feature(dtype=output.type.dtype)},
            states={name: features[name] for name in self.states},
        )
        variables = tuple(Variable(*each) for each in types.items())
        function = Function("main", 8, Block(variables, tuple(self.ops), (output.name,)))
        description = SimpleNamespace(functions={"main": signature})
        package = SimpleNamespace(path=Path("made"), description=description)
        package.function = lambda name: function
        return engine(package, "main")

    def run(self, engine, **states):
        model = self.load(engine)
        state = model.make_state()
        for name, values in states.items():
            state.write_state(name, values)
        (result,) = model.predict(self.inputs, state).values()
        return result
