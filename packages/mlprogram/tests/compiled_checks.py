"""What it means for a compiled model to be its package, or to be as Apple's compiler wrote it."""

import json
import re
from unittest import mock

import numpy as np

import mlprogram
from mlprogram.reader.mlmodelc import layout
from mlprogram.writer.model import write_compiled
from mlprogram.writer.printer import Printer

COMPILER = re.compile(r'(, )?\{"(coremlc-[\w-]+|mlprogram-version)", "[^"]*"\}')


def write_unchecked(package, destination):
    """Compiles what the portable compiler refuses too, for tests of the reader."""
    with mock.patch("mlprogram.writer.model.refusals"):
        write_compiled(package, destination)


def reprinted(text):
    printer = Printer(text.version)
    functions = (printer.function(name, text.function(name)) for name in text.functions)
    return printer.program(text.attributes, functions)


def random_inputs(signature, seed=0):
    """Integers are 0 or 1, which any index, length or mask can be."""
    random = np.random.default_rng(seed)
    return {
        name: random.integers(0, 2, feature.shape, np.int32)
        if feature.dtype == "int32"
        else random.normal(size=feature.shape).astype(np.float32)
        for name, feature in signature.inputs.items()
    }


def bits(model, calls):
    """Of every output of some calls in a row, and then of the states."""
    state, arrays = model.make_state(), []
    for inputs in calls:
        outputs = model.predict(inputs, state)
        arrays += (np.asarray(outputs[name]) for name in sorted(outputs))
    arrays += map(state.read_state, sorted(model.signature.states))
    return [(each.dtype, each.shape, each.tobytes()) for each in arrays]


def assert_same_bits(package, compiled, engine="numpy", inputs=random_inputs):
    for function, signature in mlprogram.describe(package).functions.items():
        calls = [inputs(signature, seed) for seed in range(2)]
        expected, found = (
            bits(mlprogram.load(path, function, engine), calls) for path in (package, compiled)
        )
        assert found == expected, (package, function)


def assert_like_apples(ours, apples):
    """Equal but for the compiler's name and version, and the order of user metadata."""
    names = [
        sorted(str(path.relative_to(root)) for path in root.rglob("*") if path.is_file())
        for root in (ours, apples)
    ]
    assert names[0] == names[1]
    for name in names[0]:
        assert _comparable(ours, name) == _comparable(apples, name), name


def _comparable(model, name):
    data = (model / name).read_bytes()
    if name == layout.PROGRAM:
        return COMPILER.sub("", data.decode()).replace("({, ", "({").split("\n")
    if name == layout.METADATA:
        return json.loads(data)
    if name == layout.DESCRIPTION:
        description = layout.read_description(model / name).description
        for key, value in description.metadata.userDefined.items():
            entry = type(description.metadata)(userDefined={key: value}).SerializeToString()
            assert entry in data
            data = data.replace(entry, b"", 1)
        return data, dict(description.metadata.userDefined)
    return data
