"""The bound that Gemma puts on its logits. The host applies it, and no head does."""

import numpy as np

from mlprogram.types import Array


def soft_cap(logits: Array, cap: float | None) -> Array:
    """From the head's logits to the model's."""
    return cap * np.tanh(logits / cap) if cap else logits
