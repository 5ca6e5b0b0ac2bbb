"""Which width each of a model's matrices gets, and the record of that in its bundle."""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from bundle_spec import Draft
from coreml_model_kit.converter.compression.forms import (
    Factored,
    Matrix,
    Palettized,
    Quantized,
    stored_bytes,
    to_fp16,
)
from coreml_model_kit.converter.compression.gptq import Inputs
from coreml_model_kit.converter.compression.palette import palettize
from coreml_model_kit.converter.compression.rotation import BLOCK
from coreml_model_kit.converter.compression.rounding import compress
from coreml_model_kit.defaults import COMPRESSION_RECORD, check_bits
from coreml_model_kit.llm_names import CALIBRATION_IDS, SUCCESSORS
from mlprogram.types import Array, Shape

WIDTHS = (4, 6, 8)  # those that have been seen to run on a Neural Engine


class Recipe:
    """For the matrices in `shapes`, a mean of `bits` for each weight, scales and palettes included.

    At 4 and 8 every matrix has that width, and the scales come on top. 16 is plain fp16.
    """

    def __init__(self, bits: float, shapes: Mapping[str, Shape]) -> None:
        check_bits(bits)
        self.bits, self.shapes = bits, shapes
        self.choices = WIDTHS if WIDTHS[0] < bits < WIDTHS[-1] else (int(bits),)
        self.widths: dict[str, int] = {}
        self._stored: dict[str, dict[str, Any]] = {}
        self.choose(dict.fromkeys(shapes, 1.0))

    @property
    def label(self) -> str:
        """For a graph's `compression` in `bundle.json`."""
        return {4: "pal4", 8: "int8", 16: "none"}.get(self.bits, "mixed")  # type: ignore[call-overload]

    def choose(self, sensitivity: Mapping[str, float]) -> None:
        """Spend the bytes where each removes most KL. `sensitivity` is at the narrowest width.

        Each further bit halves a matrix's errors, and so leaves a quarter of their KL.
        """
        self.widths = dict.fromkeys(self.shapes, self.choices[0])
        room = self.bits * sum(map(math.prod, self.shapes.values())) / 8
        room -= sum(map(self.size, self.shapes))
        steps = [
            (sensitivity[name] * (4.0**-narrow - 4.0**-wide) / cost, name, narrow, wide, cost)
            for name, shape in self.shapes.items()
            for narrow, wide in pairwise(self.choices)
            for cost in [max(_size(shape, wide) - _size(shape, narrow), 1)]
        ]
        for _, name, narrow, wide, cost in sorted(steps, key=lambda step: -step[0]):
            if self.widths[name] == narrow and cost <= room:
                self.widths[name], room = wide, room - cost

    def size(self, name: str) -> int:
        """The bytes that a matrix will take."""
        return _size(self.shapes[name], self.widths[name])

    def store(
        self, name: str, weight: Array, inputs: Inputs | None = None, *, block: int = 1
    ) -> Matrix:
        """A matrix at its width. `inputs` and `block` are as for `compress`."""
        if self.bits == 16:
            return self.note(name, to_fp16(weight, name))
        return self.note(name, compress(weight, self.widths[name], inputs, block=block, name=name))

    def note(self, name: str, matrix: Matrix) -> Matrix:
        """Put a matrix on record, however it was made."""
        core = matrix.core if isinstance(matrix, Factored) else matrix
        form = "fp16"
        if isinstance(core, Palettized | Quantized):
            form = f"{'pal' if isinstance(core, Palettized) else 'int'}{core.bits}"
        self._stored[name] = {"form": form, "bytes": stored_bytes(matrix)}
        return matrix

    def record(self, draft: Draft, calibration: Mapping[str, Any] | None = None) -> None:
        """Write down what was stored, and what it was calibrated on."""
        counted = [name for name in self.shapes if name in self._stored]
        total = sum(self._stored[name]["bytes"] for name in counted)
        mean = 8 * total / sum(math.prod(self.shapes[name]) for name in counted)
        document = {"bits": float(self.bits), "stored_bits": round(mean, 4)}
        draft.manifest["unread"] = [COMPRESSION_RECORD, CALIBRATION_IDS, SUCCESSORS]
        draft.write_json(
            COMPRESSION_RECORD, document | {"calibration": calibration, "weights": self._stored}
        )


def _size(shape: Shape, bits: int) -> int:
    scales = shape[0] if bits < 16 else 0
    palette = 2**bits if bits < 8 else 0
    return math.ceil(math.prod(shape) * bits / 8) + 2 * (scales + palette)


class PlainRecipe(Recipe):
    """For a model with no calibration: one width of 4, 6, 8 or 16 bits. A matrix need not be
    announced before it is stored.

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
