"""Trained SmolLM2 as `llm-coreml` builds it, beside llama.cpp: steps, a prompt, and memory."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks import llama_cpp
from benchmarks.measures import weight_bytes
from benchmarks.quality.llama_quantize import _write as write_f16
from benchmarks.quality.run import MODELS
from benchmarks.rows import Figure, Jobs, Row, Sample, Side
from benchmarks.workers import in_new_process
from benchmarks.workspace import Workspace, appearing_whole
from coreml_model_kit.jobs.benchmark import timed
from mlprogram.types import Array

PROMPT, POSITION, LONG_CONTEXT = 512, 100, 4096
_STEPS = {"135m": 64, "1.7b": 16}  # with POSITION in their middle
_IDS = np.random.default_rng(0).integers(0, 49_152, PROMPT).tolist()
_MIB = 2**20

Logits = Callable[[int, int], Array]
"""Computes the positions from a start to an end, and gives the last one's logits."""


def _checkpoint(workspace: Workspace, size: str) -> Path:
    model = MODELS[f"quality-{size}"]
    return workspace.download(model.repository, model.revision)


def bundle(
    workspace: Workspace, size: str, bits: int, context: int = 0, *, is_calibrated: bool = False
) -> Path:
    name, options = f"smollm2-{size}-{bits}", ["--bits", str(bits)]
    if not is_calibrated:  # that takes most of a build's time, and hardly changes a step's
        name, options = f"{name}-plain", [*options, "--calibration", "none"]
    if context:
        name, options = f"{name}-{context}", [*options, "--context", str(context)]
    checkpoint = _checkpoint(workspace, size)
    return workspace.bundle(name, "llm-coreml", "--checkpoint", checkpoint, *options)


def _step_bytes(folder: Path) -> int:
    return weight_bytes(*folder.glob("*.mlpackage"))


def ours(workspace: Workspace, size: str, bits: int, context: int = 0) -> Jobs:
    from bundle_spec import Session
    from llm_coreml.runtime.bundle import open_decoder

    folder = bundle(workspace, size, bits, context)
    decoder = open_decoder(Session(folder, engine=workspace.engine))

    def logits(start: int, end: int) -> Array:
        if not start:
            decoder.cache([])
        return decoder.logits(_IDS[:end])

    states = sum(
        2 * math.prod(state["shape"])
        for chain in filter(None, (decoder.steps, decoder.blocks))
        for stage in chain.stateful
        for state in chain.signature(stage)["states"].values()
    )
    stored = sum(file.stat().st_size for file in folder.glob("*.mlpackage/**/weight.bin"))
    allowed = {"allowed_mib": 1.2 * (stored + states) / _MIB + 200}
    return _jobs(logits, size, _step_bytes(folder), allowed)


def gguf(workspace: Workspace, size: str, kind: str) -> Path:
    dense, model = (workspace.root / f"smollm2-{size}" / f"{each}.gguf" for each in ("F16", kind))
    if not dense.exists():
        with appearing_whole(dense) as partial:
            in_new_process(write_f16, _checkpoint(workspace, size), partial)
    if not model.exists():
        with appearing_whole(model) as partial:
            in_new_process(llama_cpp.quantize, dense, partial, kind)
    return model


def llama(workspace: Workspace, size: str, kind: str, job: str) -> Jobs:
    (library, build), model = llama_cpp.load_library(), gguf(workspace, size, kind)

    def prepare(decoder: llama_cpp.LlamaCpp) -> Callable[[], Sample]:
        def logits(start: int, end: int) -> Array:
            return decoder.logits(_IDS[start:end], start, last_only=True)[0].copy()

        return _jobs(logits, size)[job]

    trials = 1 if job == "prompt" else 3
    return {job: llama_cpp.at_its_best(library, build, model, workspace.threads, prepare, trials)}


def one_pass(workspace: Workspace, size: str, bits: int) -> Jobs:
    """As many bytes as a step's weights, read by NumPy's product of a matrix and a vector."""
    rows = _step_bytes(bundle(workspace, size, bits)) // 2**12
    matrix, vector = np.ones((rows, 2**10), np.float32), np.ones(2**10, np.float32)

    def read() -> Sample:
        return Sample({"seconds": min(timed(lambda: matrix @ vector)[1] for _ in range(8))})

    return {"decode": read}


def _jobs(
    logits: Logits, size: str, read: int | None = None, others: dict[str, float] | None = None
) -> Jobs:
    steps = range(POSITION - _STEPS[size] // 2, POSITION + _STEPS[size] // 2)

    def decode() -> Sample:
        logits(0, steps[0])
        rows, seconds = timed(lambda: [logits(at, at + 1) for at in steps][-1])
        return Sample({"seconds": seconds / len(steps), **(others or {})}, rows, read)

    def prompt() -> Sample:
        rows, seconds = timed(lambda: logits(0, PROMPT))
        return Sample({"seconds": seconds, **(others or {})}, rows)

    logits(0, steps[0])
    return {"decode": decode, "prompt": prompt}


def _ours(size: str, bits: int, job: str = "decode", measure: str = "seconds") -> Figure:
    return Side(f"ours at {bits} bits", ours, (size, bits)).job(job, measure)


def _llama(size: str, kind: str, job: str = "decode") -> Figure:
    return Side(f"llama.cpp {kind}", llama, (size, kind, job)).job(job)


def _pass(size: str) -> Figure:
    return Side("one pass over its weights", one_pass, (size, 8)).job("decode")


def _decode(size: str, bits: int, suffix: str, peer: Figure, goal: float | None) -> Row:
    work = f"SmolLM2-{size.upper()} step, {bits} bits"
    return Row(
        f"smollm2-{size}-decode-{bits}{suffix}", work, _ours(size, bits), peer, goal, rounds=9
    )


def _memory(size: str, bits: int) -> Row:
    peak = _ours(size, bits, measure="peak_mib")
    limit = peak.side.job("decode", "allowed_mib", label="1.2 x weights and states + 200 MiB")
    work = f"SmolLM2-{size.upper()} memory, {bits} bits"
    return Row(f"smollm2-{size}-decode-{bits}-memory", work, peak, limit, 1)


_LONG = Side("ours", ours, ("135m", 16, LONG_CONTEXT)).job("decode")
_SHORT = _ours("135m", 16).side.job("decode", label="in a context of 512")

SMALL_ROWS = [
    _decode("135m", 16, "", _llama("135m", "F16"), 0.9),
    _decode("135m", 8, "", _llama("135m", "Q8_0"), 0.95),
    _decode("135m", 8, "-pass", _pass("135m"), 1.6),
    _memory("135m", 16),
    _memory("135m", 8),
    Row(
        "smollm2-135m-context",
        f"SmolLM2-135M step, context of {LONG_CONTEXT:,}",
        _LONG,
        _SHORT,
        1.1,
        rounds=9,
    ),
]
LARGE_ROWS = [
    _decode("1.7b", 8, "", _llama("1.7b", "Q8_0"), 0.95),
    _decode("1.7b", 8, "-pass", _pass("1.7b"), 1.3),
    _decode("1.7b", 4, "", _ours("1.7b", 8), 0.7),
    _decode("1.7b", 4, "-q4", _llama("1.7b", "Q4_0"), 0.9),
    _memory("1.7b", 8),
    _memory("1.7b", 4),
]
PROMPT_ROWS = [
    Row(
        f"smollm2-1.7b-prompt-{kind.lower()[:3].rstrip('_')}",
        f"SmolLM2-1.7B {PROMPT}-token prompt, 8 bits",
        _ours("1.7b", 8, "prompt"),
        _llama("1.7b", kind, "prompt"),
        goal,
        rounds=3,
    )
    for kind, goal in (("F16", 0.9), ("Q8_0", None))
]
