"""Random checkpoints written by transformers, and a scripted model."""

import shutil

import numpy as np
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from zenz_coreml import stand_in

CONTEXT = 136  # past the 128 that both Swift callers assume
VOCABULARY = 544  # the stand-in's tokenizer, and spare rows


def write_random_checkpoint(folder, *, seed=0, vocab_size=VOCABULARY, layers=2):
    """As the real one: bf16, no tokenizer.json, a wrong end id. Returns the model in fp32."""
    stand_in.write_checkpoint(folder)
    torch.manual_seed(seed)
    config = GPT2Config(
        vocab_size=vocab_size,
        n_layer=layers,
        n_head=3,
        n_embd=24,
        n_inner=40,
        n_positions=160,
        bos_token_id=1,
        eos_token_id=2,
    )
    model = GPT2LMHeadModel(config)
    for name, parameter in model.named_parameters():
        is_gain = "ln_" in name and name.endswith("weight")
        parameter.data.normal_(float(is_gain), 0.3)
    model.to(torch.bfloat16).save_pretrained(folder)
    return model.float().eval()


def upstream_logits(model, ids):
    with torch.no_grad():
        return model(torch.tensor([list(ids)])).logits[0].numpy()


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(0, VOCABULARY, count).tolist()


def copy_of(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / folder.name)


def script(pipeline, output):
    """Makes the model write `output`, as text or ids, whatever the prompt."""
    tokenizer = pipeline._tokenizer
    marker = tokenizer.encode("\uee01")
    if isinstance(output, str):
        output = tokenizer.encode(output)

    def rows(ids, first):
        start = next(i for i in range(len(ids) + 1) if ids[:i][-3:] == marker)
        wanted = [*output, *[tokenizer.end_id] * len(ids)]
        logits = np.zeros((len(ids) - first, VOCABULARY), np.float32)
        for row, position in enumerate(range(first, len(ids))):
            logits[row, wanted[position + 1 - start]] = 9
        return logits

    pipeline._scorer._rows = rows
    return pipeline
