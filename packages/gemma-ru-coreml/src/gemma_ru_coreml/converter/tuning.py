"""Refuses a fine-tune that was trained on other prompts than the runtime sends."""

from pathlib import Path

from coreml_model_kit.errors import CheckpointError
from coreml_model_kit.runtime import Vocabulary
from gemma_ru_coreml.contract import BEGIN, ROLES, TURN_END, TURN_START
from mlprogram import InputError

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
            return  # it wants more than one message, so it says nothing about one
        if not found.removeprefix(BEGIN).startswith(expected):
            raise CheckpointError(f"{where}: its chat template writes {found!r}. {advice}")
