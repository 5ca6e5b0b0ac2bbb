"""Compares each package with transformers, token by token, on text that neither of them chose."""

import itertools
import logging
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bundle_spec import ComputeUnitsChoice, Probe, Session, Tolerance
from bundle_spec.metrics import kl_divergence
from bundle_spec.progress import tracked
from bundle_spec.spec import Comparison
from bundle_spec.text_files import read_text
from coreml_model_kit.defaults import COMPRESSION_RECORD
from coreml_model_kit.errors import CheckpointError
from coreml_model_kit.jobs import (
    OTHER_CAUSES,
    Bound,
    Evidence,
    LogitParity,
    Verification,
    compare,
    fault_in,
    require_extra,
    run_verification,
    with_blame,
)
from mlprogram import Engine, Finding, InputError
from mlprogram.types import Array, StrPath
from zenz_coreml import contract, stand_in
from zenz_coreml.contract import LOGITS, VARIANTS
from zenz_coreml.runtime.bundle import variants_in
from zenz_coreml.runtime.pipeline import open_tokenizer
from zenz_coreml.runtime.prompt import build_prompt
from zenz_coreml.runtime.scorer import Scorer, call_inputs, open_scorer
from zenz_coreml.runtime.tokenizer import Tokenizer
from zenz_coreml.upstream import CHECKPOINT

if TYPE_CHECKING:
    from zenz_coreml.reference import Reference

# These come from trained GPT-2 under the same recipe: see benchmarks/recipes.py.
THRESHOLDS = {
    "fp16": {"mean_kl": Bound(maximum=1e-3), "top1_or_tie": Bound(minimum=0.995)},
    "8bit": {"mean_kl": Bound(maximum=0.05), "top1": Bound(minimum=0.85)},
}

# A device rounds differently from the engine that recorded a probe, and a row is a small sample.
_PROBE_KL = {"fp16": 0.02, "8bit": 0.1}
_PROBE_MARGIN = 3
_PROBE_TOKENS = 12
_PASSAGE = 2**14  # characters tokenized at a time
_CONTEXT_AXIS = 3  # of a cache

_log = logging.getLogger(__name__)


def verify(
    bundle: StrPath,
    *,
    checkpoint: StrPath | None = None,
    text: Path | None = None,
    encoding: str | None = None,
    positions: int = contract.DEFAULT_POSITIONS,
    engine: Engine = "auto",
    compute_units: ComputeUnitsChoice = None,
    record: bool = True,
    report: Path | None = None,
) -> Verification:
    """Compare at least `positions` rows of logits, or as many as the file `text` has."""
    require_extra(contract.NAME, "verify")
    if positions < 1:
        raise InputError(f"--positions: expected at least 1, found {positions}.")
    sample = None
    if text is not None:
        sample = read_text(text, encoding=encoding, likely=contract.LEGACY_ENCODINGS)
        if not sample.strip():
            raise InputError(f"{text}: it holds no text to compare on.")
    job = partial(_compare, checkpoint=checkpoint, text=None, positions=positions)
    result = run_verification(
        bundle,
        job,
        on_your_text=partial(job, text=sample) if sample else None,
        engine=engine,
        compute_units=compute_units,
        record=record,
        report=report,
    )
    return with_blame(result, _blame)


def _compare(
    session: Session, *, checkpoint: StrPath | None, text: str | None, positions: int
) -> Evidence:
    from zenz_coreml import reference

    names, tokenizer = variants_in(session), open_tokenizer(session)
    config = session.read_json(contract.CONFIG)
    context = config["context_length"]
    texts, sequences = _samples(tokenizer, text, context, positions)
    with CHECKPOINT.reopen(session.manifest, checkpoint) as source:
        upstream = reference.Reference(source.folder)
    if upstream.vocab_size != config["vocab_size"]:
        raise CheckpointError(
            f"{source.folder}: expected vocab_size {config['vocab_size']}, "
            f"found {upstream.vocab_size}. The bundle was not built from this checkpoint."
        )
    expected = [upstream.logits(ids) for ids in sequences]

    errors = cache(partial(_compression_errors, session, upstream, sequences, expected))
    comparisons, probes = [], []
    for name in tracked(names, "Comparing packages"):
        model = session.model(name)
        scorer, parity = open_scorer(model), LogitParity()
        for ids, logits in zip(sequences, expected, strict=True):
            parity.add(_logits_by_mixed_calls(scorer, ids), logits)
        row = partial(compare, reference=reference.NAME, engine=model.engine)
        figures, bounds = parity.figures(), THRESHOLDS[VARIANTS[name].weights]
        if VARIANTS[name].weights == "8bit" and not row(name, figures, bounds)["passed"]:
            figures |= errors()
        comparisons.append(row(name, figures, bounds))
        probe_ids = config["golden"]["ids"][-min(_PROBE_TOKENS, context) :]
        probes.append(_probe(name, config["artifacts"][name], scorer, upstream, probe_ids))
        del model, scorer
        session.release()

    same = np.mean([tokenizer.encode(each) == upstream.encode(each) for each in texts])
    comparisons.append(row("tokenizer", {"same_ids": float(same)}, {"same_ids": Bound(minimum=1)}))
    return comparisons, probes


def _compression_errors(
    session: Session, upstream: "Reference", sequences: list[list[int]], expected: list[Array]
) -> dict[str, float]:
    """The KL that upstream gets with only its tables palettized, and with only its layers."""
    from coreml_model_kit.converter import PlainRecipe, to_dense

    _log.info("Finding the part that is to blame")
    matrices, recipe = upstream.matrices, PlainRecipe(8, palettes=True)
    if COMPRESSION_RECORD in session.manifest["files"]:
        stored = session.read_json(COMPRESSION_RECORD)["weights"]
        matrices = {k: v for k, v in matrices.items() if stored.get(k, {}).get("form") != "fp16"}
    errors = {}
    for figure, of_tables in (("tables_kl", True), ("layers_kl", False)):
        names = (name for name in matrices if (name in contract.TABLES) == of_tables)
        rounded = {name: to_dense(recipe.store(name, matrices[name])) for name in names}
        parity = LogitParity()
        for ids, logits in zip(sequences, expected, strict=True):
            parity.add(upstream.logits(ids, rounded), logits)
        errors[figure] = parity.figures()["mean_kl"]
    return errors


def _blame(failed: list[Comparison]) -> Iterator[Finding]:
    for row in failed:
        if row["subject"] not in VARIANTS:
            continue
        values = {name: figure["value"] for name, figure in row["figures"].items()}
        tables, layers, total = (values.get(f"{n}_kl") for n in ("tables", "layers", "mean"))
        if tables is None or layers is None or total is None or tables + layers < total / 2:
            yield fault_in("graph", row, OTHER_CAUSES)
        elif tables > layers:
            yield fault_in("head", row, "Build with --head fp16.", "mean_kl", "tables_kl")
        else:
            fix = f"Build with --only {VARIANTS[row['subject']].role}-fp16."
            yield fault_in("layers", row, fix, "mean_kl", "layers_kl")


def _logits_by_mixed_calls(scorer: Scorer, ids: list[int]) -> Array:
    """Every row of logits, as an input method calls: a prefill, a rewind, steps and a block."""
    third = len(ids) // 3
    if third == 0 or type(scorer) is Scorer:
        return scorer.logits(ids, 0)
    rows = [scorer.logits(ids[:third], 0)]
    scorer.logits(ids[:third] + ids[:2], third)
    steps = range(third, min(third + 2, len(ids) - 1))
    rows += [scorer.logits(ids[: position + 1], position) for position in steps]
    return np.concatenate([*rows, scorer.logits(ids, steps.stop)])


def _samples(
    tokenizer: Tokenizer, text: str | None, context: int, positions: int
) -> tuple[list[str], list[list[int]]]:
    """Texts, and their ids in pieces that fit the context."""
    if text is not None:
        source: Iterator[str] = _passages(text)
    elif tokenizer.can_encode(" "):  # zenz cannot, so this is a model of English
        from pydoc_data.topics import topics

        source = _passages(" ".join(" ".join(topics.values()).split()))
    else:
        source = _prompts(tokenizer)
    texts: list[str] = []
    sequences: list[list[int]] = []
    for passage in source:
        if (missing := positions - sum(map(len, sequences))) <= 0:
            break
        ids = tokenizer.encode(passage)[:missing]
        texts.append(passage)
        sequences += [ids[start : start + context] for start in range(0, len(ids), context)]
    if not sequences:
        raise InputError("--text: it holds no text that the tokenizer can encode.")
    return texts, sequences


def _passages(text: str) -> Iterator[str]:
    return (text[start : start + _PASSAGE] for start in range(0, len(text), _PASSAGE))


def _prompts(tokenizer: Tokenizer) -> Iterator[str]:
    """Prompts with their answers: first one that fills a long context, then ordinary ones."""
    phrases = stand_in.phrases()
    readings, texts = "、".join(p.reading for p in phrases), "、".join(p.text for p in phrases)
    yield build_prompt(readings, {}, tokenizer.can_encode) + texts
    for lag in range(len(phrases)):
        for phrase, before in zip(phrases, phrases[lag:] + phrases[:lag], strict=True):
            context = phrase.left_context or (f"{before.text}。" if lag else "")
            prompt = build_prompt(phrase.reading, {"left_context": context}, tokenizer.can_encode)
            yield prompt + phrase.text


def _probe(
    name: str, artifact: dict[str, Any], scorer: Scorer, upstream: "Reference", ids: list[int]
) -> Probe:
    probe = Probe(name, "The end of a prompt. With state: two blocks, a step, and a rewind.")

    def expect(sequence: list[int], first: int) -> dict[str, tuple[Array, Tolerance]]:
        logits = upstream.logits(sequence)[first:]
        measured = kl_divergence(scorer.logits(sequence, first), logits).mean()
        bound = max(_PROBE_KL[VARIANTS[name].weights], round(_PROBE_MARGIN * float(measured), 3))
        return {LOGITS: (logits[None], Tolerance(max_kl=bound))}

    if VARIANTS[name].role == "stateless":
        probe.call(name, {contract.INPUT_IDS: np.array([ids])}, expected=expect(ids, 0))
        return probe
    width, last, middle = artifact["mask_length"], len(ids) - 1, len(ids) // 2

    def add(sequence: list[int], start: int, *, is_checked: bool) -> None:
        rows = range(start, len(sequence))
        probe.call(
            name,
            call_inputs(sequence[start:], start, width),
            state="cache",
            expected=expect(sequence, start) if is_checked else None,
            writes=dict.fromkeys((contract.KEY_CACHE, contract.VALUE_CACHE), (_CONTEXT_AXIS, rows)),
        )

    starts = range(last) if artifact["shapes"] == "fixed" else sorted({0, middle} - {last})
    for start, end in itertools.pairwise([*starts, last]):
        add(ids[:end], start, is_checked=False)
    add(ids, last, is_checked=True)
    # A write can be seen only if its token differs from the one that was in that row.
    other = next((id for id in reversed(ids) if id != ids[middle]), abs(ids[middle] - 1))
    add([*ids[:middle], other], middle, is_checked=True)
    return probe
