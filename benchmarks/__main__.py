"""Run this project beside its peers: `nox -s bench -- --help`."""

import argparse
import json
import logging
import os
import platform
import sys
from dataclasses import asdict
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, get_args

from benchmarks import chart, results, speculation
from benchmarks.measures import memory_bandwidth
from benchmarks.profiling import profile
from benchmarks.quality import run as quality
from benchmarks.rows import Row
from benchmarks.suites import SUITES
from benchmarks.workers import in_new_process, take_samples
from benchmarks.workspace import ROOT, Workspace
from coreml_model_kit.jobs.benchmark import describe_machine
from mlprogram import Engine
from mlprogram.engines.native.kernels import thread_count

_TABLES = [*quality.MODELS, *speculation.MODELS]
_LIBRARIES = {"coremltools", "numpy", "omnivoice", "torch", "transformers"}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="nox -s bench --",
        description="Time each row beside its peer, in turns, each side in its own process. "
        "A missed goal or a missing peer is reported; only a side that fails makes this exit 1.",
        epilog="rows: " + ", ".join([*(r.name for s in SUITES for r in s), *_TABLES]),
    )
    add, out = parser.add_argument, ROOT / "dist" / "bench"
    add("rows", nargs="*", metavar="ROW", help="a row's name, or how it begins (default: all)")
    add("--work", type=Path, default=out / "work", help="checkpoints and bundles, kept for reuse")
    add("--out", type=Path, default=out, help="where results.json and chart.svg go")
    add("--rounds", type=positive, help="rounds for every row (default: fewer for longer rows)")
    add("--threads", type=positive, default=thread_count(), help="for every side")
    add("--engine", default="native", choices=get_args(Engine))
    add("--prose", type=Path, metavar="FILE", help="a text for the quality rows, beside their chat")
    add("--profile", action="store_true", help="show where our side's time goes, with no peer")
    options = parser.parse_args()
    for prefix in options.rows:
        if not chosen([prefix]) and not chosen_models([prefix]):
            parser.error(f"no row begins with {prefix!r}; {parser.epilog}")
    return options


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def chosen(prefixes: list[str]) -> list[list[Row]]:
    wanted = tuple(prefixes or [""])
    suites = ([row for row in suite if row.name.startswith(wanted)] for suite in SUITES)
    return [rows for rows in suites if rows]


def chosen_models(prefixes: list[str]) -> list[str]:
    """For the tables. The large model takes up to an hour, and so runs only when it is named."""
    small = ["quality-135m", "speculation-135m"]
    return [name for name in _TABLES if name.startswith(tuple(prefixes or small))]


def describe(workspace: Workspace, bandwidth: float) -> dict[str, Any]:
    info = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    processor = info.partition("model name")[2].partition("\n")[0].strip("\t :")
    versions = {each.name: each.version for each in distributions() if each.name in _LIBRARIES}
    return {
        "machine": f"{processor or platform.processor()}, {describe_machine()}",
        "threads": workspace.threads,
        "engine": workspace.engine,
        "bandwidth_gb_s": round(bandwidth / 1e9, 1),
        "versions": dict(sorted(versions.items())),
    }


def main() -> int:
    options = parse()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    for library in ("OMP", "OPENBLAS", "MKL"):
        os.environ[f"{library}_NUM_THREADS"] = str(options.threads)
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # start-up is timed as users have it
    workspace = Workspace(options.work.absolute(), options.threads, options.engine)

    if options.profile:
        first_of_job: dict[object, Row] = {}
        for row in (row for suite in chosen(options.rows) for row in suite):
            first_of_job.setdefault((row.ours.side, row.ours.job), row)
        for row in first_of_job.values():
            print(f"{row.work}\n{in_new_process(profile, row.ours, workspace)}")
        return 0

    options.out.mkdir(parents=True, exist_ok=True)
    bandwidth = in_new_process(memory_bandwidth)
    setting, judged = describe(workspace, bandwidth), list[results.Result]()
    for rows in chosen(options.rows):
        samples = take_samples(rows, workspace, options.rounds)
        judged += [results.judge(row, samples, bandwidth) for row in rows]
        # After each suite, so that an interrupted run keeps what it has.
        saved = setting | {"rows": [asdict(result) for result in judged]}
        (options.out / "results.json").write_text(json.dumps(saved, indent=2) + "\n")
        (options.out / "chart.svg").write_text(chart.draw(judged, setting["machine"]))
    print(*(f"{key}: {value}" for key, value in setting.items()), sep="\n", end="\n\n")
    if judged:
        print(results.table(judged), end="\n\n")
    for name in chosen_models(options.rows):
        if name in speculation.MODELS:
            print(speculation.run(name, workspace), end="\n\n")
        else:
            print(quality.run(name, workspace, options.prose, options.out), end="\n\n")
    return int(any(result.verdict == "failed" for result in judged))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
