"""A text, sentence by sentence. An editor sends all of it at each key, so results are kept."""

from collections.abc import Sequence
from functools import lru_cache

from coreml_model_kit.runtime import Proofreader, split_sentences
from coreml_serve.jobs import Sentence

_LONGEST_KEPT = 1000  # characters


def proofread(model: Proofreader, text: str) -> list[Sentence]:
    sentences = []
    for span in split_sentences(text):
        words, at = span.of(text), span.start
        found = _kept(model, words) if len(words) <= _LONGEST_KEPT else model.corrections(words)
        moved = [(at + start, at + end, replacement) for start, end, replacement in found or ()]
        sentences.append(Sentence(span.start, span.end, found is not None, moved))
    return sentences


@lru_cache(maxsize=4096)
def _kept(model: Proofreader, sentence: str) -> Sequence[tuple[int, int, str]] | None:
    return model.corrections(sentence)
