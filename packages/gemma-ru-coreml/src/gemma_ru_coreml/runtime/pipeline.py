"""The runtime's public face."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, get_args

from bundle_spec.internal import ComputeUnitsChoice
from coreml_model_kit.runtime import Sampler, seeded
from gemma_ru_coreml import contract
from gemma_ru_coreml.contract import Prefill
from gemma_ru_coreml.runtime.bundle import open_bundle, read_config
from gemma_ru_coreml.runtime.decoder import Decoder
from gemma_ru_coreml.runtime.flags import Flag, resolve_flags
from gemma_ru_coreml.runtime.generation import Generator, Reply
from gemma_ru_coreml.runtime.prompt import Message, chat_ids
from gemma_ru_coreml.runtime.proofreader import Proofreading, proofread
from gemma_ru_coreml.runtime.tokenizer import LONGEST_TOKEN, Tokenizer, require_unicode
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
        if prefill not in get_args(Prefill):
            raise InputError(f"Expected prefill auto, always or never; found {prefill!r}.")
        self._session = open_bundle(bundle, engine, compute_units)
        self._config = read_config(self._session)
        self._decoder = Decoder(self._session, self._config, prefill)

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
        return proofread(self._generator, self._config["proofreading"]["prompt"], text, spans)

    def chat(
        self,
        messages: str | Sequence[Message],
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        on_text: Callable[[str], object] | None = None,
    ) -> Reply:
        """The model's next turn, after one message from the user or a whole conversation.

        Sampling defaults to upstream's; a `temperature` of 0 is greedy. `on_text` is called with
        each new piece of the reply.
        """
        if max_tokens is not None and max_tokens < 1:
            raise InputError(f"Expected a token limit of at least 1, found {max_tokens}.")
        given: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        defaults = self._config["sampling"]
        sampler = Sampler(**{k: defaults[k] if v is None else v for k, v in given.items()})
        random = seeded(seed)
        turns = [Message(role="user", content=messages)] if isinstance(messages, str) else messages
        return self._generator.reply(
            self._chat_ids(turns), lambda logits: sampler.draw(logits, random), max_tokens, on_text
        )

    def reset(self) -> None:
        """Forget the cache."""
        self._decoder.reset()

    @cached_property
    def _generator(self) -> Generator:
        tokenizer = Tokenizer(self._session.file(contract.TOKENIZER))
        return Generator(self._decoder, tokenizer, self._config["stop_token_ids"])

    def _chat_ids(self, turns: Sequence[Message]) -> list[int]:
        if not turns or not str(turns[-1].get("content")).strip():
            raise InputError("The message is empty.")
        context = self._decoder.context
        needed = f"more than {context}"
        if sum(len(str(turn.get("content"))) for turn in turns) <= context * LONGEST_TOKEN:
            if len(ids := chat_ids(self._generator.tokenizer, turns)) < context:
                return ids
            needed = str(len(ids))
        raise InputError(
            f"The conversation takes {needed} tokens, which leaves no room for a reply in the "
            f"context of {context}. Shorten it, or build with a larger --context."
        )
