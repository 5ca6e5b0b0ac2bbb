"""Typing a sentence after some context, with the draft checked at each key. zenz's real size."""

import numpy as np

from benchmarks.measures import weight_bytes
from benchmarks.rows import Jobs, Row, Sample, Side
from benchmarks.workspace import Workspace
from coreml_model_kit.jobs.benchmark import timed

_CONTEXT = "先週から続いていた雨がやっと上がったので、"
_WORDS = [
    ("あしたは", "明日は"),
    ("ともだちと", "友達と"),
    ("ちかくの", "近くの"),
    ("こうえんで", "公園で"),
    ("しゃしんを", "写真を"),
    ("とるよていです", "撮る予定です"),
]


def keystrokes() -> list[tuple[str, str]]:
    """The reading and the draft after each key. A word turns to kanji at its last key."""
    keys, reading, draft = [], "", ""
    for kana, written in _WORDS:
        keys += [(reading + kana[:typed], draft + kana[:typed]) for typed in range(1, len(kana))]
        reading, draft = reading + kana, draft + written
        keys.append((reading, draft))
    return keys


def typist(workspace: Workspace, can_rewind: bool) -> Jobs:
    """The same graph and engine either way. The published port cannot rewind."""
    from zenz_coreml.runtime.bundle import open_bundle
    from zenz_coreml.runtime.drafts import check_draft
    from zenz_coreml.runtime.pipeline import open_tokenizer
    from zenz_coreml.runtime.prompt import build_prompt
    from zenz_coreml.runtime.scorer import open_scorer

    checkpoint = workspace.random_checkpoint("zenz", "zenz-coreml")
    options = ("--checkpoint", checkpoint, "--only", "stateful-fp16")
    session = open_bundle(workspace.bundle("zenz", "zenz-coreml", *options), workspace.engine, None)
    model, tokenizer = session.model("stateful-fp16"), open_tokenizer(session)
    decoder, keys = open_scorer(model, can_rewind=can_rewind), keystrokes()
    read = weight_bytes(model.path)

    def check(reading: str, draft: str) -> float:
        prompt = build_prompt(reading, {"left_context": _CONTEXT}, tokenizer.can_encode)
        return check_draft(decoder, tokenizer, tokenizer.encode(prompt), draft).log_probability

    def type_sentence() -> Sample:
        decoder.reset()
        scores, seconds = timed(lambda: [check(*key) for key in keys])
        return Sample({"seconds": seconds / len(keys)}, np.array(scores), read)

    check(*keys[0])
    return {"typing": type_sentence}


_OURS = Side("zenz-coreml", typist, (True,))
_PORT = Side("replay from token 0", typist, (False,))

ROWS = [
    Row(
        "zenz-keys",
        "zenz draft check, a key",
        _OURS.job("typing"),
        _PORT.job("typing"),
        0.1,
        rounds=1,
    )
]
