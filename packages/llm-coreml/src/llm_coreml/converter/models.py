"""From a checkpoint of any family to its architecture."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from coreml_model_kit.checkpoint import read_config
from coreml_model_kit.converter import GEMMA4_TYPES, Architecture, Gemma4, Gemma4Config
from llm_coreml.converter.config import Config
from llm_coreml.converter.families import FAMILIES, WITH_TOWERS
from llm_coreml.converter.headroom import measure_scales
from llm_coreml.converter.lfm2 import Lfm2, Lfm2Config
from llm_coreml.converter.llama import Llama, Scales, rotate

Texts = Sequence[Sequence[int]]

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class TextModel:
    """A checkpoint whose config and tensors have been checked.

    `architecture` takes some texts' ids and the weights' mean bits, and may run the model.
    """

    model_type: str
    vocab_size: int
    extra_tokens: int = 0  # that its tokenizer may have beyond its tables
    longest_context: int
    head_sizes: set[int]
    has_more_tables: bool = False  # than that of the tokens
    has_logit_cap: bool
    architecture: Callable[[Texts, float], Architecture]


def open_model(folder: Path, adapter: Path | None) -> TextModel:
    model_type = read_config(folder, *FAMILIES, *WITH_TOWERS, *GEMMA4_TYPES)["model_type"]
    if model_type in GEMMA4_TYPES:
        return _open_gemma4(folder, adapter)
    config, kind = (Lfm2Config(folder), Lfm2) if model_type == "lfm2" else (Config(folder), Llama)
    stated = config.open_weights(folder, adapter)

    def architecture(texts: Texts, bits: float) -> Architecture:
        _log.info("Measuring how large the activations grow")
        weights = rotate(config, stated, bits)
        return kind(config, weights, measure_scales(kind(config, weights, Scales()), texts, bits))

    return TextModel(
        model_type=config.model_type,
        vocab_size=config.vocab_size,
        extra_tokens=config.family.extra_tokens,
        longest_context=config.longest_context,
        head_sizes={config.head_dim},
        has_logit_cap=config.logit_cap is not None,
        architecture=architecture,
    )


def _open_gemma4(folder: Path, adapter: Path | None) -> TextModel:
    """It needs no scales: each of its layers shrinks the stream, whose reported peak is 135."""
    config = Gemma4Config.read(folder)
    network = Gemma4(config, config.open_weights(folder, adapter))
    return TextModel(
        model_type="gemma4_text",
        vocab_size=config.vocab_size,
        longest_context=config.max_position_embeddings,
        head_sizes=set(config.head_dim.values()),
        has_more_tables=True,
        has_logit_cap=network.logit_cap is not None,
        architecture=lambda texts, bits: network,
    )
