"""The kinds of RoPE scaling that give fixed tables, at least up to some length."""

import math
from dataclasses import dataclass

import numpy as np

from coreml_model_kit.checkpoint.config import Fields
from coreml_model_kit.converter.graph import layers
from mlprogram.types import Array

_TRAINED = "original_max_position_embeddings"


@dataclass(frozen=True)
class Rope:
    """`frequencies` has one for each pair that turns, whose cos and sin are multiplied by `gain`.

    In a text of more than `longest` tokens, upstream's maths would be another.
    """

    frequencies: Array
    gain: float
    longest: int

    def tables(self, positions: int, size: int) -> tuple[Array, Array]:
        """cos and sin, [positions, size]. The pairs that do not turn come last in each half."""
        still = (0, size // 2 - len(self.frequencies))
        cos, sin = layers.rope_tables(np.pad(self.frequencies, still), positions)
        gains = np.pad(np.full(len(self.frequencies), self.gain), still, constant_values=1)
        return cos * np.tile(gains, 2), sin * np.tile(gains, 2)


def read_rope(fields: Fields, size: int, longest: int) -> Rope:
    """For `size` values of a head, in a model that takes `longest` tokens."""
    fields.require(rope_type=("default", "linear", "llama3", "yarn", "longrope"))
    theta, kind = fields.number("rope_theta"), fields.get("rope_type")
    frequencies, gain = layers.rope_frequencies(size, theta), 1.0
    if kind == "longrope":
        return _short_rope(fields, frequencies, longest)
    if fields.get("llama_4_scaling_beta"):  # from there on, queries grow with their position
        longest = min(longest, fields.size(_TRAINED))
    if kind == "default":
        return Rope(frequencies, gain, longest)
    # Each kind slows a pair by `factor`, or leaves it alone, or does some of each.
    factor, kept = fields.number("factor"), np.zeros(size // 2)
    if kind == "llama3":
        turns = fields.number(_TRAINED) * frequencies / math.tau
        low, high = fields.number("low_freq_factor"), fields.number("high_freq_factor")
        kept = np.interp(turns, (low, high), (0, 1))
    elif kind == "yarn":
        turns = np.array([fields.get("beta_fast") or 32, fields.get("beta_slow") or 1])
        low, high = size / 2 * np.log(fields.number(_TRAINED) / turns / math.tau) / math.log(theta)
        if fields.get("truncate", True):
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, size - 1)
        kept = 1 - np.clip((np.arange(size // 2) - low) / (high - low or 1e-3), 0, 1)
        gain = fields.get("attention_factor") or _yarn_gain(fields, factor)
    return Rope(frequencies * (kept + (1 - kept) / factor), gain, longest)


def _yarn_gain(fields: Fields, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if fields.get("mscale") and fields.get("mscale_all_dim"):
        over, under = fields.number("mscale"), fields.number("mscale_all_dim")
        return (1 + over * growth) / (1 + under * growth)
    return 1 + growth


def _short_rope(fields: Fields, frequencies: Array, longest: int) -> Rope:
    """LongRoPE as it is for short texts. A longer one has other keys from its first token on."""
    trained, factors = fields.size(_TRAINED), fields.part("short_factor", list).values
    if len(factors) != len(frequencies):
        raise fields.fail("short_factor", f"{len(frequencies)} numbers")
    stretch = max(fields.get("factor") or longest / trained, 1)
    gain = fields.get("attention_factor") or math.sqrt(1 + math.log(stretch, trained))
    return Rope(frequencies / factors, gain, min(longest, trained))
