"""The runtime's public face."""

from collections.abc import Iterable
from functools import cached_property

from bundle_spec import ComputeUnitsChoice
from coreml_model_kit.llm_names import Prefill, Rows
from coreml_model_kit.runtime import (
    Chat,
    Generator,
    Messages,
    Reply as Reply,
    Tokenizer,
    Tools,
    require_unicode,
)
from gemma_ru_coreml import contract
from gemma_ru_coreml.runtime.bundle import open_bundle, open_decoder, read_config
from gemma_ru_coreml.runtime.flags import Flag, resolve_flags
from gemma_ru_coreml.runtime.prompt import chat_ids
from gemma_ru_coreml.runtime.proofreader import Corrector, Proofreading, proofread
from mlprogram import Engine, InputError
from mlprogram.types import StrPath


class Pipeline(Chat):
    """Proofreads and chats with one bundle. Nothing large is loaded until it has to run.

    It keeps the cache for the prefix that each prompt shares with the last: the instruction, or
    the turns so far. `prefill` says how new tokens get there: in blocks ("always"), one by one
    ("never"), or by their number. `rows` is how many tokens a call takes, with guesses at the next
    ones: 1 for no guesses, 16 as on a device, or whichever is quickest here. It is not for several
    threads at once.
    """

    def __init__(
        self,
        bundle: StrPath,
        *,
        prefill: Prefill = "auto",
        rows: Rows = "auto",
        engine: Engine = "auto",
        compute_units: ComputeUnitsChoice = None,
    ) -> None:
        self._session = open_bundle(bundle, engine, compute_units)
        self._config = read_config(self._session)
        super().__init__(open_decoder(self._session, prefill, rows=rows))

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

    def prompt_ids(
        self, messages: Messages, *, tools: Tools = None, thinking: bool | None = None
    ) -> list[int]:
        if tools or thinking:
            raise InputError(
                f"This model's turns have no place for {'tools' if tools else 'thinking'}."
            )
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        if not turns or not str(turns[-1].get("content")).strip():
            raise InputError("The message is empty.")
        generator, size = self._generator, sum(len(str(turn.get("content"))) for turn in turns)
        return generator.fit(size, lambda: chat_ids(generator.tokenizer, turns))

    def _answer(self, ids: list[int], limit: int) -> str | None:
        reply = self._generator.generate(ids, temperature=0, max_tokens=limit).finish()
        return reply.text if reply.stop_reason == "end" else None

    @cached_property
    def _generator(self) -> Generator:
        tokenizer = self._session.read(contract.TOKENIZER, Tokenizer)
        config = self._config
        return Generator(self._decoder, tokenizer, config["stop_token_ids"], config["sampling"])
