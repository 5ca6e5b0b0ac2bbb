"""The codec."""

import torch
from torch.nn import functional

from mlprogram.types import Array
from moss_tts_coreml.architecture import (
    CODEC_NORM_EPSILON,
    DIRECTION,
    GAIN,
    CodecConfig,
    Patch,
    Stage,
)
from moss_tts_coreml.checkpoint import Weights
from moss_tts_coreml.reference.layers import Layers, Tensor, attention


class Codec(Layers):
    def __init__(self, config: CodecConfig, weights: Weights) -> None:
        super().__init__(weights)
        self.config = config
        self._quantizers = [f"quantizer.quantizers.{c}" for c in range(config.num_quantizers)]

    def latents(self, audio: Array) -> Array:
        """Whole frames of audio [samples, channels] -> [frames, width]."""
        x = torch.tensor(audio).reshape(-1, 1)
        for module in self.config.encoder:
            if isinstance(module, Patch):
                x = x.unflatten(0, (-1, module.size)).transpose(1, 2).flatten(1)
            else:
                x = self._stage(module, x)
        return x.numpy()

    def encode(self, audio: Array) -> tuple[Array, Array]:
        """Codes [frames, codebooks], and by how much each one's cosine beat the next best."""
        residual = self._project("quantizer.input_proj", torch.tensor(self.latents(audio)))
        codes, margins = [], []
        for name in self._quantizers:
            codebook = self.weights[f"{name}.codebook.weight"]
            query = self._project(f"{name}.in_proj", residual)
            best = (functional.normalize(query) @ functional.normalize(codebook).T).topk(2)
            codes.append(best.indices[:, 0])
            margins.append(best.values[:, 0] - best.values[:, 1])
            residual = residual - self._project(f"{name}.out_proj", codebook[codes[-1]])
        return torch.stack(codes, 1).int().numpy(), torch.stack(margins, 1).numpy()

    def decode(self, codes: Array) -> Array:
        """[frames, codebooks] -> [samples, channels]."""
        total = sum(
            self._project(f"{name}.out_proj", self.weights[f"{name}.codebook.weight"][column])
            for name, column in zip(self._quantizers, torch.tensor(codes).long().T, strict=True)
        )
        x = self._project("quantizer.output_proj", total)
        for module in self.config.decoder:
            if isinstance(module, Patch):
                x = x.unflatten(1, (-1, module.size)).transpose(1, 2).flatten(0, 1)
            else:
                x = self._stage(module, x)
        return x.reshape(-1, self.config.channels).numpy()

    def _project(self, name: str, x: Tensor) -> Tensor:
        gain, direction = (self.weights[f"{name}.{part}"][..., 0] for part in (GAIN, DIRECTION))
        weight = gain * functional.normalize(direction)
        return functional.linear(x, weight, self.weights[f"{name}.bias"])

    def _stage(self, stage: Stage, x: Tensor) -> Tensor:
        x = self.linear(f"{stage.name}.input_proj", x)
        for name in (f"{stage.name}.transformer.layers.{i}" for i in range(stage.num_layers)):
            y = self.norm(f"{name}.norm1", x, CODEC_NORM_EPSILON)
            y = self.linear(f"{name}.self_attn.in_proj", y)
            y = attention(y, stage.num_heads, stage.max_period, stage.window)
            y = self.linear(f"{name}.self_attn.out_proj", y)
            x = x + self.weights[f"{name}.layer_scale_1.scale"] * y
            y = self.norm(f"{name}.norm2", x, CODEC_NORM_EPSILON)
            y = self.linear(f"{name}.ffn.2", functional.gelu(self.linear(f"{name}.ffn.0", y)))
            x = x + self.weights[f"{name}.layer_scale_2.scale"] * y
        return self.linear(f"{stage.name}.output_proj", x)
