"""Holds a reply to a JSON schema, by banning each token that would break it."""

import json
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import llguidance
import numpy as np

from bundle_spec.internal import read_text
from mlprogram import InputError
from mlprogram.types import Array

# With free white space, a small model can fill its whole reply with it.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class SchemaError(InputError):
    """A JSON schema is malformed, or asks for what cannot be enforced."""


class Schemas:
    """Makes constraints for one `tokenizer.json`, which it reads when the first is asked for."""

    def __init__(self, path: Path, size: int, stop_ids: Collection[int]) -> None:
        self._path, self._size, self._stop_ids = path, size, list(stop_ids)

    def constraint(
        self, schema: Mapping[str, Any] | None, thoughts: tuple[int | None, int] | None = None
    ) -> "Constraint | None":
        return None if schema is None else Constraint(self._tokenizer, schema, thoughts)

    @cached_property
    def _tokenizer(self) -> llguidance.LLTokenizer:
        return llguidance.LLTokenizer(read_text(self._path), self._size, self._stop_ids)


class Constraint:
    """`thoughts` has the ids that must open, if any, and close free text before the JSON."""

    def __init__(
        self,
        tokenizer: llguidance.LLTokenizer,
        schema: Mapping[str, Any],
        thoughts: tuple[int | None, int] | None,
    ) -> None:
        try:
            grammar = llguidance.LLMatcher.grammar_from_json_schema(json.dumps(schema), _SPACING)  # type: ignore[arg-type]
        except (ValueError, TypeError) as error:
            raise SchemaError(f"The JSON schema cannot be used: {error}") from error
        self._matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0)
        self._stops, self._thoughts = tokenizer.eos_tokens, thoughts
        self._check()

    def __call__(self, logits: Array, reply: Sequence[int]) -> None:
        """logits: [vocabulary], for the token after `reply`."""
        if self._thoughts:
            opening, closing = self._thoughts
            if not reply and opening is not None:
                logits[np.arange(len(logits)) != opening] = -np.inf
            if closing not in reply[-1:]:
                logits[self._stops] = -np.inf
                return
            self._thoughts = None
        elif reply:
            self._matcher.consume_token(reply[-1])
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        logits[np.unpackbits(mask, count=len(logits), bitorder="little") == 0] = -np.inf

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            raise SchemaError(f"The JSON schema cannot be used: {cause}")
