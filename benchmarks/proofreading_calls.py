"""Calls that Gemma's proofreader makes, with a scripted model that gives a data set's answers.

python -m benchmarks.proofreading_calls BUNDLE tokenizer.json TYPED.txt CORRECTED.txt

The decoder and the guesses are the real ones, and no graph runs. BUNDLE only gives the sizes, so a
stand-in with the default context will do. Each sentence is a request of its own, in one session.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from tokenizers import Tokenizer

from bundle_spec import Session
from coreml_model_kit.runtime.llm.chain import Chain
from coreml_model_kit.runtime.llm.speculation import Lookahead, Speculator
from gemma_ru_coreml.contract import DEFAULT_PROMPT, TEXT_SLOT
from gemma_ru_coreml.runtime.bundle import open_decoder
from mlprogram.types import Array

Request = tuple[list[int], list[int]]


def requests(tokenizer: Path, typed: Path, corrected: Path) -> list[Request]:
    """In ids that are numbered anew from 0, so that a row of logits is short."""
    encoder, numbers = Tokenizer.from_file(str(tokenizer)), dict[int, int]()

    def ids(*parts: str | int) -> list[int]:
        """A negative number stands for a marker."""
        given = (
            [part] if isinstance(part, int) else encoder.encode(part, add_special_tokens=False).ids
            for part in parts
        )
        return [numbers.setdefault(id, len(numbers)) for each in given for id in each]

    begin, start, end = -1, -2, -3
    lines = (each.read_text("utf-8").splitlines() for each in (typed, corrected))
    return [
        (
            ids(
                begin,
                start,
                f"user\n{DEFAULT_PROMPT.replace(TEXT_SLOT, a)}",
                end,
                "\n",
                start,
                "model\n",
            ),
            ids(b, end),
        )
        for a, b in zip(*lines, strict=True)
    ]


def count_calls(session: Session, rows: int, given: list[Request]) -> int:
    speculator, calls = Speculator(open_decoder(session, rows=rows)), 0
    size = 1 + max(max(prompt + answer) for prompt, answer in given)
    text: list[int] = []

    def run(_: Chain, __: Any, ids: Sequence[int], start: int, parents: Sequence[int]) -> Array:
        """For each row, the token that follows it, or -1 where its path has left the text."""
        nonlocal calls
        calls += 1
        ends: list[int] = []
        for id, parent in zip(ids, parents, strict=True):
            at = ends[parent] if parent >= 0 else start
            ends.append(at + 1 if 0 <= at < len(text) - 1 and text[at] == id else -1)
        return np.array([[text[end] if end >= 0 else -1] for end in ends])

    def logits(_: Chain, following: Array) -> Array:
        rows = np.full((len(following), size), np.nan, np.float32)  # a wrong path tells nothing
        for row, (token,) in zip(rows, following, strict=True):
            if token >= 0:
                row[:], row[token] = 0, 20
        return rows

    with mock.patch.multiple(Chain, run=run, logits=logits, take_states=lambda *_: None):
        for prompt, answer in given:
            text, ahead = prompt + answer, Lookahead(speculator, prompt)
            for end in range(len(prompt), len(text)):
                assert ahead.logits(text[:end], tuple, len(text)).argmax() == text[end]
    return calls


if __name__ == "__main__":
    bundle, *files = map(Path, sys.argv[1:])
    sentences = requests(*files)
    plain, wide = (count_calls(Session(bundle), rows, sentences) for rows in (1, 16))
    print(f"{len(sentences)} sentences: {plain} calls at 1 row, {wide} at 16: {wide / plain:.3f}")
