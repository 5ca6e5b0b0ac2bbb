"""An answer, token by token."""

import codecs
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal

from gemma_ru_coreml.runtime.decoder import Decoder
from gemma_ru_coreml.runtime.tokenizer import Tokenizer
from mlprogram.types import Array

StopReason = Literal["end", "length", "context"]


@dataclass(frozen=True, kw_only=True)
class Reply:
    """`stop_reason` is "end" if the model finished, "length" at the token limit, and "context" if
    the context is full. `tokens` counts what was generated, without the stop token."""

    text: str
    stop_reason: StopReason
    prompt_tokens: int
    tokens: int


@dataclass(frozen=True)
class Generator:
    decoder: Decoder
    tokenizer: Tokenizer
    stop_ids: Collection[int]

    def reply(
        self,
        prompt: list[int],
        choose: Callable[[Array], int],
        max_tokens: int | None,
        on_text: Callable[[str], object] | None = None,
    ) -> Reply:
        """`on_text` gets whole characters, as soon as each is complete."""
        ids, parts = list(prompt), []
        characters = codecs.getincrementaldecoder("utf-8")("replace")
        reason: StopReason | None = None
        while reason is None:
            token = choose(self.decoder.logits(ids))
            if token in self.stop_ids:
                reason, data = "end", b""
            else:
                ids.append(token)
                data = self.tokenizer.to_bytes([token])
                if len(ids) - len(prompt) == max_tokens:
                    reason = "length"
                elif len(ids) > self.decoder.context:
                    reason = "context"
            parts.append(characters.decode(data, final=reason == "end"))
            if on_text and parts[-1]:
                on_text(parts[-1])
        return Reply(
            text="".join(parts),
            stop_reason=reason,
            prompt_tokens=len(prompt),
            tokens=len(ids) - len(prompt),
        )
