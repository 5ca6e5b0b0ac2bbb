"""State for the portable engines: fp32 arrays that hold fp16 values."""

import math
import mmap

import numpy as np

from mlprogram.dtypes import round_to_fp16
from mlprogram.engines.base import Model, State
from mlprogram.reader.program import Block, Op
from mlprogram.types import Array, Shape

_HUGE = 2**22  # bytes


class BufferState(State):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.buffers = {
            name: zeros(feature.shape or ()) for name, feature in model.signature.states.items()
        }

    def _read(self, name: str) -> Array:
        return self.buffers[name].copy()

    def _write(self, name: str, value: Array) -> None:
        self.buffers[name][...] = round_to_fp16(value)


def zeros(shape: Shape, dtype: type = np.float32) -> Array:
    """Rows that are never written all read as one page of zeros, which stays in the CPU's cache.

    NumPy would ask for huge pages, and then a cache's first row makes the rest real memory too.
    """
    if (size := np.dtype(dtype).itemsize * math.prod(shape)) < _HUGE:
        return np.zeros(shape, dtype)
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype).reshape(shape)


def in_place_updates(block: Block) -> dict[Op, str]:
    """Each `slice_update` whose result is the next thing to reach a state, with that state.

    If its operand is the state's current value, such an op may write straight into the buffer.
    Copying a stacked KV cache at every write would cost several times the rest of a step.
    """
    states = {variable.name for variable in block.inputs if variable.type.kind == "state"}
    pending: dict[str, dict[str, Op]] = {state: {} for state in states}
    updates = {}
    for op in block.ops:
        if op.type == "slice_update":
            for since_last_use in pending.values():
                since_last_use[op.outputs[0].name] = op
        for state in states.intersection(op.reads()):
            written = op.inputs["data"][0] if op.type == "write_state" else None
            if isinstance(written, str) and written in pending[state]:
                updates[pending[state][written]] = state
            pending[state].clear()
    return updates
