"""The model writes the texts that it is calibrated on."""

import logging

import numpy as np

from coreml_model_kit.converter.compression.forms import Quantized
from coreml_model_kit.converter.compression.linear import quantize
from coreml_model_kit.converter.compression.shelf import Shelf
from coreml_model_kit.converter.llm.head import head_weight
from coreml_model_kit.converter.llm.network import Network, Past
from coreml_model_kit.llm_names import LM_HEAD
from mlprogram.types import Array

_CACHED_ELEMENTS = 2**21

_log = logging.getLogger(__name__)


def write_texts(network: Network, prompts: Array, known: int, shelf: Shelf) -> Array:
    """An 8-bit copy of the model replaces each -1 in `prompts` [texts, T] by an id below `known`.

    It goes on past the end of its turn, and so writes the user's next turn too.
    """
    ids, length, weights = prompts.copy(), prompts.shape[1], network.weights
    for name, shape in weights.shapes.items():
        if name.startswith("layers.") and len(shape) == 2:
            shelf[name] = quantize(weights.read(name))
    spoken = min(known, weights.shapes[LM_HEAD][0])
    shelf[LM_HEAD] = head_weight(weights.rows(LM_HEAD, np.arange(spoken)), 8)

    def multiply(name: str, x: Array) -> Array:
        matrix = shelf.mapped(name)
        assert isinstance(matrix, Quantized)
        step = max(_CACHED_ELEMENTS // x.shape[1], 64)  # widened by parts, which stay in the cache
        parts = np.split(matrix.values, range(step, len(matrix.values), step))
        columns = np.ascontiguousarray(x.T)
        y = np.concatenate([part.astype(np.float32) @ columns for part in parts])
        return np.multiply(y.T, matrix.scales.astype(np.float32), order="C")

    past, random = Past(length), np.random.Generator(np.random.PCG64(0))
    for position in range((prompts >= 0).sum(1).min(), length):
        if position % 16 == 0:
            _log.info("Writing texts to calibrate on: token %d of %d", position, length)
        h = network.embed(ids[:, past.count : position])
        for block in network.blocks:
            h = network.run(block, h, multiply, past)
        past.count = position
        logits = network.cap(multiply(LM_HEAD, network.finish(h[:, -1:])[:, 0]))
        totals = np.exp(logits - logits.max(1, keepdims=True)).cumsum(1)
        drawn = (totals < random.random((len(ids), 1), np.float32) * totals[:, -1:]).sum(1)
        ids[:, position] = np.where(ids[:, position] < 0, drawn, ids[:, position])
    shelf.clear()
    return ids
