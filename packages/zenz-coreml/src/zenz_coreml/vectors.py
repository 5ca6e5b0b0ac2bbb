"""The test vectors of zenz's host steps, computed by the runtime."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from coreml_model_kit.jobs import Call, DryRun, Steps, Vector, summarize, token_vectors
from mlprogram import InputError
from mlprogram.types import Array
from zenz_coreml import contract
from zenz_coreml.runtime.bundle import variants_in
from zenz_coreml.runtime.drafts import check_draft
from zenz_coreml.runtime.pipeline import open_tokenizer
from zenz_coreml.runtime.prompt import Conditions, build_prompt
from zenz_coreml.runtime.scorer import Scorer, open_scorer
from zenz_coreml.runtime.search import Search
from zenz_coreml.runtime.tokenizer import Tokenizer

_TEXTS = {
    "kana and kanji": "今日はいい天気ですね",
    "markers": "\uee02私の名前は\uee00ミワ\uee01",
    "a rare kanji and an emoji": "𠮷野家🎄",
    "a typed end token": "a</s>",
}
_PROMPTS: dict[str, tuple[str, Conditions]] = {
    "hiragana": ("にほんご", {}),
    "half-width and decomposed kana, and a space": ("ｶﾞｯｺｳ か\u3099ゔ", {}),
    "every part": (
        "はし",
        Conditions(left_context="川の", profile="学生", topic="旅", style="常", preference="漢字"),
    ),
    "long parts keep their ends": (
        "はし",
        Conditions(left_context="あいうえお" * 8 + "👨‍👩‍👧川の", profile="かきくけこ" * 5 + "学生"),
    ),
    "a context with a line break and a marker": ("はし", {"left_context": "川\nの\uee00 上"}),
    "a reading with a marker": ("は\uee01し", {}),
}
# What the state holds, the new sequence, and the first row of logits that is wanted.
_CALLS = {
    "a prompt": ([], [5, 6, 7], 2),
    "the next token": ([5, 6, 7], [5, 6, 7, 8], 3),
    "a rewind": ([5, 6, 7, 8], [5, 6, 9, 8], 3),
    "rows that are cached, but wanted again": ([5, 6, 7, 8], [5, 6, 7, 8], 1),
}
# A reading, and what the model writes before its end token.
_OUTPUTS = {
    "the model ends": ("ヨシノヤ", "𠮷野家"),
    "a marker": ("ハシ", "橋\uee00ハシ"),
    "a loop": ("ハシ", "橋を橋を橋を橋を橋を"),
    "a loop of what the reading repeats": ("ハハハ", "はははははははは"),
    "digits are no loop, but meet the limit": ("オク", "1" + "0" * 99),
}
# A draft, and what the model would write before its end token.
_DRAFTS = {
    "accepted": ("日本語", "日本語"),
    "the model would go on": ("日本", "日本語"),
    "another character": ("日本後", "日本語"),
    "the model ends sooner": ("日本語", "日本"),
}


def compute(session: DryRun) -> Steps:
    tokenizer = open_tokenizer(session)
    return {
        "tokenize": token_vectors(tokenizer.encode, _TEXTS),
        "prompt": list(_prompts(tokenizer)),
        "calls": list(_calls(session)),
        "convert": list(_conversions(tokenizer)),
        "check_draft": list(_drafts(tokenizer)),
    }


def _prompts(tokenizer: Tokenizer) -> Iterator[Vector]:
    for name, (reading, conditions) in _PROMPTS.items():
        result: dict[str, Any] = {"refused": False}
        try:
            text = build_prompt(reading, conditions, tokenizer.can_encode)
            result |= {"text": text, "ids": tokenizer.encode(text)}
        except InputError:
            result["refused"] = True
        yield Vector(name, {"reading": reading, **conditions}, result)


def _calls(session: DryRun) -> Iterator[Vector]:
    model, calls = session.model(variants_in(session)[0]), list[dict[str, Any]]()

    def answer(call: Call) -> dict[str, Array]:
        assert call.inputs
        calls.append({"tensors": summarize(call.inputs)})
        return {contract.LOGITS: np.zeros((*call.inputs[contract.INPUT_IDS].shape, 1), np.float32)}

    session.answer = answer
    for name, (cached, ids, first) in _CALLS.items():
        scorer = open_scorer(model)
        if model.signature.states and len(ids) <= scorer.context:
            if cached:
                scorer.logits(cached, 0)
            calls.clear()
            scorer.logits(ids, first)
            yield Vector(name, {"cached": cached, "ids": ids, "first": first}, {"calls": calls[:]})


def _conversions(tokenizer: Tokenizer) -> Iterator[Vector]:
    for name, (reading, output) in _OUTPUTS.items():
        chosen = [*tokenizer.encode(output), tokenizer.end_id]
        (found,) = Search(_Scripted(chosen), tokenizer, [0], reading, None).best(1)
        result = {"text": found.text, "stop_reason": found.stop_reason}
        yield Vector(name, {"reading": reading, "chosen": chosen}, result)


def _drafts(tokenizer: Tokenizer) -> Iterator[Vector]:
    for name, (draft, output) in _DRAFTS.items():
        rows = len(tokenizer.encode(draft)) + 1
        chosen = [*tokenizer.encode(output), *[tokenizer.end_id] * rows][:rows]
        # One more choice, never reached, makes each row wide enough to score the end token.
        found = check_draft(_Scripted([*chosen, tokenizer.end_id]), tokenizer, [0], draft)
        result = {"outcome": found.outcome, "prefix": found.prefix}
        yield Vector(name, {"draft": draft, "chosen": chosen}, result)


class _Scripted(Scorer):
    """After a prompt of one token, row i prefers `chosen[i]`."""

    def __init__(self, chosen: Sequence[int]) -> None:
        self.context = contract.MAX_CONTEXT
        self._chosen = np.array(chosen)

    def logits(self, ids: Sequence[int], first: int) -> Array:
        width = max(*ids, *self._chosen, 1) + 1
        return (self._chosen[first : len(ids), None] == np.arange(width)).astype(np.float32)
