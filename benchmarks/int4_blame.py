"""Which matrices of an int4 SmolLM2 should stay at 8 bits, by `mlprogram.compare`.

python benchmarks/int4_blame.py TEXT FOLDER      # some pages of prose, and a folder to work in

The model takes Apple's route: exported from torch, converted, and compressed by coremltools. The
ranking comes from the start of the text. Its worth is measured on the rest, by running packages in
which some matrices have 8 bits: `v_proj`, which ranks worst; `k_proj`, which is as large and ranks
low; and the table, which is also the head, so that its error goes straight into the logits.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import mlprogram
from bundle_spec.metrics import kl_divergence
from mlprogram.internal import import_coremltools
from mlprogram.types import Array

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS, RANKING_CALLS, JUDGING_CALLS = 128, 2, 8

ct = import_coremltools()


class Logits(torch.nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.lm = AutoModelForCausalLM.from_pretrained(
            CHECKPOINT, dtype=torch.float32, attn_implementation="eager"
        )
        self.register_buffer("mask", torch.full((1, 1, TOKENS, TOKENS), -torch.inf).triu(1))
        self.register_buffer("positions", torch.arange(TOKENS)[None])

    def forward(self, ids: torch.Tensor) -> Any:
        given = {"attention_mask": self.mask, "position_ids": self.positions}
        return self.lm(ids, **given, use_cache=False).logits


def convert(path: Path) -> None:
    with torch.no_grad():
        program = torch.export.export(Logits().eval(), (torch.zeros(1, TOKENS, dtype=torch.int32),))
    model = ct.convert(
        program.run_decompositions({torch.ops.aten.alias.default: torch.clone}),  # it has no alias
        outputs=[ct.TensorType("logits")],
        minimum_deployment_target=ct.target.iOS18,
        skip_model_load=True,
    )
    model.save(str(path))


def compress(source: Path, name: str, wide: Iterable[str]) -> Path:
    """int4 in blocks of 32, but for the `wide` weights."""
    optimize = ct.optimize.coreml

    def integers(dtype: str) -> Any:
        return optimize.OpLinearQuantizerConfig(dtype=dtype, granularity="per_block", block_size=32)

    config = optimize.OptimizationConfig(
        op_type_configs={"linear": integers("int4"), "gather": integers("int4")},
        op_name_configs=dict.fromkeys(wide, integers("int8")),
    )
    if not (path := source.with_stem(name)).exists():
        model = ct.models.MLModel(str(source), skip_model_load=True)
        optimize.linear_quantize_weights(model, config).save(str(path))
    return path


def logits(path: Path, calls: list[dict[str, Array]]) -> Array:
    model = mlprogram.load(path, engine="numpy")
    return np.concatenate([model.predict(call)["logits"] for call in calls])


def main(text: Path, folder: Path) -> None:
    ids = AutoTokenizer.from_pretrained(CHECKPOINT)(text.read_text("utf-8")).input_ids
    rows = np.array(ids[: TOKENS * (RANKING_CALLS + JUDGING_CALLS)], np.int32)
    calls = [{"ids": row} for row in rows.reshape(-1, 1, TOKENS)]
    ranking, judging = calls[:RANKING_CALLS], calls[RANKING_CALLS:]
    if not (fp16 := folder / "fp16.mlpackage").exists():
        convert(fp16)
    int4 = compress(fp16, "int4", [])

    comparison = mlprogram.compare(fp16, int4, ranking)
    comparison.write_html(folder / "int4.html", title="SmolLM2-135M: int4 against fp16")
    print("worst:", *(op.layer for op in comparison.ops[:10]), sep="\n  ")
    by_kind = defaultdict(list)
    for op in comparison.ops:
        if op.weights and op.own_error:
            kind = re.search(r"[a-z]+_proj", op.weights[0])
            by_kind[kind[0] if kind else "table"].append(op)
    for name, ops in by_kind.items():
        errors = [op.own_error for op in ops]
        print(f"{name}: own error {np.median(errors):.1%} ({min(errors):.1%} to {max(errors):.1%})")

    expected = logits(fp16, judging)
    for kinds in ([], ["v_proj"], ["k_proj"], ["table"], ["table", "v_proj"]):
        wide = (op.weights[0] for kind in kinds for op in by_kind[kind])
        path = compress(fp16, "-".join(["int4", *kinds]), wide)
        found = logits(path, judging)
        kl = np.mean([kl_divergence(*pair) for pair in zip(found, expected, strict=True)])
        same = np.mean(found.argmax(-1) == expected.argmax(-1))
        size = mlprogram.count_cost(path)["main"].weight_bytes / 1e6
        print(f"{path.stem}: {size:.1f} MB, KL {kl:.3f}, first choice {same:.0%}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
