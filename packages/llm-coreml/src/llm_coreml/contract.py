"""The names, paths and defaults that the converter, the runtime and apps agree on."""

from importlib import resources

NAME = "llm-coreml"

CONFIG = "model_config.json"
CONFIG_SCHEMA = resources.files("llm_coreml") / "schemas/model_config.schema.json"
TOKENIZER_FOLDER = "tokenizer"

# transformers' own, for a checkpoint that samples and says no more.
DEFAULT_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "repetition_penalty": 1.0}
DEFAULT_CONTEXTS = (512, 2048)
DEFAULT_PREFILL_LENGTH = 64
DEFAULT_WIDE = (4, 16)  # a device uses 16. A CPU pays for each row, and often does better with 4
WIDEST = 64
DEFAULT_POSITIONS = 32  # that `verify` compares on each route
