"""Load time, memory, and the rates of prefill and decoding."""

from functools import partial

from bundle_spec import ComputeUnitsChoice, Session
from coreml_model_kit.jobs import Benchmark, benchmark_decoder
from coreml_model_kit.runtime import Decoder
from llm_coreml.runtime.bundle import open_decoder
from mlprogram import Engine
from mlprogram.types import StrPath


def benchmark(
    bundle: StrPath, tokens: int, runs: int, engine: Engine, compute_units: ComputeUnitsChoice
) -> Benchmark:
    """In the shortest context."""
    return benchmark_decoder(partial(_open, bundle, engine, compute_units), tokens, runs)


def _open(bundle: StrPath, engine: Engine, compute_units: ComputeUnitsChoice) -> Decoder:
    return open_decoder(Session(bundle, engine=engine, compute_units=compute_units))
