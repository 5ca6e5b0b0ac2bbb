"""Trains a LoRA adapter for proofreading, and scores the model before and after."""

import logging
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bundle_spec import FileError
from bundle_spec.paths import user_path
from coreml_model_kit.jobs import require_extra
from coreml_model_kit.runtime import Tokenizer, split_sentences
from gemma_ru_coreml import contract
from gemma_ru_coreml.contract import Example, Flagger, Schedule
from gemma_ru_coreml.evaluate import Evaluation, score
from gemma_ru_coreml.runtime.document import read_corpus, read_pairs
from gemma_ru_coreml.runtime.flags import Flag, resolve_flags
from gemma_ru_coreml.runtime.prompt import answer_ids, as_shown, read_prompt, request_ids
from gemma_ru_coreml.runtime.proofreader import Corrector, proofread
from gemma_ru_coreml.train.mangling import make_pairs
from gemma_ru_coreml.upstream import CHECKPOINT
from mlprogram import InputError
from mlprogram.types import StrPath

HELD_OUT = ("held_out_typed.txt", "held_out_corrected.txt")

_Pair = tuple[str, str]
_MOST_HELD_OUT = 200
_MOST_MANGLED = 50_000
_LONGEST_SENTENCE = 500  # characters; a longer stretch of clean text is seldom one sentence

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Training:
    """`before` and `after` are on the pairs that were held out, and None if none were."""

    adapter: str
    trained_pairs: int
    losses: tuple[float, ...]
    before: Evaluation | None
    after: Evaluation | None


def train(
    out: StrPath,
    *,
    sources: Path | None = None,
    corrections: Path | None = None,
    clean: Path | None = None,
    prompt_file: Path | None = None,
    held_out: int | None = None,
    flagger: Flagger = "dictionary",
    schedule: Schedule,
    encoding: str | None = None,
    checkpoint: StrPath | None = None,
    stand_in: bool = False,
) -> Training:
    """Train on two parallel files, on pairs made from the text `clean`, or on both."""
    folder, prompt = user_path(out), read_prompt(prompt_file, encoding)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileError(f"{folder}: it is not an empty folder. Choose a new one for the adapter.")
    if not 0 < schedule.learning_rate < 1:
        raise InputError(f"--learning-rate: expected 0 to 1, found {schedule.learning_rate}.")
    if (sources is None) != (corrections is None) or not (sources or clean):
        raise InputError("Give two files, as typed and as corrected; or --clean FILE; or both.")
    given = read_pairs(sources, corrections, encoding) if sources and corrections else []
    made = _mangle(clean, encoding, schedule.seed) if clean else []
    pairs, tests = _hold_out(given, made, held_out, schedule.seed)
    require_extra(contract.NAME, "verify", "torch", "transformers", "peft")

    from gemma_ru_coreml.reference.training import Learner

    folder.mkdir(parents=True, exist_ok=True)  # a path that cannot be written fails before the work
    with CHECKPOINT.open(checkpoint, stand_in=stand_in) as source:
        tokenizer, learner = Tokenizer(source.folder / "tokenizer.json"), Learner(source.folder)
    examples = [(request_ids(tokenizer, prompt, a), answer_ids(tokenizer, b)) for a, b in pairs]
    examples = _within_context(examples)

    def answer(ids: list[int], limit: int) -> str | None:
        said = learner.continue_until(tokenizer.marker(contract.TURN_END), ids, limit)
        return None if said is None else tokenizer.to_bytes(said).decode(errors="replace")

    def correct(text: str, flags: Sequence[Flag] | None) -> str:
        corrector = Corrector(tokenizer, contract.DEFAULT_CONTEXT, answer)
        return proofread(corrector, prompt, text, resolve_flags(text, flags)).text

    def scored(when: str) -> Evaluation | None:
        if not tests:
            return None
        _log.info("Scoring %d held-out pairs %s training", len(tests), when)
        return score(correct, tests, flagger)

    before = scored("before")
    _log.info("Training on %d pairs, on the %s", len(examples), learner.device.type)
    losses = learner.fit(examples, schedule)
    learner.save(folder)
    (folder / contract.ADAPTER_PROMPT).write_text(prompt + "\n", encoding="utf-8")
    for name, lines in zip(HELD_OUT, zip(*tests, strict=True), strict=False):
        (folder / name).write_text("\n".join(lines) + "\n", encoding="utf-8")
    return Training(
        adapter=str(folder),
        trained_pairs=len(examples),
        losses=tuple(losses),
        before=before,
        after=scored("after"),
    )


def _mangle(path: Path, encoding: str | None, seed: int) -> list[_Pair]:
    found = (
        span.of(line) for line in read_corpus(path, encoding) for span in split_sentences(line)
    )
    sentences = [
        each for each in dict.fromkeys(map(as_shown, found)) if len(each) <= _LONGEST_SENTENCE
    ]
    if len(sentences) > _MOST_MANGLED:
        _log.info("%s: using %d of its %d sentences.", path, _MOST_MANGLED, len(sentences))
        sentences = random.Random(seed).sample(sentences, _MOST_MANGLED)
    if not (pairs := list(make_pairs(sentences, seed))):
        raise FileError(f"{path}: expected Russian sentences to mangle, found none.")
    return pairs


def _hold_out(
    given: list[_Pair], made: list[_Pair], count: int | None, seed: int
) -> tuple[list[_Pair], list[_Pair]]:
    """Pairs to train on, and to score on. Real mistakes are the better test, if there are any.

    No sentence is on both sides, in any spelling: the model would only have to remember it.
    """
    candidates = list({as_shown(pair[1]): pair for pair in given or made}.values())
    count = min(len(candidates) // 10, _MOST_HELD_OUT) if count is None else count
    if not 0 <= count < len(candidates):
        most = len(candidates) - 1
        raise InputError(f"--held-out: expected 0 to {most} for these sentences, found {count}.")
    tests = random.Random(seed).sample(candidates, count)
    unseen = {as_shown(corrected) for _, corrected in tests}
    return [pair for pair in given + made if as_shown(pair[1]) not in unseen], tests


def _within_context(examples: list[Example]) -> list[Example]:
    context = contract.DEFAULT_CONTEXT
    if not (fitting := [each for each in examples if sum(map(len, each)) <= context]):
        raise InputError(f"No pair fits in {context} tokens with the prompt.")
    if left := len(examples) - len(fitting):
        _log.warning(
            "%d pairs are left out: with the prompt, each is over %d tokens.", left, context
        )
    return fitting
