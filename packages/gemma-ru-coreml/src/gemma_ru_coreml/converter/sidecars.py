"""The tables that an app looks up on the CPU."""

import numpy as np

from bundle_spec import Draft
from coreml_model_kit.checkpoint import Weights
from coreml_model_kit.converter import layers, write_rope, write_table
from coreml_model_kit.llm_names import Attention
from gemma_ru_coreml import contract
from gemma_ru_coreml.contract import Layout
from gemma_ru_coreml.converter.config import Config
from mlprogram.types import Array


def write_tables(
    draft: Draft, weights: Weights, config: Config, kept: Array, layout: Layout
) -> None:
    for tensor, table in contract.TABLES.items():
        write_table(draft, weights.rows(f"{table}.weight", kept), **layout.table_paths(tensor))
    for kind in config.rope:
        write_rope(draft, kind, rope_tables(config, kind, layout.context))


def rope_tables(config: Config, kind: Attention, positions: int) -> tuple[Array, Array]:
    rope, size = config.rope[kind], config.head_dim[kind]
    frequencies = layers.rope_frequencies(size, rope.theta)
    frequencies[int(rope.share * size // 2) :] = 0  # these pairs do not turn
    return layers.rope_tables(frequencies, positions)


def write_id_maps(draft: Draft, kept: Array, vocab_size: int) -> None:
    """`old2new` has -1 for a token that was dropped."""
    old_to_new = np.full(vocab_size, -1, np.int32)
    old_to_new[kept] = np.arange(len(kept))
    draft.add_sidecar(contract.OLD_TO_NEW, old_to_new)
    draft.add_sidecar(contract.NEW_TO_OLD, kept.astype(np.int32))
