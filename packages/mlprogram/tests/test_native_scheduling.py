"""The `native` engine reorders reads and writes of states. On random programs, that must not show.

The programs are made in memory, since converting them would take minutes. All their values are
small whole numbers, so the two engines must agree exactly.
"""

import logging
import random
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from memory_programs import literal
from numpy.testing import assert_array_equal

from mlprogram import Feature, InputError, Signature
from mlprogram.engines.native import kernels
from mlprogram.engines.native.model import NativeModel
from mlprogram.engines.numpy.model import NumpyModel
from mlprogram.reader.program import Block, Function, Op, Type, Variable

ROWS, STATES = 4, ("first", "second")


class RandomProgram:
    def __init__(self, seed):
        self.random, self.ops = random.Random(seed), []
        width = self.random.choice([2, 4096])  # a view of a small tensor may be lowered
        self.types = {
            "whole": Type("float16", (ROWS, width)),
            "row": Type("float16", (1, width)),
            "at": Type("int32", (2,)),
        }
        self.names = {"whole": [], "row": ["x"], "at": ["at"]}
        self.read()
        moves = [self.read, self.view, self.compute, self.move, self.update, self.write, self.cache]
        for _ in range(25):
            self.random.choice(moves)()

    def add(self, op_type, kind, **inputs):
        name = f"v{len(self.ops)}"
        outputs = (Variable(name, self.types[kind]),) if kind else ()
        self.ops.append(Op(op_type, name, {k: (v,) for k, v in inputs.items()}, outputs))
        self.names.get(kind, []).append(name)
        return name

    def pick(self, kind):
        return self.random.choice(self.names[kind][-4:])

    def bounds(self):
        if self.random.random() < 0.5:
            row = self.random.randrange(ROWS)
            begin, end = literal([row, 0]), literal([row + 1, 0])
        else:
            begin = self.pick("at")
            end = self.add("add", "at", x=begin, y=literal([1, 0]))
            self.names["at"].pop()
        return {"begin": begin, "end": end, "end_mask": literal([False, True], "bool")}

    def read(self, state=None):
        return self.add("read_state", "whole", input=state or self.random.choice(STATES))

    def view(self):
        self.add("slice_by_index", "row", x=self.pick("whole"), **self.bounds())

    def compute(self):
        kind = self.random.choice(["row", "whole"])
        match self.random.choice(["sub", "maximum", "identity", "reverse"]):
            case "identity" | "reverse" as unary:  # `reverse` has no lowering, and gives a view
                self.add(unary, kind, x=self.pick(kind))
            case binary:
                self.add(binary, kind, x=self.pick(kind), y=self.pick("row"))

    def move(self):
        self.add("sub", "at", x=literal([ROWS - 1, 0]), y=self.pick("at"))

    def update(self, value=None):
        value, row = value or self.pick("whole"), self.pick("row")
        return self.add("slice_update", "whole", x=value, update=row, **self.bounds())

    def write(self, state=None, value=None):
        state = state or self.random.choice(STATES)
        self.add("write_state", None, input=state, data=value or self.pick("whole"))

    def cache(self):
        state = self.random.choice(STATES)
        self.write(state, self.update(self.read(state)))

    def package(self):
        whole, row = self.types["whole"], self.types["row"]
        states = [Variable(name, Type("float16", whole.shape, "state")) for name in STATES]
        inputs = (Variable("x", row), Variable("at", self.types["at"]), *states)
        read = {name for op in self.ops for name in op.reads()}
        outputs = tuple(op.name for op in self.ops if op.outputs and op.name not in read)
        signature = Signature(
            inputs={"x": Feature(dtype="float16"), "at": Feature(dtype="int32")},
            outputs={name: Feature(dtype="float32") for name in outputs},
            states={name: Feature(dtype="float16", shape=whole.shape) for name in STATES},
        )
        return SimpleNamespace(
            path=Path("random"),
            description=SimpleNamespace(functions={"main": signature}),
            function=lambda name: Function(name, 8, Block(inputs, tuple(self.ops), outputs)),
        )


def history(model, width):
    """All that four calls give and leave behind. The third writes past the end, if anywhere."""
    state, seen = model.make_state(), []
    for call, row in enumerate([1, 0, ROWS, 3]):
        x = np.random.default_rng(call).integers(-9, 9, (1, width)).astype(np.float32)
        try:
            seen += model.predict({"x": x, "at": np.int32([row, 0])}, state).values()
        except InputError as error:
            seen.append(str(error))
        seen += map(state.read_state, STATES)
    return seen


@pytest.mark.skipif(not kernels.instruction_sets(), reason="platform: needs x86-64 Linux, AVX2")
@pytest.mark.parametrize("batch", range(4))
def test_random_programs_give_numpys_outputs_states_and_refusals(batch, caplog):
    native = partial(NativeModel, kernels=kernels.library())
    caplog.clear()
    caplog.set_level(logging.DEBUG, "mlprogram")
    for seed in range(40 * batch, 40 * batch + 40):
        program = RandomProgram(seed)
        package, width = program.package(), program.types["row"].shape[1]
        expected, found = (history(each(package, "main"), width) for each in (NumpyModel, native))
        for want, got in zip(expected, found, strict=True):
            assert_array_equal(got, want, err_msg=f"seed {seed}", strict=True)
        # Only past the end may NumPy have to take over: it gives an empty slice there.
        assert len(caplog.records) <= 1, f"seed {seed}"
        caplog.clear()
