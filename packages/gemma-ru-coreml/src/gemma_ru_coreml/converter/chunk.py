"""One chunk of layers. Decode and prefill differ only in T, so their states are the same."""

from collections.abc import Mapping
from dataclasses import dataclass

from coreml_model_kit.converter import Function, Input, State, Tensor, store
from coreml_model_kit.llm_names import HIDDEN, HIDDEN_OUT, KINDS, POSITION, Attention
from gemma_ru_coreml import contract
from gemma_ru_coreml.contract import PER_LAYER_INPUTS
from gemma_ru_coreml.converter.config import Config
from gemma_ru_coreml.converter.gemma4 import Gemma4, KeysAndValues, LayerInputs
from mlprogram.types import Shape


@dataclass(frozen=True)
class Chunk:
    config: Config
    layers: range
    context: int

    @property
    def is_stateful(self) -> bool:
        return self.layers.start < self.config.first_shared

    def states(self) -> dict[str, Shape]:
        """For each kind, [2 x layers, kv heads, context, size]: a layer's keys, then its values."""
        return {
            kind.cache: (2 * len(self._layers_of(kind)), *self._cache_shape(kind))
            for kind in self._kinds()
            if self.is_stateful
        }

    def function(self, model: Gemma4, tokens: int) -> Function:
        return Function(
            inputs=self._inputs(tokens),
            states=self.states(),
            forward=lambda inputs, states: self._forward(model, tokens, inputs, states),
        )

    def _inputs(self, tokens: int) -> dict[str, Input]:
        config, count = self.config, len(self.config.kinds)
        hidden, width = (1, tokens, config.hidden_size), config.hidden_size_per_layer_input
        shapes: dict[str, Shape]
        if self.layers.start == 0:
            per_layer = (1, tokens, count * width)
            shapes = {contract.TOKEN_EMBEDDING: hidden, contract.PER_LAYER_EMBEDDING: per_layer}
        else:
            shapes = {HIDDEN: hidden, PER_LAYER_INPUTS: (1, count, tokens, width)}
        for kind in self._kinds():
            shapes[kind.mask] = (1, 1, tokens, self.context)
            shapes |= dict.fromkeys(kind.rotation, (1, 1, tokens, config.head_dim[kind]))
            if not self.is_stateful:
                shapes |= dict.fromkeys(kind.shared, (1, *self._cache_shape(kind)))
        inputs = {name: Input("fp16", shape) for name, shape in shapes.items()}
        return inputs | {POSITION: Input("int32", (1,))} if self.is_stateful else inputs

    def _forward(
        self, model: Gemma4, tokens: int, inputs: Mapping[str, Tensor], states: Mapping[str, State]
    ) -> dict[str, Tensor]:
        config, outputs = self.config, {}
        if self.layers.start == 0:
            h, per_layer_inputs = model.embed(*(inputs[name] for name in contract.TABLES))
            outputs[PER_LAYER_INPUTS] = per_layer_inputs
        else:
            h, per_layer_inputs = inputs[HIDDEN], inputs[PER_LAYER_INPUTS]
        if self.is_stateful:
            rows = slice(inputs[POSITION], inputs[POSITION] + tokens)

        def cache(layer: int, k: Tensor, v: Tensor) -> KeysAndValues:
            kind = config.kinds[layer]
            keys, values = store(states[kind.cache], self._layers_of(kind).index(layer), rows, k, v)
            if layer == config.producer(kind) and kind in config.kinds[config.first_shared :]:
                outputs.update(zip(kind.shared, (keys, values), strict=True))
            return keys, values

        for layer in self.layers:
            kind = config.kinds[layer]
            (cos, sin), (keys, values) = kind.rotation, kind.shared
            given = LayerInputs(
                mask=inputs[kind.mask],
                cos=inputs[cos],
                sin=inputs[sin],
                per_layer_inputs=per_layer_inputs,
                store=cache,
                shared=None if self.is_stateful else (inputs[keys], inputs[values]),
            )
            h = model.layer(layer, h, given)
        is_last = self.layers.stop == len(config.kinds)
        return {HIDDEN_OUT: model.final_norm(h) if is_last else h, **outputs}

    def _kinds(self) -> list[Attention]:
        return [kind for kind in KINDS if self._layers_of(kind)]

    def _layers_of(self, kind: Attention) -> list[int]:
        return [layer for layer in self.layers if self.config.kinds[layer] == kind]

    def _cache_shape(self, kind: Attention) -> Shape:
        return self.config.num_key_value_heads, self.context, self.config.head_dim[kind]
