"""What a build calibrates on, as ids: parts of a person's file, or prompts for the model itself.

Each text starts at position 0, whose token has the largest activations by far.
"""

import json
from importlib import resources

import numpy as np

from bundle_spec.paths import user_path
from bundle_spec.text_files import read_text
from coreml_model_kit.defaults import NO_CALIBRATION, OWN_TEXTS
from coreml_model_kit.runtime.llm.template import Template
from coreml_model_kit.runtime.llm.vocabulary import Vocabulary
from coreml_model_kit.runtime.text.tokenizer import Tokenizer
from mlprogram import InputError
from mlprogram.types import Array, StrPath

_TEXTS, _TOKENS = 192, 128
_FEWEST_TEXTS = 4
_LEAST_WRITTEN = 64  # tokens after a typical prompt, however long the template's preamble is
_SAMPLED_CHARACTERS = 4096  # for each text, of a long file
# Some templates print today's date, which would change the bundle from day to day.
_FIXED_DATE = "{% macro strftime_now(form) %}01 March 2025{% endmacro %}"


def read_calibration(choice: StrPath, bits: float, encoding: str | None) -> str | None:
    """The text of `--calibration`, if that names a file."""
    if choice in (OWN_TEXTS, NO_CALIBRATION):
        return None
    if bits == 16:
        raise InputError("--calibration: 16 bits need none. Leave it out, or lower --bits.")
    return read_text(user_path(choice), encoding=encoding)


def cut_texts(tokenizer: Tokenizer, text: str, source: object, prefix: list[int]) -> Array:
    """Parts from all over `text`, which came from `source`. Each begins with `prefix`."""
    text = "\n".join(text.splitlines()).strip()  # line ends are the editor's, not the writer's
    if (stride := len(text) // _TEXTS) > _SAMPLED_CHARACTERS:
        text = "".join(text[i * stride : i * stride + _SAMPLED_CHARACTERS] for i in range(_TEXTS))
    ids = tokenizer.encode(text)
    step = _TOKENS - len(prefix)
    if len(ids) < _FEWEST_TEXTS * step:
        raise InputError(
            f"{source}: expected at least {_FEWEST_TEXTS * step} tokens to calibrate on, "
            f"found {len(ids)}. Up to {_TEXTS * step} are used."
        )
    starts = np.linspace(0, len(ids) - step, min(_TEXTS, len(ids) // step)).astype(int)
    return np.array([prefix + ids[start : start + step] for start in starts])


def open_texts(vocabulary: Vocabulary) -> Array:
    """Our prompts, in a chat model's own format, as `to_be_continued` gives them."""
    return to_be_continued(_prompts(vocabulary))


def to_be_continued(prompts: list[list[int]]) -> Array:
    """[texts, tokens]: each prompt, followed by a -1 for every token that is to be written."""
    length = max(_TOKENS, int(np.median([len(each) for each in prompts])) + _LEAST_WRITTEN)
    return np.array([(each + [-1] * length)[:length] for each in prompts])


def _prompts(vocabulary: Vocabulary) -> list[list[int]]:
    """In threes: a question, one under a system turn of ours, and the opening of a plain text."""
    tokenizer, template = vocabulary.tokenizer, vocabulary.templates.get("default")
    if template:
        template = Template(_FIXED_DATE + template.source, tokenizer, vocabulary.named)

    def plain(text: str) -> list[int]:
        return tokenizer.prefix + tokenizer.encode(text)

    def asked(question: str, *before: dict[str, str], think: bool = False) -> list[int]:
        if template is None:
            return plain(f"{question}\n")
        try:
            turns = [*before, {"role": "user", "content": question}]
            return template.ids(turns, enable_thinking=think)
        except InputError:  # some templates refuse a system turn
            return asked(question) if before else plain(f"{question}\n")

    system = {"role": "system", "content": "Be helpful."}
    listed = json.loads((resources.files(__package__) / "prompts.json").read_bytes())
    return [
        prompt
        for number, (first, second, opening) in enumerate(listed)
        for prompt in (asked(first, think=number % 2 == 0), asked(second, system), plain(opening))
    ]
