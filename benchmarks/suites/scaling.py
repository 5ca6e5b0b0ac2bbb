"""Ten times the job, beside the job. Each size has its own process, so its own peak memory.

The models are the small stand-ins: at the real size, the graphs' time would hide any growth in the
code around them. The goal is ten times the time, and a tenth more for noise.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path

import bundle_spec
from benchmarks.rows import Jobs, Row, Sample, Side
from benchmarks.workspace import Workspace
from coreml_model_kit.jobs.benchmark import timed

_ENGLISH = "By noon the island had come into view, with its white houses and its single road. "
_RUSSIAN = "Я не знаю, заче он пришёл. Это стоит шесотдвацадсемь рублей.\n"


def _stand_in(workspace: Workspace, package: str) -> Path:
    return workspace.bundle(f"stand-ins/{package}", package, "--stand-in")


def _jobs(work: Callable[[int], object], size: int) -> Jobs:
    work(1)
    return {"work": lambda: Sample({"seconds": timed(lambda: work(size))[1]})}


def moss(workspace: Workspace, sentences: int) -> Jobs:
    from moss_tts_coreml import Pipeline

    pipeline = Pipeline(_stand_in(workspace, "moss-tts-coreml"), engine=workspace.engine)

    def speak() -> Sample:
        frames, seconds = timed(
            lambda: sum(len(c.codes) for c in pipeline.stream(_ENGLISH * sentences))
        )
        # Random weights end each sentence at random, so the time is scaled to 25 frames for each.
        return Sample({"seconds": seconds / frames * 25 * sentences})

    next(pipeline.stream(_ENGLISH))
    return {"work": speak}


def omnivoice(workspace: Workspace, sentences: int) -> Jobs:
    from omnivoice_coreml import Pipeline

    bundle = _stand_in(workspace, "omnivoice-coreml")
    pipeline = Pipeline(bundle, engine=workspace.engine, max_loaded=8)
    return _jobs(lambda count: sum(1 for _ in pipeline.stream(_ENGLISH * count)), sentences)


def gemma(workspace: Workspace, lines: int) -> Jobs:
    from gemma_ru_coreml import Pipeline

    pipeline = Pipeline(_stand_in(workspace, "gemma-ru-coreml"), engine=workspace.engine)

    def proofread(count: int) -> None:
        pipeline.proofread(_RUSSIAN * count, flags=["заче", "шесотдвацадсемь"])

    return _jobs(proofread, lines)


def files(workspace: Workspace, number: int) -> Jobs:
    def describe_and_check(count: int) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            bundle = Path(scratch, "bundle")
            with bundle_spec.create(bundle, name="many-files", version="1.0.0") as draft:
                for index in range(count):
                    draft.write_json(f"voices/{index}.json", {"tokens": [index] * 100})
            bundle_spec.validate(bundle)
            bundle_spec.diff(bundle, bundle)

    return _jobs(describe_and_check, number)


def _row(prepare: Callable[[Workspace, int], Jobs], size: int, unit: str, work: str) -> Row:
    large, small = (
        Side(f"{count} {unit}", prepare, (count,)).job("work") for count in (10 * size, size)
    )
    return Row(f"scale-{prepare.__name__}", f"{work} {large.side.label}", large, small, 11)


ROWS = [
    _row(moss, 2, "sentences", "MOSS speaks"),
    _row(omnivoice, 3, "sentences", "OmniVoice speaks"),
    _row(gemma, 4, "lines", "Gemma proofreads"),
    _row(files, 500, "files", "Write, validate and diff"),
]
