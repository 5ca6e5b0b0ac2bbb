"""Real GPT-2 as a zenz bundle: a 64-token prefill with every row of logits, then steps."""

from collections.abc import Callable
from pathlib import Path
from statistics import mean

import numpy as np

import mlprogram
from benchmarks import llama_cpp
from benchmarks.measures import weight_bytes
from benchmarks.rows import Jobs, Row, Sample, Side
from benchmarks.workspace import Workspace
from coreml_model_kit.jobs.benchmark import timed
from mlprogram.types import Array

PROMPT, STEPS, PREFILLS = 64, 32, 3
_COMPARED = 4  # last rows of logits
VARIANT = "stateful-fp16"
_IDS = np.random.default_rng(0).integers(0, 50_257, PROMPT + STEPS).tolist()


def bundle(workspace: Workspace, variant: str = VARIANT) -> Path:
    options = ("--checkpoint", workspace.gpt2(), "--only", variant)
    return workspace.bundle("gpt2" if variant == VARIANT else "gpt2-8bit", "zenz-coreml", *options)


def ours(workspace: Workspace, bits: int) -> Jobs:
    from zenz_coreml.contract import VARIANTS
    from zenz_coreml.runtime.scorer import open_scorer

    variant = VARIANT if bits == 16 else "stateful-8bit"
    package = bundle(workspace, variant) / VARIANTS[variant].path
    decoder = open_scorer(mlprogram.load(package, engine=workspace.engine))
    return _jobs(lambda start, end: decoder.logits(_IDS[:end], start), weight_bytes(package))


def upstream(workspace: Workspace) -> Jobs:
    import torch
    import transformers

    model = transformers.GPT2LMHeadModel.from_pretrained(workspace.gpt2(), dtype=torch.float32)
    cache = None

    def logits(start: int, end: int) -> Array:
        nonlocal cache
        cache = cache if start else transformers.DynamicCache()
        with torch.inference_mode():
            return model(torch.tensor([_IDS[start:end]]), cache).logits[0].numpy()

    return _jobs(logits)


def _jobs(logits: Callable[[int, int], Array], read: int | None = None) -> Jobs:
    """`logits(start, end)` computes those positions, with the earlier ones in its cache."""

    def prefill() -> Sample:
        rows, seconds = zip(
            *(timed(lambda: logits(0, PROMPT)) for _ in range(PREFILLS)), strict=True
        )
        return Sample({"seconds": mean(seconds)}, rows[0][-_COMPARED:], read)

    def decode() -> Sample:
        logits(0, PROMPT)
        rows, seconds = timed(lambda: [logits(at, at + 1) for at in range(PROMPT, len(_IDS))])
        return Sample({"seconds": seconds / STEPS}, np.concatenate(rows[-_COMPARED:]), read)

    decode()
    return {"prefill": prefill, "decode": decode}


def llama(workspace: Workspace, kind: str, job: str) -> Jobs:
    """One job, with the settings that prove fastest for it here."""
    library, build = llama_cpp.load_library()
    model = llama_cpp.write_gpt2(workspace, kind)

    def prepared(decoder: llama_cpp.LlamaCpp) -> Callable[[], Sample]:
        def logits(start: int, end: int) -> Array:
            return decoder.logits(_IDS[start:end], start)[-_COMPARED:].copy()

        return _jobs(logits)[job]

    return {job: llama_cpp.at_its_best(library, build, model, workspace.threads, prepared)}


def _rows(job: str, work: str, goals: tuple[float, float, float | None]) -> list[Row]:
    peers = {
        "": Side("transformers fp32", upstream),
        "-f16": Side("llama.cpp F16", llama, ("F16", job)),
        "-q8": Side("llama.cpp Q8_0", llama, ("Q8_0", job)),
    }
    return [
        Row(
            f"gpt2-{job}{suffix}",
            f"GPT-2 {work}, {bits} bits",
            Side(f"ours at {bits} bits", ours, (bits,)).job(job),
            peer.job(job),
            goal,
            rounds=9,
        )
        for (suffix, peer), bits, goal in zip(peers.items(), (16, 16, 8), goals, strict=True)
    ]


ROWS = [
    *_rows("decode", "step", (0.55, 0.9, 0.95)),
    *_rows("prefill", f"{PROMPT}-token prompt", (0.8, 1, None)),
]
