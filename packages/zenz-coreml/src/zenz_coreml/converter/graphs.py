"""The two graphs around GPT-2: one with a KV cache in its states, and one without.

Two Swift callers of the first are known, and they disagree. One sends a mask as wide as its ids,
and expects the model to remember the position. The other sends a wide mask whose ones count the
whole sequence. The range form serves both, and the second rule is also how to rewind.
"""

from collections.abc import Mapping

from coreml_model_kit.converter import Function, Input, KVCache, Range, State, Tensor, layers, where
from zenz_coreml import contract
from zenz_coreml.contract import (
    ATTENTION_MASK,
    INPUT_IDS,
    KEY_CACHE,
    LOGITS,
    PAST_LENGTH,
    VALUE_CACHE,
)
from zenz_coreml.converter.gpt2 import GPT2


def stateful(model: GPT2, context: int, shapes: contract.Shapes) -> Function:
    fixed = shapes == "fixed"

    def forward(inputs: Mapping[str, Tensor], states: Mapping[str, State]) -> dict[str, Tensor]:
        ids, mask = inputs[INPUT_IDS], inputs[ATTENTION_MASK]
        active = mask.sum(1, keepdims=False)  # [1]
        if fixed:
            start = positions = (active - 1).maximum(0)
            end = start + 1
        else:
            length = ids.length(1)
            remembered = states[PAST_LENGTH].read().astype("int32")
            start = where(mask.length(1) > length, (active - length).maximum(0), remembered)
            positions = start + layers.arange(length)
            end = states[PAST_LENGTH].write(start + length).astype("int32")
        cache = KVCache(states[KEY_CACHE], states[VALUE_CACHE], start, end)
        visible = layers.causal_mask(positions, layers.arange(context))
        return {contract.LOGITS: model(ids, positions, visible, cache)}

    config, widest = model.config, contract.mask_length(context, shapes)
    cache_shape = (config.n_layer, 1, config.n_head, context, config.head_size)
    caches = {KEY_CACHE: cache_shape, VALUE_CACHE: cache_shape}
    return Function(
        inputs={
            INPUT_IDS: Input("int32", (1, 1 if fixed else Range(1, context))),
            ATTENTION_MASK: Input("int32", (1, widest if fixed else Range(1, widest))),
        },
        states=caches if fixed else {**caches, PAST_LENGTH: (1,)},
        forward=forward,
    )


def stateless(model: GPT2, context: int) -> Function:
    def forward(inputs: Mapping[str, Tensor], _: Mapping[str, State]) -> dict[str, Tensor]:
        ids = inputs[INPUT_IDS]
        positions = layers.arange(ids.length(1))
        return {LOGITS: model(ids, positions, layers.causal_mask(positions, positions))}

    return Function(inputs={INPUT_IDS: Input("int32", (1, Range(1, context)))}, forward=forward)
