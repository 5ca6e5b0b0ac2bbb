"""Upstream's model under peft, learning to answer requests. Needs the `verify` extra."""

import logging
import math
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from bundle_spec.progress import tracked
from coreml_model_kit.checkpoint import read_config
from coreml_model_kit.errors import CheckpointError
from gemma_ru_coreml.contract import TEXT_PREFIXES, Example, Schedule
from mlprogram import InputError

_NO_LOSS = -100

_log = logging.getLogger(__name__)


class Learner:
    """On a GPU if torch sees one."""

    def __init__(self, folder: Path) -> None:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        self.device = accelerator or torch.device("cpu")
        dtype = torch.bfloat16 if self.device.type == "cuda" else torch.float32
        self._model = load_text_model(folder, dtype).to(self.device).eval()

    def continue_until(self, end: int, ids: list[int], limit: int) -> list[int] | None:
        """The greedy tokens before `end`, or None if it does not come within `limit`."""
        inputs = torch.tensor([ids], device=self.device)
        said = self._model.generate(
            input_ids=inputs, do_sample=False, max_new_tokens=limit, eos_token_id=end
        )[0, len(ids) :].tolist()
        return said[:-1] if said[-1] == end else None

    def fit(self, examples: Sequence[Example], schedule: Schedule) -> list[float]:
        """Add an adapter and train it. The result is each epoch's mean loss."""
        torch.manual_seed(schedule.seed)
        rank, size, rng = schedule.rank, schedule.batch, random.Random(schedule.seed)
        lora = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        self._model = peft.get_peft_model(self._model, lora).train()
        trained = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        optimizer, steps = torch.optim.AdamW(trained), math.ceil(len(examples) / size)
        rates = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, schedule.learning_rate, schedule.epochs * steps
        )
        means = []
        for epoch in range(1, schedule.epochs + 1):
            shuffled, total = rng.sample(examples, len(examples)), 0.0
            for step in tracked(range(1, steps + 1), f"Epoch {epoch} of {schedule.epochs}"):
                batch = make_batch(shuffled[(step - 1) * size : step * size], self.device)
                loss = self._model(**batch, use_cache=False).loss
                if not loss.isfinite():
                    raise InputError("Training diverged. Lower --learning-rate.")
                loss.backward()
                torch.nn.utils.clip_grad_norm_(trained, 1.0)
                optimizer.step()
                rates.step()
                optimizer.zero_grad()
                total += loss.item()
            _log.info("Epoch %d: loss %.4f", epoch, total / steps)
            means.append(total / steps)
        self._model.eval()
        return means

    def save(self, folder: Path) -> None:
        self._model.save_pretrained(folder, save_embedding_layers=False)


def load_text_model(folder: Path, dtype: Any) -> Any:
    """Without `key_mapping`, transformers finds no tensor and silently uses random weights."""
    transformers.logging.set_verbosity_error()
    values = read_config(folder, "gemma4", "gemma4_text")
    config = transformers.Gemma4TextConfig(**values.get("text_config", values))
    whole, text = TEXT_PREFIXES
    model, loading = transformers.Gemma4ForCausalLM.from_pretrained(
        folder, config=config, dtype=dtype, key_mapping={whole: text}, output_loading_info=True
    )
    if missing := loading["missing_keys"]:
        raise CheckpointError(f"{folder}: the checkpoint lacks the tensor {min(missing)}.")
    return model


def make_batch(examples: Sequence[Example], device: Any) -> dict[str, Any]:
    """Right-padded ids, with a loss on the answer alone."""

    def pad(lists: list[list[int]], value: int) -> Any:
        return torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, lists)], True, value).to(device)

    return {
        "input_ids": pad([request + answer for request, answer in examples], 0),
        "labels": pad([[_NO_LOSS] * len(ask) + answer for ask, answer in examples], _NO_LOSS),
    }
