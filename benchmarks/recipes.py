"""What each model's compression costs on trained weights. The bounds of `verify` come from here.

python benchmarks/recipes.py CALIBRATION_TEXT EVALUATION_TEXT

The models' own weights are not at hand, so SmolLM2-135M stands in for Gemma and OmniVoice, and
GPT-2 for zenz and MOSS. Each runs in torch, with its matrices replaced by what the kit would store.
A figure is over all tokens, and then in brackets over the worst run of as many as `verify` takes.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from bundle_spec.metrics import cosine, kl_divergence, snr_db
from coreml_model_kit.converter import (
    Matrix,
    PlainRecipe,
    head_weight,
    palettize,
    quantize,
    to_dense,
)
from coreml_model_kit.jobs import NEAR_TIE
from mlprogram.types import Array

TOKENS, TEXTS, RUN = 384, 4, 48
SAMPLES_PER_INPUT = 2  # of the head, as in Gemma's build

Store = Callable[[Array], Matrix]


class Model:
    def __init__(self, checkpoint: str, text: str) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(checkpoint)
        self.body: Any = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
        self.body = self.body.base_model.requires_grad_(False)
        self.table = self.body.get_input_embeddings().weight.numpy()
        self.head = self.table.copy()
        arrays = ((name, each.numpy()) for name, each in self.body.named_parameters())
        # GPT-2 stores a projection as [in, out].
        self.matrices = [
            array.T if name.startswith("h.") else array
            for name, array in arrays
            if array.ndim == 2 and name.startswith(("h.", "layers."))
        ]
        self._exact = [matrix.copy() for matrix in self.matrices]
        self.texts = self.encode(text, TEXTS * TOKENS)
        self.exact = self.hidden(self.texts)
        self.logits = self.exact @ self.head.T
        print(f"\n{checkpoint}")

    def encode(self, text: str, count: int) -> list[Any]:
        return torch.tensor(self.tokenizer(text[: 10 * count]).input_ids[:count]).split(TOKENS)

    def hidden(self, texts: list[Any]) -> Array:
        return np.concatenate([self.body(ids[None]).last_hidden_state[0] for ids in texts])

    def store(self, layers: Store, table: Store = np.copy) -> Array:
        for matrix, exact in zip(self.matrices, self._exact, strict=True):
            matrix[...] = to_dense(layers(exact))
        self.table[...] = to_dense(table(self.head))
        return self.hidden(self.texts)

    def report(self, recipe: str, hidden: Array, head: Matrix | None = None) -> None:
        dense, rows = self.head if head is None else to_dense(head), []
        for start in range(0, len(hidden), RUN):
            found, expected = (
                hidden[start : start + RUN] @ dense.T,
                self.logits[start : start + RUN],
            )
            gaps = expected.max(-1) - expected[range(RUN), found.argmax(-1)]
            ours, theirs = (torch.tensor(x).log_softmax(-1).amax(-1) for x in (found, expected))
            kl, score_error = kl_divergence(found, expected).mean(), (ours - theirs).abs().mean()
            rows.append([kl, score_error, np.mean(gaps == 0), np.mean(gaps <= NEAR_TIE)])
        mean, most, least = (of(rows, 0) for of in (np.mean, np.max, np.min))
        print(
            f"{recipe}: KL {mean[0]:.4f} ({most[0]:.4f}), score error {mean[1]:.3f} "
            f"({most[1]:.3f}), first choice {mean[2]:.1%} ({least[2]:.1%}), or a tie {mean[3]:.1%} "
            f"({least[3]:.1%}); hidden states: SNR {snr_db(hidden, self.exact):.1f} dB, "
            f"least cosine {min(map(cosine, hidden, self.exact)):.4f}",
            flush=True,
        )

    def report_widths(self, name: str) -> None:
        for bits in (8, 6, 4):
            hidden = self.store(partial(PlainRecipe(bits).store, name))
            self.report(f"{name} --bits {bits}", hidden)


def main(calibration: str, evaluation: str) -> None:
    model = Model("HuggingFaceTB/SmolLM2-135M-Instruct", evaluation)
    hidden = model.store(palettize, quantize)
    samples = model.hidden(model.encode(calibration, SAMPLES_PER_INPUT * hidden.shape[1]))
    model.report("Gemma's layers and tables", hidden)
    for name, head in (
        ("int4 head", head_weight([model.head], 4, samples)),
        ("int4 head, simply rounded", head_weight([model.head], 4)),
        ("int8 head", head_weight([model.head], 8)),
    ):
        model.report(f"{name} alone", model.exact, head)
        model.report(f"Gemma with the {name}", hidden, head)
    model.report_widths("OmniVoice")

    model = Model("openai-community/gpt2", evaluation)
    model.report("zenz, 8-bit", model.store(palettize, palettize), palettize(model.head))
    model.report("zenz, 8-bit with --head fp16", model.store(palettize))
    model.report_widths("MOSS")


if __name__ == "__main__":
    main(*(Path(path).read_text("utf-8") for path in sys.argv[1:3]))
