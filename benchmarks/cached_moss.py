"""A peer for MOSS: the package's torch reference, given a KV cache for every layer.

Upstream's own model runs only as remote code, under an older transformers.
"""

from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch.nn import functional

from coreml_model_kit.runtime.sampling import seeded
from mlprogram.types import Array
from moss_tts_coreml import reference
from moss_tts_coreml.architecture import Stage
from moss_tts_coreml.contract import Token
from moss_tts_coreml.reference.layers import Tensor
from moss_tts_coreml.runtime.generation import Settings
from moss_tts_coreml.runtime.prompt import audio_rows


class _Cache:
    """One layer's keys and values. They grow by concatenation, as in transformers."""

    def __init__(self) -> None:
        self._position = 0
        self._past: tuple[Tensor, Tensor] | None = None

    def attend(self, qkv: Tensor, heads: int, base: float, window: int | None) -> Tensor:
        """[T, 3 * width] -> [T, width]."""
        qkv = qkv.unflatten(1, (3, heads, -1)).permute(1, 2, 0, 3)  # [3, heads, T, size]
        length, size = qkv.shape[2:]
        positions = torch.arange(self._position, self._position + length)
        angles = positions[:, None] * base ** (-torch.arange(0, size, 2) / size)
        pairs = torch.view_as_complex(qkv[:2].unflatten(-1, (-1, 2)))
        q, k = torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2)
        v = qkv[2]
        if self._past:
            k, v = (torch.cat(pair, 1) for pair in zip(self._past, (k, v), strict=True))
        self._position += length
        self._past = (k[:, -window:], v[:, -window:]) if window else (k, v)

        sees = None
        if length > 1:
            distance = positions[:, None] - torch.arange(
                self._position - k.shape[1], self._position
            )
            sees = (distance >= 0) & (distance < (window or self._position))
        y = functional.scaled_dot_product_attention(q[None], k[None], v[None], sees)
        return y[0].transpose(0, 1).flatten(1)


class _Caches:
    """Stands in for the reference's `attention`. Layers call it in turn, so each gets its own."""

    def __init__(self, layers: int, *, windowed: bool = False) -> None:
        self._caches, self._windowed = cycle([_Cache() for _ in range(layers)]), windowed

    def __call__(self, qkv: Tensor, heads: int, base: float, window: int) -> Tensor:
        return next(self._caches).attend(qkv, heads, base, window if self._windowed else None)


class CachedMoss:
    def __init__(self, speech: Path, codec: Path) -> None:
        self._speech, self._codec = reference.load(speech, codec)

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def stream(self, text: str) -> Iterator[Array]:
        """Frames of audio without end, from the draws that the runtime makes."""
        config, random = self._speech.config, seeded(0)
        stages = (each for each in self._codec.config.decoder if isinstance(each, Stage))
        codec_caches = _Caches(sum(stage.num_layers for stage in stages), windowed=True)
        caches = _Caches(config.depths["transformer"])
        histories: list[set[int]] = [set() for _ in range(config.n_vq)]
        rows = self._speech.prompt(text, None)
        while True:
            with mock.patch.object(reference.speech, "attention", caches):
                hidden = self._speech.hidden(rows)[-1]
            codes = self._frame(torch.from_numpy(hidden), histories, random)
            with mock.patch.object(reference.codec, "attention", codec_caches):
                audio = self._codec.decode(codes)
            yield audio
            rows = audio_rows(Token.AUDIO_ASSISTANT_SLOT, codes)

    def _frame(self, x: Tensor, histories: list[set[int]], random: np.random.Generator) -> Array:
        """[width] -> codes [1, codebooks]."""
        model, (_, sampler), codes = self._speech, Settings().samplers(), []
        caches = _Caches(model.config.depths["local_transformer"])
        with mock.patch.object(reference.speech, "attention", caches):
            model._stack("local_transformer", x[None])  # the step that decides whether to go on
            x = model.weights["transformer.wte.weight"][Token.AUDIO_ASSISTANT_SLOT]
            for index, history in enumerate(histories):
                table = model.weights[f"audio_embeddings.{index}.weight"]
                logits = table @ model._stack("local_transformer", x[None])[0]
                codes.append(sampler.draw(logits.numpy(), random, history))
                history.add(codes[-1])
                x = table[codes[-1]]
        return np.array([codes], np.int32)
