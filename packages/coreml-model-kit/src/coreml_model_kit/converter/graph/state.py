"""Tensors that Core ML keeps between calls. They are always fp16, with a fixed shape."""

from typing import Any

from coreml_model_kit.converter.graph.tensor import Index, Tensor, op


class State:
    def __init__(self, variable: Any) -> None:
        self._variable = variable
        self._value: Tensor | None = None

    def read(self) -> Tensor:
        if self._value is None:
            self._value = op("read_state", input=self._variable)
        return self._value

    def write(self, value: Tensor) -> Tensor:
        """Returns the state as written. Do not make `value` an output too: the loader crashes."""
        written = op("coreml_update_state", state=self._variable, value=value.astype("fp16"))
        self._value = written
        return written

    def update(self, index: tuple[Index, ...], rows: Tensor) -> Tensor:
        """Write `rows` at `index`, and return the whole state as written."""
        return self.write(self.read().updated(index, rows.astype("fp16")))


class KVCache:
    """The keys and values of all layers, in two states [layers, 1, heads, context, size].

    This call's rows go to `start`..`end`, int32 tensors [1]. Attention then reads the whole
    context under a mask, so no shape depends on a value, and stale rows need no clearing.
    """

    def __init__(self, keys: State, values: State, start: Tensor, end: Tensor) -> None:
        self._states = (keys, values)
        self._rows = slice(start, end)

    def update(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """k, v: [1, heads, time, size] -> all of the layer's, [1, heads, context, size]."""
        keys, values = self._states
        return self._write(keys, layer, k), self._write(values, layer, v)

    def _write(self, state: State, layer: int, rows: Tensor) -> Tensor:
        index = (layer, slice(None), slice(None), self._rows)
        return state.update(index, rows)[layer].astype(rows.dtype)
