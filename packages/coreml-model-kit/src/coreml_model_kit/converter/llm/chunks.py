"""A chunk's cache: one state [2 x layers, kv heads, context, size], each layer's keys and values.

It spans the whole context, and any window is in the mask. A ring would be smaller, but a block
would evict keys that its own first rows need, and nothing could be rewound.
"""

import logging

from coreml_model_kit.converter.graph.state import State
from coreml_model_kit.converter.graph.tensor import Tensor

_STATE_WIDTH_STEP = 32

_log = logging.getLogger(__name__)


def store(state: State, layer: int, rows: slice, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Write a layer's new k and v [1, kv heads, T, size], and return those of the whole context."""
    return state.store(2 * layer, rows, k), state.store(2 * layer + 1, rows, v)


def check_head_size(size: int) -> None:
    if size % _STATE_WIDTH_STEP:  # https://github.com/apple/coremltools/issues/2631
        _log.warning(
            "A state will be %d wide. The Neural Engine needs a multiple of %d.",
            size,
            _STATE_WIDTH_STEP,
        )
