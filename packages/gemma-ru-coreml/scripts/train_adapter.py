"""Trains a LoRA adapter for proofreading, on the very ids that the runtime sends.

    python train_adapter.py SOURCES CORRECTIONS --out DIR [--prompt-file FILE]
    gemma-ru-coreml build --adapter DIR --prompt-file DIR/prompt.txt --out BUNDLE

The two files have one sentence on each line: as typed, and corrected. It needs the `verify` extra.
"""

import argparse
import random
import sys
from pathlib import Path

import peft
import torch
import transformers

from coreml_model_kit.runtime.text.tokenizer import Tokenizer
from gemma_ru_coreml.contract import TEXT_PREFIXES
from gemma_ru_coreml.runtime.document import read_pairs
from gemma_ru_coreml.runtime.prompt import answer_ids, read_prompt, request_ids
from gemma_ru_coreml.upstream import CHECKPOINT
from mlprogram import Error

Example = tuple[list[int], list[int]]


def load_text_model(folder: Path, dtype: torch.dtype) -> transformers.Gemma4ForCausalLM:
    """Without the mapping this class matches no tensor, and silently starts from random ones."""
    config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
    whole, text = TEXT_PREFIXES
    model, loading = transformers.Gemma4ForCausalLM.from_pretrained(
        folder, config=config, dtype=dtype, key_mapping={whole: text}, output_loading_info=True
    )
    if loading["missing_keys"]:
        raise Error(f"{folder}: it lacks the tensor {min(loading['missing_keys'])}.")
    return model


def make_batch(examples: list[Example], device: torch.device) -> dict[str, torch.Tensor]:
    """Right-padded ids, with a loss on the answer alone."""

    def pad(lists: list[list[int]], value: int) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, lists)], True, value).to(device)

    return {
        "input_ids": pad([request + answer for request, answer in examples], 0),
        "labels": pad([[-100] * len(request) + answer for request, answer in examples], -100),
    }


def fit(model: torch.nn.Module, examples: list[Example], epochs: int, batch: int, rate: float):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained)
    starts = range(0, len(examples), batch)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, epochs * len(starts))
    model.train()
    for epoch in range(1, epochs + 1):
        shuffled, total = random.sample(examples, len(examples)), 0.0
        for start in starts:
            inputs = make_batch(shuffled[start : start + batch], trained[0].device)
            loss = model(**inputs, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / len(starts):.4f}", file=sys.stderr)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sources", type=Path)
    parser.add_argument("corrections", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--checkpoint", help="a folder or a Hub id; default: upstream")
    parser.add_argument("--stand-in", action="store_true")
    parser.add_argument("--prompt-file", type=Path)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=2e-4)
    options = parser.parse_args(arguments)
    transformers.set_seed(0)

    prompt, pairs = (
        read_prompt(options.prompt_file),
        read_pairs(options.sources, options.corrections),
    )
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    with CHECKPOINT.open(options.checkpoint, stand_in=options.stand_in) as source:
        tokenizer = Tokenizer(source.folder / "tokenizer.json")
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        model = load_text_model(source.folder, dtype).to(device)
    examples = [(request_ids(tokenizer, prompt, a), answer_ids(tokenizer, b)) for a, b in pairs]
    lora = peft.LoraConfig(r=options.rank, lora_alpha=2 * options.rank, target_modules="all-linear")
    model = peft.get_peft_model(model, lora)
    fit(model, examples, options.epochs, options.batch, options.learning_rate)
    model.save_pretrained(options.out, save_embedding_layers=False)
    (options.out / "prompt.txt").write_text(prompt + "\n", encoding="utf-8")


if __name__ == "__main__":
    try:
        main()
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
