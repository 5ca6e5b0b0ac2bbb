"""Load time, memory and latency of each variant, each in a fresh process."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import cast

from bundle_spec import ComputeUnitsChoice, Session, edit
from bundle_spec.progress import tracked
from bundle_spec.spec import read_manifest
from bundle_spec.text_files import read_text
from coreml_model_kit.jobs import describe_machine, in_fresh_process, peak_memory_mib, timed
from mlprogram import Engine
from mlprogram.types import StrPath
from zenz_coreml.contract import PERFORMANCE, VariantName
from zenz_coreml.runtime.bundle import open_bundle, variants_in
from zenz_coreml.runtime.pipeline import Pipeline

_READING, _TEXT = "きょうはいいてんきですね", "今日はいい天気ですね"
_INTRODUCTION = f"""\
# Performance

`zenz-coreml benchmark --record` adds a row here for each variant, each timed in a fresh process.
Only a row with the engine `coreml` ran on Core ML. The others say nothing about a device.

- First: converting {_READING} straight after loading.
- Convert: the same again, from an empty cache; the median of the runs.
- Keystroke: checking a draft while that sentence is typed; the median over its characters.
- Weights: the start of the bundle's `verification.digest`, which identifies the packages timed.
"""
_HEADER = (
    "| Variant | Machine | Engine | Compute units | Weights "
    "| Load, s | First, ms | Convert, ms | Keystroke, ms | Peak, MiB |"
)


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
    record: bool = False,
    engine: Engine = "auto",
    compute_units: ComputeUnitsChoice = None,
) -> Benchmark:
    """With `record`, the results also go into the bundle's `docs/performance.md`."""
    session = open_bundle(bundle, engine, compute_units)
    if record:
        read_manifest(session.path)  # fail before the work if there is no bundle.json
    open_pipeline = partial(Pipeline, session.path, engine=engine, compute_units=compute_units)
    timings = []
    names = [variant] if variant else cast(list[VariantName], variants_in(session))
    for name in tracked(names, "Timing"):
        timings.append(in_fresh_process(_time_variant, partial(open_pipeline, variant=name), runs))
    result = Benchmark(machine=describe_machine(), variants=timings)
    if record:
        _record(session, result)
    return result


def _record(session: Session, result: Benchmark) -> None:
    """A row replaces the one for the same variant, machine, engine and units. All else stays."""
    with edit(session.path) as draft:
        path = session.file(PERFORMANCE)
        text = read_text(path) if path.is_file() else _INTRODUCTION
        lines = text.splitlines()
        if _HEADER not in lines:
            lines += ["", _HEADER, "|---" * (_HEADER.count("|") - 1) + "|"]
        weights = session.digest[:12] + (" (stand-in)" if session.manifest.get("stand_in") else "")
        for each in result.variants:
            units = session.compute_units(each.variant) if each.engine == "coreml" else "-"
            key = f"| {each.variant} | {result.machine} | {each.engine} | {units} |"
            row = (
                f"{key} {weights} | {each.load_s:.2f} | {each.first_convert_ms:.1f} "
                f"| {each.convert_ms:.1f} | {each.keystroke_ms:.1f} | {each.peak_memory_mib:.0f} |"
            )
            at = lines.index(_HEADER)
            while at < len(lines) and lines[at].startswith("|") and not lines[at].startswith(key):
                at += 1
            if at < len(lines) and lines[at].startswith(key):
                del lines[at]
            lines.insert(at, row)
        draft.amend_text(PERFORMANCE, ("\r\n" if "\r\n" in text else "\n").join([*lines, ""]))
        draft.add_measurement(PERFORMANCE)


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
