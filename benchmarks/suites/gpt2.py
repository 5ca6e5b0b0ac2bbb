"""Real GPT-2 as a zenz bundle: a 64-token prefill with every row of logits, then steps."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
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

PROMPT, STEPS, PREFILLS = 64, 16, 3
_COMPARED, _TRIALS = 4, 3  # last rows of logits; runs of each of a peer's settings
VARIANT = "stateful-fp16"
_IDS = np.random.default_rng(0).integers(0, 50_257, PROMPT + STEPS).tolist()


def bundle(workspace: Workspace) -> Path:
    options = ("--checkpoint", workspace.gpt2(), "--only", VARIANT)
    return workspace.bundle("gpt2", "zenz-coreml", *options)


def ours(workspace: Workspace) -> Jobs:
    from zenz_coreml.contract import VARIANTS
    from zenz_coreml.runtime.decoder import open_decoder

    package = bundle(workspace) / VARIANTS[VARIANT].path
    decoder = open_decoder(mlprogram.load(package, engine=workspace.engine))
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
    load = partial(llama_cpp.Decoder, library, model, workspace.threads)

    def prepared(decoder: llama_cpp.Decoder) -> Callable[[], Sample]:
        def logits(start: int, end: int) -> Array:
            return decoder.logits(_IDS[start:end], start)[-_COMPARED:].copy()

        return _jobs(logits)[job]

    def trial(settings: llama_cpp.Settings) -> float:
        with closing(load(settings)) as decoder:
            run = prepared(decoder)
            return min(run().measures["seconds"] for _ in range(_TRIALS))

    best = min(llama_cpp.SETTINGS, key=trial)
    run = prepared(load(best))
    return {job: lambda: replace(run(), setup=f"{build}; {best}")}


_OURS = Side("zenz-coreml", ours)
_UPSTREAM = Side("transformers fp32", upstream)
_WORK = {"decode": "GPT-2 decode step", "prefill": f"GPT-2 {PROMPT}-token prefill"}

ROWS = [
    Row(f"gpt2-{job}{suffix}", _WORK[job], _OURS.job(job), peer.job(job), goal)
    for job, goal_beside_upstream in (("decode", 0.55), ("prefill", 0.8))
    for suffix, peer, goal in (
        ("", _UPSTREAM, goal_beside_upstream),
        ("-f16", Side("llama.cpp F16", llama, ("F16", job)), 1),
        ("-q8", Side("llama.cpp Q8_0", llama, ("Q8_0", job)), None),
    )
]
