"""The sizes and links that `bundle.json` states, so that a validator can hold the files to them."""

from collections.abc import Collection

from bundle_spec import Draft
from bundle_spec.spec import Link, Place, Tensor, Variant
from gemma_ru_coreml import contract
from gemma_ru_coreml.contract import CHUNKS, CONFIG, HEAD, HIDDEN, HIDDEN_OUT, KINDS, graph_name
from gemma_ru_coreml.converter.app_files import Contents


def declare_relations(draft: Draft, contents: Contents) -> None:
    _declare_dimensions(draft, contents)
    _declare_links(draft)
    _declare_variants(draft)


def _declare_dimensions(draft: Draft, contents: Contents) -> None:
    config, layout = contents.config, contents.layout

    def axes(tensors: Collection[str], axis: int, role: str | None = None) -> list[Place]:
        """This axis of these tensors, in every graph that has them."""
        return [
            Place(graph=name, tensor=tensor, axis=axis)
            for name, graph in draft.manifest["graphs"].items()
            if role in (None, graph["role"])
            for main in graph["functions"].values()
            for tensor in (*main["inputs"], *main["outputs"], *main["states"])
            if tensor in tensors
        ]

    def declare(name: str, value: int, pointer: str, *places: Place) -> None:
        draft.add_dimension(name, value, Place(file=CONFIG, pointer=pointer), *places)

    masks = [kind.mask for kind in KINDS]
    caches = [tensor for kind in KINDS for tensor in (kind.cache, *kind.shared)]
    rope = [Place(sidecar=contract.rope_path(t), axis=0) for kind in KINDS for t in kind.rotation]
    declare("context", layout.context, "/context_length", *axes(masks, 3), *axes(caches, 2), *rope)
    declare("prefill_length", layout.prefill_length, "/prefill/length", *axes(masks, 2, "prefill"))

    tables = {tensor: layout.table_paths(tensor) for tensor in contract.TABLES}
    rows = [contract.NEW_TO_OLD, *(path for paths in tables.values() for path in paths.values())]
    declare(
        "vocabulary",
        len(contents.kept),
        "/vocab_size",
        Place(tokenizer=contract.TOKENIZER),
        *axes([contract.LOGITS], 2),
        *(Place(sidecar=path, axis=0) for path in rows),
    )
    declare(
        "hidden",
        config.hidden_size,
        "/hidden_size",
        *axes([contract.TOKEN_EMBEDDING, HIDDEN, HIDDEN_OUT], 2),
        Place(sidecar=tables[contract.TOKEN_EMBEDDING]["values"], axis=1),
    )
    per_layer = [contract.PER_LAYER_INPUTS]
    declare("layers", len(config.kinds), "/num_hidden_layers", *axes(per_layer, 1))
    declare("per_layer", config.hidden_size_per_layer_input, "/per_layer_dim", *axes(per_layer, 3))
    draft.add_dimension(
        "per_layer_row",
        len(config.kinds) * config.hidden_size_per_layer_input,
        *axes([contract.PER_LAYER_EMBEDDING], 2),
        Place(sidecar=tables[contract.PER_LAYER_EMBEDDING]["values"], axis=1),
    )
    for kind in KINDS:
        draft.add_dimension(
            f"head_size_{kind.name}",
            config.head_dim[kind],
            *axes([kind.cache, *kind.shared, *kind.rotation], 3),
            *(Place(sidecar=contract.rope_path(tensor), axis=1) for tensor in kind.rotation),
        )


def _declare_links(draft: Draft) -> None:
    """An input comes from the latest output of its name, and states go both ways."""
    functions = {name: g["functions"]["main"] for name, g in draft.manifest["graphs"].items()}
    decode = [graph_name("decode", index) for index in range(CHUNKS)]
    prefill = [name for i in range(CHUNKS) if (name := graph_name("prefill", i)) in functions]
    links = draft.manifest.setdefault("links", [])
    for chain in ([*decode, HEAD], prefill):
        sources: dict[str, Tensor] = {}
        for graph in chain:
            links += [
                Link(source=sources[name], target=Tensor(graph=graph, tensor=name))
                for name in functions[graph]["inputs"]
                if name in sources
            ]
            for name in functions[graph]["outputs"]:
                sources[contract.input_for(name)] = Tensor(graph=graph, tensor=name)
    for pair in zip(prefill, decode, strict=False):
        for state in functions[pair[0]]["states"]:
            a, b = (Tensor(graph=graph, tensor=state) for graph in pair)
            links += [Link(source=a, target=b), Link(source=b, target=a)]


def _declare_variants(draft: Draft) -> None:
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
