"""MOSS at the real size: a sentence's prompt, then four seconds of sampled speech, streamed."""

import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks.measures import weight_bytes
from benchmarks.rows import Jobs, Limit, Row, Sample, Side
from benchmarks.workspace import Workspace
from mlprogram.types import Array

_TEXT = "The weather is nice today."
_FRAMES, _FRAME_SECONDS = 50, 0.08


def _checkpoints(workspace: Workspace) -> tuple[Path, Path]:
    folder = workspace.random_checkpoint("moss", "moss-tts-coreml")
    return folder / "tts", folder / "codec"


def ours(workspace: Workspace) -> Jobs:
    from moss_tts_coreml import Pipeline, contract

    speech, codec = _checkpoints(workspace)
    bundle = workspace.bundle("moss", "moss-tts-coreml", "--checkpoint", speech, "--codec", codec)
    pipeline = Pipeline(bundle, engine=workspace.engine)
    calls = [contract.GLOBAL_DECODER, contract.CODEC_DECODER, *[contract.LOCAL_DECODER] * 17]
    sizes = {graph: weight_bytes(bundle / f"{graph}.mlpackage") for graph in set(calls)}

    def stream() -> Iterator[Array]:
        # Random weights would end the speech at random. At this temperature they never do.
        return (chunk.audio for chunk in pipeline.stream(_TEXT, text_temperature=0))

    return _jobs(stream, _FRAMES * sum(map(sizes.__getitem__, calls)))


def cached_torch(workspace: Workspace) -> Jobs:
    from benchmarks.cached_moss import CachedMoss

    model = CachedMoss(*_checkpoints(workspace))
    return _jobs(lambda: model.stream(_TEXT))


def _jobs(stream: Callable[[], Iterator[Array]], read: int | None = None) -> Jobs:
    def speak() -> Sample:
        start = time.perf_counter()
        timeline = [(audio, time.perf_counter() - start) for audio in islice(stream(), _FRAMES)]
        frames, times = zip(*timeline, strict=True)
        measures = {"seconds": times[_FRAMES - 1], "first_audio_seconds": times[0]}
        # Only the first frames: after one near tie, two samplers go their own ways.
        return Sample(measures, np.concatenate(frames[:3]), read)

    list(islice(stream(), 2))
    return {"speak": speak}


_OURS, _TORCH = Side("moss-tts-coreml", ours), Side("torch with KV caches", cached_torch)
_SPEECH, _FIRST = _OURS.job("speak"), _OURS.job("speak", "first_audio_seconds")
_WORK = "MOSS, 4 s of speech"

ROWS = [
    Row(
        "moss-real-time",
        _WORK,
        _SPEECH,
        Limit("real time", _FRAMES * _FRAME_SECONDS),
        0.8,
        rounds=5,
    ),
    Row("moss-first-audio", "MOSS, first audio", _FIRST, Limit("400 ms", 0.4), 1, rounds=5),
    Row("moss-torch", _WORK, _SPEECH, _TORCH.job("speak"), 0.3, rounds=5),
]
