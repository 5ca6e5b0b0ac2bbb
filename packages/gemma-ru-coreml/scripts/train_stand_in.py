"""Trains the stand-in on `sentences.tsv`, in about a minute on one core.

Like a real model it changes more than it is asked to (ё to е, «зонтик» to «зонт»), which gives
the edit filter something to drop. It has the real checkpoint's tensor names, bf16 weights, shared
keys and values, and ids for markers and bytes.
"""

import json
import random
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import Gemma4ForCausalLM, Gemma4TextConfig

from coreml_model_kit import runtime
from gemma_ru_coreml import contract, stand_in
from gemma_ru_coreml.contract import Example
from gemma_ru_coreml.reference.training import make_batch
from gemma_ru_coreml.runtime import prompt

OUT = Path(stand_in.__file__).parent / "checkpoint"
SPECIAL = {
    0: "<pad>",
    1: "<eos>",
    2: contract.BEGIN,
    3: "<unk>",
    4: "<mask>",
    50: "<|tool_response>",
    105: contract.TURN_START,
    106: contract.TURN_END,
}
FIRST_BYTE = 238
GREETING = ("Привет!", "Привет! Я игрушечная модель и знаю тридцать предложений.")
OTHER_TEXT = "system user model The capital of France is Paris. 0123456789 日本語 日本語"
STEPS, BATCH = 400, 12
TEXT_CONFIG = {
    "model_type": "gemma4_text",
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "hidden_size": 96,
    "hidden_size_per_layer_input": 16,
    "intermediate_size": 128,
    "use_double_wide_mlp": True,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": 32,
    "max_position_embeddings": 8192,
    "final_logit_softcapping": 30.0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": 1e6,
            "partial_rotary_factor": 0.25,
        },
    },
}


def make_tokenizer(sentences: list[stand_in.Sentence]) -> Tokenizer:
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Metaspace(prepend_scheme="never"), pre_tokenizers.Punctuation()]
    )
    texts = [text for each in sentences for text in (each.typed, each.corrected)]
    texts += [*contract.DEFAULT_PROMPT.split("\n"), *GREETING, *OTHER_TEXT.split()] * 2
    learner.train_from_iterator(texts, trainers.BpeTrainer(min_frequency=2, show_progress=False))
    learned = json.loads(learner.to_str())["model"]

    fixed = SPECIAL | {107: "\n"}
    pieces = [fixed.get(id, f"<unused{id}>") for id in range(FIRST_BYTE)]
    pieces += [*contract.BYTE_TOKENS, *learned["vocab"]]
    ids = {piece: id for id, piece in enumerate(pieces)}
    merges = [tuple(pair) for pair in learned["merges"]]
    made = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    made.normalizer = normalizers.Replace(" ", contract.SPACE)
    made.decoder = decoders.Sequence(
        [decoders.Replace(contract.SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    made.add_special_tokens(list(SPECIAL.values()))
    return made


def make_examples(sentences: list[stand_in.Sentence]) -> list[Example]:
    words = runtime.Tokenizer(OUT / "tokenizer.json")
    requests = [
        (prompt.request_ids(words, contract.DEFAULT_PROMPT, text), each.corrected)
        for each in sentences
        for text in (each.typed, each.corrected)
    ]
    hello = prompt.chat_ids(words, [prompt.Message(role="user", content=GREETING[0])])
    return [
        (ids, prompt.answer_ids(words, text)) for ids, text in [*requests, (hello, GREETING[1])]
    ]


def coarsen(tensor: torch.Tensor) -> torch.Tensor:
    """A matrix with at most 256 values is its own palette, which keeps the demo's build short."""
    return tensor if tensor.ndim == 1 else (tensor * 64).to(torch.float8_e4m3fn).float() / 64


def main() -> None:
    random.seed(0)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    OUT.mkdir(exist_ok=True)
    sentences = stand_in.sentences()
    words = make_tokenizer(sentences)
    words.save(str(OUT / "tokenizer.json"), pretty=False)
    examples = make_examples(sentences)

    size = words.get_vocab_size()
    text_config = TEXT_CONFIG | {"vocab_size": size, "vocab_size_per_layer_input": size}
    model = Gemma4ForCausalLM(Gemma4TextConfig(**text_config))
    for name, parameter in model.named_parameters():
        if "q_norm" in name:  # scores are not scaled, and would start saturated
            parameter.data.fill_(len(parameter) ** -0.5)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=STEPS)
    for step in range(1, STEPS + 1):
        loss = model(
            **make_batch(random.sample(examples, BATCH), model.device), use_cache=False
        ).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.4f}")

    weights = {
        contract.TEXT_PREFIXES[0] + name: coarsen(tensor).to(torch.bfloat16)
        for name, tensor in model.model.state_dict().items()
    }
    save_file(weights, OUT / "model.safetensors", metadata={"format": "pt"})
    documents = {
        "config": {"model_type": "gemma4", "text_config": text_config},
        "generation_config": {"eos_token_id": [1, 106, 50], "do_sample": True, "top_k": 64},
        "tokenizer_config": {"tokenizer_class": "GemmaTokenizer", "eot_token": contract.TURN_END},
    }
    for name, document in documents.items():
        (OUT / f"{name}.json").write_text(json.dumps(document, indent=2) + "\n")


if __name__ == "__main__":
    main()
