"""Plays a recording. A call with no step for NumPy is one call of C."""

import ctypes
from array import array
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from mlprogram.engines.native.tape.instructions import ALIGNMENT, Recording
from mlprogram.engines.native.tape.tensors import held
from mlprogram.types import Array


class Tape:
    """It holds nothing of a call, so threads may play it together."""

    def __init__(self, recording: Recording, kernels: ctypes.CDLL, threads: int) -> None:
        self._play, self._threads = kernels.play, threads
        self._inputs, self._states = recording.inputs, recording.states
        self._outputs, self._constants = recording.outputs, recording.constants
        self._scratch = recording.place_scratch()

        words, starts = list[int](), list[int]()
        for instruction in recording.instructions:
            starts.append(len(words))
            words += instruction.words()
        self._end = len(words)
        self._pauses = [
            (start, each.kernel)
            for start, each in zip(starts, recording.instructions, strict=True)
            if callable(each.kernel)
        ]
        self._undoing = []  # where a write starts, then where its undoing starts and ends
        for index, instruction in reversed(recording.undoing):
            start = len(words)
            words += instruction.words()
            self._undoing.append((starts[index], start, len(words)))
        self._words = (ctypes.c_int64 * len(words)).from_buffer(array("q", words))

    @contextmanager
    def playing(
        self, values: Mapping[str, Array], states: Mapping[str, int]
    ) -> Iterator[list[Array]]:
        """Gives the outputs. Whatever stops the call or the block, the states are put back."""
        scratch = _aligned(self._scratch)
        inputs = [held(values[name]) for name in self._inputs]
        outputs = [
            np.empty(shape, "i" if dtype.kind == "b" else dtype) for shape, dtype in self._outputs
        ]
        addresses = [
            *(0, _address(scratch)),
            *map(_address, inputs),
            *(states[name] for name in self._states),
            *map(_address, outputs),
        ]
        bases, place = (ctypes.c_size_t * len(addresses))(*addresses), ctypes.c_int64()
        try:
            for end, step in self._pauses:
                self._play_to(end, place, bases)
                step(scratch)
            self._play_to(self._end, place, bases)
            pairs = zip(outputs, self._outputs, strict=True)
            yield [output.astype(dtype, copy=False) for output, (_, dtype) in pairs]
        except BaseException:
            for write, start, end in self._undoing:
                if write < place.value:
                    self._play_to(end, ctypes.c_int64(start), bases)
            raise

    def _play_to(self, end: int, place: ctypes.c_int64, bases: object) -> None:
        self._play(self._words, place, end, bases, self._threads)
        if place.value != end:
            raise IndexError("an index is out of range")


def _address(values: Array) -> int:
    return values.ctypes.data


def _aligned(size: int) -> Array:
    room = np.empty(size + ALIGNMENT, np.uint8)
    return room[-_address(room) % ALIGNMENT :]
