"""Holds a reply to a JSON schema, by banning each token that would break it."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import llguidance
import numpy as np

from coreml_model_kit.runtime.llm.enforceable import grammar_of, unusable
from coreml_model_kit.runtime.text.tokenizer import Tokenizer
from mlprogram.types import Array

_log = logging.getLogger(__name__)


class Thoughts(NamedTuple):
    """The ids that open a thought, the text that closes it, and whether the prompt opened one.

    A tag may take several tokens, so its end is looked for in the bytes that `to_bytes` gives.
    """

    opening: Sequence[int]
    closing: bytes
    is_open: bool
    to_bytes: Callable[[int], bytes]


class Schemas:
    """Makes constraints for one tokenizer, which it indexes when the first is asked for."""

    def __init__(self, tokenizer: Tokenizer, stop_ids: Collection[int]) -> None:
        self._tokenizer, self._stop_ids = tokenizer, list(stop_ids)

    def constraint(
        self, schema: Mapping[str, Any] | None, thoughts: Thoughts | None = None
    ) -> "Constraint | None":
        if schema is None:
            return None
        grammar = grammar_of(schema)
        for note in grammar.unenforced:
            _log.warning("A part of the JSON schema is not enforced. %s", note)
        return Constraint(self._index, grammar.source, thoughts)

    @cached_property
    def _index(self) -> llguidance.LLTokenizer:
        return llguidance.LLTokenizer(self._tokenizer.source, self._tokenizer.size, self._stop_ids)


class Constraint:
    """With `thoughts`, the model may think before the JSON. It is never made to."""

    def __init__(
        self, tokenizer: llguidance.LLTokenizer, grammar: str, thoughts: Thoughts | None
    ) -> None:
        self._matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0)
        self._stops, self._thoughts = tokenizer.eos_tokens, thoughts
        self._is_thinking = bool(thoughts and thoughts.is_open)
        self._opening = thoughts.opening if thoughts and not thoughts.is_open else ()
        self._thought = b""
        self._followed = 0  # tokens of the reply
        self._check()

    def ban(self, logits: Array, reply: Sequence[int]) -> None:
        """logits: [vocabulary], for the token after `reply`."""
        self._follow(reply)
        if self._is_thinking and len(reply) < len(self._opening):
            logits[np.arange(len(logits)) != self._opening[len(reply)]] = -np.inf
        elif self._is_thinking:
            logits[self._stops] = -np.inf
        else:
            mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            self._check()
            allowed = np.unpackbits(mask, count=len(logits), bitorder="little")
            if self._opening and not reply:
                allowed[self._opening[0]] = 1
            logits[allowed == 0] = -np.inf

    def forced(self, reply: Sequence[int]) -> list[int]:
        """The tokens after `reply` for which the schema leaves no choice."""
        self._follow(reply)
        if self._is_thinking or (self._thoughts and not reply):
            return []
        return self._matcher.compute_ff_tokens()

    def _follow(self, reply: Sequence[int]) -> None:
        for index, token in enumerate(reply[self._followed :], self._followed):
            if self._thoughts and self._is_thinking:
                self._thought += self._thoughts.to_bytes(token)
                self._is_thinking = self._thoughts.closing not in self._thought
            elif index == 0 and token in self._opening[:1]:
                self._is_thinking = True
            else:
                self._matcher.consume_token(token)
        self._followed = len(reply)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise unusable(self._matcher.get_error())
