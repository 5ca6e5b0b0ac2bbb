"""Small random checkpoints in the real layout, and upstream's own way of loading them."""

import importlib.util
import json
from functools import cache
from pathlib import Path

from bundle_spec import Session
from gemma_ru_coreml.runtime import bundle as runtime_bundle

CONTEXT, BLOCK, WINDOW = 40, 12, 8
KINDS = {"S": "sliding_attention", "F": "full_attention"}


@cache
def script(name):
    path = Path(__file__).parents[1] / "scripts" / f"{name}.py"
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def small_config(layers="SSFSSFSFSF", **changes):
    sizes = {
        "vocab_size": 1100,
        "vocab_size_per_layer_input": 1100,
        "num_hidden_layers": len(layers),
        "layer_types": [KINDS[letter] for letter in layers],
        "num_kv_shared_layers": 4,
        "hidden_size": 64,
        "hidden_size_per_layer_input": 8,
        "intermediate_size": 128,
        "num_attention_heads": 4,
        "head_dim": 16,
        "global_head_dim": 32,
        "sliding_window": WINDOW,
        "max_position_embeddings": 128,
    }
    return script("random_checkpoint").E2B | sizes | changes


def write_checkpoint(folder, config=None, **options):
    return script("random_checkpoint").write_checkpoint(folder, config or small_config(), **options)


def load_upstream(folder):
    """The whole vocabulary, by `from_pretrained`: nothing of the converter or of `Reference`."""
    import torch

    from gemma_ru_coreml.reference.training import load_text_model

    return load_text_model(folder, torch.float32).eval()


def upstream_logits(model, ids):
    import torch

    with torch.inference_mode():
        return model(torch.tensor([list(ids)]), use_cache=False).logits[0].numpy()


def open_decoder(bundle, prefill, engine="numpy"):
    return runtime_bundle.open_decoder(Session(bundle, engine=engine), prefill)


def change_json(path, change):
    document = json.loads(path.read_bytes())
    change(document)
    path.write_text(json.dumps(document))
