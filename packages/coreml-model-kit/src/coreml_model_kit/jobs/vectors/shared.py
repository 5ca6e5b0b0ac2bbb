"""The steps that several models have: tokenizing, cutting sentences and sampling."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from typing import Any, cast

import numpy as np

from coreml_model_kit.jobs.vectors.file import Vector
from coreml_model_kit.runtime.sampling import Sampler
from coreml_model_kit.runtime.text.sentences import split_sentences

TEXTS = {
    "words": "Hello, world! It's 12:30.",
    "runs of white space": "  two  spaces\n\n\tand a tab ",
    "digits": "1. 2026 costs $1,234.50",
    "other scripts": "Ёлка, 日本語 and café 🎄",
    "a combining accent": "cafe\u0301",
}
"""Cases for a tokenizer."""

DOCUMENTS = {
    "Markdown": "# Plan\n\n- **Buy** milk\n- Read [this](https://example.com) &amp; `that`",
    "a wrapped line": "The ferry left the harbour a little after\nnoon, and came back.\r\n\r\nEnd",
    "invisible characters": "cafe\u0301\u200b au\tlait ﾊｼ",
}
"""Cases for Markdown removal."""

_SENTENCES = {
    "stops": "It rained. Did it? Yes! Well… Fine",
    "abbreviations and initials": "Dr. Lee met J. Smith on ул. Мира. They left.",
    "numbers and addresses": "1. Pay 3.50 at example.com now. 2 are left.",
    "a small letter after a stop": "It is approx. five m. long. «Стой!» — сказал он. Всё.",
    "closing quotes": 'He said "Go." She went. (Quickly.) Done.',
    "line breaks": "No stop\r\n\n  Next line. ",
    "no spaces": "雨です。行きますか？はい",
    "offsets after an emoji and an accent": "🎄 Cafe\u0301 is open. 🎄 Come in.",
}
_LOGITS = [1.5, -0.5, 2.25, 0.75, 2.0, -2.0, 1.5, 0.0]
_UNIFORMS = [0.0, 0.11, 0.29, 0.47, 0.63, 0.81, 0.93, 0.999]


class Uniforms:
    """Takes the place of a NumPy generator, and hands out these numbers in order."""

    def __init__(self, numbers: Iterable[float]) -> None:
        self._numbers = iter(numbers)
        self.used: list[float] = []

    @property
    def generator(self) -> np.random.Generator:
        return cast(np.random.Generator, self)

    def random(self, shape: tuple[int, ...] = (), dtype: Any = np.float64) -> Any:
        numbers = [next(self._numbers) for _ in np.ndindex(shape)]
        self.used += numbers
        return np.array(numbers, dtype).reshape(shape)[()]


def token_vectors(encode: Callable[[str], list[int]], texts: Mapping[str, str]) -> list[Vector]:
    return [Vector(name, {"text": text}, {"ids": encode(text)}) for name, text in texts.items()]


def text_vectors(change: Callable[[str], str], texts: Mapping[str, str]) -> list[Vector]:
    return [Vector(name, {"text": text}, {"text": change(text)}) for name, text in texts.items()]


def sentence_vectors() -> list[Vector]:
    return [
        Vector(name, {"text": text}, {"sentences": list(map(asdict, split_sentences(text)))})
        for name, text in _SENTENCES.items()
    ]


def sample_vectors(default: Sampler) -> list[Vector]:
    """`default` is the bundle's own. Each of the other cases has one rule decide the result."""
    cases: dict[str, tuple[Sampler, list[int]]] = {
        "this bundle's defaults": (default, [2, 1]),
        "greedy": (Sampler(temperature=0), []),
        "the penalty holds when greedy": (Sampler(temperature=0, repetition_penalty=1.5), [2]),
        "the penalty, once for each id": (Sampler(repetition_penalty=1.5), [2, 2, 1, 2]),
        "top-k, where a tie goes to the lower id": (Sampler(top_k=3), []),
        "top-p keeps the id that crosses it": (Sampler(top_p=0.5), []),
        "temperature comes before top-p": (Sampler(temperature=0.5, top_p=0.7), []),
        "top-p is a share of the top k": (Sampler(top_k=4, top_p=0.75), []),
    }
    vectors, logits = [], np.array(_LOGITS, np.float32)
    for name, (sampler, history) in cases.items():
        ids, probabilities = sampler.distribution(logits, history)
        drawn = [sampler.draw(logits, Uniforms([u]).generator, history) for u in _UNIFORMS]
        given = {"logits": _LOGITS, "history": history, **asdict(sampler), "uniforms": _UNIFORMS}
        result = {"candidates": ids, "probabilities": probabilities, "drawn": drawn}
        vectors.append(Vector(name, given, result))
    return vectors
