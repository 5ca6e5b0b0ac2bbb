"""A reply, token by token."""

import codecs
import math
from collections import Counter
from collections.abc import (
    Callable,
    Collection,
    Generator as Coroutine,
    Iterator,
    Mapping,
    Sequence,
)
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, Literal, TypedDict, TypeVar

from coreml_model_kit.runtime.llm.decoder import Decoder
from coreml_model_kit.runtime.llm.speculation import Lookahead, Speculator
from coreml_model_kit.runtime.sampling import MinPSampler, Sampler, seeded
from coreml_model_kit.runtime.text.tokenizer import LONGEST_TOKEN, Tokenizer
from mlprogram import InputError

if TYPE_CHECKING:
    from coreml_model_kit.runtime.llm.schema import Constraint

StopReason = Literal["end", "stop", "length", "context"]
_R = TypeVar("_R", bound="Reply")


class ContextError(InputError):
    """The prompt leaves no room for a reply."""


@dataclass(frozen=True, kw_only=True)
class Reply:
    """`stop_reason` is "end" if the model finished, "stop" at a stop string, "length" at the token
    limit, and "context" if the context is full. `tokens` counts what was generated, without the
    token that ends a turn. `steps` counts the model's calls after the prompt."""

    text: str
    stop_reason: StopReason
    prompt_tokens: int
    tokens: int
    steps: int = field(default=0, compare=False)

    @property
    def message(self) -> dict[str, Any]:
        """This turn, to append to the conversation."""
        return {"role": "assistant", "content": self.text}


class Options(TypedDict, total=False):
    """How a reply is drawn. The sampling defaults to upstream's; a `temperature` of 0 is greedy.

    `repetition_penalty` divides the logit of each token of the prompt and the reply, as in
    transformers. The other two are OpenAI's: they are taken from the logits of the reply's tokens,
    once and for each use. With a `penalty_window`, all three see only that many of the last tokens.
    A `stop` string ends the answer, and is left out of it. Thoughts and tool calls are not searched
    for one.
    """

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float
    frequency_penalty: float
    penalty_window: int | None
    stop: Sequence[str]


class Stream(Iterator[str], Generic[_R]):
    """Each step draws one token, and gives the text that it completes, which may be empty.

    Stop iterating to abandon it: nothing runs in between. Once it has ended, `reply` has the whole.
    """

    def __init__(
        self, pieces: Coroutine[str, None, _R], count_steps: Callable[[], int], stops: "Stops"
    ) -> None:
        self.reply: _R | None = None
        self.count_steps, self.stops = count_steps, stops
        self._pieces = self._noting_reply(pieces)

    def __next__(self) -> str:
        return next(self._pieces)

    def finish(self, on_text: Callable[[str], object] | None = None) -> _R:
        """Run to the end, and call `on_text` with each piece that has any text."""
        for piece in self:
            if on_text and piece:
                on_text(piece)
        assert self.reply is not None
        return self.reply

    def _noting_reply(self, pieces: Coroutine[str, None, _R]) -> Iterator[str]:
        reply = yield from pieces
        self.reply = replace(reply, steps=self.count_steps())


@dataclass(frozen=True)
class Generator:
    """`sampling` has the defaults for a `Sampler`, and `shown` the markers that become text."""

    decoder: Decoder
    tokenizer: Tokenizer
    stop_ids: Collection[int]
    sampling: Mapping[str, Any]
    shown: Mapping[int, bytes] = field(default_factory=dict)

    @cached_property
    def speculator(self) -> Speculator:
        return Speculator(self.decoder)

    def to_bytes(self, token: int) -> bytes:
        return self.shown.get(token) or self.tokenizer.to_bytes([token])

    def fit(self, characters: int, encode: Callable[[], list[int]]) -> list[int]:
        """A conversation's ids, if a reply fits after them. One far too long is not encoded."""
        context = self.decoder.context
        ids = encode() if characters <= context * LONGEST_TOKEN else None
        if ids is None or len(ids) >= context:
            raise ContextError(
                f"The conversation takes {len(ids) if ids else f'more than {context}'} tokens, "
                f"which leaves no room for a reply in the context of {context}. "
                "Shorten it, or build with a larger --context."
            )
        return ids

    def raw_ids(self, prompt: str, begin: list[int]) -> list[int]:
        """Of a whole prompt that its author wrote, markers and all. It gets `begin` only once."""

        def encode() -> list[int]:
            ids = self.tokenizer.encode_marked(prompt)
            return ids if ids[: len(begin)] == begin else begin + ids

        if not (ids := self.fit(len(prompt), encode)):
            raise InputError("The prompt is empty.")
        return ids

    def generate(
        self,
        prompt: Sequence[int],
        *,
        seed: int = 0,
        max_tokens: int | None = None,
        presence_penalty: float = 0,
        frequency_penalty: float = 0,
        penalty_window: int | None = None,
        stop: Sequence[str] = (),
        constrain: "Constraint | None" = None,
        **sampling: Any,
    ) -> Stream[Reply]:
        """The options are checked at once. `constrain` holds the reply to a schema."""
        stops = Stops(stop)
        if max_tokens is not None and max_tokens < 1:
            raise InputError(f"Expected a token limit of at least 1, found {max_tokens}.")
        if not math.isfinite(presence_penalty + frequency_penalty):
            raise InputError("Expected finite penalties.")
        if penalty_window is not None and penalty_window < 0:
            raise InputError(f"Expected a penalty window of 0 or more, found {penalty_window}.")
        defaults = {name: self.sampling[name] for name in self.sampling.keys() & vars(Sampler())}
        given = {name: value for name, value in sampling.items() if value is not None}
        if given.keys() & {"top_k", "top_p", "min_p"} and defaults.get("temperature") == 0:
            defaults["temperature"] = 1.0  # these have no effect when greedy
        sampler, random = MinPSampler(**defaults | given), seeded(seed)

        ahead = Lookahead(self.speculator, prompt)

        def choose(reply: list[int]) -> int:
            ids, wanted = [*prompt, *reply], (max_tokens or self.decoder.context) - len(reply) - 1
            logits = ahead.logits(ids, lambda: constrain.forced(reply) if constrain else (), wanted)
            logits = logits[: self.tokenizer.size].copy()  # a table may have rows for no token
            start = 0 if penalty_window is None else max(len(ids) - penalty_window, 0)
            for id, count in Counter(ids[max(start, len(prompt)) :]).items():
                logits[id] -= presence_penalty + frequency_penalty * count
            if constrain:
                constrain.ban(logits, reply)
            return sampler.draw(logits, random, ids[start:])

        pieces = self._pieces(len(prompt), choose, max_tokens, stops)
        return Stream(pieces, lambda: ahead.calls, stops)

    def _pieces(
        self, prompt: int, choose: Callable[[list[int]], int], limit: int | None, stops: "Stops"
    ) -> Coroutine[str, None, Reply]:
        characters = codecs.getincrementaldecoder("utf-8")("replace")
        ids, text = list[int](), ""
        reason: StopReason | None = None
        while reason is None:
            if (token := choose(ids)) in self.stop_ids:
                reason, data = "end", b""
            else:
                ids.append(token)
                data = self.to_bytes(token)
                is_full = prompt + len(ids) > self.decoder.context
                reason = "length" if len(ids) == limit else "context" if is_full else None
            piece = stops.let_through(
                characters.decode(data, reason == "end"), is_last=bool(reason)
            )
            reason = "stop" if stops.met else reason
            text += piece
            yield piece
        return Reply(text=text, stop_reason=reason, prompt_tokens=prompt, tokens=len(ids))


class Stops:
    """Ends a text before the first of some strings, and holds back what may yet become one.

    `met` is the string that ended it, or empty.
    """

    def __init__(self, strings: str | Sequence[str]) -> None:
        self._strings = [strings] if isinstance(strings, str) else list(strings)
        if not all(self._strings):
            raise InputError("Expected no empty stop string.")
        self._held = self.met = ""

    def let_through(self, piece: str, *, is_last: bool) -> str:
        held = self._held + piece
        if found := [(at, each) for each in self._strings if (at := held.find(each)) >= 0]:
            end, self.met = min(found)
            return held[:end]
        end = len(held) if is_last else before_any_start(held, self._strings)
        self._held = held[end:]
        return held[:end]


def before_any_start(text: str, strings: Collection[str]) -> int:
    """The length of `text` without an ending that may yet become one of `strings`."""
    ends = range(max(len(text) - max(map(len, strings), default=0), 0), len(text))
    return next((i for i in ends if any(s.startswith(text[i:]) for s in strings)), len(text))
