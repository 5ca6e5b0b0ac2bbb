"""Real GPT-2 as a zenz bundle: a 64-token prefill with every row of logits, then steps."""

import json
from collections.abc import Callable
from pathlib import Path
from statistics import mean

import numpy as np

import mlprogram
from benchmarks import llama_cpp
from benchmarks.measures import run_command, weight_bytes
from benchmarks.rows import Jobs, Row, Sample, Side
from benchmarks.workspace import Workspace
from coreml_model_kit.measuring import timed
from mlprogram.arrays import Array

PROMPT, STEPS, PREFILLS = 64, 16, 3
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
        return Sample({"seconds": mean(seconds)}, rows[0][-4:], read)

    def decode() -> Sample:
        logits(0, PROMPT)
        rows, seconds = timed(lambda: [logits(at, at + 1) for at in range(PROMPT, len(_IDS))])
        return Sample({"seconds": seconds / STEPS}, np.concatenate(rows[-4:]), read)

    decode()
    return {"prefill": prefill, "decode": decode}


def llama(workspace: Workspace, kind: str) -> Jobs:
    """`llama-bench` warms up and times itself."""
    program = llama_cpp.find_benchmark(workspace)
    model = llama_cpp.write_gpt2(workspace, kind)

    def run(options: str, share: int) -> Sample:
        common = ("-m", model, "-t", str(workspace.threads), "-ngl", "0", "-o", "json")
        printed, measures = run_command(program, *common, *options.split())
        return Sample(measures | {"seconds": json.loads(printed)[0]["avg_ns"] / 1e9 / share})

    return {
        # Without -embd it would compute the last row of logits alone.
        "prefill": lambda: run(f"-p {PROMPT} -n 0 -r {PREFILLS} -embd 1", 1),
        "decode": lambda: run(f"-p 0 -n {STEPS} -d {PROMPT} -r 1", STEPS),
    }


_OURS = Side("zenz-coreml", ours)
_UPSTREAM = Side("transformers fp32", upstream)
_F16, _Q8 = (Side(f"llama.cpp {kind}", llama, (kind,)) for kind in ("F16", "Q8_0"))
_WORK = {"decode": "GPT-2 decode step", "prefill": f"GPT-2 {PROMPT}-token prefill"}

ROWS = [
    Row(f"gpt2-{job}{suffix}", _WORK[job], _OURS.job(job), peer.job(job), goal)
    for job, goal_beside_upstream in (("decode", 0.55), ("prefill", 0.8))
    for suffix, peer, goal in (
        ("", _UPSTREAM, goal_beside_upstream),
        ("-f16", _F16, 1),
        ("-q8", _Q8, None),
    )
]
