"""What `fix` does for trained models that Apple's converter made with its defaults.

python benchmarks/repairs.py FOLDER [MODEL...]      # a folder to work in. Speech needs espeak-ng.

Each model is converted from `torch.jit.trace` and from `torch.export`, and repaired on two inputs.
Both packages then run in emulated fp16 on five other inputs, beside torch in fp32.
"""

import math
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr
import torch
import transformers

import mlprogram
from bundle_spec.metrics import cosine
from mlprogram.internal import import_coremltools
from mlprogram.types import Array

TEXTS = (
    "The quick brown fox jumps over the lazy dog near the river bank, and then sleeps.",
    "translate English to German: The house is wonderful, and the garden behind it is very large.",
    "summarize: Prices rose 4.5% in March, officials said on Tuesday; analysts had expected less!",
    "def add(a, b): return a + b  # the simplest function",
    "Hi.",
    "Who wrote War and Peace? It was published in 1869, and is regarded as a very fine novel.",
    "premise: A man inspects a uniform. hypothesis: The man is sleeping. Does it follow? Explain.",
)
SEEN, TOKENS, SAMPLES = 2, 32, 32_000
LEAST = torch.finfo(torch.float32).min
CHECKPOINTS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "t5": "google-t5/t5-small",
    "flan-t5": "google/flan-t5-small",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "wav2vec2": "facebook/wav2vec2-base-960h",
}
Call = dict[str, Array]

ct = import_coremltools()


class Text(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, name: str) -> None:
        super().__init__()
        kinds = {"smollm2": transformers.AutoModelForCausalLM, "minilm": transformers.AutoModel}
        self.model = kinds.get(name, transformers.T5EncoderModel).from_pretrained(
            CHECKPOINTS[name], dtype=torch.float32, attn_implementation="eager"
        )
        self.model.config.use_cache = False
        future = torch.full((1, 1, TOKENS, TOKENS), LEAST if name == "smollm2" else 0.0).triu(1)
        self.register_buffer("future", future)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> Any:
        padding = (1.0 - mask[:, None, None, :].float()) * LEAST
        return self.model(ids, attention_mask=torch.minimum(self.future, padding))[0]


class Speech(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = transformers.Wav2Vec2ForCTC.from_pretrained(
            CHECKPOINTS[name], attn_implementation="eager"
        )

    def forward(self, audio: torch.Tensor) -> Any:
        return self.model(audio).logits


def tokenized(name: str) -> Iterator[Call]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHECKPOINTS[name], padding_side="right")
    for text in TEXTS:
        row = tokenizer([text], padding="max_length", truncation=True, max_length=TOKENS)
        ids, mask = (np.array(row[key], np.int32) for key in ("input_ids", "attention_mask"))
        yield {"ids": ids, "mask": mask}


def spoken(folder: Path) -> Iterator[Call]:
    for index, text in enumerate(TEXTS):
        voice, file = ("en-us", "en-gb+f3", "en+m5")[index % 3], folder / "speech.wav"
        subprocess.run(["espeak-ng", "-v", voice, "-w", file, text], check=True)
        samples = soxr.resample(*soundfile.read(file, dtype="float32"), 16_000)[:SAMPLES]
        samples = np.pad(samples, (0, SAMPLES - len(samples)))
        yield {"audio": ((samples - samples.mean()) / samples.std())[None]}


def exported(network: Any, example: tuple[Any, ...]) -> Any:
    """Without the two ops that coremltools 9.0 lacks."""
    aten = torch.ops.aten
    return torch.export.export(network, example).run_decompositions(
        {
            aten.alias.default: torch.clone,
            aten.where.ScalarOther: lambda test, x, y: torch.where(test, x, torch.full_like(x, y)),
        }
    )


def traced(network: Any, example: tuple[Any, ...]) -> Any:
    return torch.jit.trace(network, example, check_trace=False)


def convert_int(context: Any, node: Any) -> None:
    """coremltools 9.0 calls int() on an array of one value, which NumPy refuses from 2.4."""
    value = np.asarray(context[node.inputs[0]].val).item()
    context.add(ct.converters.mil.Builder.const(val=int(value), name=node.name))


ct.converters.mil.register_torch_op(convert_int, torch_alias=["int"], override=True)


def score(package: Path, calls: list[Call], expected: list[Array]) -> str:
    trace = mlprogram.Trace()
    model = mlprogram.load(package, trace=trace)
    cosines = [cosine(model.predict(c)["y"], e) for c, e in zip(calls, expected, strict=True)]
    worst = "NaN" if any(map(math.isnan, cosines)) else f"{min(cosines):.5f}"
    return f"{len(trace.faults)} | {worst}"


def measure(name: str, folder: Path, capture: Callable[..., Any]) -> str:
    is_speech = name == "wav2vec2"
    network = (Speech if is_speech else Text)(name).eval()
    calls = list(spoken(folder) if is_speech else tokenized(name))
    tensors = [tuple(map(torch.from_numpy, call.values())) for call in calls]
    expected = [network(*each).numpy() for each in tensors]
    package = folder / f"{name}-{capture.__name__}.mlpackage"
    if not package.exists():
        inputs = [ct.TensorType(k, v.shape, dtype=v.dtype.type) for k, v in calls[0].items()]
        program = capture(network, tensors[0])
        ct.convert(program, inputs=inputs, outputs=[ct.TensorType("y")]).save(str(package))
    for index, (call, result) in enumerate(zip(calls, expected, strict=True)):
        np.savez(folder / f"{name}-in{index}.npz", **call)  # type: ignore[arg-type]
        np.savez(folder / f"{name}-out{index}.npz", y=result)

    repaired, start = package.with_stem(f"{package.stem}-{time.time_ns()}"), time.perf_counter()
    repair = mlprogram.fix(package, calls[:SEEN], out=repaired)
    seconds = time.perf_counter() - start
    before = score(package, calls[SEEN:], expected[SEEN:])
    after = score(repaired, calls[SEEN:], expected[SEEN:]) if repair.passed else "not repaired |"
    rewrites = ", ".join(dict.fromkeys(change.rewrite for change in repair.changes))
    return f"| {name}, {capture.__name__} | {before} | {rewrites} | {after} | {seconds:.1f} |"


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    (work := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    print("| Model | Faults | Least cosine | Rewrites | Faults | Least cosine | Seconds |")
    for model in sys.argv[2:] or CHECKPOINTS:
        for way in (traced, exported):
            print(measure(model, work, way), flush=True)
