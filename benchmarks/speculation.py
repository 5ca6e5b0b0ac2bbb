"""Guesses on a trained chat model: tokens a call as on a device, and time on this machine."""

import json
import logging
import subprocess
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import proofreading_time
from benchmarks.rows import MissingError
from benchmarks.speculation_jobs import KINDS, Kind
from benchmarks.suites import smollm2
from benchmarks.workspace import Workspace
from coreml_model_kit.jobs.benchmark import timed
from coreml_model_kit.llm_names import Rows
from llm_coreml import Pipeline
from mlprogram import Engine

MODELS = {"speculation-135m": "135m", "speculation-1.7b": "1.7b"}
_MOST_TOKENS = 96
_LOOP_WORDS = 6  # a reply that has a run of this many words twice is taken to loop

_log = logging.getLogger(__name__)


def run(name: str, workspace: Workspace) -> str:
    # Calibration also seeds the guesses, but would double the large model's wait.
    bundle = smollm2.bundle(workspace, MODELS[name], 8, is_calibrated=MODELS[name] == "135m")
    tables = [table(bundle, workspace.engine)]
    try:
        tables.append(beside_llama_cpp(workspace, MODELS[name], bundle))
    except MissingError as error:
        _log.warning("%s", error)
    return "\n\n".join(tables)


def beside_llama_cpp(workspace: Workspace, size: str, bundle: Path) -> str:
    _warm_up(pipeline := Pipeline(bundle, engine=workspace.engine))
    prompts = KINDS["proofreading"].prompts
    return proofreading_time.table(workspace, size, pipeline, prompts, _MOST_TOKENS)


def table(bundle: Path, engine: Engine) -> str:
    headings = ["Work", "Replies", "Tokens a call at 16 rows", "Goal"]
    headings += ["Time by default, beside `--rows 1`", "The same, served", "Same text"]
    lines = [f"| {' | '.join(headings)} |", "|---" * len(headings) + "|"]
    served = {rows: Pipeline(bundle, engine=engine, rows=rows) for rows in (1, 16)}
    served_auto = Pipeline(bundle, engine=engine)
    for pipeline in (*served.values(), served_auto):
        _warm_up(pipeline)
    for work, kind in KINDS.items():
        _log.info("%s", work)
        total = _measure(bundle, engine, kind, served[1], served[16], served_auto)
        count = total["replies"]
        cells = [work, f"{count:g} of {len(kind.prompts)}"]
        if count:
            cells += [f"{total['tokens'] / total['calls']:.2f}", f"{kind.goal:g}"]
            cells += [
                f"{total[f'{how} auto'] / total[f'{how} plain']:.2f}" for how in ("new", "served")
            ]
            cells.append(f"{total['same']:g}")
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _warm_up(pipeline: Pipeline) -> None:
    """As a server is after its first requests: every function has been loaded and planned."""
    decoder = pipeline._decoder
    decoder.share(lambda: None)
    for chain in filter(None, (*decoder.widths.values(), decoder.blocks)):
        hidden = chain.run(chain.chunks, [0], 0)
        chain.logits(hidden)


def _measure(
    bundle: Path, engine: Engine, kind: Kind, plain: Pipeline, device: Pipeline, auto: Pipeline
) -> dict[str, float]:
    """Each reply starts with no cache, and with no guesses but those that the build seeded."""
    total: dict[str, float] = defaultdict(float)
    options: dict[str, Any] = {"temperature": 0, "max_tokens": _MOST_TOKENS} | kind.options
    for prompt in kind.prompts:
        for pipeline in (plain, device, auto):
            pipeline.reset()
        expected, seconds = timed(partial(plain.chat, prompt, **options))
        if _loops(expected.text):
            continue
        total["served plain"] += seconds
        found, seconds = timed(partial(auto.chat, prompt, **options))
        total["served auto"] += seconds
        turns: list[Rows] = [1, "auto"] if total["replies"] % 2 else ["auto", 1]
        for rows in turns:
            name = "new plain" if rows == 1 else "new auto"
            total[name] += _from_the_start(bundle, engine, rows, prompt, options)
        wide = device.chat(prompt, **options)
        total["replies"] += 1
        total["same"] += expected == found == wide
        total["tokens"] += wide.tokens + (wide.stop_reason == "end")
        total["calls"] += wide.steps
    return total


def _from_the_start(
    bundle: Path, engine: Engine, rows: Rows, prompt: str, options: dict[str, Any]
) -> float:
    """Seconds for one command, in a new process."""
    command: list[str | Path] = [
        Path(sys.executable).with_name("llm-coreml"),
        "chat",
        bundle,
        prompt,
    ]
    command += ["--engine", engine, f"--rows={rows}", "--temperature=0"]
    with tempfile.NamedTemporaryFile("w", suffix=".json") as schema:
        if "schema" in options:
            print(json.dumps(options["schema"]), file=schema, flush=True)
            command.append(f"--schema={schema.name}")
        command.append(f"--max-tokens={_MOST_TOKENS}")
        return timed(partial(subprocess.run, command, check=True, capture_output=True))[1]


def _loops(text: str) -> bool:
    words = text.split()
    runs = [tuple(words[at : at + _LOOP_WORDS]) for at in range(len(words) - _LOOP_WORDS + 1)]
    return len(set(runs)) < len(runs)
