"""The conversations that a build calibrates on. `verify` compares on other sentences."""

import itertools
from collections.abc import Iterator
from importlib import resources

from coreml_model_kit.runtime import Tokenizer
from gemma_ru_coreml.runtime.prompt import Message, answer_ids, chat_ids, request_ids

_PROMPTS = 48
_REQUEST = Message(role="user", content="Напиши несколько предложений на разные темы.")


def for_calibration(tokenizer: Tokenizer, prompt: str, count: int, length: int) -> list[list[int]]:
    """`count` texts of `length` ids. Free prose and proofreading take turns."""
    lines = _sentences()
    opening = chat_ids(tokenizer, [_REQUEST])
    prose = itertools.cycle(tokenizer.encode(" ".join(lines)))
    turns = itertools.cycle(_proofreading(tokenizer, prompt, lines[::-1]))
    kinds = itertools.cycle([(opening[: length // 4], prose), (opening[:1], turns)])
    return [
        [*start, *itertools.islice(rest, length - len(start))]
        for start, rest in itertools.islice(kinds, count)
    ]


def prompts(tokenizer: Tokenizer, prompt: str) -> list[list[int]]:
    """For the model to continue. In threes: two sentences to proofread, and the start of prose."""
    opening = chat_ids(tokenizer, [_REQUEST])
    return [
        request_ids(tokenizer, prompt, _misspelled(line, number))
        if number % 3 < 2
        else opening + tokenizer.encode(line)
        for number, line in enumerate(_sentences()[:_PROMPTS])
    ]


def _sentences() -> list[str]:
    return (resources.files(__name__) / "sentences.txt").read_text("utf-8").splitlines()


def _misspelled(line: str, number: int) -> str:
    word = max(line.split(), key=len)
    lost = number % len(word)
    return line.replace(word, word[:lost] + word[lost + 1 :])


def _proofreading(tokenizer: Tokenizer, prompt: str, lines: list[str]) -> Iterator[int]:
    for number, line in enumerate(lines):
        yield from request_ids(tokenizer, prompt, _misspelled(line, number))[1:]
        yield from (*answer_ids(tokenizer, line), *tokenizer.encode("\n"))
