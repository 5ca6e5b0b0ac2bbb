"""From a prompt to frames of codes, with the draws in the order of the Swift SDK."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Literal, TypedDict

import numpy as np

from bundle_spec import Session
from coreml_model_kit.runtime import Sampler, SpeechError, seeded
from mlprogram import InputError
from mlprogram.types import Array
from moss_tts_coreml import contract
from moss_tts_coreml.contract import HIDDEN, Sizes, Token
from moss_tts_coreml.runtime.calls import Run, global_inputs, local_inputs
from moss_tts_coreml.runtime.prompt import audio_rows

_CONTINUE = 0  # of the two text logits


class LimitError(SpeechError):
    """The model was still speaking after `frames` frames of one part, when it ran out of room."""

    stop_reason: Literal["max_frames", "context"]
    frames: int


class Options(TypedDict, total=False):
    """The keywords of `Pipeline.synthesize` and `Pipeline.stream`. `Settings` has the defaults."""

    greedy: bool
    temperature: float
    top_k: int
    top_p: float
    repetition_penalty: float
    text_temperature: float
    max_frames: int
    part_tokens: int
    normalize: bool


@dataclass(frozen=True, kw_only=True)
class Settings(contract.Decoding):
    """One request's choices, checked."""

    def __post_init__(self) -> None:
        for name in ("max_frames", "part_tokens"):
            if not isinstance(value := getattr(self, name), Integral) or int(value) < 1:
                raise InputError(f"Expected {name} to be 1 or more; found {value}.")
        # These raise for a bad seed or sampling option, before the stream's first frame.
        seeded(self.seed)
        self.samplers()

    def samplers(self) -> tuple[Sampler, Sampler]:
        """For whether to go on, and for the codes. The penalty holds when greedy too."""
        audio = Sampler(
            temperature=0 if self.greedy else self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            repetition_penalty=self.repetition_penalty,
        )
        return Sampler(temperature=0 if self.greedy else self.text_temperature), audio


def generate(
    session: Session,
    sizes: Sizes,
    prompt: Array,
    settings: Settings,
    on_code: Callable[[], object] = lambda: None,
) -> Iterator[Array]:
    """One utterance: each frame's codes [codebooks], until the model ends it."""
    rows = Run(session.model(contract.GLOBAL_DECODER))
    steps = Run(session.model(contract.LOCAL_DECODER))
    (text_sampler, audio_sampler), random = settings.samplers(), seeded(settings.seed)
    # The penalty counts what was generated, codebook by codebook, and not the reference.
    histories: list[set[int]] = [set() for _ in range(sizes.codebooks)]

    for start in range(0, len(prompt), sizes.prefill_limit):
        hidden = rows(global_inputs(prompt[start : start + sizes.prefill_limit], start), HIDDEN)
    for frame in itertools.count():
        codes = np.zeros(sizes.codebooks, np.int32)
        logits = steps(local_inputs(hidden, 0, codes), contract.TEXT_LOGITS)
        if text_sampler.draw(logits, random) != _CONTINUE:
            break
        _check_room(frame, settings.max_frames, sizes.context_length - len(prompt))
        for index, history in enumerate(histories):
            logits = steps(local_inputs(hidden, 1 + index, codes), contract.AUDIO_LOGITS)
            codes[index] = code = audio_sampler.draw(logits, random, history)
            history.add(code)
            on_code()
        row = audio_rows(Token.AUDIO_ASSISTANT_SLOT, codes[None])
        yield codes
        hidden = rows(global_inputs(row, len(prompt) + frame), HIDDEN)
    if frame == 0:
        raise SpeechError("The model ended before it made any sound. Try another --seed.")


def _check_room(frames: int, max_frames: int, free_rows: int) -> None:
    if frames < min(max_frames, free_rows):
        return
    if is_full := frames >= free_rows:
        cause, fix = "the context was full", "Use a shorter reference"
    else:
        cause, fix = "it reached --max-frames", "Raise --max-frames"
    error = LimitError(
        f"The model was still speaking after frame {frames}, when {cause}. {fix} or lower "
        "--part-tokens. If it repeats itself, try another --seed, and leave out --greedy."
    )
    error.stop_reason, error.frames = "context" if is_full else "max_frames", frames
    raise error
