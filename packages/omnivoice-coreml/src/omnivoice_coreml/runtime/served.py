"""The entry point that coreml-serve finds."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from coreml_model_kit.runtime import CancelCheck, Description
from mlprogram.types import Array
from omnivoice_coreml.runtime.graphs import Graphs
from omnivoice_coreml.runtime.pipeline import Pipeline


class Served(Pipeline):
    def __init__(self, folder: Path, check_cancelled: CancelCheck, **options: Any) -> None:
        super().__init__(folder, **options)

        class Interruptible(Graphs):  # a chunk takes many steps
            def step(self, *arguments: Any) -> tuple[Array, Array]:
                check_cancelled()
                return super().step(*arguments)

        self._graphs = Interruptible(self._session, self._settings)

    @staticmethod
    def describe(folder: Path, **options: Any) -> Description:
        return Description(
            capabilities=("speech",),
            architecture="omnivoice",
            voices=tuple(Pipeline(folder, **options).voices),
            voice_files=(".json",),
            speech_options=("speed", "instructions"),
        )

    def speak(
        self, text: str, voice: str | Path | None, instructions: str | None = None, **options: Any
    ) -> Iterator[Array]:
        chunks = self.stream(text, voice=voice, instruct=instructions, **options)
        return (chunk.audio for chunk in chunks)
