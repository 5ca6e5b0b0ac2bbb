"""GlobalDecoder: rows of a text id and a code for each codebook, to the last row's hidden state."""

from collections.abc import Mapping

import numpy as np

from coreml_model_kit.converter import Function, Input, Range, Recipe, State, Tensor, layers, scope
from moss_tts_coreml.architecture import SpeechConfig
from moss_tts_coreml.checkpoint import Weights
from moss_tts_coreml.contract import CONTEXT, HIDDEN, INPUT_IDS, POSITION, PREFILL_LIMIT
from moss_tts_coreml.converter.network import Network
from moss_tts_coreml.converter.speech import Stack, audio_tables


def global_decoder(config: SpeechConfig, weights: Weights, recipe: Recipe) -> Function:
    network = Network(weights, "fp16", recipe)
    stack = Stack("transformer", config, network, CONTEXT)

    def forward(inputs: Mapping[str, Tensor], states: Mapping[str, State]) -> dict[str, Tensor]:
        rows = inputs[INPUT_IDS]  # [1, T, 1 + codebooks]
        text_table = network.stored(weights["transformer.wte.weight"], "transformer.wte")
        # Each codebook gains a row of zeros, which is what the padding code looks up.
        tables = network.stored(audio_tables(config, weights), "audio_embeddings")
        audio_table = np.pad(tables, ((0, 0), (0, 1), (0, 0))).reshape(-1, config.n_embd)
        offsets = np.arange(config.n_vq) * (config.codebook_size + 1)
        with scope("embed"):
            text = layers.embedding(text_table, rows[..., 0]).astype("fp32")
            audio = layers.embedding(audio_table, rows[..., 1:] + offsets).astype("fp32")
            x = text + audio.sum(2, keepdims=False)  # [1, T, width]
        return {HIDDEN: stack(x, inputs[POSITION], rows.length(1), states)}

    return Function(
        inputs={
            INPUT_IDS: Input("int32", (1, Range(1, PREFILL_LIMIT), 1 + config.n_vq)),
            POSITION: Input("int32", (1,)),
        },
        states=stack.states,
        forward=forward,
    )
