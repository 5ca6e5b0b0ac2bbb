"""Small random checkpoints, which transformers' own classes write and run."""

import json

import numpy as np
import tokenizers

import llm_coreml
from bundle_spec.metrics import kl_divergence
from llm_coreml import samples, stand_in

CONTEXTS, BLOCK, VOCABULARY = (19, 45), 7, 275
IDS = np.random.default_rng(0).integers(VOCABULARY, size=CONTEXTS[-1]).tolist()
TEXT = "\n\n".join(turn["content"] for turn in samples.messages())
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 60,
    "intermediate_size": 77,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "rms_norm_eps": 0.01,  # large enough to matter
    "bos_token_id": 256,
    "eos_token_id": 257,
    "pad_token_id": None,
}


_TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
_TOWER |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}


def write_checkpoint(
    folder, model_type="llama", change=None, without=(), seed=0, inside=None, **settings
):
    """Returns the model as transformers loads it. `settings` go into config.json as they are.

    `inside` is the type of a model that holds this one beside a tower for images.
    """
    import torch
    import transformers

    folder.mkdir(parents=True)
    stand_in.write_checkpoint(folder)  # for its tokenizer
    stated = {"model_type": model_type} | SIZES | settings
    stated = {key: value for key, value in stated.items() if key not in without}
    auto = transformers.AutoModelForCausalLM
    if inside:
        auto, tied = (
            transformers.AutoModelForImageTextToText,
            stated.get("tie_word_embeddings", True),
        )
        stated = {"model_type": inside, "text_config": stated, "vision_config": _TOWER}
        stated |= {"tie_word_embeddings": tied}
    (folder / "config.json").write_text(json.dumps(stated))
    torch.manual_seed(seed)
    model = auto.from_config(transformers.AutoConfig.from_pretrained(folder))
    with torch.no_grad():
        for name, weight in model.state_dict().items():
            if weight.ndim == 2:
                weight.normal_(0, 1.5 * weight.shape[1] ** -0.5)
            else:
                is_gain = ("norm" in name and model_type != "gemma3_text") or "scalar" in name
                weight.normal_(float(is_gain), 0.3)
        if change:
            change(model.model)
    model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(stated))
    return auto.from_pretrained(folder, dtype=torch.float32).eval()


def build(checkpoint, name="bundle", **options):
    options = {"bits": 16, "context": CONTEXTS, "prefill_length": BLOCK, "wide": ()} | options
    return llm_coreml.build(checkpoint.with_name(name), checkpoint=checkpoint, **options)


def upstream_logits(model, ids):
    import torch

    with torch.inference_mode():
        return model(torch.tensor([list(ids)]), use_cache=False).logits[0].numpy()


def worst_kl(found, expected):
    return kl_divergence(np.asarray(found), expected).max()


def mean_kl(bundle, expected):
    return kl_divergence(llm_coreml.Pipeline(bundle, engine="numpy").logits(IDS), expected).mean()


def record(bundle):
    return json.loads((bundle / "compression.json").read_bytes())


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def write_sentencepiece(folder, markers, template):
    """A tokenizer in the manner of Mistral's: it puts a space before the text's first word."""
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "H", "i", "▁H", "▁Hi"]
    model = tokenizers.models.BPE(
        {piece: id for id, piece in enumerate(pieces)},
        [("▁", "H"), ("▁H", "i")],
        unk_token="<unk>",
        byte_fallback=True,
    )
    made, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    made.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    made.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    made.add_special_tokens(["<s>", "</s>", *markers])
    made.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": {"content": "<s>", "__type": "AddedToken"}, "eos_token": "</s>"}
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
