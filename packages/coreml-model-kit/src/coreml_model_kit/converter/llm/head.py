"""The graph from hidden states to logits.

It applies no cap. A cap keeps their order, and the Neural Engine's tanh is a table that could make
the best two equal.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from coreml_model_kit.converter.compression.forms import Quantized, Weight, to_fp16
from coreml_model_kit.converter.compression.linear import quantize
from coreml_model_kit.converter.graph import layers
from coreml_model_kit.converter.graph.builder import scope
from coreml_model_kit.converter.graph.package import Function, Input
from coreml_model_kit.converter.graph.state import State
from coreml_model_kit.converter.graph.tensor import Tensor, concat
from coreml_model_kit.llm_names import HIDDEN, LM_HEAD, LOGITS
from mlprogram.types import Array


def head_weight(rows: Iterable[Array], bits: int) -> Weight:
    """From blocks of rows, so that the matrix is never whole in fp32."""
    blocks = (to_fp16(block, LM_HEAD) for block in rows)
    if bits == 16:
        return np.concatenate(list(blocks))
    parts = [quantize(block, bits) for block in blocks]
    values, scales = [part.values for part in parts], [part.scales for part in parts]
    return Quantized(np.concatenate(values), np.concatenate(scales), bits)


def head_function(*slices: Weight, tokens: int = 1) -> Function:
    """[1, tokens, hidden] -> [1, tokens, vocabulary], or [1, tokens, slices, rows of each]."""

    def forward(inputs: Mapping[str, Tensor], _: Mapping[str, State]) -> dict[str, Tensor]:
        with scope("lm_head"):
            if len(slices) == 1:
                return {LOGITS: layers.linear(inputs[HIDDEN], slices[0])}
            hidden = inputs[HIDDEN].reshape(1, tokens, 1, -1)
            return {LOGITS: concat([layers.linear(hidden, weight) for weight in slices], 2)}

    shape = (1, tokens, slices[0].shape[1])
    return Function(inputs={HIDDEN: Input("fp16", shape)}, forward=forward)
