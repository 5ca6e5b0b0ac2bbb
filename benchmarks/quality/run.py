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

_PROSE_WINDOWS = 6
_HEAD_GOAL = 0.04

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Model:
    """For each type in `goals`, we build in its bytes, and aim for this share of its KL."""

    repository: str
    revision: str
    goals: Mapping[str, float]
    types: tuple[str, ...]
    has_head_rows: bool = False


_WIDTHS = (4, 8)  # the first one's texts calibrate llama.cpp too
_TYPES = (
    "IQ3_XS",
    "Q3_K_S",
    "Q3_K_M",
    "Q3_K_L",
    "IQ4_XS",
    "IQ4_NL",
    "Q4_0",
    "Q4_1",
    "Q4_K_S",
    "Q4_K_M",
)
_WIDER_TYPES = ("Q5_0", "Q5_1", "Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0")

MODELS = {
    "quality-135m": Model(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "12fd25f77366fa6b3b4b768ec3050bf629380bac",
        {"IQ4_NL": 0.5, "Q5_K_M": 0.5, "Q8_0": 0.75},
        # Its own choice leaves so narrow a table at 8 bits, so two more have it at 6.
        (*_TYPES, *_WIDER_TYPES, "Q4_K_S+Q5_1", "Q5_K_M+Q5_1"),
        has_head_rows=True,
    ),
    "quality-1.7b": Model(
        "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        "31b70e2e869a7173562077fd711b654946d38674",
        {"Q3_K_M": 0.75, "IQ4_XS": 0.75},
        (*_TYPES, "Q8_0"),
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

    def ours(key: str, label: str, **options: float) -> Figures:
        built = kept(f"build-{key}", measure.build, checkpoint, subject.bundle(key), options)
        return {"side": "ours", "label": label} | built | scored(f"ours-{key}", measure.ours, key)

    points += (ours(str(bits), f"--bits {bits}", bits=bits) for bits in _WIDTHS)
    calibrated = subject.bundle(str(_WIDTHS[0]))
    for kind in model.types:
        try:
            peer = scored(kind, measure.theirs, kind, calibrated)
        except (MissingError, ImportError) as error:
            notes.add(f"llama.cpp was not measured: {error}")
            continue
        points.append({"side": "llama.cpp", "label": kind} | peer)
        if share := model.goals.get(kind):
            limits = {text: share * peer[text]["mean_kl"] for text in subject.texts}
            points.append(ours(kind, f"--size of {kind}", size=peer["bytes"]) | {"goal": limits})
    points.sort(key=lambda point: point["bytes"])
    for method in ("rounded", "calibrated") if model.has_head_rows else ():
        figures = scored(f"head-{method}", measure.head_alone, method == "calibrated", calibrated)
        limit = {"goal": dict.fromkeys(subject.texts, _HEAD_GOAL)} if method == "calibrated" else {}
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
    lines = [
        ["", "MB", "Bits", *(f"KL, {kind}" for kind in kinds), "First choice", "Goal", "Build"]
    ]
    for point in points:
        verdict = ""
        if limits := point.get("goal"):
            missed = [kind for kind in kinds if not point[kind]["mean_kl"] <= limits[kind]]
            verdict = ", ".join(f"{limits[kind]:.2g}" for kind in kinds)
            verdict += f": missed on {' and '.join(missed)}" if missed else ": met"
        build = "{seconds:.0f} s ({cpu_seconds:.0f} s of CPU), {peak_mib:.0f} MiB"
        lines.append(
            [
                point["label"],
                f"{point['bytes'] / 1e6:.1f}" if "bytes" in point else "",
                f"{point['bits']:.2f}" if "bits" in point else "",
                *(f"{point[kind]['mean_kl']:.3g}" for kind in kinds),
                ", ".join(f"{point[kind]['top1']:.0%}" for kind in kinds),
                verdict,
                build.format_map(point) if "seconds" in point else "",
            ]
        )
    return markdown(lines)
