"""OmniVoice as transformers' Qwen3, between the checkpoint's audio embeddings and heads."""

from collections.abc import Sequence
from pathlib import Path

import torch
import transformers

from coreml_model_kit.checkpoint import Tensors, read_config
from mlprogram.types import Array
from omnivoice_coreml.contract import GUIDANCE_SCALE

NAME = f"transformers {transformers.__version__} Qwen3Model in float32"


class Model:
    def __init__(self, folder: Path) -> None:
        config, tensors = read_config(folder, "omnivoice"), Tensors(folder)
        transformers.logging.set_verbosity_error()
        # Eager attention would misread the boolean mask.
        llm = transformers.Qwen3Config(**config["llm_config"], attn_implementation="sdpa")
        with torch.device("meta"):
            self._llm = transformers.Qwen3Model(llm).eval()
        self._llm.rotary_emb = type(self._llm.rotary_emb)(llm)  # its table is in no checkpoint

        def read(name: str, *shape: int) -> torch.Tensor:
            return torch.from_numpy(tensors.read(name, shape))

        empty = self._llm.state_dict().items()
        self._llm.load_state_dict({n: read(f"llm.{n}", *t.shape) for n, t in empty}, assign=True)
        self._llm.requires_grad_(False)
        codebooks, values = config["num_audio_codebook"], config["audio_vocab_size"]
        self._embeddings, self._heads = (
            read(name, codebooks * values, llm.hidden_size).view(codebooks, values, -1)
            for name in ("audio_embeddings.weight", "audio_heads.weight")
        )
        self.vocab_size: int = llm.vocab_size
        self._mask_id = config["audio_mask_id"]
        self.tokenizer = transformers.Qwen2Tokenizer.from_pretrained(folder)

    def log_probabilities(
        self, text_ids: Sequence[int], voice: Array | None, codes: Array
    ) -> Array:
        """Guided, from two unpadded passes: [codebooks, frames, values]. The mask's is -inf."""
        target = self._embed(codes)
        prompt = [self._llm.embed_tokens(torch.tensor(text_ids))]
        prompt += [] if voice is None else [self._embed(voice)]
        conditional, unconditional = (
            self._logits(sequence, len(target)).log_softmax(-1)
            for sequence in (torch.cat([*prompt, target]), target)
        )
        guided = (conditional + GUIDANCE_SCALE * (conditional - unconditional)).log_softmax(-1)
        guided[..., self._mask_id] = -torch.inf
        return guided.numpy()

    def _embed(self, codes: Array) -> torch.Tensor:
        """[codebooks, frames] -> [frames, width]."""
        codebooks = torch.arange(len(codes))[:, None]
        return self._embeddings[codebooks, torch.tensor(codes).long()].sum(0)

    def _logits(self, sequence: torch.Tensor, frames: int) -> torch.Tensor:
        """[positions, width] -> [codebooks, the last `frames`, values]."""
        # With no mask, or one of two axes, attention would be causal.
        everything = torch.ones(1, 1, len(sequence), len(sequence), dtype=torch.bool)
        output = self._llm(inputs_embeds=sequence[None], attention_mask=everything, use_cache=False)
        return output.last_hidden_state[0, -frames:] @ self._heads.transpose(1, 2)
