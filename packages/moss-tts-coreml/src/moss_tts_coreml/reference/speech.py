"""The speech model."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import sentencepiece
import torch
from torch.nn import functional

from coreml_model_kit.checkpoint import require_file
from mlprogram.types import Array
from moss_tts_coreml.architecture import SpeechConfig
from moss_tts_coreml.checkpoint import Weights
from moss_tts_coreml.contract import TOKENIZER, Token
from moss_tts_coreml.reference.layers import Layers, Tensor, attention

_UNSET = ("Instruction", "Tokens", "Quality", "Sound Event", "Ambient Sound", "Language")


class SpeechModel(Layers):
    def __init__(self, config: SpeechConfig, weights: Weights, folder: Path) -> None:
        super().__init__(weights)
        self.config = config
        self._text_table = self.weights["transformer.wte.weight"]
        self._tables = [self.weights[f"audio_embeddings.{c}.weight"] for c in range(config.n_vq)]
        model = require_file(folder / TOKENIZER).read_bytes()
        self._tokenizer = sentencepiece.SentencePieceProcessor(model_proto=model)

    def prompt(self, text: str, voice: Array | None) -> Array:
        """voice: [frames, codebooks] -> [rows, 1 + codebooks]."""
        padding = [self.config.codebook_size] * self.config.n_vq

        def rows(*parts: str | int) -> list[list[int]]:
            ids = (self._tokenizer.encode(p) if isinstance(p, str) else [p] for p in parts)
            return [[token, *padding] for each in ids for token in each]

        reference = rows("None")
        if voice is not None:
            frames = [[Token.AUDIO_USER_SLOT, *codes] for codes in voice]
            reference = rows(Token.AUDIO_START) + frames + rows(Token.AUDIO_END)
        fields = "".join(f"\n- {name}:\nNone" for name in _UNSET)
        return np.array(
            rows(Token.IM_START, "user\n", "<user_inst>\n- Reference(s):\n")
            + reference
            + rows(f"{fields}\n- Text:\n", text, "\n</user_inst>", Token.IM_END, "\n")
            + rows(Token.IM_START, "assistant\n", Token.AUDIO_START),
            np.int32,
        )

    def hidden(self, rows: Array) -> Array:
        """[T, 1 + codebooks] -> [T, width]."""
        ids = torch.tensor(rows).long()
        x = self._text_table[ids[:, 0]]
        for table, codes in zip(self._tables, ids.T[1:], strict=True):
            is_code = codes != self.config.codebook_size
            x = x + table[codes * is_code] * is_code[:, None]
        return self._stack("transformer", x).numpy()

    def frame_logits(self, hidden: Array, codes: Sequence[int] | Array) -> tuple[Array, Array]:
        """(continue, end), and the logits of each codebook whose earlier `codes` are all given."""
        chosen = (table[code] for table, code in zip(self._tables[:-1], codes, strict=False))
        x = [torch.tensor(hidden), self._text_table[Token.AUDIO_ASSISTANT_SLOT], *chosen]
        y = self._stack("local_transformer", torch.stack(x))
        choices = self._text_table[[Token.AUDIO_ASSISTANT_SLOT, Token.AUDIO_END]]
        audio = [table @ row for table, row in zip(self._tables, y[1:], strict=False)]
        return (choices @ y[0]).numpy(), torch.stack(audio).numpy()

    def _stack(self, stack: str, x: Tensor) -> Tensor:
        config, eps = self.config, self.config.layer_norm_epsilon
        for block in (f"{stack}.h.{i}" for i in range(config.depths[stack])):
            qkv = self.linear(f"{block}.attn.c_attn", self.norm(f"{block}.ln_1", x, eps))
            y = attention(qkv, config.n_head, config.rope_base, window=len(x))
            x = x + self.linear(f"{block}.attn.c_proj", y)
            y = self.linear(f"{block}.mlp.fc_in", self.norm(f"{block}.ln_2", x, eps))
            x = x + self.linear(f"{block}.mlp.fc_out", functional.gelu(y, approximate="tanh"))
        return self.norm(f"{stack}.ln_f", x, eps)
