"""The real-time factor at each quality level, with load time and memory, in a fresh process."""

import dataclasses
from dataclasses import dataclass
from functools import partial
from statistics import median

import bundle_spec
from bundle_spec import ComputeUnitsChoice
from bundle_spec.progress import progress
from bundle_spec.spec import read_manifest
from coreml_model_kit.jobs import Measurement, in_fresh_process, peak_memory_mib, timed
from mlprogram import Engine
from mlprogram.types import StrPath
from omnivoice_coreml.runtime.bundle import Settings, open_bundle
from omnivoice_coreml.runtime.pipeline import Pipeline
from omnivoice_coreml.runtime.voices import published_voices

RESULTS = "performance.json"

_TEXT = (
    "By noon the island had come into view, with its white houses, its single road and its pier."
)
_SECONDS = 7.0


@dataclass(frozen=True, kw_only=True)
class Timings:
    """Medians. `real_time_factor` is `elapsed_s` over `audio_s`."""

    quality: str
    steps: int
    audio_s: float
    elapsed_s: float
    real_time_factor: float


@dataclass(frozen=True, kw_only=True)
class Benchmark(Measurement):
    """`load_s` runs up to the end of a first take of one step, which loads both graphs."""

    engine: str
    voice: str | None
    load_s: float
    peak_memory_mib: float
    qualities: list[Timings]


def benchmark(
    bundle: StrPath,
    *,
    voice: str | None = None,
    runs: int = 3,
    record: bool = False,
    engine: Engine = "auto",
    compute_units: ComputeUnitsChoice = None,
) -> Benchmark:
    """Seven seconds of speech in `voice`, by default the bundle's first."""
    session = open_bundle(bundle, engine, compute_units)
    if record:
        read_manifest(session.path)  # fail before the work if there is no bundle.json
    with progress("Timing each quality level"):
        result = in_fresh_process(_time_qualities, session.path, voice, runs, engine, compute_units)
    if record:
        with bundle_spec.edit(session.path) as draft:
            named = result.voice if result.voice in published_voices(session.path) else None
            draft.write_json(RESULTS, dataclasses.asdict(dataclasses.replace(result, voice=named)))
            draft.add_measurement(RESULTS)
    return result


def _time_qualities(
    bundle: StrPath, voice: str | None, runs: int, engine: Engine, units: ComputeUnitsChoice
) -> Benchmark:
    session = open_bundle(bundle, engine, units)
    # Room for both graphs in a few buckets, in case a bundle with small ones splits the text.
    pipeline, opening = timed(
        lambda: Pipeline(bundle, engine=engine, compute_units=units, max_loaded=6)
    )
    voice = voice or next(iter(pipeline.voices), None)
    speak = partial(pipeline.synthesize, _TEXT, voice=voice, language="en", duration=_SECONDS)

    def take(steps: int) -> tuple[float, float]:
        speech, seconds = timed(lambda: speak(quality=steps))
        return speech.report.audio_s, seconds

    load, timings = opening + take(1)[1], []
    for quality, steps in Settings.read(session.path).quality_steps.items():
        audio, elapsed = map(median, zip(*(take(steps) for _ in range(runs)), strict=True))
        timings.append(
            Timings(
                quality=quality,
                steps=steps,
                audio_s=audio,
                elapsed_s=elapsed,
                real_time_factor=elapsed / audio,
            )
        )
    return Benchmark.of(
        session,
        engine=pipeline.engine,
        voice=voice,
        load_s=load,
        peak_memory_mib=peak_memory_mib(),
        qualities=timings,
    )
