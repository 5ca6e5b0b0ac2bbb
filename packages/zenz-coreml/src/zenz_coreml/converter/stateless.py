"""The whole-sequence graph: every call starts at position 0."""

from collections.abc import Mapping

from coreml_model_kit.converter import Function, Input, Range, State, Tensor, layers
from zenz_coreml.contract import INPUT_IDS, LOGITS
from zenz_coreml.converter.gpt2 import GPT2


def stateless(model: GPT2, context: int) -> Function:
    def forward(inputs: Mapping[str, Tensor], _: Mapping[str, State]) -> dict[str, Tensor]:
        ids = inputs[INPUT_IDS]
        positions = layers.arange(ids.length(1))
        return {LOGITS: model(ids, positions, layers.causal_mask(positions, positions))}

    return Function(inputs={INPUT_IDS: Input("int32", (1, Range(1, context)))}, forward=forward)
