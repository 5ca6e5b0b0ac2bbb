"""Upstream's model, run by transformers and peft in fp32. Needs the `verify` extra."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.initialization import no_init_weights

from coreml_model_kit.checkpoint import ADAPTER_PREFIX, Tensors, read_config, require_file
from coreml_model_kit.errors import CheckpointError
from coreml_model_kit.llm_names import LM_HEAD, TABLES, TOKENS
from gemma_ru_coreml.contract import text_name
from mlprogram.types import Array

NAME = f"transformers {transformers.__version__} Gemma4ForCausalLM in float32"

_BY_TOKEN = (*(f"{table}.weight" for table in TABLES.values()), LM_HEAD)
_ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class Outputs:
    hidden: Array  # [positions, hidden], after the final norm
    logits: Array  # [positions, vocabulary], capped


class Reference:
    """The text model with only the `kept` rows of its tables, so that it speaks the bundle's ids.

    Whole, the real one would take 17 GiB. It is filled tensor by tensor, since `from_pretrained`
    would also give this class random weights without a word.
    """

    def __init__(self, folder: Path, kept: Array, adapter: Path | None = None) -> None:
        transformers.logging.set_verbosity_error()
        values = read_config(folder, "gemma4", "gemma4_text")
        values = values.get("text_config", values)
        if kept[-1] >= values["vocab_size"]:
            raise CheckpointError(
                f"{folder}: it has no token {kept[-1]}. The bundle is from another checkpoint."
            )
        sizes = {"vocab_size": len(kept), "vocab_size_per_layer_input": len(kept)}
        # Untied, since an adapter may replace either of the two.
        config = transformers.Gemma4TextConfig(**values | sizes | {"tie_word_embeddings": False})
        with no_init_weights():
            self.model = transformers.Gemma4ForCausalLM(config).float().eval()
        _load(self.model, kept, folder, adapter)
        if adapter is not None:
            _attach(self.model.model, adapter)

    def run(self, ids: Sequence[int]) -> Outputs:
        """In one pass with no cache."""
        hidden = []
        hook = self.model.model.norm.register_forward_hook(lambda _, __, y: hidden.append(y))
        with torch.inference_mode(), hook:
            logits = self.model(torch.tensor([ids]), use_cache=False).logits
        return Outputs(hidden[0][0].numpy(), logits[0].numpy())

    @property
    def head(self) -> Array:
        """[vocabulary, hidden]. It outlives the model."""
        return self.model.lm_head.weight.detach().numpy()

    def uncapped(self, hidden: Array) -> Array:
        with torch.inference_mode():
            return self.model.lm_head(torch.tensor(hidden)).numpy()


def load_tokenizer(folder: Path) -> Any:
    path = require_file(folder / "tokenizer.json")
    return transformers.PreTrainedTokenizerFast(tokenizer_file=str(path))


def _load(model: Any, kept: Array, folder: Path, adapter: Path | None) -> None:
    def by_name(tensors: Tensors) -> dict[str, tuple[Tensors, str]]:
        return {text_name(k.removeprefix(ADAPTER_PREFIX)): (tensors, k) for k in tensors.shapes}

    stored = by_name(Tensors(folder))
    if TOKENS in stored:
        stored.setdefault(LM_HEAD, stored[TOKENS])
    if adapter is not None:  # what it has of `modules_to_save` is under the plain names
        stored |= by_name(Tensors(adapter, "adapter_model"))
    for key, target in model.state_dict().items():
        if (name := text_name(key)) not in stored:
            raise CheckpointError(f"{folder}: the checkpoint lacks the tensor {name}.")
        tensors, stored_name = stored[name]
        if name not in _BY_TOKEN:
            target.copy_(torch.tensor(tensors.read(stored_name, tuple(target.shape))))
            continue
        shape = (tensors.shapes[stored_name][0], target.shape[1])
        for start in range(0, kept[-1] + 1, _ROWS_AT_ONCE):
            end = min(start + _ROWS_AT_ONCE, shape[0])
            if (rows := np.flatnonzero((start <= kept) & (kept < end))).size:
                block = tensors.read(stored_name, shape, slice(start, end))
                target[rows] = torch.tensor(block[kept[rows] - start])


def _attach(text_model: Any, folder: Path) -> None:
    """Have peft apply the adapter, unmerged, to modules at the paths that it was trained with."""
    import peft

    stored = peft.load_peft_weights(str(folder), device="cpu")
    modules = dict(text_model.named_modules())
    paths = {key: key.removeprefix(ADAPTER_PREFIX).split(".lora_") for key in stored}
    live = {k: path[0] for k, path in paths.items() if path[1:] and text_name(path[0]) in modules}
    if not live:
        return
    owner = torch.nn.Module()
    is_whole = "language_model" in next(iter(live))
    owner.model = torch.nn.ModuleDict({"language_model": text_model}) if is_whole else text_model
    config = peft.LoraConfig.from_pretrained(str(folder))
    config.target_modules = set(live.values())
    config.modules_to_save = config.layers_to_transform = config.layers_pattern = None
    config.task_type = config.base_model_name_or_path = None
    config.init_lora_weights = True
    wrapped = peft.get_peft_model(owner, config)
    result = peft.set_peft_model_state_dict(wrapped, {key: stored[key] for key in live})
    if result.unexpected_keys:
        raise CheckpointError(f"{folder}: peft has no place for {min(result.unexpected_keys)}.")
    wrapped.eval()
