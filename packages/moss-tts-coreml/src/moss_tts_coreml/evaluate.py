"""Speaks fixed sentences, and checks that they come out as speech."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from bundle_spec import ComputeUnitsChoice
from coreml_model_kit.jobs import Case, Evaluation, evaluate_samples
from coreml_model_kit.runtime import AudioError, Speech, SpeechError, write_audio
from mlprogram import Engine
from mlprogram.types import StrPath
from moss_tts_coreml import contract
from moss_tts_coreml.runtime.pipeline import Pipeline

_GREETING = "Hello from Core ML."
_CLONED = "The weather is nice today."
_LONG = (
    "The ferry left the harbour just after sunrise, with a dozen people and a crate of lemons on "
    "board. By noon the wind had turned, and the captain chose the longer way around the island. "
    "Nobody complained, because the cook had made soup, and the view was better on that side. "
    "They reached the village in the evening, where the children were already waiting on the pier. "
    "It took an hour to carry everything up the hill, and then it was time to go home."
)


def evaluate(
    bundle: StrPath,
    *,
    reference: Path | None = None,
    publish: bool = False,
    seed: int = 0,
    engine: Engine = "auto",
    compute_units: ComputeUnitsChoice = None,
    **options: Any,
) -> Evaluation:
    """The cloned voice is that of `reference`, or else of the model's own greeting.

    A clone of `reference` is recorded only with `publish`. `options` are those of
    `evaluate_samples`.
    """
    pipeline = Pipeline(bundle, engine=engine, compute_units=compute_units)
    speak = partial(pipeline.synthesize, seed=seed)
    voice = None if reference is None else pipeline.encode_reference(reference)

    def clone(text: str) -> Speech:
        if voice is not None:
            return speak(text, reference=voice)
        with tempfile.TemporaryDirectory() as folder:
            path, greeting = Path(folder, "hello.wav"), speak(_GREETING).audio
            write_audio(path, [greeting], rate=pipeline.sample_rate, channels=pipeline.channels)
            try:
                return speak(text, reference=path)
            except AudioError as error:
                raise SpeechError("The greeting is too quiet to clone.") from error

    cases = [
        Case("hello", _GREETING, speak),
        Case("voice-clone", _CLONED, clone, is_private=reference is not None and not publish),
        Case("long", _LONG, speak),
    ]
    return evaluate_samples(pipeline._session, cases, distribution=contract.NAME, **options)
