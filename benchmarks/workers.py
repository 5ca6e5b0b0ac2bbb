"""Sides in their own processes, taking turns, so that a drift in the machine's speed hits all."""

import logging
import multiprocessing
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from benchmarks.rows import Jobs, MissingError, Row, Sample, Side
from benchmarks.workspace import Workspace
from coreml_model_kit.jobs.benchmark import peak_memory_mib

_T = TypeVar("_T")
_SETTLING_SECONDS = 0.25  # thread pools spin for a while after their last task

_log = logging.getLogger(__name__)
_jobs: dict[str, Callable[[], Sample]] = {}  # in a worker, its side's


@dataclass
class Samples:
    """Each job's runs, round by round, and why each side that dropped out did."""

    runs: dict[tuple[Side, str], list[Sample]] = field(default_factory=dict)
    missing: dict[Side, str] = field(default_factory=dict)
    failed: dict[Side, str] = field(default_factory=dict)


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def in_new_process(function: Callable[..., _T], *arguments: Any) -> _T:
    with new_process() as process:
        return process.submit(function, *arguments).result()


def take_samples(rows: Sequence[Row], workspace: Workspace, rounds: int | None) -> Samples:
    """Run the rows' jobs in rounds. Every other round goes in reverse order."""
    wanted: dict[tuple[Side, str], int] = {}
    for row in rows:
        for figure in row.figures:
            job = figure.side, figure.job
            wanted[job] = rounds or max(wanted.get(job, 0), row.rounds)

    samples = Samples(runs={job: [] for job in wanted})
    with ExitStack() as stack:
        processes = {side: stack.enter_context(new_process()) for side, _ in dict.fromkeys(wanted)}

        def ask(side: Side, function: Callable[..., _T], *arguments: Any) -> _T | None:
            if side in samples.missing or side in samples.failed:
                return None
            try:
                return processes[side].submit(function, *arguments).result()
            except (MissingError, ImportError) as error:
                samples.missing[side] = str(error)
            except Exception as error:  # the other rows are still worth their minutes
                _log.exception("%s failed", side.label)
                samples.failed[side] = f"{type(error).__name__}: {error}"
            return None

        for side in processes:
            _log.info("Preparing %s", side.label)
            ask(side, _prepare, side, workspace)
        for number in range(max(wanted.values())):
            due = [job for job, count in wanted.items() if number < count]
            for side, name in due[:: -1 if number % 2 else 1]:
                time.sleep(_SETTLING_SECONDS)
                if sample := ask(side, _run, name):
                    _log.info("%s, %s: %.4g s", side.label, name, sample.measures["seconds"])
                    samples.runs[side, name].append(sample)
    return samples


def prepare_quietly(side: Side, workspace: Workspace) -> Jobs:
    sys.stdout = sys.stderr  # stdout is for the table
    logging.disable(logging.WARNING)  # such as the notice that a bundle is a stand-in
    return side.prepare(workspace, *side.arguments)


def _prepare(side: Side, workspace: Workspace) -> None:
    _jobs.update(prepare_quietly(side, workspace))


def _run(name: str) -> Sample:
    sample = _jobs[name]()
    return replace(sample, measures={"peak_mib": peak_memory_mib()} | sample.measures)
