"""Gemma 4 E2B at the real size. The two sides together need 13 GiB of memory."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.measures import weight_bytes
from benchmarks.rows import Jobs, Limit, Row, Sample, Side
from benchmarks.workspace import Workspace
from coreml_model_kit.jobs.benchmark import timed
from mlprogram.types import Array

_PROMPT, _PAST, _STEPS = 512, 32, 4
_IDS = np.random.default_rng(0).integers(0, 256, _PROMPT).tolist()


def _folders(workspace: Workspace) -> tuple[Path, Path]:
    checkpoint = workspace.random_checkpoint("gemma", "gemma-ru-coreml")
    return checkpoint, workspace.bundle("gemma", "gemma-ru-coreml", "--checkpoint", checkpoint)


def ours(workspace: Workspace) -> Jobs:
    from gemma_ru_coreml.runtime.bundle import open_bundle, open_decoder

    session = open_bundle(_folders(workspace)[1], workspace.engine, None)
    steps, blocks = open_decoder(session, "never"), open_decoder(session, "always")
    graphs = [*(stage.graph for stage in steps.steps.chunks), "head"]
    read = weight_bytes(*map(session.model_path, graphs))

    def prefill() -> Sample:
        """With the hand-off of the states to the decode chunks."""
        blocks.reset()
        return Sample({"seconds": timed(lambda: blocks.cache(_IDS))[1]})

    prefill()
    jobs = _jobs(lambda: steps.cache(_IDS[:_PAST]), lambda end: steps.logits(_IDS[:end]), read)
    return {**jobs, "prefill": prefill}


def upstream(workspace: Workspace) -> Jobs:
    import torch
    import transformers

    from gemma_ru_coreml.contract import NEW_TO_OLD
    from gemma_ru_coreml.reference import Reference

    checkpoint, bundle = _folders(workspace)
    model, cache = Reference(checkpoint, np.load(bundle / NEW_TO_OLD)).model, None

    def logits(start: int, end: int) -> Array:
        nonlocal cache
        cache = cache if start else transformers.DynamicCache(config=model.config)
        with torch.inference_mode():
            outputs = model(torch.tensor([_IDS[start:end]]), cache=cache, logits_to_keep=1)
        return outputs.logits[0, 0].numpy()

    return _jobs(lambda: logits(0, _PAST), lambda end: logits(end - 1, end))


def _jobs(
    rewind: Callable[[], object], step: Callable[[int], Array], read: int | None = None
) -> Jobs:
    def decode() -> Sample:
        rewind()
        rows, seconds = timed(lambda: [step(_PAST + 1 + count) for count in range(_STEPS)])
        # Later steps would cost a little more, as they attend to more.
        measures = {"seconds": seconds / _STEPS, "prompt_seconds": seconds / _STEPS * _PROMPT}
        return Sample(measures, np.stack(rows), read)

    decode()
    return {"decode": decode}


_OURS, _UPSTREAM = Side("gemma-ru-coreml", ours), Side("transformers fp32", upstream)
_DECODE, _MEMORY = _OURS.job("decode"), _OURS.job("decode", "peak_mib")
_BY_STEPS = _OURS.job("decode", "prompt_seconds", label=f"{_PROMPT} x a full step")

ROWS = [
    Row("gemma-decode", "Gemma decode step", _DECODE, _UPSTREAM.job("decode"), 0.25, rounds=5),
    Row("gemma-memory", "Gemma, peak memory", _MEMORY, Limit("3 GiB", 3 * 1024), 1, rounds=5),
    Row(
        "gemma-prefill",
        f"Gemma {_PROMPT}-token prompt",
        _OURS.job("prefill"),
        _BY_STEPS,
        0.1,
        rounds=2,
    ),
]
