"""LocalDecoder: one step of a frame. Step 0 decides whether to go on, and the others give codes.

A step sees only the positions up to its own, so step 0 discards the last frame without erasing it.
"""

from collections.abc import Mapping

from coreml_model_kit.converter import (
    Function,
    Input,
    State,
    Tensor,
    constant,
    index_vector,
    layers,
    op,
    scope,
    where,
)
from moss_tts_coreml import contract
from moss_tts_coreml.architecture import SpeechConfig
from moss_tts_coreml.checkpoint import Weights
from moss_tts_coreml.contract import GLOBAL_HIDDEN, PREVIOUS_TOKEN, STEP, Token
from moss_tts_coreml.converter.network import Network
from moss_tts_coreml.converter.speech import Stack, audio_tables


def local_decoder(config: SpeechConfig, weights: Weights) -> Function:
    stack = Stack("local_transformer", config, Network(weights, "fp32"), 1 + config.n_vq)
    size, width = config.codebook_size, config.n_embd

    def forward(inputs: Mapping[str, Tensor], states: Mapping[str, State]) -> dict[str, Tensor]:
        step = inputs[STEP]
        # One copy serves as the embeddings and as the heads. Of the text table, two rows are used.
        tables = audio_tables(config, weights).reshape(-1, width)
        choices = weights["transformer.wte.weight"][[Token.AUDIO_ASSISTANT_SLOT, Token.AUDIO_END]]
        with scope("embed"):
            row = ((step - 2) * size + inputs[PREVIOUS_TOKEN]).maximum(0)
            x = where(step.reshape(1, 1) > 1, layers.embedding(tables, row), choices[:1])
            x = where(step.reshape(1, 1) > 0, x, inputs[GLOBAL_HIDDEN])
        y = stack(x.reshape(1, 1, width), step, 1, states)
        with scope("heads"):
            first = index_vector([(step - 1).maximum(0) * size, 0])
            head = op("slice_by_size", x=constant(tables), begin=first, size=[size, width])
            return {
                contract.TEXT_LOGITS: layers.linear(y, choices),
                contract.AUDIO_LOGITS: op("matmul", x=y, y=head, transpose_y=True),
            }

    return Function(
        inputs={
            GLOBAL_HIDDEN: Input("fp32", (1, width)),
            PREVIOUS_TOKEN: Input("int32", (1,)),
            STEP: Input("int32", (1,)),
        },
        states=stack.states,
        forward=forward,
    )
