"""Whisper, as a judge of whether speech can be understood. Needs the `verify` extra."""

import unicodedata

import regex
from rapidfuzz.distance import Levenshtein

from coreml_model_kit.errors import CheckpointError
from coreml_model_kit.runtime.speech.audio import resample
from mlprogram.types import Array

# Chinese and Japanese put no spaces between words, so each of their characters counts as one.
_WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]|[\w--\p{Han}\p{Hira}\p{Kana}]+", regex.V1)


class Transcriber:
    def __init__(self, model: str) -> None:
        import torch
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            self._processor = transformers.WhisperProcessor.from_pretrained(model)
            self._model = transformers.WhisperForConditionalGeneration.from_pretrained(
                model, dtype=torch.float32
            )
        except Exception as error:  # the Hub's HTTP clients each have errors of their own
            cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
            raise CheckpointError(
                f"{model}: cannot be loaded as a Whisper model ({cause}). "
                "Name another with --whisper, or pass --no-transcribe."
            ) from error

    def transcribe(self, audio: Array, rate: int, language: str) -> str:
        """audio: [samples, channels], of any length."""
        extractor = self._processor.feature_extractor
        mono = resample(audio.mean(axis=1), rate, extractor.sampling_rate)
        is_long = len(mono) > extractor.n_samples  # Whisper then moves on by its own timestamps
        inputs = extractor(
            mono,
            sampling_rate=extractor.sampling_rate,
            truncation=False,
            padding="longest" if is_long else "max_length",
            return_attention_mask=True,
            return_tensors="pt",
        )
        is_multilingual = getattr(self._model.generation_config, "is_multilingual", False)
        options = {"language": language, "task": "transcribe"} if is_multilingual else {}
        ids = self._model.generate(**inputs, **options, return_timestamps=is_long)
        return self._processor.batch_decode(ids, skip_special_tokens=True)[0].strip()


def word_error_rate(heard: str, text: str) -> float:
    """Words put in, left out or changed, over the words of `text`. Case and marks do not count."""
    expected = _words(text)
    return Levenshtein.distance(_words(heard), expected) / max(len(expected), 1)


def _words(text: str) -> list[str]:
    return _WORD.findall(regex.sub("['’]", "", unicodedata.normalize("NFKC", text).casefold()))
