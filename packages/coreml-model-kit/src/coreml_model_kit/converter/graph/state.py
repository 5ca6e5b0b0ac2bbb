"""Tensors that Core ML keeps between calls. They are always fp16, with a fixed shape.

No way of writing one is known to be safe on every device, so there are two: docs/check/lint.md has
the reports, under "Cache writes".
"""

from typing import Any

from coreml_model_kit.converter.graph.layers import arange
from coreml_model_kit.converter.graph.tensor import Index, Tensor, concat, op, where
from coreml_model_kit.defaults import CacheWrite


class State:
    def __init__(self, variable: Any, cache_write: CacheWrite = "slice") -> None:
        self._variable = variable
        self._blends = cache_write == "blend"
        self._value: Tensor | None = None
        self._placing: tuple[slice, Tensor, Tensor] | None = None
        self.first_slot = 0  # where several packages share a cache, this one's part begins here
        self.unwritten: list[Tensor] = []  # blended layers, which wait for the last one

    def read(self) -> Tensor:
        if self._value is None:
            self._value = op("read_state", input=self._variable)
        return self._value

    def write(self, value: Tensor) -> Tensor:
        """Returns the state as written.

        Use that: a write that nothing reads has failed to load. So has one whose `value` is an
        output too.
        """
        value = value.astype("fp16")
        if self._blends:  # zeros that cannot be folded away give the value a buffer of its own
            value = op("fill_like", ref_tensor=self.read(), value=value.like(0)) + value
        written = op("coreml_update_state", state=self._variable, value=value)
        self._value = written
        return written

    def update(self, index: tuple[Index, ...], rows: Tensor) -> Tensor:
        """Write `rows` at `index`, and return the whole state as written."""
        return self.write(self.read().updated(index, rows.astype("fp16")))

    def store(self, layer: int, rows: slice, new: Tensor) -> Tensor:
        """Put `new` [1, heads, time, size] at `rows` of one layer, and return all of that layer.

        The state is [layers, heads, context, size], or has an axis of 1 after the layers. Each
        layer is stored once, in order, and the bounds of `rows` are int32 tensors [1].
        """
        layers, *others = self.read().shape
        layer += self.first_slot
        slot = layer if len(others) == len(new.shape) else slice(layer, layer + 1)
        if not self._blends:
            return self.update((slot, *[slice(None)] * (len(others) - 2), rows), new)[slot]
        if layer != len(self.unwritten):
            raise ValueError(f"expected layer {len(self.unwritten)} of the cache, found {layer}")
        self.unwritten.append(self._blend(self.read()[slot], rows, new.astype("fp16")))
        if layer < layers - 1:
            return self.unwritten[-1]
        # One write for all the layers: a write for each would copy the whole state each time.
        whole, self.unwritten = concat(self.unwritten, 0), []
        return self.write(whole.reshape(layers, *others) if slot == layer else whole)[slot]

    def _blend(self, old: Tensor, rows: slice, new: Tensor) -> Tensor:
        time = new.shape[-2]
        if self._placing is None or self._placing[0] is not rows:
            slots = arange(old.shape[-2]).reshape(-1, 1)
            offsets = where(slots < rows.stop, slots - rows.start, -1)
            wanted = arange(time if isinstance(time, int) else new.length(-2))
            one_hot = op("equal", x=offsets, y=wanted).astype("fp16")  # [context, time]
            self._placing = rows, one_hot, offsets >= 0
        _, one_hot, is_new = self._placing
        return where(is_new, new if time == 1 else one_hot @ new, old)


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
        return state.store(layer, self._rows, rows).astype(rows.dtype)
