"""Upstream's model, run by transformers in fp32. Needs the `verify` extra."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
import transformers

from coreml_model_kit.checkpoint import Tensors, read_config
from coreml_model_kit.errors import CheckpointError
from mlprogram.types import Array

NAME = f"transformers {transformers.__version__} GPT2LMHeadModel in float32"


class Reference:
    def __init__(self, folder: Path) -> None:
        # Read first for their errors, which name the cause.
        read_config(folder, "gpt2")
        Tensors(folder)
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        # Without `dtype`, a bf16 checkpoint would be run in bf16.
        model, loading = transformers.GPT2LMHeadModel.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True
        )
        if loading["missing_keys"]:  # transformers would make up random weights
            raise CheckpointError(f"{folder}: it lacks the tensor {min(loading['missing_keys'])}.")
        self._model = model.eval()
        self._tokenizer = transformers.GPT2Tokenizer.from_pretrained(folder)
        self.vocab_size: int = model.config.vocab_size

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)

    @property
    def matrices(self) -> dict[str, Array]:
        weights = self._model.transformer.named_parameters()
        return {name: each.detach().numpy() for name, each in weights if each.ndim == 2}

    def logits(self, ids: Sequence[int], replaced: Mapping[str, Array] | None = None) -> Array:
        """[len(ids), vocabulary], in one pass with no cache, and with some `matrices` replaced."""
        weights = {f"transformer.{k}": torch.from_numpy(v) for k, v in (replaced or {}).items()}
        with torch.inference_mode():
            call = (torch.tensor([ids]),), {"use_cache": False}
            return torch.func.functional_call(self._model, weights, *call).logits[0].numpy()
