"""The names, paths and defaults that the converter, the runtime and apps agree on."""

from importlib import resources
from typing import Literal

NAME = "llm-coreml"

CONFIG = "model_config.json"
CONFIG_SCHEMA = resources.files("llm_coreml") / "schemas/model_config.schema.json"
TOKENIZER_FOLDER = "tokenizer"

LayoutName = Literal["own", "anemll"]

# transformers' own, for a checkpoint that samples and says no more.
DEFAULT_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "repetition_penalty": 1.0}
DEFAULT_CONTEXTS = (512, 2048)
DEFAULT_PREFILL_LENGTH = 64
DEFAULT_WIDE = (4, 16)  # a device uses 16. A CPU pays for each row, and often does better with 4
WIDEST = 64
DEFAULT_POSITIONS = 32  # that `verify` compares on each route


class Anemll:
    """The names that ANEMLL's runtime asks for."""

    META = "meta.yaml"
    VARIANT = "app"  # ours, for the files that it loads
    # It takes a prefix such as "gemma3" or "llama" as an order to change its own prompts and calls.
    PREFIX = "model"
    INPUT_IDS = "input_ids"
    POSITION_IDS = "position_ids"
    CAUSAL_MASK = "causal_mask"
    CURRENT_POS = "current_pos"
    HIDDEN_OUT = "output_hidden_states"
    INFER, PREFILL = "infer", "prefill"
    DEFAULT_CONTEXT = 1024
