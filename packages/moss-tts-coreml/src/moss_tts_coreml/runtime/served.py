"""The entry point that coreml-serve finds."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from coreml_model_kit.runtime import CancelCheck, Description
from mlprogram.types import Array
from moss_tts_coreml.runtime.bundle import open_bundle, read_sizes
from moss_tts_coreml.runtime.pipeline import Pipeline
from moss_tts_coreml.runtime.voice import SUFFIX


class Served(Pipeline):
    """It yields every frame, so it has no use for `check_cancelled`."""

    def __init__(self, folder: Path, check_cancelled: CancelCheck, **options: Any) -> None:
        super().__init__(folder, **options)
        self._codes = cache(self.encode_reference)

    @staticmethod
    def describe(folder: Path, **options: Any) -> Description:
        read_sizes(open_bundle(folder, **options))
        return Description(
            capabilities=("speech",),
            architecture="moss_tts_nano",
            voice_files=(SUFFIX, ".wav", ".flac", ".mp3", ".ogg"),
        )

    def speak(self, text: str, voice: str | Path | None, *, seed: int) -> Iterator[Array]:
        reference = self._codes(voice) if voice else None
        return (chunk.audio for chunk in self.stream(text, reference=reference, seed=seed))
