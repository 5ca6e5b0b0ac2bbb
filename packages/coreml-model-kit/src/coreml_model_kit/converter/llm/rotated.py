"""The same model with some activations in another basis, as in QuaRot (Ashkboos et al., 2024).

A rotation spreads a few huge features over many. These two move into the matrices on either side,
and so cost a layer no op. Modules are named without `.weight`.
"""

import math
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from coreml_model_kit.converter.compression.rotation import BLOCK, Rotation, in_blocks
from coreml_model_kit.converter.llm.architecture import Source
from coreml_model_kit.llm_names import TOKENS
from mlprogram.types import Array


class RotatedValues:
    """Attention's values, within each head. `values` has the module after each that makes them."""

    def __init__(self, weights: Source, values: Mapping[str, str], head_size: int) -> None:
        self.shapes, self._weights, self._values = weights.shapes, weights, values
        self._in_head = Rotation(math.gcd(head_size, BLOCK)).within

    def rows(self, name: str, kept: Array) -> Iterator[Array]:
        return self._weights.rows(name, kept)

    def read(self, name: str) -> Array:
        (module, _, kind), weight = name.rpartition("."), self._weights.read(name)
        if module in self._values.values() and kind == "weight":
            weight = in_blocks(weight, self._in_head)
        if module in self._values:
            weight = in_blocks(weight.T, self._in_head).T
        return np.ascontiguousarray(weight)


class RotatedStream:
    """The residual stream. The final norm and the head are left as they are.

    An RMSNorm without a gain commutes with a rotation, so the gains move into the matrices after
    them. `readers` has the norm before each module that reads the stream, and `writers` add to it.
    """

    def __init__(
        self, weights: Source, readers: Mapping[str, str], writers: Collection[str]
    ) -> None:
        self.shapes, self.rotation = weights.shapes, Rotation(weights.shapes[TOKENS][1])
        self._weights, self._readers, self._writers = weights, readers, writers

    def rows(self, name: str, kept: Array) -> Iterator[Array]:
        blocks = self._weights.rows(name, kept)
        return map(self.rotation, blocks) if name == TOKENS else blocks

    def read(self, name: str) -> Array:
        (module, _, kind), weight = name.rpartition("."), self._weights.read(name)
        if module in self._readers.values():
            weight = np.full_like(weight, _size(weight))
        if module in self._readers and kind == "weight":
            gain = self._weights.read(f"{self._readers[module]}.weight")
            weight = self.rotation(weight * (gain / _size(gain)))
        if module in self._writers:
            weight = self.rotation(weight.T).T
        return np.ascontiguousarray(weight)


def _size(gain: Array) -> float:
    """This much of a gain stays in its norm, or small gains would make fp16 scales subnormal."""
    return float(np.sqrt(np.square(gain).mean())) or 1.0
