"""LFM2: Llama with a short, gated convolution in the place of most layers' attention.

Upstream keeps only a convolution's last inputs, which a rewind would lose. Here it caches those of
every position, in the state that has the keys and values, and masks pick out the ones it needs. So
rewinds, saved prefixes, changes of context and trees of guesses work as for any other model.
"""

from itertools import pairwise

from coreml_model_kit.checkpoint import Fields
from coreml_model_kit.converter import Call, Tensor, concat, layers
from coreml_model_kit.llm_names import CACHE
from llm_coreml.converter.config import BlockNames, Config
from llm_coreml.converter.llama import Llama
from mlprogram.types import Shape


class Lfm2Config(Config):
    other_layer_types = ("conv",)

    def _read(self, fields: Fields) -> None:
        super()._read(fields)
        if self.heads * self.head_dim != self.hidden_size:
            raise fields.fail("hidden_size", "as many values as the heads have")
        if (taps := fields.size("conv_L_cache")) < 2:
            raise fields.fail("conv_L_cache", "at least 2")
        self.conv_masks = {f"mask_last_{count}": count for count in range(1, taps + 1)}
        if len(self.kinds) < len(self.layers):
            self.windows |= self.conv_masks
        if fields.get("conv_bias"):
            self.biased |= {"b_proj", "c_proj", "x_proj", "conv", "out_proj"}

    def blocks(self, layer: int) -> tuple[BlockNames, BlockNames]:
        attention, mlp = super().blocks(layer)
        conv = BlockNames.of(layer, "conv", "input_layernorm", "b c x out")
        return attention if layer in self.kinds else conv, mlp

    def _mixer_shapes(self, layer: int) -> dict[str, Shape]:
        if layer in self.kinds:
            return super()._mixer_shapes(layer)
        hidden = self.hidden_size
        return {
            **{f"conv.{part}_proj": (hidden, hidden) for part in ("b", "c", "x", "out")},
            "conv.conv": (hidden, 1, len(self.conv_masks)),
        }


class Lfm2(Llama):
    config: Lfm2Config

    def inputs(self, layers: range, tokens: int, context: int) -> dict[str, Shape]:
        shapes = super().inputs(layers, tokens, context)
        if any(layer not in self.config.kinds for layer in layers):
            shapes |= dict.fromkeys(self.config.conv_masks, (1, 1, tokens, context))
        return shapes

    def states(self, layers: range, context: int) -> dict[str, Shape]:
        """One state: a second one for convolutions is reported to fail on the Neural Engine."""
        config = self.config
        slots = sum(2 if n in config.kinds else config.heads // config.kv_heads for n in layers)
        return {CACHE: (slots, config.kv_heads, context, config.head_dim)}

    def _mix(self, layer: int, call: Call, name: str, x: Tensor) -> Tensor:
        if layer in self.config.kinds:
            return super()._mix(layer, call, name, x)
        b, c, x = (self._linear(call, f"{name}.{part}_proj", x) for part in "bcx")
        y = self._convolve(call, name, call.watch(name, b * x))
        if (bias := f"{name}.conv.bias") in self.weights.shapes:
            y += call.vector(name, self._vector(bias) * self._scale(f"{name}.x_proj"))
        return self._linear(call, f"{name}.out_proj", c * call.watch(name, y))

    def _convolve(self, call: Call, name: str, x: Tensor) -> Tensor:
        """Each channel over time. [texts, T, hidden] -> the same."""
        config = self.config
        x = layers.split_heads(
            x, config.heads
        )  # only so that it has the shape of the cache's slots
        held = call.store(CACHE, *x.split(config.heads // config.kv_heads, 1))
        # Each mask shows one token more than the last, so their differences are one-hot.
        shown = [call.values[mask].maximum(-1) for mask in config.conv_masks]
        picks = concat([wider - narrower for narrower, wider in pairwise(shown)], 2)
        earlier = concat([picks @ each for each in held], 1)  # [texts, heads, (taps - 1) T, size]
        kernel = self._vector(f"{name}.conv.weight").reshape(
            1, config.heads, 1, config.head_dim, -1
        )
        y = x * call.vector(name, kernel[..., -1])
        for age, rows in enumerate(earlier.split(len(shown) - 1, 2), 1):
            y += rows * call.vector(name, kernel[..., -1 - age])
        return layers.merge_heads(y)
