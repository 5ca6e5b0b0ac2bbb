"""Compares each package with an uncached torch model.

Every graph gets the reference's own inputs. Left to run freely, two correct models would part at
the first near tie.
"""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from bundle_spec import ComputeUnitsChoice, Probe, Session, Tolerance, locate
from bundle_spec.metrics import agreement, cosine, snr_db
from bundle_spec.progress import tracked
from bundle_spec.spec import Comparison, Manifest, read_manifest
from coreml_model_kit.errors import CheckpointError
from coreml_model_kit.jobs import (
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
from coreml_model_kit.runtime import seeded
from mlprogram import Engine, Finding, InputError
from mlprogram.types import Array, StrPath
from moss_tts_coreml import contract
from moss_tts_coreml.architecture import CodecConfig, Stage
from moss_tts_coreml.contract import AUDIO, AUDIO_LOGITS, CODES, HIDDEN, TEXT_LOGITS, Sizes, Token
from moss_tts_coreml.runtime import calls
from moss_tts_coreml.runtime.bundle import read_sizes
from moss_tts_coreml.runtime.generation import Settings
from moss_tts_coreml.runtime.prompt import Prompter, audio_rows
from moss_tts_coreml.runtime.voice import as_frames
from moss_tts_coreml.upstream import CHECKPOINT, CODEC

if TYPE_CHECKING:
    from moss_tts_coreml.reference.codec import Codec
    from moss_tts_coreml.reference.speech import SpeechModel

# By the engine's arithmetic. The published bundle measured cosines of 0.99998 for its fp32 local
# decoder, whose state is fp16, and 0.9998 for fp16 on a Mac's CPU. The SNR catches a wrong gain.
THRESHOLDS = {
    "fp32": {"min_cosine": Bound(minimum=0.9999), "snr_db": Bound(minimum=35)},
    "fp16": {"min_cosine": Bound(minimum=0.999), "snr_db": Bound(minimum=25)},
}
# For a compressed global decoder, from trained GPT-2 under the same recipe: see
# benchmarks/recipes.py. 4 bits are held to the bounds of 6.
COMPRESSED = {
    "int8": {"min_cosine": Bound(minimum=0.9), "snr_db": Bound(minimum=25)},
    "pal6": {"snr_db": Bound(minimum=17)},
}
NEAR_TIE = 5e-4
"""Where the best two cosines are this close, fp16 state may change a code, and those after it."""

_DEVICE_TOLERANCE = Tolerance(min_cosine=0.999)
_DEVICE_NEAR_TIE = 10 * NEAR_TIE
_TEXTS = ("The weather is nice today.", "你好，世界！It costs $3.50 — naïve café 🙂")
_SPOKEN_FRAMES = 16
_LOCAL_FRAMES = 4
_PROBE_FRAMES = 3
_CONTEXT_AXIS = 3  # of a cache

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Call:
    """A call's inputs, and the reference's value for one of its outputs, without the batch axis."""

    inputs: calls.Inputs
    output: str
    expected: Array
    tolerance: Tolerance | None = None


def verify(
    bundle: StrPath,
    *,
    checkpoint: StrPath | None = None,
    codec: StrPath | None = None,
    frames: int | None = None,
    engine: Engine = "auto",
    compute_units: ComputeUnitsChoice = None,
    record: bool = True,
    report: Path | None = None,
) -> Verification:
    """Compare a full context, and `frames` of audio: by default, more than the longest window."""
    require_extra(contract.NAME, "verify", "torch", "safetensors", "ml_dtypes")
    if frames is not None and not 1 <= frames <= 10_000:
        raise InputError(f"--frames: expected 1 to 10000, found {frames}.")
    job = partial(_compare, checkpoint=checkpoint, codec=codec, frames=frames)
    result = run_verification(
        bundle, job, engine=engine, compute_units=compute_units, record=record, report=report
    )
    return with_blame(result, partial(_blame, bundle))


def _blame(bundle: StrPath, failed: list[Comparison]) -> Iterator[Finding]:
    compression = _compression(read_manifest(locate(bundle)))
    for row in failed:
        if row["subject"].endswith(f" {HIDDEN}") and compression != "none":
            yield fault_in("layers", row, wider_bits(compression))


def _compression(manifest: Manifest) -> str:
    return manifest["graphs"][contract.GLOBAL_DECODER].get("compression", "none")


def _compare(
    session: Session, *, checkpoint: StrPath | None, codec: StrPath | None, frames: int | None
) -> Evidence:
    from moss_tts_coreml import reference

    sizes = read_sizes(session)
    with (
        CHECKPOINT.reopen(session.manifest, checkpoint) as speech_source,
        CODEC.reopen(session.manifest, codec) as codec_source,
    ):
        speech, upstream_codec = reference.load(speech_source.folder, codec_source.folder)
    _check_sizes(sizes, speech, upstream_codec)

    _log.info("Running the reference")
    spoken, local_calls = _speak(speech)
    windows = (math.ceil(stage.window / stage.tokens) for stage in upstream_codec.config.stages)
    codes = np.resize(spoken, (frames or max(windows) + 5, sizes.codebooks))
    audio = as_frames(upstream_codec.decode(codes), sizes)
    encoded, margins = upstream_codec.encode(np.concatenate(audio))
    scripts = {
        contract.GLOBAL_DECODER: _global_calls(speech, sizes, spoken),
        contract.LOCAL_DECODER: local_calls,
        contract.CODEC_ENCODER: [
            _Call(
                calls.encoder_inputs(audio[n], n),
                CODES,
                encoded[n, None],
                _code_tolerance(margins[n]),
            )
            for n in range(len(codes))
        ],
        contract.CODEC_DECODER: [
            _Call(calls.decoder_inputs(codes[n], n), AUDIO, audio[n].T) for n in range(len(codes))
        ],
    }

    comparisons: list[Comparison] = []
    for graph, script in tracked(scripts.items(), "Comparing graphs"):
        engine, outputs = _run(session, graph, script)
        row = partial(compare, reference=reference.NAME, engine=engine)
        for name, (found, expected) in outputs.items():
            if name == CODES:
                figures = code_figures(found[:, 0], encoded, margins)
                bounds = {"worst_margin": Bound(maximum=NEAR_TIE)}
            else:
                figures = _value_figures(name, found, expected)
                bounds = THRESHOLDS[precision_of(engine)]
            if name == HIDDEN and (compression := _compression(session.manifest)) != "none":
                bounds = COMPRESSED.get(compression, COMPRESSED["pal6"])
                script[:] = map(_with_compression_tolerance, script, found)
            comparisons.append(row(f"{graph} {name}", figures, bounds))

    prompter = Prompter(session.file(contract.TOKENIZER), sizes)
    cases = [(text, voice) for text in _TEXTS for voice in (None, spoken)]
    same = np.mean([np.array_equal(prompter.rows(*c), speech.prompt(*c)) for c in cases])
    comparisons.append(row("prompt", {"same_rows": float(same)}, {"same_rows": Bound(minimum=1)}))
    config = upstream_codec.config
    return comparisons, [_probe(graph, script, sizes, config) for graph, script in scripts.items()]


def code_figures(found: Array, expected: Array, margins: Array) -> dict[str, float]:
    """All: [frames, codebooks]. Only a frame's first difference counts: the rest follow from it."""
    differs = found != expected
    is_first = differs & (differs.cumsum(axis=1) == 1)
    return {
        "frames": len(found),
        "agreement": agreement(found, expected),
        "worst_margin": float(margins[is_first].max(initial=0)),
    }


def _value_figures(name: str, found: Array, expected: Array) -> dict[str, float]:
    """Both: [calls, ...]. The cosine of a silent frame, or of two logits, would say little."""
    is_pooled = name in (AUDIO, TEXT_LOGITS)
    pairs = [(found, expected)] if is_pooled else zip(found, expected, strict=True)
    return {
        "calls": len(found),
        "min_cosine": float(np.min([cosine(*pair) for pair in pairs])),
        "snr_db": snr_db(found, expected),
    }


def _check_sizes(sizes: Sizes, speech: "SpeechModel", codec: "Codec") -> None:
    for name, found in {
        "hidden_size": speech.config.n_embd,
        "codebooks": speech.config.n_vq,
        "codebook_size": speech.config.codebook_size,
        "channels": codec.config.channels,
        "samples_per_frame": codec.config.samples_per_frame,
    }.items():
        if found != getattr(sizes, name):
            raise CheckpointError(
                f"Expected checkpoints with {name} {getattr(sizes, name)}, found {found}. "
                "The bundle was not built from them."
            )


def _speak(speech: "SpeechModel") -> tuple[Array, list[_Call]]:
    """Frames that the reference samples, so that a trained model is compared on speech."""
    rows, random, (_, sampler) = speech.prompt(_TEXTS[0], None), seeded(0), Settings().samplers()
    script = []
    for frame in range(_SPOKEN_FRAMES):
        hidden, chosen = speech.hidden(rows)[-1], list[int]()
        for _ in range(speech.config.n_vq):
            text_logits, audio_logits = speech.frame_logits(hidden, chosen)
            chosen.append(sampler.draw(audio_logits[-1], random))
        codes = np.array(chosen)
        rows = np.concatenate([rows, audio_rows(Token.AUDIO_ASSISTANT_SLOT, codes[None])])
        compared = [text_logits, *audio_logits] if frame < _LOCAL_FRAMES else []
        for step, logits in enumerate(compared):
            output = AUDIO_LOGITS if step else TEXT_LOGITS
            script.append(_Call(calls.local_inputs(hidden, step, codes), output, logits))
    return rows[-_SPOKEN_FRAMES:, 1:], script


def _global_calls(speech: "SpeechModel", sizes: Sizes, spoken: Array) -> list[_Call]:
    """A prompt of two prefills, single steps, then blocks up to the context's last row."""
    limit, context = sizes.prefill_limit, sizes.context_length
    prompt = speech.prompt(_TEXTS[0], np.resize(spoken, (limit, sizes.codebooks)))
    frames = np.resize(spoken, (context - len(prompt), sizes.codebooks))
    rows = np.concatenate([prompt, audio_rows(Token.AUDIO_ASSISTANT_SLOT, frames)])
    steps = range(len(prompt), len(prompt) + len(spoken))
    ends = sorted({*range(limit, context, limit), *steps, context - 1, context})
    hidden = speech.hidden(rows)
    return [
        _Call(calls.global_inputs(rows[start:end], start), HIDDEN, hidden[end - 1])
        for start, end in zip([0, *ends], ends, strict=False)
    ]


def _with_compression_tolerance(call: _Call, found: Array) -> _Call:
    """A device may be three times as far from the reference as compression took this engine."""
    least = min(
        _DEVICE_TOLERANCE["min_cosine"], round(1 - 3 * (1 - cosine(found, call.expected)), 4)
    )
    return replace(call, tolerance=Tolerance(min_cosine=max(least, -1)))


def _code_tolerance(margins: Array) -> Tolerance:
    """A device must match a frame's codes up to the first choice that is close."""
    return Tolerance(min_agreement=float(np.cumprod(margins > _DEVICE_NEAR_TIE).mean()))


def _run(
    session: Session, graph: str, script: Sequence[_Call]
) -> tuple[str, Mapping[str, tuple[Array, Array]]]:
    """The engine's name, and for each output what came out and what was expected, call by call."""
    model = session.model(graph)
    state, pairs = model.make_state(), dict[str, list[tuple[Array, Array]]]()
    for call in script:
        found = model.predict(call.inputs, state=state)[call.output][0]
        pairs.setdefault(call.output, []).append((found, call.expected))
    session.release(graph)
    stacked: dict[str, Array] = {name: np.array(each) for name, each in pairs.items()}
    return model.engine, {name: (both[:, 0], both[:, 1]) for name, both in stacked.items()}


def _probe(graph: str, script: Sequence[_Call], sizes: Sizes, codec: CodecConfig) -> Probe:
    if graph == contract.GLOBAL_DECODER:
        description, count = "Two prefills, two wrong steps, a rewind and two right ones.", 4
    elif graph == contract.LOCAL_DECODER:
        description, count = "Two whole frames on one state.", 2 * (1 + sizes.codebooks)
    else:
        description, count = "The first frames of an utterance.", _PROBE_FRAMES
    probe = Probe(graph, description)
    for index, call in enumerate(script[:count]):
        if graph == contract.GLOBAL_DECODER and index == 2:
            for later in script[index:count]:
                ids = later.inputs[contract.INPUT_IDS].copy()
                ids[..., 0] = abs(ids[..., 0] - 1)
                probe.call(graph, later.inputs | {contract.INPUT_IDS: ids}, state="cache")
        expected = {call.output: (call.expected[None], call.tolerance or _DEVICE_TOLERANCE)}
        written = _written(graph, index, call.inputs, sizes, codec)
        writes = {name: (_CONTEXT_AXIS, rows) for name, rows in written}
        probe.call(graph, call.inputs, state="cache", expected=expected, writes=writes)
    return probe


def _written(
    graph: str, index: int, inputs: calls.Inputs, sizes: Sizes, codec: CodecConfig
) -> Iterator[tuple[str, range]]:
    """The rows of each state that a call must change. A call that may repeat a value has none."""
    caches = (contract.KEY_CACHE, contract.VALUE_CACHE)
    if graph == contract.GLOBAL_DECODER:
        start, length = int(inputs[contract.POSITION][0]), inputs[contract.INPUT_IDS].shape[1]
        yield from ((name, range(start, start + length)) for name in caches)
    elif graph == contract.LOCAL_DECODER:
        if index <= sizes.codebooks:
            yield from ((name, range(index, index + 1)) for name in caches)
    else:
        for stage in codec.encoder if graph == contract.CODEC_ENCODER else codec.decoder:
            if isinstance(stage, Stage) and (start := index * stage.tokens) < stage.slots:
                yield from ((name, range(start, start + stage.tokens)) for name in stage.states)
