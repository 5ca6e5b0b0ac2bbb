"""The kinds of RoPE scaling that give fixed tables. The others change with the text's length."""

import math

import numpy as np

from coreml_model_kit.checkpoint.config import Fields
from coreml_model_kit.converter.graph import layers
from mlprogram.types import Array

_TRAINED = "original_max_position_embeddings"


def read_rope(fields: Fields, size: int) -> tuple[Array, float]:
    """The frequencies [size / 2], and what cos and sin are multiplied by."""
    fields.require(partial_rotary_factor=(None, 1))
    fields.require(rope_type=("default", "linear", "llama3", "yarn"))
    theta, kind = fields.number("rope_theta"), fields.get("rope_type")
    frequencies, gain = layers.rope_frequencies(size, theta), 1.0
    if kind == "default":
        return frequencies, gain
    # Each kind slows a pair by `factor`, or leaves it alone, or does some of each.
    factor, kept = fields.number("factor"), np.zeros(size // 2)
    if kind == "llama3":
        turns = fields.number(_TRAINED) * frequencies / math.tau
        low, high = fields.number("low_freq_factor"), fields.number("high_freq_factor")
        kept = np.interp(turns, (low, high), (0, 1))
    elif kind == "yarn":
        fields.require(mscale=None, mscale_all_dim=None)
        turns = np.array([fields.get("beta_fast") or 32, fields.get("beta_slow") or 1])
        low, high = size / 2 * np.log(fields.number(_TRAINED) / turns / math.tau) / math.log(theta)
        if fields.get("truncate", True):
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, size - 1)
        kept = 1 - np.clip((np.arange(size // 2) - low) / (high - low or 1e-3), 0, 1)
        gain = fields.get("attention_factor") or 1 + 0.1 * math.log(max(factor, 1))
    return frequencies * (kept + (1 - kept) / factor), gain
