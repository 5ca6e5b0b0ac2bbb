"""Writes a random checkpoint with the names, shapes and dtype of Gemma 4 E2B's text model.

    python random_checkpoint.py DIR [--tokenizer tokenizer.json]

It takes 9.3 GB and about three minutes, and is for measuring time and memory. The tokenizer is the
stand-in's with made-up tokens added, unless you give Gemma 3's or Gemma 4's.
"""

import argparse
import itertools
import json
from pathlib import Path
from typing import Any

from coreml_model_kit.checkpoint.random import default_spread, write_random_safetensors
from gemma_ru_coreml import contract, stand_in
from gemma_ru_coreml.converter.config import Config
from mlprogram.types import Shape

E2B: dict[str, Any] = {
    "model_type": "gemma4_text",
    "vocab_size": 262_144,
    "vocab_size_per_layer_input": 262_144,
    "num_hidden_layers": 35,
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    "num_kv_shared_layers": 20,
    "hidden_size": 1536,
    "hidden_size_per_layer_input": 256,
    "intermediate_size": 6144,
    "use_double_wide_mlp": True,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "global_head_dim": 512,
    "sliding_window": 512,
    "max_position_embeddings": 131_072,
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
# Gemma 3's tokenizer has the same pieces, and other names for these.
_RENAMED = {
    "<start_of_turn>": contract.TURN_START,
    "<end_of_turn>": contract.TURN_END,
    "<unused44>": "<|tool_response>",
}


def stored_shapes(config: Config) -> dict[str, Shape]:
    shapes = config.tensor_shapes() | config.dead_tensor_shapes()
    return {contract.TEXT_PREFIXES[0] + name: shape for name, shape in shapes.items()}


def spread(name: str, shape: Shape) -> tuple[float, float]:
    if "q_norm" in name:  # scores are not scaled, so a trained model's are about this size
        return shape[0] ** -0.5, 0.1 * shape[0] ** -0.5
    if "layer_scalar" in name:
        return 0.7, 0.1
    if "embed_tokens_per_layer" in name:
        return 0.0, 0.06
    return default_spread(name, shape)


def write_checkpoint(
    folder: Path, text_config: dict[str, Any], *, tokenizer: Path | None = None, seed: int = 0
) -> Path:
    stand_in.write_checkpoint(folder)
    config = {"model_type": "gemma4", "text_config": text_config}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    write_tokenizer(folder, text_config["vocab_size"], tokenizer)
    shapes = stored_shapes(Config.read(folder))
    write_random_safetensors(
        folder / "model.safetensors", shapes, dtype="BF16", seed=seed, spread=spread
    )
    return folder


def write_tokenizer(folder: Path, size: int, source: Path | None) -> None:
    path = folder / "tokenizer.json"
    saved = json.loads((source or path).read_bytes())
    renamed = {} if contract.TURN_START in saved["model"]["vocab"] else _RENAMED
    vocabulary = {renamed.get(piece, piece): id for piece, id in saved["model"]["vocab"].items()}
    for token in saved["added_tokens"]:
        token["content"] = renamed.get(token["content"], token["content"])
    letters = (chr(code) for code in range(0x4E00, 0x5100))
    made_up = (a + b for a, b in itertools.product(letters, repeat=2))
    vocabulary.update(zip(made_up, range(len(vocabulary), size), strict=False))
    saved["model"]["vocab"] = vocabulary
    path.write_text(json.dumps(saved, ensure_ascii=False), encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokenizer", type=Path)
    arguments = parser.parse_args()
    write_checkpoint(arguments.folder, E2B, tokenizer=arguments.tokenizer)
