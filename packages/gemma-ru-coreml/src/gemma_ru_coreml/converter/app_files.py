"""What the bundle tells an app: `model_config.json`, the licence and the notice."""

from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer

from bundle_spec import Draft
from coreml_model_kit.converter import layers, write_apache_license
from coreml_model_kit.llm_names import KINDS, TABLES, rope_path
from gemma_ru_coreml import contract
from gemma_ru_coreml.contract import Layout, Role, graph_name
from gemma_ru_coreml.converter.config import Config
from gemma_ru_coreml.converter.tokenizer import Vocabulary
from mlprogram.types import Array

_GOLDEN_TEXT = "Заче ты купил шесотдвацадсемь ёлок? 🎄"
_CALL_PATTERN = (
    "Prefill every token of the prompt but the last, in blocks of `length`.",
    "Pad a short block on the right with any token. Later calls overwrite its rows.",
    "Keep position + length <= context_length: start the last block earlier, and repeat tokens.",
    "Run only the chunks that have states. The others give hidden states for the block's rows.",
    "Copy each state to the decode chunk of the same number. Names and shapes are identical.",
    "Send the prompt's last token through all four decode chunks and the head.",
    "To prefill after decoding, copy the states back first.",
)


@dataclass(frozen=True, kw_only=True)
class Contents:
    """What was built. `kept` has upstream's id for each of the bundle's."""

    config: Config
    layout: Layout
    vocabulary: Vocabulary
    kept: Array
    prompt: str
    is_base_model: bool


def write_app_files(draft: Draft, contents: Contents) -> None:
    draft.write_json(contract.CONFIG, _model_config(draft, contents), schema=contract.CONFIG_SCHEMA)
    _write_license(draft, contents)


def _model_config(draft: Draft, contents: Contents) -> dict[str, Any]:
    config, layout, vocabulary = contents.config, contents.layout, contents.vocabulary
    sources, graphs = draft.manifest["sources"], draft.manifest["graphs"]
    tokenizer = Tokenizer.from_file(str(draft.path(contract.TOKENIZER)))

    def chunks(role: Role) -> list[dict[str, Any]]:
        return [
            {
                "path": layout.chunk_path(role, index),
                "layers": [span[0], span[-1]],
                "states": sorted(graph["functions"]["main"]["states"]),
            }
            for index, span in enumerate(config.chunks())
            if (graph := graphs.get(graph_name(role, index)))
        ]

    wide = {
        "rows": contract.WIDE_ROWS,
        "chunks": chunks("wide"),
        "head": {"path": layout.wide_head_path},
    }
    return {
        "model_name": sources["checkpoint"]["location"],
        "adapter": sources["adapter"]["location"] if "adapter" in sources else None,
        "architecture": "gemma4",
        "compute_units": contract.COMPUTE_UNITS,
        "context_length": layout.context,
        "sliding_window": config.sliding_window,
        "vocab_size": len(contents.kept),
        "hidden_size": config.hidden_size,
        "num_hidden_layers": len(config.kinds),
        "per_layer_dim": config.hidden_size_per_layer_input,
        "final_logit_softcapping": config.final_logit_softcapping,
        "mask_value": layers.MASKED,
        "bos_token_id": tokenizer.token_to_id(contract.BEGIN),
        "stop_token_ids": contents.kept.searchsorted(vocabulary.stop_ids).tolist(),
        "sampling": vocabulary.sampling,
        "tokenizer": contract.TOKENIZER_FOLDER,
        "embeddings": {tensor: layout.table_paths(tensor) for tensor in TABLES},
        "rope": {tensor: rope_path(tensor) for kind in KINDS for tensor in kind.rotation},
        "decode": {"chunks": chunks("decode")},
        "head": {"path": layout.head_path},
        "prefill": {
            "length": layout.prefill_length,
            # A block costs about as much as this many steps, which read every weight each time.
            "min_tokens": max(2, layout.prefill_length // 8),
            "chunks": chunks("prefill"),
            "call_pattern": _CALL_PATTERN,
        },
        **({"wide": wide} if layout.wide else {}),
        "proofreading": {"prompt": contents.prompt},
        "golden": {
            "text": _GOLDEN_TEXT,
            "ids": tokenizer.encode(_GOLDEN_TEXT, add_special_tokens=False).ids,
        },
    }


def _write_license(draft: Draft, contents: Contents) -> None:
    sources, layout = draft.manifest["sources"], contents.layout
    model, adapter = sources["checkpoint"]["location"], sources.get("adapter")
    tuning = f"with the adapter {adapter['location']}" if adapter else "with no adapter"
    if contents.is_base_model:
        tuning = contract.NOT_FINE_TUNED
    draft.manifest["description"] = (
        f"Gemma 4 as a Russian proofreader for the Neural Engine. Built from {model}: {tuning}."
    )
    credit = (
        "A toy in the architecture of Gemma 4, with none of its weights."
        if draft.manifest["stand_in"]
        else "Gemma 4 by Google DeepMind (google/gemma-4-E2B-it), under the Apache License 2.0."
    )
    changes = (
        "without the vision and audio towers; "
        f"the vocabulary cut from {contents.config.vocab_size:,} to {len(contents.kept):,} tokens; "
        f"weights {'rounded to fp16' if layout.bits == 16 else 'compressed'}; {tuning}"
    )
    write_apache_license(draft, credit, changes)
