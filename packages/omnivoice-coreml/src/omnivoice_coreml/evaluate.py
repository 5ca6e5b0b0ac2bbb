"""Speaks fixed sentences in each way that the bundle can, and checks that they are speech."""

from functools import partial
from typing import Any

from bundle_spec import ComputeUnitsChoice
from coreml_model_kit.jobs import Case, Evaluation, evaluate_samples
from mlprogram import Engine
from mlprogram.types import StrPath
from omnivoice_coreml import contract
from omnivoice_coreml.runtime.bundle import open_bundle
from omnivoice_coreml.runtime.pipeline import Pipeline
from omnivoice_coreml.runtime.voices import published_voices

_SHORT = "The ferry leaves at dawn, so pack your bag tonight."
_PORTUGUESE = "A padaria da esquina só abre às sete, mas a fila começa antes."
_LONG = (
    "Fog lay on the water, and the gulls kept close to the harbour wall. By noon the island had "
    "come into view, with its white houses and its single road. Nobody was waiting at the pier, "
    "so we carried our bags up the hill. An old woman opened the first door, and asked us in."
)


def evaluate(
    bundle: StrPath,
    *,
    quality: str | int = contract.DEFAULT_QUALITY,
    seed: int = 0,
    engine: Engine = "auto",
    compute_units: ComputeUnitsChoice = None,
    **options: Any,
) -> Evaluation:
    """`options` are those of `evaluate_samples`."""
    session = open_bundle(bundle)
    pipeline = Pipeline(session.path, engine=engine, compute_units=compute_units)
    speak = partial(pipeline.synthesize, quality=quality, seed=seed, language="en")
    cases = [
        Case("plain", _SHORT, speak),
        Case("designed", _SHORT, partial(speak, instruct="female, british accent")),
        Case("portuguese", _PORTUGUESE, partial(speak, language="pt"), language="pt"),
        Case("long", _LONG, speak),  # too long for one bucket
    ]
    published = published_voices(session.path)
    for name in pipeline.voices:
        in_voice = partial(speak, voice=name)
        cases.append(Case(f"voice-{name}", _SHORT, in_voice, is_private=name not in published))
    return evaluate_samples(session, cases, distribution=contract.NAME, **options)
