"""Holds a reply to a JSON schema, by banning each token that would break it."""

import json
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import llguidance
import numpy as np

from coreml_model_kit.runtime.text.tokenizer import Tokenizer
from mlprogram import InputError
from mlprogram.types import Array

# With free white space, a small model can fill its whole reply with it.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class SchemaError(InputError):
    """A JSON schema is malformed, or asks for what cannot be enforced."""


class Thoughts(NamedTuple):
    """The ids around a model's thoughts, and whether the prompt has already opened them."""

    opening: int
    closing: int
    is_open: bool


class Schemas:
    """Makes constraints for one tokenizer, which it indexes when the first is asked for."""

    def __init__(self, tokenizer: Tokenizer, stop_ids: Collection[int]) -> None:
        self._tokenizer, self._stop_ids = tokenizer, list(stop_ids)

    def constraint(
        self, schema: Mapping[str, Any] | None, thoughts: Thoughts | None = None
    ) -> "Constraint | None":
        return None if schema is None else Constraint(self._index, schema, thoughts)

    @cached_property
    def _index(self) -> llguidance.LLTokenizer:
        return llguidance.LLTokenizer(self._tokenizer.source, self._tokenizer.size, self._stop_ids)


class Constraint:
    """With `thoughts`, the model may think before the JSON. It is never made to."""

    def __init__(
        self,
        tokenizer: llguidance.LLTokenizer,
        schema: Mapping[str, Any],
        thoughts: Thoughts | None,
    ) -> None:
        try:
            grammar = llguidance.LLMatcher.grammar_from_json_schema(json.dumps(schema), _SPACING)  # type: ignore[arg-type]
        except (ValueError, TypeError) as error:
            raise SchemaError(f"The JSON schema cannot be used: {error}") from error
        self._matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0)
        self._stops, self._thoughts = tokenizer.eos_tokens, thoughts
        self._is_thinking = bool(thoughts and thoughts.is_open)
        self._followed = 0  # tokens of the reply
        self._check()

    def ban(self, logits: Array, reply: Sequence[int]) -> None:
        """logits: [vocabulary], for the token after `reply`."""
        self._follow(reply)
        if self._is_thinking:
            logits[self._stops] = -np.inf
            return
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(mask, count=len(logits), bitorder="little")
        if self._thoughts and not reply:
            allowed[self._thoughts.opening] = 1
        logits[allowed == 0] = -np.inf

    def forced(self, reply: Sequence[int]) -> list[int]:
        """The tokens after `reply` for which the schema leaves no choice."""
        self._follow(reply)
        if self._is_thinking or (self._thoughts and not reply):
            return []
        return self._matcher.compute_ff_tokens()

    def _follow(self, reply: Sequence[int]) -> None:
        thoughts = self._thoughts
        for index, token in enumerate(reply[self._followed :], self._followed):
            if thoughts and self._is_thinking:
                self._is_thinking = token != thoughts.closing
            elif thoughts and index == 0 and token == thoughts.opening:
                self._is_thinking = True
            else:
                self._matcher.consume_token(token)
        self._followed = len(reply)

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            raise SchemaError(f"The JSON schema cannot be used: {cause}")
