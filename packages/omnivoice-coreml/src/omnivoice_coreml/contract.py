"""The names, shapes and paths that the converter, the runtime and apps agree on."""

import math
from dataclasses import dataclass
from importlib import resources
from typing import TYPE_CHECKING, Literal

from mlprogram import ComputeUnits

if TYPE_CHECKING:
    from bundle_spec.spec import Index

NAME = "omnivoice-coreml"

CONFIG = "omnivoice.json"
TOKENIZER = "tokenizer.json"
VOICES = "voices"
VOICE_INDEX: "Index" = {"file": CONFIG, "pointer": "/voices", "folder": VOICES, "suffix": ".json"}
CONFIG_SCHEMA = resources.files("omnivoice_coreml") / "schemas/omnivoice.schema.json"
VOICE_SCHEMA = resources.files("omnivoice_coreml") / "schemas/voice.schema.json"
CODEC_FOLDER = "audio_tokenizer"  # in the checkpoint

# Each graph's name is also its role.
STEP, DECODER = "step", "decoder"
# The codec's licence asks that a model derived from it bear its name.
PACKAGES = {STEP: "step.mlpackage", DECODER: "HiggsAudio2Decoder.mlpackage"}
COMPUTE_UNITS: ComputeUnits = "cpuAndNeuralEngine"  # iOS gives a background app no GPU

INPUT_IDS, AUDIO_MASK, VALID = "input_ids", "audio_mask", "valid"
TOKENS, SCORES = "tokens", "scores"
CODES, FRAME_MASK = "codes", "frame_mask"
AUDIO = "audio"

DENOISE = "<|denoise|>"
LANGUAGE_MARKS = ("<|lang_start|>", "<|lang_end|>")
INSTRUCT_MARKS = ("<|instruct_start|>", "<|instruct_end|>")
TEXT_MARKS = ("<|text_start|>", "<|text_end|>")
SPECIAL_TOKENS = (DENOISE, *LANGUAGE_MARKS, *INSTRUCT_MARKS, *TEXT_MARKS)

DEFAULT_VOICES = {
    "f1": ("female, young adult", 1),
    "f2": ("female, middle-aged", 2),
    "m1": ("male, young adult", 3),
    "m2": ("male, middle-aged", 4),
}
"""Each default voice's description and seed."""

GUIDANCE_SCALE = 2.0
Quality = Literal["low", "normal", "high", "highest"]
QUALITY_STEPS: dict[Quality, int] = {"low": 8, "normal": 12, "high": 16, "highest": 32}
DEFAULT_QUALITY: Quality = "normal"
DEFAULT_STEPS = 3  # that `verify` compares in each bucket

ALIGNMENT = 32  # fp16 values in the 64 bytes to which the Neural Engine pads a row
DEFAULT_BUCKETS = tuple(range(32, 385, 32))
STAND_IN_BUCKETS = (32, 64, 128)
DEFAULT_LONGEST_VOICE = 5.0  # seconds

_STYLE_TOKENS = 7
_SPARE_TOKENS = 8
_TEXT_TOKENS_PER_FRAME = 0.3
_TRANSCRIPT_TOKENS_PER_FRAME = 0.18


@dataclass(frozen=True)
class Bucket:
    """One function of `step`: `cond` positions that end with the target, then the target alone."""

    cond: int
    target: int

    @classmethod
    def holding(cls, target: int, voice: int) -> "Bucket":
        """For `target` frames and their text, after a voice of `voice` positions."""
        return cls(ALIGNMENT * math.ceil((voice + _besides_voice(target)) / ALIGNMENT), target)

    @property
    def function(self) -> str:
        return f"c{self.cond}_t{self.target}"

    @property
    def length(self) -> int:
        return self.cond + self.target

    @property
    def voice_room(self) -> int:
        """The positions that a voice can take without shortening the target."""
        return self.cond - _besides_voice(self.target)


def _besides_voice(target: int) -> int:
    return _STYLE_TOKENS + math.ceil(_TEXT_TOKENS_PER_FRAME * target) + _SPARE_TOKENS + target


def voice_positions(frames: int) -> int:
    """What a voice of this many frames is likely to take, with its transcript."""
    return frames + math.ceil(_TRANSCRIPT_TOKENS_PER_FRAME * frames)


def decoder_function(frames: int) -> str:
    return f"f{frames}"


def voice_file(name: str) -> str:
    return f"{VOICES}/{name}.json"
