"""Runs the model on a few texts in fp32, and scales down what would come near fp16's limits.

Every scale is a power of two that a later norm or matrix takes out again, so the maths is the same.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from coreml_model_kit.converter import Forward, rotate_blocks
from llm_coreml.converter.llama import STREAM, Llama, Scales
from mlprogram.types import Array

# The Neural Engine's products overflow at 32768. Three doublings below it on these texts leaves
# two on others.
_CEILING = 2.0**12
_COARSE_SCORES = 2.0**8  # from here on, fp16 counts in steps of a quarter
# Times the median token's input. A few MLPs give the first token hundreds of times as much, and
# every later token attends to the result.
_SPIKE = 32

_log = logging.getLogger(__name__)


def measure_scales(unscaled: Llama, texts: Sequence[Sequence[int]], bits: float) -> Scales:
    """Each text starts at position 0, whose token has the greatest values by far."""
    config, seen, spiky = unscaled.config, _Peaks(), set[str]()
    forward = Forward(unscaled, seen.watch)
    blocks = {f"{b.last}.weight": b for layer in config.layers for b in config.blocks(layer)}

    def multiply(name: str, x: Array) -> Array:
        if block := blocks.get(name):
            seen.watch(block.name, x)
            sizes = np.linalg.norm(x, axis=-1)
            if sizes.max() > _SPIKE * np.median(sizes):
                spiky.add(name)
            if bits < 8 or (bits < 16 and name in spiky):
                seen.watch(block.name, rotate_blocks(x, unscaled.input_block(name)))
        return forward.multiply(name, x)

    forward.hidden(np.array([np.resize(ids, max(map(len, texts))) for ids in texts]), multiply)

    scales = Scales(seen.fit(STREAM), centres=seen.centres, spiky=spiky)
    for block in blocks.values():
        scales.after[block.inner] = scales.before[block.last] = seen.fit(block.inner, block.name)
        own = seen.fit(block.last)
        scales.after[block.last] = own if block.post_norm else scales.stream
        seen.peaks.pop(block.post_norm or "", None)  # it is a part of the stream
    for name, peak in seen.peaks.items():
        if peak > 2 * _CEILING:
            message = "%s reaches %.0f, and cannot be scaled. Run `verify --engine numpy-fp16`."
            _log.warning(message, name, peak)
    return scales


class _Peaks:
    def __init__(self) -> None:
        self.peaks, self.centres = defaultdict[str, float](float), dict[str, Array]()
        self._queries = np.empty(0)

    def watch(self, name: str, values: Array) -> None:
        if name.endswith(".q"):
            self._queries = values
        elif name.endswith(".k"):
            self._watch_scores(name.removesuffix(".k"), values)
        else:
            self.peaks[name] = max(self.peaks[name], float(np.abs(values).max()))

    def fit(self, *names: str) -> float:
        """The greatest power of two, up to 1, that brings them under the ceiling."""
        excess = max(self.peaks.pop(name) / _CEILING for name in names)
        return 2.0 ** -math.ceil(math.log2(max(excess, 1)))

    def _watch_scores(self, block: str, keys: Array) -> None:
        """keys: [texts, kv heads, T, size]."""
        queries = self._queries.reshape(*keys.shape[:2], -1, keys.shape[-1])
        scores = queries @ keys.swapaxes(-1, -2)
        if np.abs(scores).max() > _COARSE_SCORES:  # as the large biases of Qwen2.5's keys cause
            # Taken from every key, it moves all of a row's scores alike.
            self.centres[block] = centre = keys.mean((0, 2))[:, None]
            scores = queries @ (keys - centre).swapaxes(-1, -2)
        self.watch(f"the scores of {block}", scores)
