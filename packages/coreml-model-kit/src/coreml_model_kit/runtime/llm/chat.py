"""Chat, with tools, thinking and JSON schemas."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator as Coroutine, Mapping
from functools import cached_property, partial
from typing import Any, Unpack

from bundle_spec import BundleError
from coreml_model_kit.runtime.llm.decoder import Decoder
from coreml_model_kit.runtime.llm.generate import Generator, Options, Reply, Stops, Stream
from coreml_model_kit.runtime.llm.messages import ChatReply, split_reply, thought_tags_of
from coreml_model_kit.runtime.llm.schema import Schemas, Thoughts
from coreml_model_kit.runtime.llm.template import Template
from coreml_model_kit.runtime.llm.tool_calls import ToolCall, Tools
from coreml_model_kit.runtime.llm.traits import Traits
from coreml_model_kit.runtime.llm.turns import NEW_TURN, Messages, for_template, read_turns
from coreml_model_kit.runtime.llm.vocabulary import Vocabulary
from mlprogram import InputError

Callback = Callable[[str], object] | None
_Split = Callable[..., tuple[str, str, tuple[ToolCall, ...]]]

_TAIL = 32  # tokens at a prompt's end, in which to look for the tag that opens a thought
_BEGUN = "."  # stands for a continued answer's start, after which no thought can begin


class Chat(ABC):
    """It keeps the cache for the prefix that each prompt shares with the last."""

    _leading_space = ""  # what the tokenizer puts before a reply's first word
    _continues = False  # whether `prompt_ids` leaves a last message from the assistant open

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
        A last message from the assistant is continued, unless there is a `schema`.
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
        begun = read_turns(messages)[1] if self._continues else ""
        if schema is not None:
            thinking = bool(thinking)
            if begun and not isinstance(messages, str):  # the JSON is a whole answer
                messages, begun = [*messages, NEW_TURN], ""
        prompt = self.prompt_ids(messages, tools=tools, thinking=thinking)
        generator = self._generator
        tags = thought_tags_of(generator.tokenizer.added)
        if begun:
            is_open = begun.lstrip().startswith(tags.opening) and tags.closing not in begun
        else:
            tail = b"".join(map(generator.to_bytes, prompt[-_TAIL:]))
            is_open = tail.rstrip().endswith(tags.opening.encode())
        thoughts = None
        if schema is not None and (thinking or is_open):
            opening = generator.tokenizer.encode_marked(tags.opening)
            thoughts = Thoughts(opening, tags.closing.encode(), is_open, generator.to_bytes)
        constrain = self._schemas.constraint(schema, thoughts)
        opener = self._call_opener() if tools and schema is None else None
        split = partial(split_reply, opener=opener, tags=tags, tools=tools)
        stops = Stops(options.pop("stop", ()))
        raw = generator.generate(prompt, seed=seed, constrain=constrain, **options)
        start = tags.opening if is_open else _BEGUN if begun else ""
        pieces = self._parsed(raw, len(prompt), start, split, stops, on_thinking)
        return Stream(pieces, raw.count_steps, stops)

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

    def _call_opener(self) -> str | None:
        """The text with which a tool call begins."""
        return None

    def _parsed(
        self,
        raw: Stream[Reply],
        prompt_tokens: int,
        text: str,
        split: _Split,
        stops: Stops,
        on_thinking: Callback,
    ) -> Coroutine[str, None, ChatReply]:
        """`text` is what the prompt has of the reply."""
        thinking, answer, shown, tokens = "", _BEGUN if text == _BEGUN else "", "", 0
        while not (raw.reply or stops.met):
            text, tokens = text + next(raw, ""), tokens + 1
            reply = text.removeprefix(self._leading_space)
            new_thinking, new_answer, calls = split(reply, is_whole=bool(raw.reply))
            if on_thinking and new_thinking != thinking:
                on_thinking(new_thinking[len(thinking) :])
            piece = stops.let_through(new_answer[len(answer) :], is_last=bool(raw.reply))
            thinking, answer, shown = new_thinking, new_answer, shown + piece
            yield piece
        return ChatReply(
            text=shown,
            stop_reason=raw.reply.stop_reason if raw.reply and not stops.met else "stop",
            prompt_tokens=prompt_tokens,
            tokens=raw.reply.tokens if raw.reply else tokens,
            thinking=thinking,
            tool_calls=() if stops.met else calls,
        )


class TemplateChat(Chat):
    """By a checkpoint's own chat template."""

    _continues = True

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
        template = self._template(tools=bool(tools))
        traits = template.traits(tools=bool(tools))
        if tools and not traits.call_opener:
            raise InputError(
                "This model's chat template has no place for tools, or its calls cannot be read."
            )
        if thinking and not traits.can_think:
            raise InputError("This model's chat template has no place for thinking.")
        turns, begun = read_turns(messages)
        if begun and traits.can_think:  # it is too late to choose
            thinking = begun.lstrip().startswith(traits.thought_tags.opening)
        options: dict[str, Any] = {"tools": tools or None}
        if thinking is not None:
            options["enable_thinking"] = thinking

        def encode() -> list[int]:
            ordered = for_template(turns, traits)
            prompt = template.render(ordered, options) if traits.opens_thought else ""
            return template.ids(ordered, _ending(prompt, begun, thinking, traits), **options)

        size = sum(len(turn["content"]) + len(str(turn.get("tool_calls", ""))) for turn in turns)
        return self._generator.fit(size + len(begun) + len(json.dumps(tools)), encode)

    def _template(self, *, tools: bool) -> Template:
        if not (template := self._vocabulary.template(tools=tools)):
            raise BundleError(f"{self._vocabulary.path.parent}: it has no chat template.")
        return template

    @cached_property
    def _generator(self) -> Generator:
        tokenizer = self._vocabulary.tokenizer
        shown = {tokenizer.added[tag]: tag.encode() for tag in self._vocabulary.tags}
        return Generator(self._decoder, tokenizer, self._stop_ids, self._sampling, shown)

    def _call_opener(self) -> str | None:
        return self._template(tools=True).traits(tools=True).call_opener


def _ending(prompt: str, begun: str, thinking: bool | None, traits: Traits) -> str:
    """What follows the template's `prompt`: the answer as far as it was `begun`."""
    opening, closing = traits.thought_tags
    if not prompt.rstrip().endswith(opening):
        return traits.space_before_answer + begun if begun else ""
    if thinking is False:  # a template that always thinks is turned off by an empty thought
        return f"\n{closing}\n\n{begun}"
    return begun.lstrip().removeprefix(opening).lstrip()
