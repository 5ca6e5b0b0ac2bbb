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
            model = _load_model(folder)
            # AutoTokenizer rebuilds some tokenizers, and drops SmolLM2's rule on digits.
            self.tokenizer = _load_tokenizer(folder, adapter)
        except (OSError, ValueError, RuntimeError) as error:
            raise CheckpointError(f"{folder}: transformers cannot load it ({error}).") from error
        self.name = f"transformers {transformers.__version__} {type(model).__name__} in float32"
        config = model.config.get_text_config()
        self.vocab_size: int = config.vocab_size
        self._is_scaled = config.model_type.startswith("granite")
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
        # Granite divides its head's logits by a constant, which a bundle's head does itself.
        uncapped = logits if self._is_scaled else seen[1]
        return seen[0][0].numpy(), uncapped[0].numpy(), logits[0].numpy()

    def plain_ids(self, text: str) -> tuple[list[int], list[int]]:
        """What the tokenizer puts before a text, and the text's own ids, without any end token."""
        encoded = self.tokenizer(text, return_special_tokens_mask=True)
        prefix = encoded["input_ids"][: encoded["special_tokens_mask"].index(0)]
        return prefix, self.tokenizer.encode(text, add_special_tokens=False)

    def prompt_ids(self, messages: Sequence[Any], **options: Any) -> list[int]:
        apply = self.tokenizer.apply_chat_template
        return apply(messages, add_generation_prompt=True, return_dict=False, **options)


def _load_model(folder: Path) -> Any:
    """Mistral's model with a tower for images is no causal language model to transformers."""
    is_causal = (
        type(transformers.AutoConfig.from_pretrained(folder))
        in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    )
    auto = (
        transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText
    )
    return auto.from_pretrained(folder, dtype=torch.float32)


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
