"""Load time, memory, and the rates of prefill and decoding, in a fresh process."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

from bundle_spec.progress import progress
from coreml_model_kit.jobs.benchmark import (
    describe_machine,
    in_fresh_process,
    peak_memory_mib,
    timed,
)
from coreml_model_kit.runtime.llm.chat import Chat
from coreml_model_kit.runtime.llm.decoder import Decoder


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


def benchmark_chat(open_chat: Callable[[], Chat], tokens: int, runs: int) -> Benchmark:
    """Times `tokens` single steps of each kind, and `runs` blocks. `open_chat` must pickle."""
    open_chat()  # so that the bundle's notices and errors come from this process
    with progress("Timing"):
        timings = in_fresh_process(_measure, open_chat, tokens, runs)
    return Benchmark(machine=describe_machine(), timings=timings)


def _measure(open_chat: Callable[[], Chat], tokens: int, runs: int) -> Timings:
    opened = open_chat()._decoder
    session, host, steps, blocks = opened.session, opened.host, opened.steps, opened.blocks
    decoder, context = Decoder(session, host, "never"), steps.context
    stages = [*steps.lookups, *steps.chunks, steps.head, *(blocks.stateful if blocks else ())]
    models, load = timed(lambda: [session.model(*stage) for stage in stages if stage])
    # Which tokens they are makes no difference to a step's time.
    ids = [position % host.vocabulary for position in range(context)]
    _, first = timed(lambda: decoder.logits(ids[:1]))

    def rate(advance: Callable[[list[int]], object]) -> float:
        """More tokens than the context holds start again, so any number can be a soak test."""
        decoder.cache([])
        prefixes = (ids[: count % context + 1] for count in range(tokens))
        return 1 / median(timed(lambda: advance(prefix))[1] for prefix in prefixes)  # noqa: B023

    def prefill_rate(length: int) -> float:
        fresh = Decoder(session, host, "always")
        return length / timed(lambda: fresh.cache(ids[:length]))[1]

    return Timings(
        engine=models[0].engine,
        load_s=load,
        first_token_s=first,
        decode_rate=rate(decoder.logits),
        step_rate=rate(decoder.cache),
        prefill_rate=median(prefill_rate(blocks.tokens) for _ in range(runs)) if blocks else None,
        peak_memory_mib=peak_memory_mib(),
    )
