"""The Higgs Audio 2 decoder: codes to a waveform.

A waveform is far longer than the 16,384 that the Neural Engine allows an axis. So time is folded
into rows of 16 frames: activations are [1, channels, rows, width], and `width` grows with each
upsampling. `mask` is [1, 1, rows, width]: 1 for the utterance, 0 for the bucket's padding.
"""

import math
from collections.abc import Mapping

import numpy as np

from coreml_model_kit.checkpoint import Tensors
from coreml_model_kit.converter import (
    Function,
    Input,
    State,
    Tensor,
    concat,
    constant,
    layers,
    op,
    scope,
    to_fp16,
)
from mlprogram.types import Array
from omnivoice_coreml.contract import AUDIO, CODES, FRAME_MASK
from omnivoice_coreml.converter.checkpoint import CodecConfig

ROW_FRAMES = 16

_KERNEL = 7
_DILATIONS = (1, 3, 9)
_SNAKE_EPS = 1e-9
# These make codes from audio, or serve in training.
_UNUSED = (
    "acoustic_encoder.*",
    "semantic_model.*",
    "encoder_semantic.*",
    "decoder_semantic.*",
    "fc.*",
    "fc1.*",
    "quantizer.*.project_in.*",
    "quantizer.*.codebook.inited",
    "quantizer.*.codebook.cluster_size",
    "quantizer.*.codebook.embed_avg",
)


class Snake:
    """x + sin²(αx) / α. Real |α| go down to 4e-7, where fp16 holds 1 / √|α| but not 1 / α."""

    def __init__(self, alpha: Array, name: str) -> None:
        alpha = alpha.reshape(1, -1, 1, 1).astype(np.float64)
        divisor = alpha + _SNAKE_EPS
        self.alpha = to_fp16(alpha, name)
        self.root = to_fp16(np.abs(divisor).clip(_SNAKE_EPS) ** -0.5, name)
        self.sign = to_fp16(np.sign(divisor), name)

    @classmethod
    def read(cls, tensors: Tensors, name: str, channels: int) -> "Snake":
        return cls(tensors.read(f"{name}.alpha", (1, channels, 1)), name)

    def __call__(self, x: Tensor) -> Tensor:
        wave = op("sin", x=x * self.alpha) * self.root
        return x + wave * wave * self.sign


class Conv:
    """A 1-D convolution that keeps the length. `weight` is [out, in, kernel]."""

    def __init__(self, weight: Array, bias: Array, name: str, dilation: int = 1) -> None:
        self.weight = to_fp16(weight[:, :, None], name)
        self.bias = to_fp16(bias, name)
        self.dilation = dilation

    @classmethod
    def read(
        cls, tensors: Tensors, name: str, shape: tuple[int, int, int], dilation: int = 1
    ) -> "Conv":
        weight = tensors.read(f"{name}.weight", shape)
        return cls(weight, tensors.read(f"{name}.bias", shape[:1]), name, dilation)

    def __call__(self, x: Tensor, mask: Tensor) -> Tensor:
        if margin := self.dilation * (self.weight.shape[-1] // 2):
            # Biases make the padding nonzero after every layer. Upstream pads with zeros, so it is
            # masked again before each convolution.
            x = _with_margins(x * mask, margin)
        weight, bias = constant(self.weight), constant(self.bias)
        return op("conv", x=x, weight=weight, bias=bias, dilations=[1, self.dilation])


def _with_margins(x: Tensor, margin: int) -> Tensor:
    """Each row between the end of the row above and the start of the row below, or else zeros."""
    zero = x.like(0)
    before = op("pad", x=x[:, :, :-1, -margin:], pad=[1, 0, 0, 0], constant_val=zero)
    after = op("pad", x=x[:, :, 1:, :margin], pad=[0, 1, 0, 0], constant_val=zero)
    return concat([before, x, after], axis=3)


class Upsample:
    """A transposed convolution in polyphase form. `weight` is [in, out, 2 * stride].

    Output sample m * stride + phase reads only the inputs m - 1, m and m + 1. So one plain
    convolution computes every phase as channels, and the phases are then interleaved.
    """

    def __init__(self, weight: Array, bias: Array, name: str) -> None:
        inputs, outputs, kernel = weight.shape
        self.stride = stride = kernel // 2
        taps = np.arange(stride)[:, None] + math.ceil(stride / 2) - stride * np.array([-1, 0, 1])
        inside = (taps >= 0) & (taps < kernel)  # [phase, 3]
        phases = (weight[:, :, taps % kernel] * inside).transpose(2, 1, 0, 3)
        self.conv = Conv(phases.reshape(stride * outputs, inputs, 3), np.tile(bias, stride), name)

    def __call__(self, x: Tensor, mask: Tensor) -> Tensor:
        _, _, rows, width = x.shape
        phases = self.conv(x, mask).reshape(self.stride, -1, rows, width)
        return phases.transpose(1, 2, 3, 0).reshape(1, -1, rows, width * self.stride)


class ResidualUnit:
    def __init__(self, tensors: Tensors, prefix: str, channels: int, dilation: int) -> None:
        self.snake1 = Snake.read(tensors, f"{prefix}.snake1", channels)
        self.conv1 = Conv.read(tensors, f"{prefix}.conv1", (channels, channels, _KERNEL), dilation)
        self.snake2 = Snake.read(tensors, f"{prefix}.snake2", channels)
        self.conv2 = Conv.read(tensors, f"{prefix}.conv2", (channels, channels, 1))

    def __call__(self, x: Tensor, mask: Tensor) -> Tensor:
        return x + self.conv2(self.snake2(self.conv1(self.snake1(x), mask)), mask)


class Block:
    def __init__(self, tensors: Tensors, prefix: str, inputs: int, stride: int) -> None:
        outputs, name = inputs // 2, f"{prefix}.conv_t1"
        self.snake1 = Snake.read(tensors, f"{prefix}.snake1", inputs)
        weight = tensors.read(f"{name}.weight", (inputs, outputs, 2 * stride))
        self.conv_t1 = Upsample(weight, tensors.read(f"{name}.bias", (outputs,)), name)
        self.res_units = [
            ResidualUnit(tensors, f"{prefix}.res_unit{number}", outputs, dilation)
            for number, dilation in enumerate(_DILATIONS, 1)
        ]

    def __call__(self, x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Both at the next rate."""
        x = self.conv_t1(self.snake1(x), mask)
        _, _, rows, width = mask.shape
        mask = op("tile", x=mask.reshape(1, rows, width, 1), reps=[1, 1, 1, self.conv_t1.stride])
        mask = mask.reshape(1, 1, rows, -1)
        for number, unit in enumerate(self.res_units, 1):
            with scope(f"res_unit{number}"):
                x = unit(x, mask)
        return x, mask


class CodecDecoder:
    """The decoder's weights, from which each length's function is written."""

    def __init__(self, config: CodecConfig, tensors: Tensors, codebooks: int) -> None:
        self.config, self.codebooks = config, codebooks
        self.latents = _latent_table(config, tensors, codebooks)
        channels, prefix = config.decoder_hidden_size, "acoustic_decoder"
        shape = (channels, config.acoustic_size, _KERNEL)
        self.conv1 = Conv.read(tensors, f"{prefix}.conv1", shape)
        self.blocks = []
        for index, stride in enumerate(config.upsampling_ratios):
            self.blocks.append(Block(tensors, f"{prefix}.block.{index}", channels, stride))
            channels //= 2
        self.snake1 = Snake.read(tensors, f"{prefix}.snake1", channels)
        self.conv2 = Conv.read(tensors, f"{prefix}.conv2", (1, channels, _KERNEL))
        tensors.skip(*_UNUSED)
        tensors.check_all_used()

    def function(self, frames: int) -> Function:
        def forward(inputs: Mapping[str, Tensor], _: Mapping[str, State]) -> dict[str, Tensor]:
            mask = inputs[FRAME_MASK].reshape(1, 1, -1, ROW_FRAMES)
            with scope("conv1"):
                x = self.conv1(self._embed(inputs[CODES]), mask)
            for index, block in enumerate(self.blocks):
                with scope(f"block_{index}"):
                    x, mask = block(x, mask)
            with scope("conv2"):
                audio = self.conv2(self.snake1(x), mask) * mask
            return {AUDIO: audio.reshape(1, -1).astype("fp32")}

        inputs = {
            CODES: Input("int32", (1, self.codebooks, frames)),
            FRAME_MASK: Input("fp16", (1, frames)),
        }
        return Function(inputs=inputs, forward=forward)

    def _embed(self, codes: Tensor) -> Tensor:
        """[1, codebooks, frames] -> [1, channels, rows, 16]. Padding may hold the mask id."""
        size = self.config.codebook_size
        rows = codes.minimum(size - 1) + size * np.arange(self.codebooks).reshape(1, -1, 1)
        latents = layers.embedding(self.latents, rows).sum(1)  # [1, 1, frames, channels]
        return latents.reshape(1, -1, ROW_FRAMES, self.config.acoustic_size).transpose(0, 3, 1, 2)


def _latent_table(config: CodecConfig, tensors: Tensors, codebooks: int) -> Array:
    """[codebooks * codes, channels]: each code after `project_out` and `fc2`, which are linear."""
    width = config.semantic_size + config.acoustic_size
    fc2 = tensors.read("fc2.weight", (config.acoustic_size, width))
    tables = []
    for index in range(codebooks):
        prefix = f"quantizer.quantizers.{index}"
        embed = tensors.read(
            f"{prefix}.codebook.embed", (config.codebook_size, config.codebook_dim)
        )
        weight = tensors.read(f"{prefix}.project_out.weight", (width, config.codebook_dim))
        bias = tensors.read(f"{prefix}.project_out.bias", (width,))
        tables.append((embed.astype(np.float64) @ weight.T + bias) @ fc2.T)
    tables[0] += tensors.read("fc2.bias", (config.acoustic_size,))
    return to_fp16(np.concatenate(tables), "quantizer")
