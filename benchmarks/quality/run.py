"""Which points are measured for each model, and the table that shows them."""

import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.quality import chart, measure
from benchmarks.quality.measure import WINDOW, Figures, Subject
from benchmarks.results import markdown
from benchmarks.rows import MissingError
from benchmarks.workers import in_new_process
from benchmarks.workspace import Workspace
from mlprogram.types import Array

_PROSE_WINDOWS = 3
_HEAD_GOAL = 0.04

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Model:
    """`goals` has, for each of our widths, the type whose KL it should not exceed."""

    repository: str
    revision: str
    goals: Mapping[float, str]
    others: tuple[str, ...]
    has_head_rows: bool = False


MODELS = {
    "quality-135m": Model(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "12fd25f77366fa6b3b4b768ec3050bf629380bac",
        {8: "Q8_0", 6: "Q5_K_M", 4.5: "IQ4_NL", 4: "Q4_0"},
        ("Q4_K_M",),
        has_head_rows=True,
    ),
    "quality-1.7b": Model(
        "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        "31b70e2e869a7173562077fd711b654946d38674",
        {8: "Q8_0", 4: "Q4_0"},
        ("Q3_K_M", "IQ4_XS"),
    ),
}


def run(name: str, workspace: Workspace, prose: Path | None, out: Path) -> str:
    """Write `<name>.json` and `<name>.svg`, and return the table."""
    model, folder = MODELS[name], workspace.root / name
    try:
        checkpoint = workspace.download(model.repository, model.revision)
    except MissingError as error:
        return f"{name} was not measured: {error}"
    folder.mkdir(parents=True, exist_ok=True)
    subject = Subject(checkpoint, folder, _texts(checkpoint, prose), workspace)
    points, notes = list[Figures](), set[str]()

    def kept(key: str, function: Callable[..., Figures], *arguments: Any) -> Figures:
        if not (path := folder / f"{key}.json").exists():
            _log.info("%s: %s", name, key)
            path.write_text(json.dumps(in_new_process(function, *arguments)))
        return json.loads(path.read_bytes())

    def scored(key: str, function: Callable[..., Figures], *arguments: Any) -> Figures:
        kept(f"upstream-{subject.digest}", measure.run_upstream, subject)
        return kept(f"{key}-{subject.digest}", function, subject, *arguments)

    for bits, goal in model.goals.items():
        built = kept(f"build-{bits:g}", measure.build, checkpoint, subject.bundle(bits), bits)
        point = {"side": "ours", "label": f"--bits {bits:g}", "goal": goal}
        points.append(point | built | scored(f"ours-{bits:g}", measure.ours, bits))
    calibrated = subject.bundle(min(model.goals))
    for kind in (*model.goals.values(), *model.others):
        try:
            point = {"side": "llama.cpp", "label": kind}
            points.append(point | scored(kind, measure.theirs, kind, calibrated))
        except (MissingError, ImportError) as error:
            notes.add(f"llama.cpp was not measured: {error}")
    for method in ("rounded", "calibrated") if model.has_head_rows else ():
        figures = scored(f"head-{method}", measure.head_alone, method == "calibrated", calibrated)
        limit = {"goal": _HEAD_GOAL} if method == "calibrated" else {}
        points.append({"side": "head", "label": f"int4 head alone, {method}"} | limit | figures)

    kinds = list(subject.texts)
    (out / f"{name}.json").write_text(json.dumps(points, indent=2) + "\n")
    (out / f"{name}.svg").write_text(chart.draw(points, kinds, model.repository))
    return "\n\n".join([model.repository, table(points, kinds), *notes])


def _texts(checkpoint: Path, prose: Path | None) -> dict[str, Array]:
    """The conversation that `verify` uses, and windows from all over a file. Neither calibrates."""
    from coreml_model_kit.runtime import Vocabulary
    from llm_coreml import samples

    vocabulary = Vocabulary(checkpoint)
    texts = {"conversation": np.array([samples.for_verify(vocabulary, None, WINDOW)])}
    if prose is None:
        return texts
    ids = vocabulary.tokenizer.encode(prose.read_text(encoding="utf-8"))
    if len(ids) < (_PROSE_WINDOWS + 1) * WINDOW:
        raise SystemExit(f"{prose}: expected {(_PROSE_WINDOWS + 1) * WINDOW} tokens or more.")
    starts = np.linspace(0, len(ids) - WINDOW, _PROSE_WINDOWS + 1).astype(int)[1:]
    return {"prose": np.array([ids[start : start + WINDOW] for start in starts])} | texts


def table(points: list[Figures], kinds: list[str]) -> str:
    """Markdown. A goal is met only if it is on every kind of text."""
    peers = {point["label"]: point for point in points}
    lines = [["", "Bits", *(f"KL, {kind}" for kind in kinds), "First choice", "Goal", "Build"]]
    for point in points:
        goal, verdict = point.get("goal"), ""
        if goal in peers or isinstance(goal, float):
            limits = {k: peers[goal][k]["mean_kl"] if goal in peers else goal for k in kinds}
            missed = [kind for kind in kinds if not point[kind]["mean_kl"] <= limits[kind]]
            verdict = f"{goal}: " + (f"missed on {' and '.join(missed)}" if missed else "met")
        build = "{seconds:.0f} s ({cpu_seconds:.0f} s of CPU), {peak_mib:.0f} MiB"
        lines.append(
            [
                point["label"],
                f"{point['bits']:.2f}" if "bits" in point else "",
                *(f"{point[kind]['mean_kl']:.3g}" for kind in kinds),
                ", ".join(f"{point[kind]['top1']:.0%}" for kind in kinds),
                verdict,
                build.format_map(point) if "seconds" in point else "",
            ]
        )
    return markdown(lines)
