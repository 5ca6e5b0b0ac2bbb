"""From a new interpreter to the first token of real GPT-2, and out again. Files are cached."""

import sys
from pathlib import Path

from benchmarks.measures import run_command
from benchmarks.rows import Jobs, Row, Sample, Side
from benchmarks.suites import gpt2
from benchmarks.workspace import Workspace

_OURS = """
import sys, zenz_coreml
pipeline = zenz_coreml.Pipeline(sys.argv[1], variant=sys.argv[2], engine=sys.argv[3])
print(ascii(pipeline.convert("キョウハイイテンキデスネ", max_tokens=1).text))
"""
_UPSTREAM = """
import sys, torch, transformers
tokenizer = transformers.GPT2Tokenizer.from_pretrained(sys.argv[1])
model = transformers.GPT2LMHeadModel.from_pretrained(sys.argv[1], dtype=torch.float32)
prompt = tokenizer("\\uee00キョウハイイテンキデスネ\\uee01", return_tensors="pt")
with torch.inference_mode():
    logits = model(**prompt).logits
print(ascii(tokenizer.decode(logits[0, -1].argmax())))
"""


def ours(workspace: Workspace) -> Jobs:
    return _jobs(_OURS, gpt2.bundle(workspace), gpt2.VARIANT, workspace.engine)


def upstream(workspace: Workspace) -> Jobs:
    return _jobs(_UPSTREAM, workspace.gpt2())


def _jobs(script: str, *arguments: str | Path) -> Jobs:
    def start() -> Sample:
        return Sample(run_command(sys.executable, "-c", script, *arguments)[1])

    start()
    return {"start": start}


ROWS = [
    Row(
        "start-up",
        "Start to first result",
        Side("zenz-coreml", ours).job("start"),
        Side("transformers fp32", upstream).job("start"),
        0.3,
        rounds=3,
    )
]
