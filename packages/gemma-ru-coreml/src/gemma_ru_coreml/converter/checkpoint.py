"""The text model's weights, out of a checkpoint that may have the towers too."""

from pathlib import Path

from coreml_model_kit.checkpoint import Adapter, Tensors, Weights
from coreml_model_kit.converter import Matrix, Recipe, to_fp16
from coreml_model_kit.llm_names import TOKENS
from gemma_ru_coreml.contract import TEXT_PREFIXES, TOWERS, text_name
from gemma_ru_coreml.converter.config import Config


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


def chunk_weights(
    weights: Weights, config: Config, layers: range, recipe: Recipe
) -> dict[str, Matrix]:
    """What a chunk of these layers stores. Vectors stay fp16."""
    starts = [f"layers.{layer}." for layer in layers]
    if layers.start == 0:
        starts.append("per_layer_")
    if layers.stop == len(config.kinds):
        starts.append("norm.")
    stored: dict[str, Matrix] = {}
    for name in (name for name in weights.shapes if name.startswith(tuple(starts))):
        weight = weights.read(name)
        stored[name] = recipe.store(name, weight) if weight.ndim == 2 else to_fp16(weight, name)
    return stored
