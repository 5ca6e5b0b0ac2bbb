"""A tiny Llama with random weights and a token for each byte. What it writes is noise."""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }} in <tool_call><|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{% if enable_thinking is false %}<think></think>{% endif %}"
)


def write_checkpoint(folder: Path) -> None:
    from coreml_model_kit.checkpoint import write_random_safetensors

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({sign: id for id, sign in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(_TAGS)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"model_type": "llama", "vocab_size": 262, "num_hidden_layers": 2, "eos_token_id": 257}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": _TEMPLATE}
    (folder / "config.json").write_text(
        json.dumps(config | _SIZES | {"tie_word_embeddings": False})
    )
    (folder / "tokenizer_config.json").write_text(
        json.dumps(settings | {"eos_token": "<|im_end|>"})
    )
    (folder / "README.md").write_text("---\nlicense: apache-2.0\n---\n")

    layer = {"input_layernorm": (64,), "post_attention_layernorm": (64,), "mlp.down_proj": (64, 96)}
    layer |= {f"self_attn.{p}_proj": (32 if p in "kv" else 64, 64) for p in "qkvo"}
    layer |= {f"mlp.{part}_proj": (96, 64) for part in ("gate", "up")}
    shapes = {f"model.layers.{i}.{name}": shape for i in range(2) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": (262, 64), "model.norm": (64,), "lm_head": (262, 64)}
    write_random_safetensors(
        folder / "model.safetensors", {f"{n}.weight": s for n, s in shapes.items()}
    )
