"""The names, shapes and paths that the converter, the runtime and apps agree on."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

from mlprogram import ComputeUnits

NAME = "moss-tts-coreml"
MODEL_TYPE = "moss_tts_nano_coreml"

CONFIG = "config.json"
TOKENIZER = "tokenizer.model"
SWIFT_TOKENIZER = "tokenizer_swift.json"
PERFORMANCE = "performance.json"
CLONING_PERFORMANCE = "cloning_performance.json"

GLOBAL_DECODER = "GlobalDecoder"
LOCAL_DECODER = "LocalDecoder"
CODEC_ENCODER = "CodecEncoder"
CODEC_DECODER = "CodecDecoder"
ROLES = {
    GLOBAL_DECODER: "global",
    LOCAL_DECODER: "local",
    CODEC_ENCODER: "encoder",
    CODEC_DECODER: "decoder",
}

INPUT_IDS = "input_ids"
POSITION = "position"
HIDDEN = "hidden"
GLOBAL_HIDDEN = "global_hidden"
PREVIOUS_TOKEN = "previous_token"
STEP = "step"
TEXT_LOGITS = "text_logits"
AUDIO_LOGITS = "audio_logits"
AUDIO = "audio"
CODES = "codes"
FRAME = "frame"
KEY_CACHE = "key_cache"
VALUE_CACHE = "value_cache"

CONTEXT = 1024
PREFILL_LIMIT = 256

# The published bundle made whole utterances faster on the CPU than on the GPU.
COMPUTE_UNITS: ComputeUnits = "cpuOnly"
ComputeUnitName = Literal["CPU_ONLY", "CPU_AND_GPU", "CPU_AND_NE", "ALL"]
"""coremltools' spellings, which the published model card uses."""


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """With `model_type`, the keys of `config.json` that the Swift SDK reads."""

    sample_rate: int
    channels: int
    samples_per_frame: int
    codebooks: int
    codebook_size: int  # also the code that pads a row of text
    hidden_size: int
    context_length: int
    prefill_limit: int


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """Upstream's defaults. `max_frames` and `part_tokens` bound each part of a long text."""

    seed: int = 0
    greedy: bool = False
    temperature: float = 0.8
    top_k: int = 25
    top_p: float = 0.95
    repetition_penalty: float = 1.2
    text_temperature: float = 1.0
    max_frames: int = 375
    part_tokens: int = 75
    normalize: bool = True


class Token(IntEnum):
    """Apps have these built in. Upstream's config names each one `<name>_token_id`."""

    IM_START = 4
    IM_END = 5
    AUDIO_START = 6
    AUDIO_END = 7
    AUDIO_USER_SLOT = 8
    AUDIO_ASSISTANT_SLOT = 9


# The prompt, around its reference and its text. Each string is tokenized by itself.
BEFORE_REFERENCE = (Token.IM_START, "user\n", "<user_inst>\n- Reference(s):\n")
NO_REFERENCE = ("None",)
BEFORE_TEXT = (
    "\n- Instruction:\nNone\n- Tokens:\nNone\n- Quality:\nNone\n- Sound Event:\nNone"
    "\n- Ambient Sound:\nNone\n- Language:\nNone\n- Text:\n",
)
AFTER_TEXT = ("\n</user_inst>", Token.IM_END, Token.IM_START, "assistant\n", Token.AUDIO_START)
