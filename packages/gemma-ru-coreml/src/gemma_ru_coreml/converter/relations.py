"""The sizes and links that `bundle.json` states, so that a validator can hold the files to them."""

from collections.abc import Collection

from bundle_spec import Draft
from bundle_spec.spec import Place, Variant
from coreml_model_kit.converter import axes, link_outputs, link_states
from coreml_model_kit.llm_names import (
    HEAD,
    HIDDEN,
    HIDDEN_OUT,
    KINDS,
    LOGITS,
    PER_LAYER_EMBEDDING,
    PER_LAYER_INPUTS,
    TABLES,
    TOKEN_EMBEDDING,
    rope_path,
)
from gemma_ru_coreml import contract
from gemma_ru_coreml.contract import CONFIG
from gemma_ru_coreml.converter.app_files import Contents


def declare_relations(draft: Draft, contents: Contents) -> None:
    _declare_dimensions(draft, contents)
    decode, prefill = _stages(draft, "decode"), _stages(draft, "prefill")
    link_outputs(draft, [*decode, (HEAD, "main")])
    link_outputs(draft, prefill)
    link_states(draft, prefill, decode)
    if wide := _stages(draft, "wide"):
        link_outputs(draft, [*wide, (contract.WIDE_HEAD, "main")])
        link_states(draft, wide, decode)
        link_states(draft, prefill, wide)
    _declare_variants(draft, contents)


def _declare_dimensions(draft: Draft, contents: Contents) -> None:
    config, layout = contents.config, contents.layout

    def along(tensors: Collection[str], axis: int, role: str | None = None) -> list[Place]:
        return axes(draft, _stages(draft, role), tensors, axis)

    def declare(name: str, value: int, pointer: str, *places: Place) -> None:
        draft.add_dimension(name, value, Place(file=CONFIG, pointer=pointer), *places)

    masks = [kind.mask for kind in KINDS]
    caches = [tensor for kind in KINDS for tensor in (kind.cache, *kind.shared)]
    rope = [Place(sidecar=rope_path(t), axis=0) for kind in KINDS for t in kind.rotation]
    declare(
        "context", layout.context, "/context_length", *along(masks, 3), *along(caches, 2), *rope
    )
    declare("prefill_length", layout.prefill_length, "/prefill/length", *along(masks, 2, "prefill"))

    tables = {tensor: layout.table_paths(tensor) for tensor in TABLES}
    rows = [contract.NEW_TO_OLD, *(path for paths in tables.values() for path in paths.values())]
    declare(
        "vocabulary",
        len(contents.kept),
        "/vocab_size",
        Place(tokenizer=contract.TOKENIZER),
        *along([LOGITS], 2),
        *(Place(sidecar=path, axis=0) for path in rows),
    )
    declare(
        "hidden",
        config.hidden_size,
        "/hidden_size",
        *along([TOKEN_EMBEDDING, HIDDEN, HIDDEN_OUT], 2),
        Place(sidecar=tables[TOKEN_EMBEDDING]["values"], axis=1),
    )
    per_layer = [PER_LAYER_INPUTS]
    declare("layers", len(config.kinds), "/num_hidden_layers", *along(per_layer, 1))
    declare("per_layer", config.hidden_size_per_layer_input, "/per_layer_dim", *along(per_layer, 3))
    draft.add_dimension(
        "per_layer_row",
        len(config.kinds) * config.hidden_size_per_layer_input,
        *along([PER_LAYER_EMBEDDING], 2),
        Place(sidecar=tables[PER_LAYER_EMBEDDING]["values"], axis=1),
    )
    for kind in KINDS:
        draft.add_dimension(
            f"head_size_{kind.name}",
            config.head_dim[kind],
            *along([kind.cache, *kind.shared, *kind.rotation], 3),
            *(Place(sidecar=rope_path(tensor), axis=1) for tensor in kind.rotation),
        )


def _stages(draft: Draft, role: str | None) -> list[tuple[str, str]]:
    graphs = draft.manifest["graphs"]
    return [(name, "main") for name, graph in graphs.items() if role in (None, graph["role"])]


def _declare_variants(draft: Draft, contents: Contents) -> None:
    graphs = draft.manifest["graphs"].values()
    decode = [g["formats"]["mlpackage"] for g in graphs if g["role"] == "decode"]
    prefill = [
        g["formats"]["mlpackage"]
        for g in graphs
        if g["role"] == "prefill" and g["functions"]["main"]["states"]
    ]
    steps = [CONFIG, *decode, "pruned_vocab", "sidecars"]
    draft.manifest["variants"] = {
        "steps": Variant(description="One token a call: enough for sentences.", paths=steps),
        "prefill": Variant(
            description="With the prefill packages that long input needs.", paths=steps + prefill
        ),
    }
    if contents.layout.wide:
        tables = [contract.TOKENIZER_FOLDER, contract.OLD_TO_NEW, contract.NEW_TO_OLD]
        draft.manifest["variants"]["wide"] = Variant(
            description="Sixteen tokens a call, with guesses: far fewer calls than single steps.",
            paths=[CONFIG, "wide", *tables, "pruned_vocab/sidecars", "sidecars"],
        )
