"""Load time, memory, and the rates of prefill and decoding, in a fresh process."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

from bundle_spec.internal import ComputeUnitsChoice
from coreml_model_kit.jobs import describe_machine, in_fresh_process, peak_memory_mib, timed
from gemma_ru_coreml.contract import DEFAULT_TOKENS, HEAD
from gemma_ru_coreml.runtime.bundle import open_bundle, read_config
from gemma_ru_coreml.runtime.decoder import Chain, Decoder
from mlprogram import Engine
from mlprogram.types import StrPath


@dataclass(frozen=True, kw_only=True)
class Timings:
    """Rates are tokens a second, from medians.

    `decode_rate` is through all chunks and the head. A prompt needs only the chunks with state:
    `step_rate` is for one token a call, and `prefill_rate` for a whole block with its hand-off, or
    None in a copy without those packages. `load_s` is for every package that these use.
    """

    engine: str
    load_s: float
    first_token_s: float
    decode_rate: float
    step_rate: float
    prefill_rate: float | None
    peak_memory_mib: float


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    machine: str
    timings: Timings


def benchmark(
    bundle: StrPath,
    *,
    tokens: int = DEFAULT_TOKENS,
    runs: int = 3,
    engine: Engine = "auto",
    compute_units: ComputeUnitsChoice = None,
) -> Benchmark:
    """Times `tokens` single steps of each kind, and `runs` blocks."""
    session = open_bundle(bundle, engine, compute_units)
    read_config(session)
    timings = in_fresh_process(_measure, session.path, tokens, runs, engine, compute_units)
    return Benchmark(machine=describe_machine(), timings=timings)


def _measure(
    bundle: StrPath, tokens: int, runs: int, engine: Engine, units: ComputeUnitsChoice
) -> Timings:
    session = open_bundle(bundle, engine, units)
    config = read_config(session)
    steps, blocks = Decoder(session, config, "never"), Chain(session, config, "prefill")
    graphs = [*Chain(session, config, "decode").graphs, HEAD]
    graphs += blocks.stateful if steps.can_prefill else []
    _, load = timed(lambda: [session.model(graph) for graph in graphs])
    _, first = timed(lambda: steps.logits([config["bos_token_id"]]))
    sample, context, length = config["golden"]["ids"], steps.context, config["prefill"]["length"]
    ids = (sample * context)[:context]

    def rate(advance: Callable[[list[int]], object]) -> float:
        """More tokens than the context holds start again, so any number can be a soak test."""
        steps.cache([])
        prefixes = (ids[: count % context + 1] for count in range(tokens))
        return 1 / median(timed(lambda: advance(prefix))[1] for prefix in prefixes)  # noqa: B023

    def prefill() -> float:
        decoder = Decoder(session, config, "always")
        return timed(lambda: decoder.cache(ids[:length]))[1]

    return Timings(
        engine=session.model(HEAD).engine,
        load_s=load,
        first_token_s=first,
        decode_rate=rate(steps.logits),
        step_rate=rate(steps.cache),
        prefill_rate=length / median(prefill() for _ in range(runs)) if steps.can_prefill else None,
        peak_memory_mib=peak_memory_mib(),
    )
