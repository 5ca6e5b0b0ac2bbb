"""The tables that an app looks up on the CPU: a lookup in a graph would leave the Neural Engine."""

import numpy as np

from bundle_spec import Draft
from bundle_spec.spec import Scales
from coreml_model_kit.converter import quantize, to_fp16
from gemma_ru_coreml import contract
from gemma_ru_coreml.contract import Layout
from gemma_ru_coreml.converter.checkpoint import Weights
from gemma_ru_coreml.converter.config import Config
from mlprogram.types import Array


def write_embeddings(draft: Draft, weights: Weights, kept: Array, layout: Layout) -> None:
    for tensor, table in contract.TABLES.items():
        paths, scales = layout.table_paths(tensor), []
        with draft.path(paths["values"]).open("wb") as file:
            for block in weights.rows(f"{table}.weight", kept):
                values = to_fp16(block, table)
                if "scales" in paths:
                    quantized = quantize(block)
                    values = quantized.values
                    scales.append(quantized.scales)
                file.write(values.tobytes())
        convention = Scales(path=paths["scales"], axis=0, divisor=1) if scales else None
        shape = (len(kept), values.shape[1])
        draft.declare_sidecar(paths["values"], values.dtype, shape, scales=convention)
        if scales:
            draft.add_sidecar(paths["scales"], np.concatenate(scales))


def write_rope(draft: Draft, config: Config, context: int) -> None:
    """[context, size] each, in two equal halves. A pair that does not turn has angle 0."""
    for kind, rope in config.rope.items():
        size = config.head_dim[kind]
        frequencies = rope.theta ** -(np.arange(0, size, 2) / size)
        frequencies[int(rope.share * size // 2) :] = 0
        angles = np.outer(np.arange(context), np.tile(frequencies, 2))
        for tensor, function in zip(kind.rotation, (np.cos, np.sin), strict=True):
            draft.add_sidecar(contract.rope_path(tensor), function(angles).astype(np.float16))


def write_id_maps(draft: Draft, kept: Array, vocab_size: int) -> None:
    """`old2new` has -1 for a token that was dropped."""
    old_to_new = np.full(vocab_size, -1, np.int32)
    old_to_new[kept] = np.arange(len(kept))
    draft.add_sidecar(contract.OLD_TO_NEW, old_to_new)
    draft.add_sidecar(contract.NEW_TO_OLD, kept.astype(np.int32))
