"""The entry point that coreml-serve finds."""

from pathlib import Path
from typing import Any

from coreml_model_kit.llm_names import Rows
from coreml_model_kit.runtime import (
    CancelCheck,
    Description,
    Messages,
    Reply,
    Stream,
    Tools,
    read_turns,
)
from gemma_ru_coreml.runtime.bundle import open_bundle, open_decoder, read_config
from gemma_ru_coreml.runtime.pipeline import Pipeline
from mlprogram import InputError


class Served(Pipeline):
    _continues = True

    def __init__(self, folder: Path, check_cancelled: CancelCheck, **options: Any) -> None:
        super().__init__(folder, **options)
        self._decoder.share(check_cancelled)

    @staticmethod
    def describe(folder: Path, rows: Rows = "auto", **options: Any) -> Description:
        config = read_config(session := open_bundle(folder, **options))
        return Description(
            capabilities=("completion", "proofreading"),
            architecture=config["architecture"],
            context=open_decoder(session, rows=rows).context,
            width=config["hidden_size"],
            sampling=config["sampling"],
        )

    def prompt_ids(
        self, messages: Messages, *, tools: Tools = None, thinking: bool | None = None
    ) -> list[int]:
        turns, begun = read_turns(messages)
        ids, generator = super().prompt_ids(turns, tools=tools, thinking=thinking), self._generator
        return generator.fit(len(begun), lambda: ids + generator.tokenizer.encode(begun))

    def complete(self, prompt: str, *, schema: Any = None, **options: Any) -> Stream[Reply]:
        ids = self._generator.raw_ids(prompt, [self._config["bos_token_id"]])
        return self._generator.generate(ids, constrain=self._schemas.constraint(schema), **options)

    def corrections(self, sentence: str) -> list[tuple[int, int, str]] | None:
        try:
            result = self.proofread(sentence)
        except InputError:  # it is too long for the context
            return None
        return None if result.skipped else [(e.start, e.end, e.replacement) for e in result.edits]
