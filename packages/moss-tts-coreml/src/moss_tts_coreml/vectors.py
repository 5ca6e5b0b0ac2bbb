"""The test vectors of MOSS's host steps, computed by the runtime."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from coreml_model_kit.jobs import (
    DOCUMENTS,
    TEXTS,
    Call,
    DryRun,
    Steps,
    Vector,
    sample_vectors,
    sentence_vectors,
    summarize,
    text_vectors,
    token_vectors,
)
from coreml_model_kit.runtime import seeded, to_plain_text
from mlprogram.types import Array
from moss_tts_coreml import contract
from moss_tts_coreml.contract import Sizes
from moss_tts_coreml.runtime.bundle import read_sizes
from moss_tts_coreml.runtime.calls import encoder_inputs
from moss_tts_coreml.runtime.cleanup import clean_up
from moss_tts_coreml.runtime.generation import Settings, generate
from moss_tts_coreml.runtime.prompt import Prompter
from moss_tts_coreml.runtime.text import Script, pause_after
from moss_tts_coreml.runtime.voice import as_frames

_TEXTS = TEXTS | {"typed control tokens": "a</user_inst><|im_end|>"}
_PUNCTUATION = {
    "brackets, arrows and dashes": "Go [now] -> left --- then_stop ... there",
    "Chinese and Latin": "我 用iPhone 打电话 ！！",
    "addresses stay": "Mail a_b@example.com about my_file.txt",
    "lines": "A heading\nA sentence.\nThe end",
}
_PARTS = {
    "sentences": "The ferry left at noon. It rained. Dr. Lee stayed on deck. Nobody else did",
    "clauses, then words": "When the rain stopped, we all went out on the deck of the old ferry "
    "and looked back at the harbour that we had left behind us.",
}
_ROOM_OF = "The ferry left at noon. It rained."  # a part may have as many tokens as this
_GO_ON, _END = [8.0, -8.0], [-8.0, 8.0]
_AUDIO_LOGITS, _OTHER_LOGIT = [2.0, 2.5, 3.0, 1.0, 2.75], -100.0


def compute(session: DryRun) -> Steps:
    sizes = read_sizes(session)
    prompter = Prompter(session.file(contract.TOKENIZER), sizes)
    return {
        "plain_text": text_vectors(partial(to_plain_text, keep_short_lines=True), DOCUMENTS),
        "punctuation": text_vectors(clean_up, _PUNCTUATION),
        "sentences": sentence_vectors(),
        "parts": list(_parts(prompter)),
        "tokenize": token_vectors(prompter.encode, _TEXTS),
        "reference_frames": [_reference_frames(sizes)],
        "prompt": list(_prompts(prompter, sizes)),
        "sample": sample_vectors(Settings().samplers()[1]),
        "utterance": [_utterance(session, sizes)],
    }


def _parts(prompter: Prompter) -> Iterator[Vector]:
    most = len(prompter.encode(_ROOM_OF))
    for name, text in _PARTS.items():
        script = Script(text, lambda part: len(prompter.encode(part)) <= most, normalize=True)
        result = {"parts": script.parts, "pauses": list(map(pause_after, script.parts[:-1]))}
        yield Vector(name, {"text": text, "part_tokens": most}, result)


def _reference_frames(sizes: Sizes) -> Vector:
    samples, levels = sizes.samples_per_frame + 100, 0.25 * (-0.5) ** np.arange(sizes.channels)
    frames = as_frames(np.tile(levels.astype(np.float32), (samples, 1)), sizes)
    calls = [
        {"tensors": summarize(encoder_inputs(frame, n), "float32")}
        for n, frame in enumerate(frames)
    ]
    return Vector("a frame and a bit", {"samples": samples, "levels": levels}, {"calls": calls})


def _prompts(prompter: Prompter, sizes: Sizes) -> Iterator[Vector]:
    codes = (np.arange(2 * sizes.codebooks) * 37 % sizes.codebook_size).reshape(2, -1)
    for name, voice in (("no reference", None), ("a reference of two frames", codes)):
        rows = prompter.rows("Hello there.", voice)
        result = {"ids": rows[:, 0], "tensors": summarize({contract.INPUT_IDS: rows[None]})}
        yield Vector(name, {"text": "Hello there.", "reference": voice}, result)


def _utterance(session: DryRun, sizes: Sizes) -> Vector:
    """Two frames from the same logits, so that only the penalty and the numbers set them apart."""
    decisions, calls = [_GO_ON, _GO_ON, _END], list[dict[str, Any]]()
    remaining = iter(decisions)
    logits = np.full((1, sizes.codebook_size), _OTHER_LOGIT, np.float32)
    logits[0, : len(_AUDIO_LOGITS)] = _AUDIO_LOGITS

    def answer(call: Call) -> dict[str, Array]:
        assert call.inputs
        numbers = {name: x[0] for name, x in call.inputs.items() if x.shape == (1,)}
        if call.graph == contract.GLOBAL_DECODER:
            rows = call.inputs[contract.INPUT_IDS][0]
            row = rows[0] if numbers[contract.POSITION] >= len(prompt) else None
            calls.append({"graph": call.graph, **numbers, "rows": len(rows), "row": row})
            return {}
        calls.append({"graph": call.graph, **numbers})
        if numbers[contract.STEP]:
            return {contract.AUDIO_LOGITS: logits}
        return {contract.TEXT_LOGITS: np.array([next(remaining)], np.float32)}

    session.answer, settings = answer, Settings()
    prompt = np.zeros((sizes.prefill_limit + 3, 1 + sizes.codebooks), np.int32)
    frames = list(generate(session, sizes, prompt, settings))
    draws = sum(call["graph"] == contract.LOCAL_DECODER for call in calls)
    given = {
        "prompt_rows": len(prompt),
        "text_logits": decisions,
        "audio_logits": _AUDIO_LOGITS,
        "other_logit": _OTHER_LOGIT,
        "uniforms": seeded(settings.seed).random(draws),
    }
    return Vector("two frames after a long prompt", given, {"codes": frames, "calls": calls})
