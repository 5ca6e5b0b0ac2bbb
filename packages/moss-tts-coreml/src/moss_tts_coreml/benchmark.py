"""Load time, memory and latency, with and without a reference, each in a fresh process."""

import dataclasses
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import bundle_spec
from bundle_spec import ComputeUnitsChoice
from bundle_spec.progress import progress
from bundle_spec.spec import read_manifest
from coreml_model_kit.jobs import Measurement, in_fresh_process, peak_memory_mib, timed
from coreml_model_kit.runtime import write_audio
from mlprogram import Engine
from mlprogram.types import Array, StrPath
from moss_tts_coreml import contract
from moss_tts_coreml.runtime.bundle import open_bundle
from moss_tts_coreml.runtime.pipeline import Pipeline

# The published model card's requests: the text, and the seed.
_PLAIN, _CLONED = ("Hello from Core ML.", 0), ("The weather is nice today.", 1)
_METHOD = (
    "A fresh process. first is its first request; warm and cached are medians of `runs` more, each "
    "with new state. Latency covers tokenizing, making state and prefill, but not loading the "
    "three synthesis graphs. With a reference, first and warm also read it, load the encoder and "
    "encode it, and cached reuses its codes. The first token is the first code sampled, and the "
    "first audio is the first frame decoded. real_time_factor is time over audio duration."
)


@dataclass(frozen=True, kw_only=True)
class Latency:
    request: str  # first, warm or cached
    first_token_ms: float
    first_audio_ms: float
    real_time_factor: float
    audio_s: float


@dataclass(frozen=True, kw_only=True)
class Timings:
    text: str
    seed: int
    engine: str
    load_s: float
    peak_memory_mib: float
    requests: list[Latency]


@dataclass(frozen=True, kw_only=True)
class Benchmark(Measurement):
    method: str
    runs: int
    plain: Timings
    cloning: Timings


def benchmark(
    bundle: StrPath,
    *,
    reference: Path | None = None,
    runs: int = 5,
    record: bool = False,
    engine: Engine = "auto",
    compute_units: ComputeUnitsChoice = None,
) -> Benchmark:
    """The voice to clone is that of `reference`, or else of the plain request's own audio."""
    session = open_bundle(bundle, engine, compute_units)
    if record:
        read_manifest(session.path)  # fail before the work if there is no bundle.json
    open_pipeline = partial(Pipeline, session.path, engine=engine, compute_units=compute_units)
    job = partial(_time_requests, open_pipeline, runs)
    with tempfile.TemporaryDirectory() as folder, progress("Timing", 2) as advance:
        spoken = Path(folder, "hello.wav")
        plain = in_fresh_process(job, *_PLAIN, reference=None, keep=spoken)
        advance()
        cloning = in_fresh_process(job, *_CLONED, reference=reference or spoken)
    result = Benchmark.of(session, method=_METHOD, runs=runs, plain=plain, cloning=cloning)
    if record:
        shared = dataclasses.asdict(result)
        plain_part, cloning_part = shared.pop("plain"), shared.pop("cloning")
        with bundle_spec.edit(session.path) as draft:
            draft.write_json(contract.PERFORMANCE, shared | plain_part)
            draft.add_measurement(contract.PERFORMANCE)
            draft.write_json(contract.CLONING_PERFORMANCE, shared | cloning_part)
            draft.add_measurement(contract.CLONING_PERFORMANCE)
    return result


def _time_requests(
    open_pipeline: Callable[[], Pipeline],
    runs: int,
    text: str,
    seed: int,
    *,
    reference: Path | None,
    keep: Path | None = None,
) -> Timings:
    pipeline, load = timed(open_pipeline)

    def latency(request: str, count: int, voice: Path | Array | None) -> Latency:
        tokens, reports = [], []
        for _ in range(count):
            start = time.perf_counter()
            speech = pipeline.synthesize(text, reference=voice, seed=seed)
            tokens.append((pipeline._first_code_at or start) - start)
            reports.append(speech.report)
        if keep is not None:
            write_audio(keep, [speech.audio], rate=pipeline.sample_rate, channels=pipeline.channels)
        return Latency(
            request=request,
            first_token_ms=1000 * median(tokens),
            first_audio_ms=1000 * median(report.first_audio_s for report in reports),
            real_time_factor=median(report.real_time_factor for report in reports),
            audio_s=speech.report.audio_s,
        )

    requests = [latency("first", 1, reference), latency("warm", runs, reference)]
    if reference is not None:
        requests.append(latency("cached", runs, pipeline.encode_reference(reference)))
    return Timings(
        text=text,
        seed=seed,
        engine=pipeline.engine,
        load_s=load,
        peak_memory_mib=peak_memory_mib(),
        requests=requests,
    )
