"""The text model's weights, out of a checkpoint that may have the towers too."""

from collections.abc import Iterator
from pathlib import Path

from coreml_model_kit.checkpoint import Adapter, Tensors, Weights
from coreml_model_kit.llm_names import LM_HEAD, TOKENS
from gemma_ru_coreml.contract import TABLES, TEXT_PREFIXES, TOWERS, text_name
from gemma_ru_coreml.converter.config import Config
from mlprogram.types import Array


def open_weights(folder: Path, config: Config, adapter: Path | None = None) -> Weights:
    tensors, dead = Tensors(folder), config.dead_tensor_shapes()
    prefix = next((p for p in TEXT_PREFIXES if p + TOKENS in tensors), TEXT_PREFIXES[0])
    tensors.skip(*(prefix + name for name in dead), *(f"{tower}*" for tower in TOWERS))
    is_tied = config.tie_word_embeddings
    weights = Weights(tensors, config.tensor_shapes(), prefix=prefix, is_tied=is_tied)

    def name_of(path: str) -> str | None:
        return None if text_name(path) in dead or path.startswith(TOWERS) else text_name(path)

    weights.adapter = Adapter(adapter, weights.shapes, name_of) if adapter else None
    return weights


class Pruned:
    """The weights in the bundle's own ids: the tables and the head have only the `kept` rows."""

    def __init__(self, weights: Weights, kept: Array) -> None:
        self._weights, self._kept = weights, kept
        by_token = (LM_HEAD, *(f"{table}.weight" for table in TABLES.values()))
        self.shapes = weights.shapes | {n: (len(kept), weights.shapes[n][1]) for n in by_token}

    def read(self, name: str) -> Array:
        return self._weights.read(name)

    def rows(self, name: str, kept: Array) -> Iterator[Array]:
        return self._weights.rows(name, self._kept[kept])
