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
        self._check()

    def __call__(self, logits: Array, reply: Sequence[int]) -> None:
        """logits: [vocabulary], for the token after `reply`."""
        thoughts = self._thoughts
        if thoughts and not self._is_thinking and reply:
            self._is_thinking = reply[0] == thoughts.opening
        if thoughts and self._is_thinking:
            if thoughts.closing not in reply[-1:]:
                logits[self._stops] = -np.inf
                return
            self._thoughts = None
        elif reply:
            self._matcher.consume_token(reply[-1])
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(mask, count=len(logits), bitorder="little")
        if thoughts and not reply:
            allowed[thoughts.opening] = 1
        logits[allowed == 0] = -np.inf

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            raise SchemaError(f"The JSON schema cannot be used: {cause}")
