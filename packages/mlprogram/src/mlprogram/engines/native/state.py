"""State for the kernels, which keep it in fp16."""

import math
from ctypes import CDLL

import numpy as np

from mlprogram.engines.base import Model, State
from mlprogram.engines.numpy.state import BufferState, zeros
from mlprogram.types import Array


class HalfState(State):
    """Each tensor's values are followed by a bound on their magnitudes, which attention needs.

    The interpreter works in fp32. So when it has to run a call, the state moves to a `BufferState`,
    and stays there until the kernels ask for it.
    """

    def __init__(self, model: Model, kernels: CDLL) -> None:
        super().__init__(model)
        self._kernels = kernels
        self._shapes = {name: each.shape or () for name, each in model.signature.states.items()}
        self._halves = {
            name: zeros((math.prod(shape) + 1,), np.float16) for name, shape in self._shapes.items()
        }
        self._addresses = {name: each.ctypes.data for name, each in self._halves.items()}
        self._wide: BufferState | None = None

    def for_kernels(self) -> dict[str, int]:
        """Each tensor's address."""
        if self._wide:
            for name, values in self._wide.buffers.items():
                self._narrow(name, values)
            self._wide = None
        return self._addresses

    def for_numpy(self) -> BufferState:
        if not self._wide:
            wide = BufferState(self._model)
            wide.buffers = {name: self._read(name) for name in self._shapes}
            self._wide = wide
        return self._wide

    def _read(self, name: str) -> Array:
        if self._wide:
            return self._wide.read_state(name)
        values = zeros(self._shapes[name])
        self._kernels.read_state(values.ctypes.data, self._addresses[name], values.size)
        return values

    def _write(self, name: str, value: Array) -> None:
        if self._wide:
            self._wide.write_state(name, value)
        else:
            self._narrow(name, value)

    def _narrow(self, name: str, value: Array) -> None:
        dense = np.ascontiguousarray(value)
        self._halves[name][-1] = np.inf  # until the real bound is known
        peak = self._kernels.write_state(self._addresses[name], dense.ctypes.data, dense.size)
        self._halves[name][-1] = peak
