"""The head over the pruned vocabulary.

Its logits are not capped. The cap keeps their order, and the Neural Engine's tanh is a table
that could make the best two equal.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from coreml_model_kit.converter import (
    Function,
    Input,
    Quantized,
    State,
    Tensor,
    Weight,
    layers,
    quantize,
    scope,
    to_fp16,
)
from gemma_ru_coreml.contract import HIDDEN, LM_HEAD, LOGITS, HeadWeights
from mlprogram.types import Array

_BITS = {"int4": 4, "int8": 8}


def head(rows: Iterable[Array], weights: HeadWeights) -> Function:
    """`rows` are blocks of the kept rows of the table."""
    blocks = (to_fp16(block, LM_HEAD) for block in rows)
    weight: Weight
    if weights == "fp16":
        weight = np.concatenate(list(blocks))
    else:
        parts = [quantize(block, _BITS[weights]) for block in blocks]
        values, scales = [part.values for part in parts], [part.scales for part in parts]
        weight = Quantized(np.concatenate(values), np.concatenate(scales), _BITS[weights])

    def forward(inputs: Mapping[str, Tensor], _: Mapping[str, State]) -> dict[str, Tensor]:
        with scope("lm_head"):
            return {LOGITS: layers.linear(inputs[HIDDEN], weight)}

    return Function(inputs={HIDDEN: Input("fp16", (1, 1, weight.shape[1]))}, forward=forward)
