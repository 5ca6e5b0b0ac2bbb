"""Which width each of a model's matrices gets, and the record of that in its bundle."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from bundle_spec import Draft
from coreml_model_kit.converter.compression.forms import Matrix, form_name, stored_bytes, to_fp16
from coreml_model_kit.converter.compression.gptq import Inputs
from coreml_model_kit.converter.compression.palette import palettize
from coreml_model_kit.converter.compression.rotation import BLOCK
from coreml_model_kit.converter.compression.rounding import compress
from coreml_model_kit.defaults import COMPRESSION_RECORD, check_bits
from coreml_model_kit.llm_names import CALIBRATION_IDS, LM_HEAD, SUCCESSORS
from mlprogram.types import Array, Shape

WIDTHS = (3, 4, 6, 8)  # those that have been seen to run on a Neural Engine
USUAL_NARROWEST = 4  # 3 bits have run only on Macs, so they are used only where 4 do not fit
_LABELS: dict[float, str] = {3: "pal3", 4: "pal4", 8: "int8", 16: "none"}
_HEAD_SHARE = 0.25  # of the layers' KL at one width: the guess for a head that was not measured


class Recipe:
    """For the matrices in `shapes`, a mean of `bits` for each weight, scales and palettes included.

    At 3, 4 and 8 every matrix has that width, and the scales come on top. 16 is plain fp16.
    """

    def __init__(self, bits: float, shapes: Mapping[str, Shape]) -> None:
        check_bits(bits)
        self.bits, self.shapes = bits, shapes
        self.widths: dict[str, int] = {}
        self._stored: dict[str, dict[str, Any]] = {}
        self.choose(dict.fromkeys(shapes, 1.0))

    @property
    def label(self) -> str:
        """For a graph's `compression` in `bundle.json`."""
        return _LABELS.get(self.bits, "mixed")

    @property
    def has_choices(self) -> bool:
        return self.bits not in (3, 4, 8, 16)

    @property
    def is_narrow(self) -> bool:
        """Whether it may go below 8 bits, where errors are worth more work and an op."""
        return self.bits < 8

    def choose(self, sensitivity: Mapping[str, float]) -> None:
        """`sensitivity` has the KL that each matrix adds, all at one width."""
        if not self.has_choices:
            self.widths = dict.fromkeys(self.shapes, int(self.bits))
            return
        choices = WIDTHS if self.bits < USUAL_NARROWEST else WIDTHS[1:]
        costs = {
            name: {bits: stored_size(shape, bits) for bits in choices}
            for name, shape in self.shapes.items()
        }
        room = self.bits * sum(map(math.prod, self.shapes.values())) / 8
        self.widths = spend(room, costs, sensitivity)

    def size(self, name: str) -> int:
        """The bytes that a matrix will take."""
        return stored_size(self.shapes[name], self.widths[name])

    def store(
        self, name: str, weight: Array, inputs: Inputs | None = None, *, block: int = 1
    ) -> Matrix:
        """A matrix at its width. `inputs` and `block` are as for `compress`."""
        if self.bits == 16:
            return self.note(name, to_fp16(weight, name))
        return self.note(name, compress(weight, self.widths[name], inputs, block=block, name=name))

    def note(self, name: str, matrix: Matrix) -> Matrix:
        """Put a matrix on record, however it was made."""
        self._stored[name] = {"form": form_name(matrix), "bytes": stored_bytes(matrix)}
        return matrix

    def record(self, draft: Draft, calibration: Mapping[str, Any] | None = None) -> None:
        """Write down what was stored, and what it was calibrated on."""
        counted = [name for name in self.shapes if name in self._stored]
        total = sum(self._stored[name]["bytes"] for name in counted)
        mean = 8 * total / sum(math.prod(self.shapes[name]) for name in counted)
        document = self._request() | {"stored_bits": round(mean, 4)}
        weights = dict(sorted(self._stored.items(), key=lambda item: item[0] == LM_HEAD))
        draft.manifest["unread"] = [COMPRESSION_RECORD, CALIBRATION_IDS, SUCCESSORS]
        draft.write_json(
            COMPRESSION_RECORD, document | {"calibration": calibration, "weights": weights}
        )

    def _request(self) -> dict[str, float]:
        return {"bits": float(self.bits)}


def spend(
    room: float, costs: Mapping[str, Mapping[int, int]], sensitivity: Mapping[str, float]
) -> dict[str, int]:
    """A width for each matrix, from its `costs` in bytes at each, narrowest first.

    The bytes go where each removes most KL. Each further bit halves a matrix's errors, and so
    leaves a quarter of their KL.
    """
    widths = {name: min(each) for name, each in costs.items()}
    room -= sum(costs[name][bits] for name, bits in widths.items())
    steps = [
        (sensitivity[name] * (4.0**-narrow - 4.0**-wide) / cost, name, narrow, wide, cost)
        for name, each in costs.items()
        for narrow, wide in pairwise(each)
        for cost in [max(each[wide] - each[narrow], 1)]
    ]
    for _, name, narrow, wide, cost in sorted(steps, key=lambda step: -step[0]):
        if widths[name] == narrow and cost <= room:
            widths[name], room = wide, room - cost
    return widths


def stored_size(shape: Shape, bits: int) -> int:
    scales = shape[0] if bits < 16 else 0
    palette = 2**bits if bits < 8 else 0
    return math.ceil(math.prod(shape) * bits / 8) + 2 * (scales + palette)


class SizedRecipe(Recipe):
    """The widths with which a whole bundle fits in `limit` bytes. They begin at the narrowest.

    With the `head`'s shape, it is given a width too. Nothing widens until `room` is set: the bytes
    for the matrices, each of which a bundle holds in as many `copies` as it has packages for it.
    """

    def __init__(self, limit: int, shapes: Mapping[str, Shape], head: Shape | None) -> None:
        self.limit, self.room = limit, 0
        self._all = {**shapes, LM_HEAD: head} if head else shapes
        self.copies = dict.fromkeys(self._all, 1)
        super().__init__(WIDTHS[0], shapes)

    @property
    def has_choices(self) -> bool:
        return True

    @property
    def is_narrow(self) -> bool:
        return True

    @property
    def least(self) -> int:
        """The bytes of the matrices at their narrowest."""
        return sum(min(each.values()) for each in self._costs(WIDTHS).values())

    def choose(self, sensitivity: Mapping[str, float]) -> None:
        costs = self._costs(WIDTHS[1:])
        if sum(each[USUAL_NARROWEST] for each in costs.values()) > self.room:
            costs = self._costs(WIDTHS)
        guess = {LM_HEAD: _HEAD_SHARE * sum(sensitivity.values())}
        self.widths = spend(self.room, costs, guess | dict(sensitivity))
        counts = {name: math.prod(shape) for name, shape in self.shapes.items()}
        self.bits = sum(self.widths[name] * n for name, n in counts.items()) / sum(counts.values())

    def _costs(self, widths: Sequence[int]) -> dict[str, dict[int, int]]:
        return {
            name: {
                bits: self.copies[name] * stored_size(shape, bits)
                for bits in (WIDTHS[1:] if name == LM_HEAD else widths)
            }
            for name, shape in self._all.items()
        }

    def _request(self) -> dict[str, float]:
        return {"size": self.limit, "bits": round(self.bits, 4)}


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
