"""The recipe of a model that has no samples of its matrices' inputs: one width for them all."""

import math

from coreml_model_kit.converter.compression.forms import Matrix, to_fp16
from coreml_model_kit.converter.compression.gptq import Inputs
from coreml_model_kit.converter.compression.palette import palettize
from coreml_model_kit.converter.compression.recipe import Recipe
from coreml_model_kit.converter.compression.rotation import BLOCK
from mlprogram.types import Array, Shape


class PlainRecipe(Recipe):
    """`bits` is 4, 6, 8 or 16. A matrix need not be announced before it is stored.

    With `palettes`, each matrix has one palette and no scales, as some published bundles do.
    """

    def __init__(self, bits: int, *, palettes: bool = False) -> None:
        self._shapes: dict[str, Shape] = {}
        super().__init__(bits, self._shapes)
        self._width, self._palettes = bits, palettes and bits < 16

    @property
    def label(self) -> str:
        if self._palettes:
            return f"palette{self._width}"
        return {8: "int8", 16: "none"}.get(self._width, f"pal{self._width}")

    def store(
        self, name: str, weight: Array, inputs: Inputs | None = None, *, block: int = BLOCK
    ) -> Matrix:
        """Below 8 bits, inputs are rotated in blocks. That spreads their spikes with no data."""
        self._shapes[name], self.widths[name] = weight.shape, self._width
        if self._palettes:
            return self.note(name, palettize(to_fp16(weight, name), self._width))
        block = math.gcd(weight.shape[1], block) if self._width < 8 else 1
        return super().store(name, weight, inputs, block=block)
