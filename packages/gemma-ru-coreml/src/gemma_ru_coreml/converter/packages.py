"""The graphs and the tables, under the names that the published card gives them."""

from collections.abc import Callable

import numpy as np

from bundle_spec import Draft
from coreml_model_kit import converter
from coreml_model_kit.defaults import CacheWrite
from gemma_ru_coreml import contract
from gemma_ru_coreml.converter.app_files import Contents

_HEAD_BITS = {"int4": 4, "int8": 8, "fp16": 16}


def write_tables(draft: Draft, model: converter.Gemma4, contents: Contents) -> None:
    """What an app looks up on the CPU. `old2new` has -1 for a token that was dropped."""
    layout, new_ids = contents.layout, np.arange(len(contents.kept))
    old_to_new = np.full(contents.config.vocab_size, -1, np.int32)
    old_to_new[contents.kept] = new_ids
    draft.add_sidecar(contract.OLD_TO_NEW, old_to_new)
    draft.add_sidecar(contract.NEW_TO_OLD, contents.kept.astype(np.int32))
    for tensor, table in model.tables.items():
        rows = model.weights.rows(table, new_ids)
        converter.write_table(draft, rows, **layout.table_paths(tensor))
    for kind, tables in model.rope_tables(layout.context).items():
        converter.write_rope(draft, kind, tables)


def write_graphs(
    draft: Draft,
    model: converter.Gemma4,
    contents: Contents,
    calibrate: Callable[[converter.Compressor], None],
    finish: Callable[[Draft], None],
    cache_write: CacheWrite,
    limit: int | None,
    calibration: object,
) -> None:
    """`finish` adds the files that follow the graphs. With those, the bundle fits any `limit`."""
    layout = contents.layout
    recipe: converter.Recipe
    if limit:
        recipe = converter.SizedRecipe(limit, model.matrices, None)
    elif layout.bits is None:
        recipe = converter.PlainRecipe(8, palettes=True)
    else:
        recipe = converter.Recipe(layout.bits, model.matrices)

    def write(draft: Draft, compressor: converter.Compressor) -> None:
        heads = [converter.HeadPackage(path=layout.head_path, functions={"main": 1})]
        if layout.wide:
            name, path, rows = contract.WIDE_HEAD, layout.wide_head_path, contract.WIDE_ROWS
            heads.append(converter.HeadPackage(name=name, path=path, functions={"main": rows}))
        head = converter.Head(packages=heads, bits=_HEAD_BITS[layout.head])
        converter.write_packages(draft, compressor, _chunks(contents), head, cache_write)
        finish(draft)

    settings = (layout, limit, cache_write, calibration, contents.prompt, contents.kept.tolist())
    converter.write_compressed(
        draft, model, recipe, calibrate=calibrate, write=write, settings=settings
    )


def _chunks(contents: Contents) -> dict[range, list[converter.ChunkPackage]]:
    config, layout, chunks = contents.config, contents.layout, {}
    for index, layers in enumerate(config.chunks()):
        roles: list[contract.Role] = ["decode"]
        if layers.start < config.first_shared or layout.prefill_chunks == "all":
            roles.append("prefill")
        if layout.wide:
            roles.append("wide")
        chunks[layers] = [
            converter.ChunkPackage(
                name=contract.graph_name(role, index),
                path=layout.chunk_path(role, index),
                role=role,
                functions={"main": (layout.tokens(role), layout.context)},
            )
            for role in roles
        ]
    return chunks
