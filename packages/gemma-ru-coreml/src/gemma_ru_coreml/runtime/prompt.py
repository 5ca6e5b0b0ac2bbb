"""Gemma 4's turn format, and the proofreading request. Training scripts use these too."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

from bundle_spec import FileError
from coreml_model_kit.runtime import Tokenizer, compose
from gemma_ru_coreml.contract import BEGIN, DEFAULT_PROMPT, ROLES, TEXT_SLOT, TURN_END, TURN_START
from gemma_ru_coreml.runtime.document import read_document
from mlprogram import InputError
from mlprogram.types import StrPath


class Message(TypedDict):
    role: Literal["system", "user", "assistant"]
    content: str


def read_prompt(path: StrPath | None, encoding: str | None = None) -> str:
    """A prompt with one `{text}`. If the file has none, the text follows a blank line."""
    if path is None:
        return DEFAULT_PROMPT
    prompt = read_document(Path(path), encoding, is_one_of_several=True).normalized.strip()
    if not prompt or prompt.count(TEXT_SLOT) > 1:
        raise FileError(f"{path}: expected the prompt's wording, with {TEXT_SLOT} at most once.")
    if any(marker in prompt for marker in (BEGIN, TURN_START, TURN_END)):
        raise FileError(f"{path}: expected only what the user says. Turn markers are added to it.")
    return prompt if TEXT_SLOT in prompt else f"{prompt}\n\n{TEXT_SLOT}"


def chat_ids(tokenizer: Tokenizer, messages: Sequence[Mapping[str, Any]]) -> list[int]:
    """The turns so far, and the start of the model's. No marker comes from their content."""
    begin, start, end = map(tokenizer.marker, (BEGIN, TURN_START, TURN_END))
    ids = [begin]
    for number, message in enumerate(messages):
        role, content = message.get("role"), message.get("content")
        if role not in ROLES or not isinstance(content, str) or (role == "system" and number):
            raise InputError(
                f"Message {number + 1}: expected text as its content, and the role user, "
                "assistant or, for the first, system."
            )
        turn = tokenizer.encode(f"{ROLES[role]}\n{content.strip()}")
        ids += [start, *turn, end, *tokenizer.encode("\n")]
    return [*ids, start, *tokenizer.encode(f"{ROLES['assistant']}\n")]


def as_shown(sentence: str) -> str:
    """A sentence as the model sees it: composed, on one line, with single spaces."""
    return " ".join(compose(sentence).split())


def request_ids(tokenizer: Tokenizer, prompt: str, sentence: str) -> list[int]:
    content = prompt.replace(TEXT_SLOT, as_shown(sentence))
    return chat_ids(tokenizer, [Message(role="user", content=content)])


def answer_ids(tokenizer: Tokenizer, corrected: str) -> list[int]:
    """What the model should say to a request."""
    return [*tokenizer.encode(as_shown(corrected)), tokenizer.marker(TURN_END)]
