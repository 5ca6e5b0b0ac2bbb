"""The test vectors of OmniVoice's host steps, computed by the runtime.

Their voice is made up here, so they stay true whichever voices the bundle gains or loses.
"""

from collections.abc import Iterator
from dataclasses import asdict
from itertools import count
from typing import Any

import numpy as np

from coreml_model_kit.jobs import (
    DOCUMENTS,
    TEXTS,
    DryRun,
    Steps,
    Uniforms,
    Vector,
    sentence_vectors,
    summarize,
    text_vectors,
    token_vectors,
)
from mlprogram.types import Array
from omnivoice_coreml import contract
from omnivoice_coreml.runtime.bundle import Settings
from omnivoice_coreml.runtime.duration import Reference
from omnivoice_coreml.runtime.finishing import Finisher
from omnivoice_coreml.runtime.graphs import decoder_inputs, step_inputs
from omnivoice_coreml.runtime.parts import Planner, choose_pace
from omnivoice_coreml.runtime.prompt import Prompter, Style, clean_text
from omnivoice_coreml.runtime.sampler import reveal_counts, unmask

_VOICE = ("Good day.", 17)
_TEXTS = TEXTS | {"tags": "Well, [sigh]. [no-tag].", "a typed marker": "a<|text_end|>"}
_PROMPTS = {
    "text alone": ("Hello.", Style(), None),
    "a language and a description": ("Bom dia.", Style("pt", "female, young adult"), None),
    "a voice": ("Well, [sigh] yes.", Style("en"), _VOICE[0]),
    "Chinese spaces and parentheses": ("我 用 iPhone（新的）", Style(), "你好。"),
}
_SENTENCE = "The ferry left at noon, and the rain had stopped by then."
_DURATIONS = {
    "a short text is slowed": ("Hello.", None, 1.0),
    "a long text": (_SENTENCE, None, 1.0),
    "a voice's pace, and a speed": (_SENTENCE, _VOICE, 1.5),
    "digits, symbols and marks": ("No\u0301 12 + 🎄", None, 1.0),
    "scripts": ("日本語 かな 한글 हिन्दी عـربي Ёж ไทย 𠮷", None, 1.0),
    "the last code point of a range": ("\u30ff\u9fff\u052f", None, 0.25),
}
# Each part as stretches of one level: seconds, and the level. Then the voice's rms.
_AUDIO: dict[str, tuple[list[list[tuple[float, float]]], float | None]] = {
    "silent ends and a long pause": ([[(0.3, 0), (0.3, 0.25), (1.5, 0), (0.3, -0.5), (0.4, 0)]], 1),
    "a quiet voice": ([[(0.5, 0.25)]], 0.05),
    "no voice": ([[(0.25, 0.125), (0.25, -0.25)]], None),
    "two parts": ([[(0.4, 0.25)], [(0.4, -0.5)]], 1),
}


def compute(session: DryRun) -> Steps:
    settings = Settings.read(session.path)
    prompter = Prompter(session.file(contract.TOKENIZER), settings.special_tokens)
    return {
        "plain_text": text_vectors(clean_text, DOCUMENTS),
        "duration": list(_durations(settings)),
        "tokenize": token_vectors(prompter.encode, _TEXTS),
        "prompt": list(_prompts(prompter)),
        "bucket": list(_buckets(settings)),
        "sentences": sentence_vectors(),
        "parts": list(_parts(settings, prompter)),
        "step_inputs": list(_step_inputs(settings)),
        "schedule": list(_schedules(settings)),
        "unmask": [_unmasking(settings)],
        "decoder_inputs": [_decoder_inputs(settings)],
        "finish": list(_finished(settings.sample_rate)),
    }


def _voice(voice: Reference | None) -> dict[str, Any] | None:
    return {"text": voice[0], "frames": voice[1]} if voice else None


def _codes(settings: Settings, frames: int, first: int) -> Array:
    """[codebooks, frames], all different."""
    cells = first + np.arange(settings.codebooks * frames, dtype=np.int32)
    return cells.reshape(-1, frames) % settings.mask_id


def _durations(settings: Settings) -> Iterator[Vector]:
    rules = settings.duration
    for name, (text, voice, speed) in _DURATIONS.items():
        result = {"weight": rules.weigh(text), "frames": rules.frames(text, voice, speed)}
        yield Vector(name, {"text": text, "voice": _voice(voice), "speed": speed}, result)


def _prompts(prompter: Prompter) -> Iterator[Vector]:
    for name, (text, style, transcript) in _PROMPTS.items():
        given = {"text": text, **asdict(style), "transcript": transcript}
        yield Vector(name, given, {"ids": prompter.ids(text, style, transcript)})


def _buckets(settings: Settings) -> Iterator[Vector]:
    first, last = settings.buckets[0], settings.buckets[-1]
    room = first.cond - first.target
    for name, (prompt, frames) in {
        "the first is just full": (room, first.target),
        "one frame more": (10, first.target + 1),
        "one position more": (room + 1, first.target),
        "none fits": (10, last.target + 1),
    }.items():
        bucket = settings.bucket_for(prompt, frames)
        result = {"function": bucket.function if bucket else None}
        yield Vector(name, {"prompt_positions": prompt, "frames": frames}, result)


def _parts(settings: Settings, prompter: Prompter) -> Iterator[Vector]:
    """The first sentence is too short to be a voice, and the second too long for any bucket."""
    planner, long = Planner(settings, prompter, Style()), "We waited, "
    while settings.duration.frames(long) <= settings.buckets[-1].target:
        long += "and the rain went on, "
    text = f"Hi. {long}and then [sigh] we left. It was late."
    for name, voice in (("with a voice", _VOICE), ("the first part becomes the voice", None)):
        planned = planner.plan(text, choose_pace(settings, text, voice, 1.0, None), voice)
        parts = [
            {"text": part.text, "frames": part.frames, "function": part.bucket.function}
            for part in planned
        ]
        yield Vector(name, {"text": text, "voice": _voice(voice)}, {"parts": parts})


def _step_inputs(settings: Settings) -> Iterator[Vector]:
    bucket, ids, codes = settings.buckets[0], [11, 12, 13], _codes(settings, 3, 100)
    codes[1:, 1:] = settings.mask_id
    for name, voice in (("no voice", None), ("a voice", _codes(settings, 2, 1))):
        given = {"function": bucket.function, "text_ids": ids, "voice_codes": voice, "codes": codes}
        tensors = step_inputs(bucket, ids, voice, codes, settings.mask_id)
        yield Vector(name, given, {"tensors": summarize(tensors)})


def _schedules(settings: Settings) -> Iterator[Vector]:
    cases = {name: (100, steps) for name, steps in settings.quality_steps.items()}
    cases |= {"more steps than cells": (1, 12), "one step": (10, 1)}
    cases |= {"float64 gives other counts": (21, 12), "so does a plain i / steps": (57, 12)}
    for name, (frames, steps) in cases.items():
        counts = reveal_counts(settings.codebooks * frames, steps, settings.t_shift)
        yield Vector(name, {"frames": frames, "steps": steps}, {"counts": counts})


def _unmasking(settings: Settings) -> Vector:
    """Call n proposes 100 n + the cell's index, so a code tells which step settled its cell."""
    frames, steps = 3, 4
    cells = _codes(settings, frames, 0)
    scores = -(cells * 7 % 11).astype(np.float32)
    proposals: list[Array] = []

    def predict(_: Array) -> tuple[Array, Array]:
        proposals.append((100 * len(proposals) + cells) % settings.mask_id)
        return proposals[-1], scores

    uniforms = Uniforms((n * 37 % 97 + 1) / 100 for n in count())
    codes = unmask(predict, frames, steps, settings, uniforms.generator)
    given = {"steps": steps, "scores": scores, "tokens": proposals, "uniforms": uniforms.used}
    return Vector("three frames in four steps", given, {"codes": codes})


def _decoder_inputs(settings: Settings) -> Vector:
    codes, length = _codes(settings, 3, 1), settings.decoder_frames[0]
    result = {"tensors": summarize(decoder_inputs(length, codes))}
    return Vector("three frames", {"codes": codes, "length": length}, result)


def _finished(rate: int) -> Iterator[Vector]:
    stride = rate // 20
    for name, (parts, rms) in _AUDIO.items():
        finisher, pieces, runs = Finisher(rate, rms), [], []
        for part in parts:
            values, counts = [level for _, level in part], [round(s * rate) for s, _ in part]
            runs.append({"values": values, "counts": counts})
            pieces.append(finisher.add(np.repeat(values, counts), is_last=part is parts[-1]))
        audio = np.concatenate(pieces)
        result = {"length": len(audio), "samples": audio[::stride]}
        yield Vector(name, {"parts": runs, "voice_rms": rms, "stride": stride}, result)
