"""The runtime's public face."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Unpack

from bundle_spec.internal import ComputeUnitsChoice
from coreml_model_kit.llm_names import Prefill
from coreml_model_kit.runtime import (
    Generator,
    Options,
    Reply,
    Schemas,
    Stream,
    Tokenizer,
    require_unicode,
)
from gemma_ru_coreml import contract
from gemma_ru_coreml.runtime.bundle import open_bundle, open_decoder, read_config
from gemma_ru_coreml.runtime.flags import Flag, resolve_flags
from gemma_ru_coreml.runtime.prompt import Message, chat_ids
from gemma_ru_coreml.runtime.proofreader import Corrector, Proofreading, proofread
from mlprogram import Engine, InputError
from mlprogram.types import StrPath


class Pipeline:
    """Proofreads and chats with one bundle. Nothing large is loaded until it has to run.

    It keeps the cache for the prefix that each prompt shares with the last: the instruction, or
    the turns so far. `prefill` says how new tokens get there: in blocks ("always"), one by one
    ("never"), or by their number. It is not for several threads at once.
    """

    def __init__(
        self,
        bundle: StrPath,
        *,
        prefill: Prefill = "auto",
        engine: Engine = "auto",
        compute_units: ComputeUnitsChoice = None,
    ) -> None:
        self._session = open_bundle(bundle, engine, compute_units)
        self._config = read_config(self._session)
        self._decoder = open_decoder(self._session, prefill)

    @property
    def computed_tokens(self) -> int:
        """How many positions the model has computed so far. The cache keeps this low."""
        return self._decoder.computed_tokens

    def proofread(self, text: str, *, flags: Iterable[Flag] | None = None) -> Proofreading:
        """Correct the flagged words, and leave every other character as it is.

        A flag is a word or phrase, or `(start, end)` in code points. With None, a dictionary flags
        the Russian words that it does not know.
        """
        require_unicode(text)
        if not (spans := resolve_flags(text, flags)):
            return Proofreading(text=text)
        corrector = Corrector(self._generator.tokenizer, self._decoder.context, self._answer)
        return proofread(corrector, self._config["proofreading"]["prompt"], text, spans)

    def chat(
        self,
        messages: str | Sequence[Message],
        *,
        schema: Mapping[str, Any] | None = None,
        seed: int = 0,
        on_text: Callable[[str], object] | None = None,
        **options: Unpack[Options],
    ) -> Reply:
        """The model's next turn, after one message from the user or a whole conversation.

        With a `schema`, the reply is JSON for it. `on_text` is called with each new piece.
        """
        return self.stream(messages, schema=schema, seed=seed, **options).finish(on_text)

    def stream(
        self,
        messages: str | Sequence[Message],
        *,
        schema: Mapping[str, Any] | None = None,
        seed: int = 0,
        **options: Unpack[Options],
    ) -> Stream[Reply]:
        """The same, as an iterator over the pieces."""
        prompt, constrain = self._prompt_ids(messages), self._schemas.constraint(schema)
        return self._generator.generate(prompt, seed=seed, constrain=constrain, **options)

    def reset(self) -> None:
        """Forget the cache."""
        self._decoder.reset()

    def _answer(self, ids: list[int], limit: int) -> str | None:
        reply = self._generator.generate(ids, temperature=0, max_tokens=limit).finish()
        return reply.text if reply.stop_reason == "end" else None

    def _prompt_ids(self, messages: str | Sequence[Message]) -> list[int]:
        turns = [Message(role="user", content=messages)] if isinstance(messages, str) else messages
        if not turns or not str(turns[-1].get("content")).strip():
            raise InputError("The message is empty.")
        generator, size = self._generator, sum(len(str(turn.get("content"))) for turn in turns)
        return generator.fit(size, lambda: chat_ids(generator.tokenizer, turns))

    @cached_property
    def _schemas(self) -> Schemas:
        return Schemas(self._generator.tokenizer, self._generator.stop_ids)

    @cached_property
    def _generator(self) -> Generator:
        tokenizer = self._session.read(contract.TOKENIZER, Tokenizer)
        config = self._config
        return Generator(self._decoder, tokenizer, config["stop_token_ids"], config["sampling"])
