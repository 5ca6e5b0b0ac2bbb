"""Runs the model on a few texts in fp32, and scales down what would come near fp16's limits.

Every scale is a power of two that a later norm or matrix takes out again, so the maths is the same.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from coreml_model_kit.converter import Source, rotate_blocks
from llm_coreml.converter.config import Config
from llm_coreml.converter.forward import Forward
from mlprogram.types import Array

# The Neural Engine's products overflow at 32768. Three doublings below it on these texts leaves
# two on others.
_CEILING = 2.0**12
_COARSE_SCORES = 2.0**8  # from here on, fp16 counts in steps of a quarter

_log = logging.getLogger(__name__)


@dataclass
class Scales:
    """The factors of modules' inputs and outputs, if not 1, and what comes off a layer's keys."""

    stream: float = 1.0
    before: dict[str, float] = field(default_factory=dict)
    after: dict[str, float] = field(default_factory=dict)
    centres: dict[int, Array] = field(default_factory=dict)  # [kv heads, 1, size]

    def of_matrix(self, name: str) -> float:
        module = name.removesuffix(".weight")
        return self.after.get(module, 1) / self.before.get(module, 1)


def measure_scales(
    config: Config, weights: Source, texts: Sequence[Sequence[int]], block_of: Callable[[str], int]
) -> Scales:
    """Each text starts at position 0, whose token has the greatest values by far."""
    run = _Watched(config, weights)

    def multiply(name: str, x: Array) -> Array:
        if name.endswith(("o_proj.weight", "down_proj.weight")):  # as the graph will have it
            run.see(name.rsplit(".", 2)[0], rotate_blocks(x, block_of(name)))
        return x @ weights.read(name).T

    h = run.embed(np.array([np.resize(ids, max(map(len, texts))) for ids in texts]))
    for block in run.blocks:
        h = run.run(block, h, multiply)
    run.finish(h)

    def fit(*names: str) -> float:
        """The greatest power of two, up to 1, that brings them under the ceiling."""
        return 2.0 ** -math.ceil(math.log2(max(*(run.peaks.pop(n) / _CEILING for n in names), 1)))

    scales = Scales(fit("stream"), centres=run.centres)
    for block, _, norm in (each for layer in config.layers for each in config.blocks(layer)):
        parts = ("up", "down") if block.endswith("mlp") else ("v", "o")
        inner, last = (f"{block}.{part}_proj" for part in parts)
        scales.after[inner] = scales.before[last] = fit(inner, block)
        own = fit(last)
        scales.after[last] = own if norm else scales.stream
        run.peaks.pop(norm or "", None)  # it is a part of the stream
        if parts[0] == "v":  # scaling the queries, not the scores, keeps their product small
            query = f"{block}.q_{'norm' if config.family.has_qk_norm else 'proj'}"
            scales.after[query] = config.query_scale
    for name, peak in run.peaks.items():
        if peak > 2 * _CEILING:
            message = "%s reaches %.0f, and cannot be scaled. Run `verify --engine numpy-fp16`."
            _log.warning(message, name, peak)
    return scales


class _Watched(Forward):
    def __init__(self, config: Config, weights: Source) -> None:
        super().__init__(config, weights)
        self.peaks, self.centres = defaultdict[str, float](float), dict[int, Array]()

    def see(self, name: str, values: Array) -> Array:
        self.peaks[name] = max(self.peaks[name], float(np.abs(values).max()))
        return values

    def scores(self, layer: int, q: Array, k: Array) -> Array:
        scores = super().scores(layer, q, k)
        if np.abs(scores).max() > _COARSE_SCORES:  # as the large biases of Qwen2.5's keys cause
            # Taken from every key, it moves all of a row's scores alike.
            self.centres[layer] = centre = k.mean((0, 3))
            scores = super().scores(layer, q, k - centre[:, None])
        return self.see(f"the scores of layers.{layer}.self_attn", scores)
