"""Load time, memory and latency of each variant, each in a fresh process."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import cast

from bundle_spec.internal import ComputeUnitsChoice
from coreml_model_kit.jobs import describe_machine, in_fresh_process, peak_memory_mib, timed
from mlprogram import Engine
from mlprogram.types import StrPath
from zenz_coreml.contract import VariantName
from zenz_coreml.runtime.bundle import open_bundle, variants_in
from zenz_coreml.runtime.pipeline import Pipeline

_READING, _TEXT = "きょうはいいてんきですね", "今日はいい天気ですね"

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Timings:
    """`convert_ms` is for one sentence from an empty cache. `keystroke_ms` is for one draft check
    while that sentence is typed. Both are medians."""

    variant: str
    engine: str
    load_s: float
    first_convert_ms: float
    convert_ms: float
    keystroke_ms: float
    peak_memory_mib: float


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    machine: str
    variants: list[Timings]


def benchmark(
    bundle: StrPath,
    *,
    variant: VariantName | None = None,
    runs: int = 5,
    engine: Engine = "auto",
    compute_units: ComputeUnitsChoice = None,
) -> Benchmark:
    session = open_bundle(bundle, engine, compute_units)
    open_pipeline = partial(Pipeline, session.path, engine=engine, compute_units=compute_units)
    timings = []
    for name in [variant] if variant else cast(list[VariantName], variants_in(session)):
        _log.info("Timing %s", name)
        timings.append(in_fresh_process(_time_variant, partial(open_pipeline, variant=name), runs))
    return Benchmark(machine=describe_machine(), variants=timings)


def _time_variant(open_pipeline: Callable[[], Pipeline], runs: int) -> Timings:
    pipeline, load = timed(open_pipeline)

    def convert() -> float:
        pipeline.reset()
        return timed(lambda: pipeline.convert(_READING, max_tokens=len(_TEXT) + 1))[1]

    def keystroke(typed: int) -> float:
        return timed(lambda: pipeline.check(_READING[:typed], _TEXT[:typed]))[1]

    return Timings(
        variant=pipeline.variant,
        engine=pipeline.engine,
        load_s=load,
        first_convert_ms=1000 * convert(),
        convert_ms=1000 * median(convert() for _ in range(runs)),
        keystroke_ms=1000 * median(keystroke(typed + 1) for typed in range(len(_READING))),
        peak_memory_mib=peak_memory_mib(),
    )
