"""Builds, lints and verifies some families at their real widths, which is too slow for CI.

    python packages/llm-coreml/scripts/lint_real_widths.py [NAME ...]

The weights are random, with a few layers and a vocabulary that is just large enough to be sliced.
"""

import sys
import tempfile
from pathlib import Path

import torch
import transformers

import bundle_spec
import llm_coreml
from llm_coreml import stand_in

_VOCABULARY = 17_000
_SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
_LONGROPE = {"type": "longrope", "short_factor": 48 * [1.0], "long_factor": 48 * [2.0]}
_GEMMA4 = {
    "layer_types": 2 * ["sliding_attention", "full_attention"],
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "vocab_size_per_layer_input": _VOCABULARY,
}
_GRANITE = {"embedding_multiplier": 12, "attention_multiplier": 1 / 64}
_GRANITE |= {"residual_multiplier": 0.22, "logits_scaling": 8}
MODELS = {
    "gemma-3-4b": ("gemma3_text", (2560, 10240, 8, 4), {"sliding_window_pattern": 2}),
    "gemma-4-e2b": ("gemma4_text", (1536, 6144, 8, 1), _GEMMA4),
    "ministral-3-3b": ("ministral3", (3072, 9216, 32, 8), {}),
    "phi-3-mini": ("phi3", (3072, 8192, 32, 32), {"sliding_window": 2047}),
    "phi-4-mini": (
        "phi3",
        (3072, 8192, 24, 8),
        {
            "partial_rotary_factor": 0.75,
            "rope_scaling": _LONGROPE,
            "max_position_embeddings": 131_072,
        },
    ),
    "granite-3.3-2b": ("granite", (2048, 8192, 32, 8), _GRANITE),
    "lfm2-1.2b": ("lfm2", (2048, 12288, 32, 8), {"full_attn_idxs": [1]}),
}


def check(name: str, folder: Path) -> bool:
    model_type, sizes, settings = MODELS[name]
    common = {
        "vocab_size": _VOCABULARY,
        "num_hidden_layers": 2,
        "pad_token_id": 0,
        "eos_token_id": 257,
    }
    settings = common | dict(zip(_SIZES, sizes, strict=True)) | settings
    stand_in.write_checkpoint(folder)  # for its tokenizer
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for key, weight in model.state_dict().items():
        if weight.ndim == 1:
            weight += 0.1 * torch.randn_like(weight)
        if model_type == "gemma4_text" and "k_norm" in key:
            weight *= 0.1  # only its gains keep Gemma 4's scores small
    model.save_pretrained(folder)
    del model
    bundle = llm_coreml.build(folder / "bundle", checkpoint=folder, calibration="none")
    findings = {(each.severity, each.rule) for each in bundle_spec.lint(bundle)}
    result = llm_coreml.verify(bundle, positions=8)
    passed = result.passed
    for fault in (*result.findings, *(row for row in result.comparisons if not row["passed"])):
        print(fault)
    print(f"{name}: verify {'passed' if passed else 'FAILED'}; lint {sorted(findings)}", flush=True)
    return passed and all(severity == "note" for severity, _ in findings)


if __name__ == "__main__":
    results = []
    for each in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            results.append(check(each, Path(scratch)))
    sys.exit(not all(results))
