"""Compares every function with transformers.

One flipped near tie changes all that follows, so whole utterances cannot be compared in fp16.
Instead each step is teacher-forced: the bundle gets upstream's codes so far.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from bundle_spec import ComputeUnitsChoice, Probe, Session, Tolerance, locate
from bundle_spec.metrics import cosine, snr_db
from bundle_spec.progress import tracked
from bundle_spec.spec import Comparison, Manifest, read_manifest
from coreml_model_kit.errors import CheckpointError
from coreml_model_kit.jobs import (
    NEAR_TIE,
    Bound,
    Evidence,
    Verification,
    compare,
    fault_in,
    precision_of,
    require_extra,
    run_verification,
    wider_bits,
    with_blame,
)
from coreml_model_kit.runtime import SpeechError, seeded
from mlprogram import Engine, Finding, InputError
from mlprogram.types import Array, StrPath
from omnivoice_coreml import contract
from omnivoice_coreml.contract import DECODER, STEP, Bucket
from omnivoice_coreml.runtime.bundle import Settings, require_graphs
from omnivoice_coreml.runtime.graphs import Graphs, decoder_inputs, step_inputs
from omnivoice_coreml.runtime.prompt import Prompter, Style
from omnivoice_coreml.runtime.sampler import MAX_STEPS, unmask
from omnivoice_coreml.upstream import CHECKPOINT

if TYPE_CHECKING:
    from omnivoice_coreml.reference.codec import Codec
    from omnivoice_coreml.reference.model import Model

# By the precision in which an engine computes. These are for fp16 weights.
THRESHOLDS = {
    "fp32": {
        STEP: {"top1_or_tie": Bound(minimum=0.999), "mean_score_error": Bound(maximum=0.03)},
        DECODER: {"worst_snr_db": Bound(minimum=50)},
    },
    "fp16": {
        STEP: {"top1_or_tie": Bound(minimum=0.99), "mean_score_error": Bound(maximum=0.1)},
        DECODER: {"worst_snr_db": Bound(minimum=40)},
    },
}
# For a compressed step, from a trained model under the same recipe: see benchmarks/recipes.py.
# Guidance can multiply that model's errors by 3.6. 4 bits are held to the bounds of 6.
COMPRESSED = {
    "int8": {"top1_or_tie": Bound(minimum=0.9), "mean_score_error": Bound(maximum=0.2)},
    "pal6": {"top1_or_tie": Bound(minimum=0.6), "mean_score_error": Bound(maximum=0.5)},
}

_PROBE_TOLERANCES = {
    contract.TOKENS: Tolerance(min_agreement=0.8),
    contract.SCORES: Tolerance(min_cosine=0.995),
    contract.AUDIO: Tolerance(min_cosine=0.999),
}
_PADDING = 5  # frames
_STORY = (
    "The ferry left at dawn. Fog lay on the water, and the gulls kept close to the harbour wall. "
    "By noon the island had come into view, with its white houses and its single road. Nobody was "
    "waiting at the pier, so we carried our bags up the hill and knocked at the first door we saw."
)
_TOKENIZER_TEXTS = (
    _STORY,
    "Café às sete.",
    "明天早上八点见。",
    "आज बहुत भीड़ थी।",
    "Поезд: 20 мин 🎉",
)


@dataclass(frozen=True)
class _Call:
    """A step's inputs, and upstream's answer."""

    bucket: Bucket
    text_ids: Sequence[int]
    voice: Array | None
    codes: Array
    log_probabilities: Array  # [codebooks, frames, values]


def verify(
    bundle: StrPath,
    *,
    checkpoint: StrPath | None = None,
    steps: int = contract.DEFAULT_STEPS,
    engine: Engine = "auto",
    compute_units: ComputeUnitsChoice = None,
    record: bool = True,
    report: Path | None = None,
) -> Verification:
    """Compare `steps` steps in each bucket, and each length of the decoder, full and padded."""
    require_extra(contract.NAME, "verify")
    if not 1 <= steps <= MAX_STEPS:
        raise InputError(f"--steps: expected 1 to {MAX_STEPS}, found {steps}.")
    job = partial(_compare, checkpoint=checkpoint, steps=steps)
    result = run_verification(
        bundle, job, engine=engine, compute_units=compute_units, record=record, report=report
    )
    return with_blame(result, partial(_blame, bundle))


def _blame(bundle: StrPath, failed: list[Comparison]) -> list[Finding]:
    compression = _compression(read_manifest(locate(bundle)))
    rows = (row for row in failed if row["subject"] == STEP and compression != "none")
    return [fault_in("layers", row, wider_bits(compression)) for row in rows]


def _compression(manifest: Manifest) -> str:
    return manifest["graphs"][STEP].get("compression", "none")


def _compare(session: Session, *, checkpoint: StrPath | None, steps: int) -> Evidence:
    from omnivoice_coreml.reference import codec, model

    require_graphs(session)
    settings = Settings.read(session.path)
    with CHECKPOINT.reopen(session.manifest, checkpoint) as source:
        upstream, upstream_codec = model.Model(source.folder), codec.Codec(source.folder)
    if (highest := max(settings.special_tokens.values())) >= upstream.vocab_size:
        raise CheckpointError(
            f"{source.folder}: expected a vocab_size above {highest}, found {upstream.vocab_size}. "
            "The bundle was not built from this checkpoint."
        )
    prompter = Prompter(session.file(contract.TOKENIZER), settings.special_tokens)
    engine = session.model(DECODER).engine
    bounds = THRESHOLDS[precision_of(engine)]
    if (compression := _compression(session.manifest)) != "none":
        bounds = bounds | {STEP: COMPRESSED.get(compression, COMPRESSED["pal6"])}

    calls = _upstream_steps(upstream, prompter, settings, steps)
    step, step_probe, speech = _compare_steps(session, settings, calls)
    decoder, decoder_probe = _compare_decoder(session, settings, upstream_codec, speech)
    encode = partial(upstream.tokenizer.encode, add_special_tokens=False)
    same = [prompter.encode(text) == encode(text) for text in _TOKENIZER_TEXTS]
    same += [encode(token) == [id] for token, id in settings.special_tokens.items()]
    row = partial(compare, reference=model.NAME, engine=engine)
    comparisons = [
        row(STEP, step, bounds[STEP]),
        row(DECODER, decoder, bounds[DECODER], reference=codec.NAME),
        row("tokenizer", {"same_ids": float(np.mean(same))}, {"same_ids": Bound(minimum=1)}),
    ]
    return comparisons, [step_probe, decoder_probe]


def _upstream_steps(
    upstream: "Model", prompter: Prompter, settings: Settings, steps: int
) -> Iterator[_Call]:
    """Upstream fills the smallest bucket with no voice, then speaks in that voice in each one."""
    even = dataclasses.replace(settings, t_shift=1.0)  # so that a few steps see every stage
    random = seeded(0)

    def speak(
        bucket: Bucket, frames: int, transcript: str | None, voice: Array | None
    ) -> tuple[str, Array, list[_Call]]:
        text, style = _STORY[: frames // 2].rpartition(" ")[0], Style("en")
        ids = prompter.ids(text, style, transcript)
        ids = ids[: bucket.cond - frames - (0 if voice is None else voice.shape[1])]
        calls = []

        def predict(codes: Array) -> tuple[Array, Array]:
            expected = upstream.log_probabilities(ids, voice, codes)
            calls.append(_Call(bucket, ids, voice, codes.copy(), expected))
            return expected.argmax(-1), expected.max(-1)

        return text, unmask(predict, frames, steps, even, random), calls

    smallest = settings.buckets[0]
    transcript, voice, calls = speak(smallest, smallest.target, None, None)
    yield from calls
    for bucket in tracked(settings.buckets, "Comparing steps"):
        shortened = voice[:, : bucket.voice_room // 2]
        _, _, calls = speak(bucket, bucket.target - _PADDING, transcript, shortened)
        yield from calls


def _compare_steps(
    session: Session, settings: Settings, calls: Iterator[_Call]
) -> tuple[dict[str, float], Probe, Array]:
    """The figures, a probe, and upstream's last codes."""
    graphs, gaps, errors, loaded = Graphs(session, settings), [], [], None
    probe = Probe(STEP, "Steps of a short utterance, which fills the smallest bucket.")
    for call in calls:
        if call.bucket != loaded:
            session.release()
            loaded = call.bucket
        expected, is_masked = call.log_probabilities, call.codes == settings.mask_id
        best, best_scores = expected.argmax(-1), expected.max(-1)
        try:
            tokens, scores = graphs.step(call.bucket, call.text_ids, call.voice, call.codes)
        except SpeechError:  # not finite: a failed check here, not an error
            tokens, scores = np.zeros_like(best), np.full_like(best_scores, np.nan)
        chosen = np.take_along_axis(expected, tokens[..., None], -1)[..., 0]
        gaps.append((best_scores - chosen)[is_masked])
        errors.append(np.abs(scores - best_scores)[is_masked])
        if call.voice is None:
            inputs = step_inputs(call.bucket, call.text_ids, None, call.codes, settings.mask_id)
            outputs = {contract.TOKENS: best, contract.SCORES: best_scores}
            checks = _expect(outputs)
            if _compression(session.manifest) != "none":
                checks = _expect_compressed(outputs, tokens, scores)
            probe.call(STEP, inputs, function=call.bucket.function, expected=checks)
    gap = np.concatenate(gaps)
    figures = {
        "cells": len(gap),
        "top1": float(np.mean(gap == 0)),
        # The worst call's, so that one wrong function cannot hide among the others.
        "top1_or_tie": float(np.min([np.mean(each <= NEAR_TIE) for each in gaps])),
        "mean_score_error": float(np.max([each.mean() for each in errors])),
        "worst_gap": float(gap.max()),
    }
    return figures, probe, np.where(is_masked, best, call.codes)


def _compare_decoder(
    session: Session, settings: Settings, upstream: "Codec", speech: Array
) -> tuple[dict[str, float], Probe]:
    graphs, ratios = Graphs(session, settings), []
    probe = Probe(DECODER, "The shortest function, with padding.")
    for length in tracked(settings.decoder_frames, "Comparing decoders"):
        function = contract.decoder_function(length)
        session.release()
        for frames in (length, length - _PADDING):
            codes = speech.take(range(frames), axis=1, mode="wrap")
            expected = upstream.decode(codes)
            try:
                ratios.append(snr_db(graphs.decode(codes, length), expected))
            except SpeechError:
                ratios.append(np.nan)
        if length == settings.decoder_frames[0]:
            outputs = {contract.AUDIO: np.pad(expected, (0, _PADDING * settings.samples_per_frame))}
            inputs = decoder_inputs(length, codes)
            probe.call(DECODER, inputs, function=function, expected=_expect(outputs))
    return {"worst_snr_db": float(np.min(ratios))}, probe


def _expect_compressed(
    outputs: dict[str, Array], tokens: Array, scores: Array
) -> dict[str, tuple[Array, Tolerance]]:
    """The usual tolerances for a device, widened by what compression cost on this engine."""
    best, best_scores = outputs[contract.TOKENS], outputs[contract.SCORES]
    agreement = _PROBE_TOLERANCES[contract.TOKENS]["min_agreement"] * np.mean(tokens == best)
    closeness = _PROBE_TOLERANCES[contract.SCORES]["min_cosine"] * cosine(scores, best_scores)
    return {
        contract.TOKENS: (best[None], Tolerance(min_agreement=round(float(agreement), 3))),
        contract.SCORES: (best_scores[None], Tolerance(min_cosine=round(closeness, 4))),
    }


def _expect(outputs: dict[str, Array]) -> dict[str, tuple[Array, Tolerance]]:
    return {name: (array[None], _PROBE_TOLERANCES[name]) for name, array in outputs.items()}
