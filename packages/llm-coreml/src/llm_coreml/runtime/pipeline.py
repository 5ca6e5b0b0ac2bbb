"""The runtime's public face."""

from collections.abc import Sequence

import numpy as np

from bundle_spec import ComputeUnitsChoice, Session
from coreml_model_kit.llm_names import Prefill, Rows
from coreml_model_kit.runtime import TemplateChat
from llm_coreml.runtime.bundle import open_decoder, read_config, read_vocabulary
from mlprogram import Engine, InputError
from mlprogram.types import Array, StrPath


class Pipeline(TemplateChat):
    """Chats with one bundle. No package is loaded until it has to run.

    It keeps the cache for the prefix that each prompt shares with the last. `prefill` says how new
    tokens get there: in blocks ("always"), one by one ("never"), or by their number. `rows` is how
    many tokens a call takes, with guesses at the next ones: 1 for no guesses, 16 as on a device, or
    whichever is quickest here. It is not for several threads at once.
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
        session = Session(bundle, engine=engine, compute_units=compute_units, check_hashes=True)
        config, vocabulary = read_config(session), read_vocabulary(session)
        decoder = open_decoder(session, prefill, rows=rows)
        super().__init__(decoder, vocabulary, config["stop_token_ids"], config["sampling"])

    @property
    def contexts(self) -> list[int]:
        """The lengths of cache that it has. Prompt and reply together fit in the last."""
        return list(self._decoder.contexts)

    def encode(self, text: str) -> list[int]:
        """The ids of a plain text, after any token that upstream's tokenizer begins with."""
        return self._vocabulary.tokenizer.prefix + self._vocabulary.tokenizer.encode(text)

    def logits(self, ids: Sequence[int]) -> Array:
        """float32 [len(ids), vocabulary]: row i is for the token after `ids[i]`."""
        given, size = np.asarray(ids), self._decoder.host.vocabulary
        if (
            given.ndim != 1
            or given.dtype.kind not in "iu"
            or not 0 <= given.min() <= given.max() < size
        ):
            raise InputError(f"Expected a list of one or more ids from 0 to {size - 1}.")
        return np.concatenate(list(self._decoder.all_logits(given.tolist())))
