"""Chat, with tools, thinking and JSON schemas."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator as Coroutine, Mapping, Sequence
from functools import cached_property
from typing import Any, Unpack

from bundle_spec import BundleError
from coreml_model_kit.runtime.llm.decoder import Decoder
from coreml_model_kit.runtime.llm.generate import Generator, Options, Reply, Stops, Stream
from coreml_model_kit.runtime.llm.messages import (
    END_THINK,
    MISTRAL_CALLS,
    THINK,
    TOOL_CALL,
    ChatReply,
    for_template,
    split_reply,
)
from coreml_model_kit.runtime.llm.schema import Schemas, Thoughts
from coreml_model_kit.runtime.llm.template import Template
from coreml_model_kit.runtime.llm.vocabulary import Vocabulary
from mlprogram import InputError

Messages = str | Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]] | None
Callback = Callable[[str], object] | None


class Chat(ABC):
    """It keeps the cache for the prefix that each prompt shares with the last."""

    _leading_space = ""  # what the tokenizer puts before a reply's first word

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder

    @property
    def computed_tokens(self) -> int:
        """How many positions the model has computed so far. The cache keeps this low."""
        return self._decoder.computed_tokens

    def chat(
        self,
        messages: Messages,
        *,
        tools: Tools = None,
        thinking: bool | None = None,
        schema: Mapping[str, Any] | None = None,
        seed: int = 0,
        on_text: Callback = None,
        on_thinking: Callback = None,
        **options: Unpack[Options],
    ) -> ChatReply:
        """The model's next turn, after one message from the user or a whole conversation.

        Messages and `tools` have OpenAI's form. `thinking` defaults to the template's choice, or to
        off with a `schema`, which the answer is then JSON for. The callbacks get each new piece.
        """
        return self.stream(
            messages,
            tools=tools,
            thinking=thinking,
            schema=schema,
            seed=seed,
            on_thinking=on_thinking,
            **options,
        ).finish(on_text)

    def stream(
        self,
        messages: Messages,
        *,
        tools: Tools = None,
        thinking: bool | None = None,
        schema: Mapping[str, Any] | None = None,
        seed: int = 0,
        on_thinking: Callback = None,
        **options: Unpack[Options],
    ) -> Stream[ChatReply]:
        """The same, as an iterator over the pieces of the answer. Its `reply` is set at the end."""
        thinking = bool(thinking) if schema is not None else thinking
        prompt = self.prompt_ids(messages, tools=tools, thinking=thinking)
        tail = b"".join(map(self._generator.to_bytes, prompt[-8:]))
        opened = THINK if tail.rstrip().endswith(THINK.encode()) else ""  # by the template
        constrain = opener = thoughts = None
        if schema is not None:
            if thinking or opened:
                marker = self._generator.tokenizer.marker
                thoughts = Thoughts(marker(THINK), marker(END_THINK), is_open=bool(opened))
            constrain = self._schemas.constraint(schema, thoughts)
        elif tools:
            opener = self._call_opener(tools)
        stops = Stops(options.pop("stop", ()))
        raw = self._generator.generate(prompt, seed=seed, constrain=constrain, **options)
        pieces = self._parsed(raw, len(prompt), opened, opener, stops, on_thinking)
        return Stream(pieces, raw.count_steps)

    @abstractmethod
    def prompt_ids(
        self, messages: Messages, *, tools: Tools = None, thinking: bool | None = None
    ) -> list[int]:
        """The prompt that `chat` would answer."""

    def reset(self) -> None:
        """Forget the cache, and what earlier replies taught about guessing."""
        self._decoder.reset()
        self._generator.speculator.memory.clear()

    @property
    @abstractmethod
    def _generator(self) -> Generator: ...

    @cached_property
    def _schemas(self) -> Schemas:
        return Schemas(self._generator.tokenizer, self._generator.stop_ids)

    def _call_opener(self, tools: Tools) -> str | None:
        """The text with which a call of one of these tools begins."""
        return None

    def _parsed(
        self,
        raw: Stream[Reply],
        prompt_tokens: int,
        text: str,
        opener: str | None,
        stops: Stops,
        on_thinking: Callback,
    ) -> Coroutine[str, None, ChatReply]:
        """`text` is what the template wrote of the reply."""
        thinking, answer, shown, tokens = "", "", "", 0
        while not (raw.reply or stops.is_met):
            text, tokens = text + next(raw, ""), tokens + 1
            reply = text.removeprefix(self._leading_space)
            new_thinking, new_answer, calls = split_reply(reply, opener, is_whole=bool(raw.reply))
            if on_thinking and new_thinking != thinking:
                on_thinking(new_thinking[len(thinking) :])
            piece = stops.let_through(new_answer[len(answer) :], is_last=bool(raw.reply))
            thinking, answer, shown = new_thinking, new_answer, shown + piece
            yield piece
        return ChatReply(
            text=shown,
            stop_reason=raw.reply.stop_reason if raw.reply and not stops.is_met else "stop",
            prompt_tokens=prompt_tokens,
            tokens=raw.reply.tokens if raw.reply else tokens,
            thinking=thinking,
            tool_calls=() if stops.is_met else calls,
        )


class TemplateChat(Chat):
    """By a checkpoint's own chat template."""

    def __init__(
        self,
        decoder: Decoder,
        vocabulary: Vocabulary,
        stop_ids: Collection[int],
        sampling: Mapping[str, Any],
    ) -> None:
        super().__init__(decoder)
        self._vocabulary, self._leading_space = vocabulary, vocabulary.leading_space
        self._stop_ids, self._sampling = stop_ids, sampling

    def prompt_ids(
        self, messages: Messages, *, tools: Tools = None, thinking: bool | None = None
    ) -> list[int]:
        template = self._template(tools)
        if tools and "tools" not in template.source:
            raise InputError("This model's chat template has no place for tools.")
        if thinking and not template.can_think:
            raise InputError("This model's chat template has no place for thinking.")
        given = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        turns = for_template(given, template.source)
        if not turns or (turns[-1]["role"] == "user" and not turns[-1]["content"].strip()):
            raise InputError("The message is empty.")
        size = sum(len(turn["content"]) for turn in turns) + len(json.dumps(tools))
        options = {"tools": tools or None, "enable_thinking": thinking}
        return self._generator.fit(size, lambda: template.ids(turns, **options))

    def _template(self, tools: Tools) -> Template:
        if not (template := self._vocabulary.template(tools=bool(tools))):
            raise BundleError(f"{self._vocabulary.path.parent}: it has no chat template.")
        return template

    @cached_property
    def _generator(self) -> Generator:
        tokenizer = self._vocabulary.tokenizer
        shown = {tokenizer.added[tag]: tag.encode() for tag in self._vocabulary.tags}
        return Generator(self._decoder, tokenizer, self._stop_ids, self._sampling, shown)

    def _call_opener(self, tools: Tools) -> str:
        source = self._template(tools).source
        return next((tag for tag in (MISTRAL_CALLS, TOOL_CALL) if tag in source), "{")
