"""Upstream's model, run by transformers and peft in fp32. Needs the `verify` extra."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from coreml_model_kit.errors import CheckpointError
from mlprogram.types import Array


class Reference:
    def __init__(self, folder: Path, adapter: Path | None = None) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
            # AutoTokenizer rebuilds some tokenizers, and drops SmolLM2's rule on digits.
            self.tokenizer = _load_tokenizer(folder, adapter)
        except (OSError, ValueError, RuntimeError) as error:
            raise CheckpointError(f"{folder}: transformers cannot load it ({error}).") from error
        self.name = f"transformers {transformers.__version__} {type(model).__name__} in float32"
        self.vocab_size: int = model.config.vocab_size
        if adapter is not None:
            import peft

            peft.PeftModel.from_pretrained(model, str(adapter))  # it adds its layers in place
            self.name += ", with peft"
        self._model = model.eval()

    def run(self, ids: Sequence[int], positions: Sequence[int]) -> tuple[Array, Array, Array]:
        """In one pass: the hidden states, the head's logits, and the model's, at `positions`."""
        seen: list[Any] = []
        hook = self._model.lm_head.register_forward_hook(lambda _, x, y: seen.extend((x[0], y)))
        with torch.inference_mode(), hook:
            kept = torch.tensor(positions)
            logits = self._model(torch.tensor([ids]), use_cache=False, logits_to_keep=kept).logits
        return seen[0][0].numpy(), seen[1][0].numpy(), logits[0].numpy()

    def prompt_ids(self, messages: Sequence[Any], **options: Any) -> list[int]:
        apply = self.tokenizer.apply_chat_template
        return apply(messages, add_generation_prompt=True, return_dict=False, **options)


def _load_tokenizer(folder: Path, adapter: Path | None) -> Any:
    """The one that was saved with the adapter, with the checkpoint's files for any that it
    lacks."""
    load = transformers.PreTrainedTokenizerFast.from_pretrained
    base = load(folder)
    if adapter is None:
        return base
    own = adapter / "tokenizer.json"
    tuned = load(adapter, tokenizer_file=str(own if own.is_file() else folder / own.name))
    if not (own.is_file() or (adapter / "tokenizer_config.json").is_file()):
        base.chat_template = tuned.chat_template or base.chat_template
        return base
    tuned.chat_template = tuned.chat_template or base.chat_template
    return tuned
