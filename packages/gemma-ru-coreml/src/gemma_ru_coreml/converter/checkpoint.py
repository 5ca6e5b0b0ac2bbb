"""What the proofreader takes of a checkpoint: some rows of its tables, and its chat format."""

from collections.abc import Iterator
from pathlib import Path

from coreml_model_kit.checkpoint import Weights
from coreml_model_kit.errors import CheckpointError
from coreml_model_kit.llm_names import LM_HEAD, TABLES
from coreml_model_kit.runtime import Vocabulary
from gemma_ru_coreml.contract import BEGIN, ROLES, TURN_END, TURN_START
from mlprogram import InputError
from mlprogram.types import Array


class Pruned:
    """The weights in the bundle's own ids: the tables and the head have only the `kept` rows."""

    def __init__(self, weights: Weights, kept: Array) -> None:
        self._weights, self._kept = weights, kept
        by_token = (LM_HEAD, *(f"{table}.weight" for table in TABLES.values()))
        self.shapes = weights.shapes | {n: (len(kept), weights.shapes[n][1]) for n in by_token}

    def read(self, name: str) -> Array:
        return self._weights.read(name)

    def rows(self, name: str, kept: Array) -> Iterator[Array]:
        return self._weights.rows(name, self._kept[kept])


_END_TOKENS = (None, "<eos>", TURN_END)


def require_gemmas_format(checkpoint: Path, adapter: Path | None) -> None:
    """The app writes Gemma 4's turns itself, so no other template or tokenizer can be honoured."""
    vocabulary, where = Vocabulary(checkpoint, adapter), adapter or checkpoint
    advice = "The proofreader always uses Gemma 4's own. Train with that."
    if vocabulary.path.parent != checkpoint:
        own, base = vocabulary.tokenizer, Vocabulary(checkpoint).tokenizer
        if (own.size, own.added) != (base.size, base.added):
            raise CheckpointError(f"{where}: it has a tokenizer of its own. {advice}")
    if (end := vocabulary.named.get("eos_token")) not in _END_TOKENS:
        raise CheckpointError(f"{where}: its end token is {end}. {advice}")
    if template := vocabulary.template(tools=False):
        expected = f"{TURN_START}user\nHi{TURN_END}\n{TURN_START}{ROLES['assistant']}\n"
        try:
            found = template.render([{"role": "user", "content": "Hi"}], {})
        except InputError:
            return  # this template refuses a lone message, so there is nothing to compare
        if not found.removeprefix(BEGIN).startswith(expected):
            raise CheckpointError(f"{where}: its chat template writes {found!r}. {advice}")
