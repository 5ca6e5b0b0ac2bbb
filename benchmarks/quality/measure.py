"""One point of the table at a time. Each function here runs in a process of its own."""

import hashlib
import json
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.quality import llama_quantize
from benchmarks.workspace import Workspace, appearing_whole
from coreml_model_kit.defaults import COMPRESSION_RECORD
from coreml_model_kit.jobs import LogitParity, peak_memory_mib
from coreml_model_kit.llm_names import CALIBRATION_IDS, HIDDEN, LM_HEAD, LOGITS
from mlprogram.types import Array

WINDOW = 512

Figures = dict[str, Any]


@dataclass(frozen=True)
class Subject:
    """`texts` has ids [windows, WINDOW] for each kind of text."""

    checkpoint: Path
    folder: Path
    texts: Mapping[str, Array]
    workspace: Workspace

    @property
    def digest(self) -> str:
        """Of the texts, so that figures from other texts are not reused."""
        return hashlib.sha256(np.concatenate(list(self.texts.values())).data).hexdigest()[:8]

    def bundle(self, name: str) -> Path:
        return self.folder / f"bundle-{name}"

    def score(self, logits: Callable[[Array], Array]) -> Figures:
        figures = {}
        for kind, windows in self.texts.items():
            parity = LogitParity()
            for ids, expected in zip(windows, self.upstream(kind, "logits"), strict=True):
                parity.add(logits(ids), expected)
            figures[kind] = parity.figures()
        return figures

    def upstream(self, kind: str, what: str) -> Array:
        return np.load(self.folder / f"{kind}-{what}-{self.digest}.npy", mmap_mode="r")


def build(checkpoint: Path, bundle: Path, options: Mapping[str, Any]) -> Figures:
    import llm_coreml

    started = time.perf_counter()
    llm_coreml.build(bundle, checkpoint=checkpoint, **options)
    seconds = time.perf_counter() - started
    return {"seconds": seconds, "cpu_seconds": time.process_time(), "peak_mib": peak_memory_mib()}


def run_upstream(subject: Subject) -> Figures:
    from llm_coreml.reference import Reference

    reference = Reference(subject.checkpoint)
    for kind, windows in subject.texts.items():
        hidden, _, logits = zip(
            *(reference.run(ids, range(WINDOW)) for ids in windows.tolist()), strict=True
        )
        for what, values in (("hidden", hidden), ("logits", logits)):
            with appearing_whole(subject.folder / f"{kind}-{what}-{subject.digest}.npy") as partial:
                np.save(partial, values)
    return {"reference": reference.name}


def ours(subject: Subject, name: str) -> Figures:
    """Its size is that of every file that `build` wrote."""
    import llm_coreml

    bundle = subject.bundle(name)
    pipeline = llm_coreml.Pipeline(bundle, engine=subject.workspace.engine)
    record = json.loads((bundle / COMPRESSION_RECORD).read_bytes())
    size = sum(path.stat().st_size for path in bundle.rglob("*") if path.is_file())
    stored = {
        "bytes": size,
        "bits": record["stored_bits"],
        "table": record["weights"][LM_HEAD]["form"],
    }
    return stored | subject.score(lambda ids: pipeline.logits(ids.tolist()))


def theirs(subject: Subject, kind: str, texts_of: Path) -> Figures:
    """Its weights, run in fp32. llama.cpp itself would round the activations as well."""
    texts, threads = np.load(texts_of / CALIBRATION_IDS), subject.workspace.threads
    path = llama_quantize.quantized(subject.checkpoint, subject.folder, kind, texts, threads)

    import torch
    from transformers import AutoModelForCausalLM

    model: Any = AutoModelForCausalLM.from_pretrained(subject.checkpoint, dtype=torch.float32)
    with torch.inference_mode():
        for name, values in llama_quantize.dequantized(subject.checkpoint, path):
            model.get_parameter(name).copy_(torch.from_numpy(values))
        figures = subject.score(lambda ids: model(torch.tensor(ids[None])).logits[0].numpy())
    return {"bytes": path.stat().st_size, "bits": llama_quantize.layer_bits(path)} | figures


def head_alone(subject: Subject, is_calibrated: bool, texts_of: Path) -> Figures:
    """An int4 head, as Gemma's bundle has one, on upstream's hidden states."""
    import mlprogram
    from coreml_model_kit.converter import Forward, head_function, head_weight, save_package
    from llm_coreml.converter.config import Config
    from llm_coreml.converter.llama import Llama, Scales

    config, hidden = Config(subject.checkpoint), None
    weights = config.open_weights(subject.checkpoint, None)
    if is_calibrated:
        hidden = Forward(Llama(config, weights, Scales())).hidden(
            np.load(texts_of / CALIBRATION_IDS)
        )
    head = head_weight(weights.rows(LM_HEAD, np.arange(config.vocab_size)), 4, hidden)
    given = {
        ids.tobytes(): rows
        for kind, windows in subject.texts.items()
        for ids, rows in zip(windows, subject.upstream(kind, "hidden"), strict=True)
    }
    with tempfile.TemporaryDirectory() as scratch:
        save_package(path := Path(scratch, "head.mlpackage"), head_function(head, tokens=WINDOW))
        model = mlprogram.load(path, engine=subject.workspace.engine)
        return subject.score(
            lambda ids: model.predict({HIDDEN: np.array(given[ids.tobytes()][None])})[LOGITS][0]
        )
