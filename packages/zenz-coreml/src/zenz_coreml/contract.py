"""The names, shapes and paths that the converter, the runtime and apps agree on."""

from dataclasses import dataclass
from typing import Literal

from mlprogram import ComputeUnits

NAME = "zenz-coreml"

CONFIG = "hf_manifest.json"
TOKENIZER_FOLDER = "tokenizer"
TOKENIZER = f"{TOKENIZER_FOLDER}/tokenizer.json"
NOTES = "docs/stateful-runtime-notes.md"
PERFORMANCE = "docs/performance.md"

INPUT_IDS = "input_ids"
ATTENTION_MASK = "attention_mask"
LOGITS = "logits"
KEY_CACHE = "keyCache"
VALUE_CACHE = "valueCache"
PAST_LENGTH = "pastLen"

TABLES = ("wte.weight", "wpe.weight")  # the first is the head too

END_TOKEN = "</s>"

DEFAULT_POSITIONS = 2048  # that `verify` compares
LEGACY_ENCODINGS = ("cp932", "euc-jp")  # Shift JIS as Windows writes it, and EUC-JP
DEFAULT_CONTEXT = 512
MAX_CONTEXT = 2048  # `pastLen` is fp16, which holds every integer up to here
APP_MASK_LENGTH = 128  # the input method's port always sends a mask this wide

Shapes = Literal["range", "fixed"]
HeadWeights = Literal["pal8", "fp16"]
VariantName = Literal["stateful-fp16", "stateful-8bit", "stateless-fp16", "stateless-8bit"]


@dataclass(frozen=True)
class Variant:
    """One package. Its name is that of a graph and of a variant in `bundle.json`."""

    role: Literal["stateful", "stateless"]
    weights: Literal["fp16", "8bit"]
    advice: str

    @property
    def name(self) -> str:
        return f"{self.role}-{self.weights}"

    @property
    def path(self) -> str:
        return f"Artifacts/{self.role}/zenz-{self.name}.mlpackage"

    @property
    def compute_units(self) -> ComputeUnits:
        # With all units allowed, the published stateful fp16 model garbled text on an iPhone 12.
        return "cpuAndGPU" if self.role == "stateful" else "all"


# In the order in which the runtime prefers them.
VARIANTS = {
    variant.name: variant
    for variant in (
        Variant("stateful", "fp16", "Use first on iPhone 15 Pro and newer."),
        Variant(
            "stateful", "8bit", "Use first on older devices: the safer default for a keyboard."
        ),
        Variant("stateless", "fp16", "The whole-sequence baseline."),
        Variant("stateless", "8bit", "The whole-sequence baseline, at half the size."),
    )
}


def mask_length(context: int, shapes: Shapes) -> int:
    """With ranges it exceeds the context, since a rewind needs a mask wider than its ids."""
    return context if shapes == "fixed" else max(APP_MASK_LENGTH, context + 1)
