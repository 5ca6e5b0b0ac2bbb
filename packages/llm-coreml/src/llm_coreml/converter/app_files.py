"""What an app reads beside the packages: the tokenizer, the tables and its config."""

import json
import logging
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from bundle_spec import Draft
from bundle_spec.spec import JsonPlace, Place
from bundle_spec.strict_json import read_json
from coreml_model_kit.checkpoint import read_optional, require_file
from coreml_model_kit.converter import Architecture, axes, layers, write_rope, write_table
from coreml_model_kit.errors import CheckpointError
from coreml_model_kit.llm_names import (
    HIDDEN,
    HIDDEN_OUT,
    TIED_TABLE,
    TOKEN_EMBEDDING,
    TOKENS,
    rope_path,
)
from coreml_model_kit.runtime import TEMPLATES, Vocabulary
from llm_coreml import contract
from llm_coreml.contract import CONFIG, DEFAULT_SAMPLING, TOKENIZER_FOLDER
from llm_coreml.converter.layout import Chains, Layout
from llm_coreml.converter.models import TextModel

_GOLDEN_TEXT = "Hello, world! 12 cafés 🎄"

_log = logging.getLogger(__name__)


def read_vocabulary(folder: Path, adapter: Path | None, model: TextModel) -> Vocabulary:
    require_file(folder / "tokenizer.json")
    vocabulary = Vocabulary(folder, adapter)
    if adapter and vocabulary.path.parent != adapter:
        added = {*read_optional(adapter / "added_tokens.json"), *vocabulary.named.values()}
        if unknown := sorted(token for token in added if not vocabulary.tokenizer.has(token)):
            raise CheckpointError(
                f"{adapter}: its tokenizer has {unknown[0]}, which the checkpoint's lacks. "
                "Save that tokenizer in the folder, as tokenizer.json."
            )
    if (size := vocabulary.tokenizer.size) > model.vocab_size + model.extra_tokens:
        raise CheckpointError(
            f"{vocabulary.path}: expected at most vocab_size {model.vocab_size} tokens, found "
            f"{size}. The tokenizer is not this model's."
        )
    if "default" not in vocabulary.templates:
        _log.warning("The checkpoint has no chat template, so this bundle cannot chat.")
    return vocabulary


def write_tokenizer(
    draft: Draft, vocabulary: Vocabulary, config: dict[str, Any], **settings: Any
) -> None:
    """In the folder that `config` names. `settings` go into tokenizer_config.json."""
    folder = PurePosixPath(config["tokenizer"])
    for name, template in vocabulary.templates.items():
        draft.write_text(str(folder / TEMPLATES[name]), template.source)
    # Without its indentation, which is over half of the file.
    compact = json.dumps(
        json.loads(vocabulary.tokenizer.source), ensure_ascii=False, separators=(",", ":")
    )
    draft.write_text(path := str(folder / "tokenizer.json"), compact)
    draft.write_json(str(folder / "tokenizer_config.json"), vocabulary.settings | settings)
    draft.manifest["tokenizers"] = {path: {"format": "huggingface"}}


def common_config(
    draft: Draft,
    folder: Path,
    adapter: Path | None,
    model_type: str,
    model: Architecture,
    vocabulary: Vocabulary,
) -> dict[str, Any]:
    """What `model_config.json` says in every layout."""
    vocab_size, hidden_size = model.weights.shapes[TOKENS]
    generation = read_optional(folder / "generation_config.json")
    tuned = read_optional(adapter / "generation_config.json") if adapter else {}
    stated = {key: value for key, value in (generation | tuned).items() if value is not None}
    sampling = {key: stated[key] for key in DEFAULT_SAMPLING if key in stated}
    sampling |= {"temperature": 0} if stated.get("do_sample") is False else {}
    tokenizer = vocabulary.tokenizer
    stops: list[Any] = [tokenizer.added.get(vocabulary.named.get("eos_token", ""))]
    for settings in (tuned, generation, read_json(folder / "config.json")):
        stops += np.ravel(settings.get("eos_token_id", [])).tolist()
    # Gemma 3's and Gemma 4's, which some of their copies leave out.
    stops += map(tokenizer.added.get, ("<end_of_turn>", "<turn|>"))
    sources = draft.manifest["sources"]
    is_greedy = not stated.get("do_sample")
    return {
        "model_name": sources["checkpoint"]["location"],
        "adapter": sources["adapter"]["location"] if "adapter" in sources else None,
        "architecture": model_type,
        "vocab_size": vocab_size,
        "hidden_size": hidden_size,
        "windows": model.windows,
        "final_logit_softcapping": model.logit_cap,
        "tokenizer": TOKENIZER_FOLDER,
        "prefix_token_ids": tokenizer.prefix,
        "stop_token_ids": [id for id in dict.fromkeys(stops) if id is not None],
        "sampling": DEFAULT_SAMPLING | sampling | ({"temperature": 0} if is_greedy else {}),
        "stated_sampling": sampling,
        "golden": {"text": _GOLDEN_TEXT, "ids": tokenizer.encode(_GOLDEN_TEXT)},
    }


def prefill_config(length: int) -> dict[str, int]:
    return {"length": length, "min_tokens": max(2, length // 8)}


def write_app_files(
    draft: Draft,
    common: dict[str, Any],
    model: Architecture,
    vocabulary: Vocabulary,
    layout: Layout,
    chains: Chains,
) -> None:
    """The config, with the files that it names, and the sizes that they must all agree on."""
    write_tokenizer(draft, vocabulary, common)
    # swift-transformers wants a model's config beside the tokenizer.
    draft.write_json(f"{TOKENIZER_FOLDER}/config.json", {"model_type": common["architecture"]})
    vocab_size, hidden_size = model.weights.shapes[TOKENS]
    tables = {tensor: _table_paths(table, layout.bits) for tensor, table in model.tables.items()}
    if tied := draft.manifest.get("sidecars", {}).get(TIED_TABLE):
        scales = {"scales": tied["scales"]["path"]} if "scales" in tied else {}
        tables[TOKEN_EMBEDDING] = {"values": TIED_TABLE, **scales}
    for tensor, paths in tables.items():
        if paths["values"] != TIED_TABLE:
            blocks = model.weights.rows(model.tables[tensor], np.arange(vocab_size))
            write_table(draft, blocks, **paths)
    rope = model.rope_tables(max(layout.contexts))
    for kind, cos_and_sin in rope.items():
        write_rope(draft, kind, cos_and_sin)

    document = common | {
        "mask_value": layers.MASKED,
        "embeddings": tables,
        "rope": {tensor: rope_path(tensor) for kind in rope for tensor in kind.rotation},
        "prefill": prefill_config(layout.prefill_length),
        "contexts": [_context(length, layout, chains) for length in layout.contexts],
    }
    draft.write_json(CONFIG, document, schema=contract.CONFIG_SCHEMA)
    draft.manifest["settings"] = [
        JsonPlace(file=CONFIG, pointer=pointer) for pointer in ("/contexts", "/prefill/length")
    ]

    def declare(name: str, value: int, pointer: str, *places: Place) -> None:
        draft.add_dimension(name, value, Place(file=CONFIG, pointer=pointer), *places)

    stages = [stage for chain in chains.values() for stage in chain]
    rows = (Place(sidecar=path, axis=0) for each in tables.values() for path in each.values())
    declare("vocabulary", vocab_size, "/vocab_size", *rows)
    widths = axes(draft, stages, (TOKEN_EMBEDDING, HIDDEN, HIDDEN_OUT), 2)
    declare(
        "hidden",
        hidden_size,
        "/hidden_size",
        Place(sidecar=tables[TOKEN_EMBEDDING]["values"], axis=1),
        *widths,
    )
    rows = (Place(sidecar=rope_path(tensor), axis=0) for kind in rope for tensor in kind.rotation)
    declare(
        "longest_context",
        max(layout.contexts),
        f"/contexts/{len(layout.contexts) - 1}/length",
        *rows,
    )


def _table_paths(table: str, bits: float) -> dict[str, str]:
    stem = f"sidecars/{table.removesuffix('.weight')}"
    if bits == 16:
        return {"values": f"{stem}_fp16.bin"}
    return {"values": f"{stem}_q8.bin", "scales": f"{stem}_scales.bin"}


def _context(length: int, layout: Layout, chains: Chains) -> dict[str, Any]:
    def named(graph: str, function: str) -> dict[str, str]:
        return {"path": f"{graph}.mlpackage", "function": function}

    entry: dict[str, Any] = {"length": length}
    for call, chain in chains.items():
        chunks, head = [named(*stage) for stage in chain], layout.head_stage(call)
        if call.context == length and call.is_wide and head:
            wide = {"rows": call.tokens, "chunks": chunks, "head": named(*head)}
            entry.setdefault("wide", []).append(wide)
        elif call.context == length:
            entry[call.role] = chunks
    return entry
