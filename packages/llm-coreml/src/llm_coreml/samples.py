"""The texts that `build` measures activations on, and the others that `verify` compares on."""

import itertools
import json
from importlib import resources
from typing import Any

from coreml_model_kit.runtime import Vocabulary

_MEASURED_TOKENS = 96  # of each text


def for_scales(vocabulary: Vocabulary) -> list[list[int]]:
    """A conversation, and texts that each begin with another kind of token."""
    tokenizer, template = vocabulary.tokenizer, vocabulary.templates.get("default")
    samples = _read()["scales"]
    texts = [tokenizer.prefix + tokenizer.encode(text) for text in samples["texts"]]
    texts += [template.ids(samples["messages"], enable_thinking=False)] if template else []
    return [ids[:_MEASURED_TOKENS] for ids in texts]


def for_verify(vocabulary: Vocabulary, text: str | None, count: int) -> list[int]:
    """`count` ids of a text or of a conversation, which repeats if it is short."""
    tokenizer, template = vocabulary.tokenizer, vocabulary.templates.get("default")
    turns = messages()
    if text is None and template:
        ids = template.ids(turns, enable_thinking=False)
    else:
        ids = tokenizer.prefix + tokenizer.encode(text or "\n\n".join(t["content"] for t in turns))
    return list(itertools.islice(itertools.cycle(ids), count))


def messages() -> list[dict[str, Any]]:
    return _read()["verify"]


def _read() -> Any:
    return json.loads((resources.files("llm_coreml") / "samples.json").read_bytes())
