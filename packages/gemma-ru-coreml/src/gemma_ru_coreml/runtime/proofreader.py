"""A document, sentence by sentence. Only those with a flag reach the model."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from bundle_spec.progress import tracked
from coreml_model_kit.runtime import LONGEST_TOKEN, Span, Tokenizer, split_sentences
from gemma_ru_coreml.runtime.edits import Edit, apply_edits, filter_edits
from gemma_ru_coreml.runtime.prompt import answer_ids, request_ids
from mlprogram import InputError


@dataclass(frozen=True, kw_only=True)
class Proofreading:
    """`text` is the input with `edits` applied. `dropped` has the model's other changes to words.

    `flags` are the stretches that could change. `skipped` are sentences left as they were, because
    the model's answer did not end or was not a version of them. Offsets are into the input.
    """

    text: str
    edits: tuple[Edit, ...] = ()
    dropped: tuple[Edit, ...] = ()
    flags: tuple[tuple[int, int], ...] = ()
    skipped: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True)
class Corrector:
    """A model, in a bundle or in training. `answer` takes a request's ids and the most tokens that
    it may write, and gives its greedy reply, or None if that does not end.
    """

    tokenizer: Tokenizer
    context: int
    answer: Callable[[list[int], int], str | None]


def proofread(corrector: Corrector, prompt: str, text: str, flags: Sequence[Span]) -> Proofreading:
    sentences = list(_flagged_sentences(text, flags))
    for sentence, _ in sentences:  # before any of the slow work
        _request(corrector, prompt, text, sentence)

    kept, dropped, skipped = [], [], []
    for sentence, own_flags in tracked(sentences, "Proofreading"):
        # Each request begins with the instruction, which stays in the decoder's cache.
        answer = corrector.answer(*_request(corrector, prompt, text, sentence))
        if answer is not None and (filtered := filter_edits(text, sentence, own_flags, answer)):
            kept += filtered.kept
            dropped += filtered.dropped
        else:
            skipped.append((sentence.start, sentence.end))
    return Proofreading(
        text=apply_edits(text, kept),
        edits=tuple(kept),
        dropped=tuple(dropped),
        flags=tuple((flag.start, flag.end) for flag in flags),
        skipped=tuple(skipped),
    )


def answer_limit(unchanged: int) -> int:
    """The most tokens for an answer. Repeating the sentence would take `unchanged`."""
    return 2 * unchanged + 16


def line_of(text: str, offset: int) -> int:
    return len((text[:offset] + ".").splitlines())


def _flagged_sentences(text: str, flags: Sequence[Span]) -> Iterator[tuple[Span, Sequence[Span]]]:
    starts, ends = [flag.start for flag in flags], [flag.end for flag in flags]
    for sentence in split_sentences(text):
        if own := flags[bisect_right(ends, sentence.start) : bisect_left(starts, sentence.end)]:
            yield sentence, own


def _request(corrector: Corrector, prompt: str, text: str, sentence: Span) -> tuple[list[int], int]:
    """The ids, and how long an answer may be. The context must hold the sentence twice."""
    tokenizer, context, words = corrector.tokenizer, corrector.context, sentence.of(text)
    needed = f"more than {context}"
    if len(words) <= context * LONGEST_TOKEN:
        ids, unchanged = request_ids(tokenizer, prompt, words), len(answer_ids(tokenizer, words))
        if len(ids) + unchanged <= context:
            return ids, answer_limit(unchanged)
        needed = str(len(ids) + unchanged)
    raise InputError(
        f"Line {line_of(text, sentence.start)}: the sentence that begins {words[:30]!r} needs "
        f"{needed} tokens with the prompt and the answer, and the context is {context}. "
        "Split it, or build with a larger --context."
    )
