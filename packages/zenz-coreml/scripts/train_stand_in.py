"""Trains the stand-in on `phrases.tsv`, in about a minute on one core.

It has the real checkpoint's quirks: bf16 weights, no `tokenizer.json`, no token for a space or a
line break, and a wrong end id in its configs.
"""

import json
import random
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel

from zenz_coreml import stand_in
from zenz_coreml.runtime.prompt import Conditions, build_prompt, to_katakana

OUT = Path(stand_in.__file__).parent / "checkpoint"
SPECIAL = {"unk_token": "[UNK]", "pad_token": "[PAD]", "bos_token": "<s>", "eos_token": "</s>"}
END_ID = 3
STEPS, BATCH = 2000, 16
SPELLED_IN_BYTES = "𩸽"  # so that one character takes several tokens, as rare ones do in zenz


def make_tokenizer(phrases: list[stand_in.Phrase]) -> Tokenizer:
    """Byte-level BPE with one token for each character of the phrases, and none that spans two."""
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)

    def spell(character: str) -> str:
        return spelling.pre_tokenize_str(character)[0][0]

    alphabet = sorted(set(pre_tokenizers.ByteLevel.alphabet()) - set(map(spell, " \r\n")))
    text = "".join(p.left_context + to_katakana(p.reading) + p.text for p in phrases) + "、。"
    spelled = [spell(character) for character in sorted(set(text) - set(SPELLED_IN_BYTES))]
    merges = list(dict.fromkeys((each[:n], each[n]) for n in (1, 2) for each in spelled))
    tokens = [*SPECIAL.values(), *alphabet, *("".join(pair) for pair in merges)]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return tokenizer


def make_batch(phrases: list[stand_in.Phrase], tokenizer: Tokenizer) -> dict[str, torch.Tensor]:
    """Right-padded ids, with a loss on the output alone. Some get conditions to be ignored."""
    rows = []
    for phrase in random.sample(phrases, BATCH):
        conditions = Conditions(left_context=phrase.left_context)
        if not phrase.left_context and random.random() < 0.3:
            conditions["left_context"] = random.choice(phrases).text + "。"
        if random.random() < 0.1:
            conditions["profile"] = random.choice(phrases).text
        prompt = tokenizer.encode(build_prompt(phrase.reading, conditions, lambda _: True)).ids
        rows.append((prompt, [*tokenizer.encode(phrase.text).ids, END_ID]))

    def pad(lists: list[list[int]], value: int) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, lists)), True, value)

    return {
        "input_ids": pad([prompt + output for prompt, output in rows], 1),
        "labels": pad([[-100] * len(prompt) + output for prompt, output in rows], -100),
    }


def main() -> None:
    random.seed(0)
    torch.manual_seed(0)
    phrases = stand_in.phrases()
    tokenizer = make_tokenizer(phrases)
    config = {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "vocab_size": tokenizer.get_vocab_size(),
        "n_layer": 2,
        "n_head": 4,
        "n_embd": 64,
        "n_positions": 1024,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    model = GPT2LMHeadModel(GPT2Config(**config, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=STEPS)
    for step in range(1, STEPS + 1):
        loss = model(**make_batch(phrases, tokenizer)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 500 == 0:
            print(f"step {step}: loss {loss.item():.4f}")

    OUT.mkdir(exist_ok=True)
    weights = {name: p.detach().to(torch.bfloat16) for name, p in model.named_parameters()}
    save_file(weights, OUT / "model.safetensors", metadata={"format": "pt"})
    tokenizer.model.save(str(OUT))
    tokenizer_config = {"tokenizer_class": "GPT2Tokenizer", **SPECIAL}
    for name, document in {"config": config, "tokenizer_config": tokenizer_config}.items():
        (OUT / f"{name}.json").write_text(json.dumps(document, indent=2) + "\n")
    (OUT / "README.md").write_text(
        "---\nlicense: Apache-2.0\n---\nA toy stand-in, from `scripts/train_stand_in.py`.\n"
    )


if __name__ == "__main__":
    main()
