"""The names, shapes and paths that the converter, the runtime and apps agree on."""

from dataclasses import dataclass
from importlib import resources
from typing import Literal

from coreml_model_kit.llm_names import TABLES
from mlprogram import ComputeUnits

NAME = "gemma-ru-coreml"

CONFIG = "model_config.json"
CONFIG_SCHEMA = resources.files("gemma_ru_coreml") / "schemas/model_config.schema.json"
TOKENIZER_FOLDER = "pruned_vocab/tokenizer"
TOKENIZER = f"{TOKENIZER_FOLDER}/tokenizer.json"
OLD_TO_NEW = "pruned_vocab/old2new.npy"
NEW_TO_OLD = "pruned_vocab/new2old.npy"

CHUNKS = 4
WIDE_ROWS, WIDE_HEAD = 16, "wide_head"
COMPUTE_UNITS: ComputeUnits = "cpuAndNeuralEngine"

BEGIN, TURN_START, TURN_END = "<bos>", "<|turn>", "<turn|>"
SPACE = "▁"
BYTE_TOKENS = tuple(f"<0x{byte:02X}>" for byte in range(256))
ROLES = {"system": "system", "user": "user", "assistant": "model"}
"""How a turn names each role."""

LEGACY_ENCODINGS = ("cp1251", "koi8-r")  # to suggest, for a file that is not Unicode

NOT_FINE_TUNED = "base model, not fine-tuned"
ADAPTER_PROMPT = "prompt.txt"  # beside an adapter, the instruction that it was trained on
TEXT_SLOT = "{text}"
DEFAULT_PROMPT = f"Исправь опечатки. Ответь только исправленным текстом.\n\n{TEXT_SLOT}"

DEFAULT_CONTEXT = 2048
DEFAULT_PREFILL_LENGTH = 512
DEFAULT_VOCAB_SIZE = 49_344
DEFAULT_POSITIONS = 48  # that `verify` compares

# How checkpoints and adapters name their tensors: from the whole model, or from the text one.
TEXT_PREFIXES = ("model.language_model.", "model.")

Role = Literal["decode", "prefill", "wide"]
Compression = Literal["pal8", "none"]
HeadWeights = Literal["int4", "int8", "fp16"]
PrefillChunks = Literal["all", "stateful"]
Flagger = Literal["dictionary", "oracle"]
Example = tuple[list[int], list[int]]  # a request's ids, and its answer's

_FORMS: dict[float | None, str] = {None: "pal8", 3: "pal3", 4: "pal4", 8: "int8", 16: "fp16"}


def graph_name(role: Role, index: int) -> str:
    return f"{role}{index + 1}"


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The choices of one build, and the paths that follow from them.

    `bits` is the layers' mean width, or None for the card's own 8-bit palettes.
    """

    context: int
    prefill_length: int
    prefill_chunks: PrefillChunks
    wide: bool = False
    bits: float | None
    head: HeadWeights

    def tokens(self, role: Role) -> int:
        """How many a call takes."""
        return {"decode": 1, "prefill": self.prefill_length, "wide": WIDE_ROWS}[role]

    def chunk_path(self, role: Role, index: int) -> str:
        block = "" if role == "decode" else f"_t{self.tokens(role)}"
        weights = _FORMS.get(self.bits, "mixed")
        stem = "wide/chunk" if role == "wide" else f"{role}_{role[:3]}"
        return f"{stem}{index + 1}_s{self.context}{block}_v2_{weights}.mlpackage"

    @property
    def head_path(self) -> str:
        return f"pruned_vocab/lmhead/lmhead_{self.head}.mlpackage"

    @property
    def wide_head_path(self) -> str:
        return f"wide/lmhead_t{WIDE_ROWS}_{self.head}.mlpackage"

    def table_paths(self, tensor: str) -> dict[str, str]:
        """The files for one of `TABLES`: its `values` and, if they are int8, its `scales`."""
        stem = f"pruned_vocab/sidecars/{TABLES[tensor]}"
        if self.bits == 16:
            return {"values": f"{stem}_fp16.bin"}
        return {"values": f"{stem}_q8.bin", "scales": f"{stem}_scales.bin"}


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """How an adapter is trained."""

    rank: int = 16
    epochs: int = 2
    batch: int = 8
    learning_rate: float = 2e-4
    seed: int = 0


def text_name(stored: str) -> str:
    """A checkpoint's name for a tensor, less the text model's prefix."""
    return next((stored.removeprefix(p) for p in TEXT_PREFIXES if stored.startswith(p)), stored)
