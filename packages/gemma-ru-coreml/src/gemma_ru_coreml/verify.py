"""Compares the chain with transformers, token by token, on text that neither of them chose."""

import gc
import itertools
import logging
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bundle_spec import Session
from bundle_spec.internal import ComputeUnitsChoice, cosine
from bundle_spec.spec import Comparison
from coreml_model_kit.jobs import (
    PROBE_TOKENS,
    Bound,
    Evidence,
    LogitParity,
    Verification,
    after_prefill,
    by_blocks,
    by_steps,
    compare,
    make_probes,
    precision_of,
    require_extra,
    run_verification,
)
from coreml_model_kit.llm_names import HEAD
from coreml_model_kit.runtime import LONGEST_TOKEN, Decoder, Tokenizer
from gemma_ru_coreml import contract, stand_in, upstream
from gemma_ru_coreml.contract import graph_name
from gemma_ru_coreml.runtime.bundle import open_decoder, read_config
from gemma_ru_coreml.runtime.document import read_document
from gemma_ru_coreml.runtime.prompt import answer_ids, request_ids
from gemma_ru_coreml.upstream import ADAPTER, CHECKPOINT
from mlprogram import Engine, InputError
from mlprogram.types import Array, StrPath

# Cosines with upstream, by compression: over all compared positions, and at the worst of them.
# "rounded" is an uncompressed bundle on an engine that computes in fp16.
HIDDEN_THRESHOLDS = {
    "none": (0.9999, 0.9995),
    "rounded": (0.9995, 0.99),
    "palette8": (0.95, 0.9),  # 35 random layers make 0.978 of it over the first positions
}
# What a compressed head may take off the cosine of the logits, and off the worst one.
HEAD_ALLOWANCE = {"none": 0.0, "int8": 0.001, "int4": 0.03}

_AROUND_A_BORDER = 2
_GOLDEN_TIE = 1.0  # in logits: compression may swap two tokens that upstream rates this close

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class _Expected:
    """All that is wanted of upstream, so that it can be unloaded before the bundle is loaded."""

    name: str
    hidden: Array  # [positions, hidden]
    logits: Array  # [positions, vocabulary]
    uncapped: Array  # the same, for the probes' positions
    tokenizer: dict[str, float]
    golden: list[int] | None  # the golden ids as the bundle numbers them, where they apply
    golden_logits: Array


def verify(
    bundle: StrPath,
    *,
    checkpoint: StrPath | None = None,
    adapter: StrPath | None = None,
    text: Path | None = None,
    encoding: str | None = None,
    positions: int = contract.DEFAULT_POSITIONS,
    engine: Engine = "auto",
    compute_units: ComputeUnitsChoice = None,
    record: bool = True,
    report: Path | None = None,
) -> Verification:
    """Compare `positions` single steps, then prefills that end around each window and block."""
    require_extra(contract.NAME, "verify")
    if positions < 1:
        raise InputError(f"--positions: expected at least 1, found {positions}.")
    sample = None if text is None else read_document(text, encoding).normalized.strip()
    if sample == "":
        raise InputError(f"{text}: it holds no text to compare on.")
    job = partial(
        _compare, checkpoint=checkpoint, adapter=adapter, text=sample, positions=positions
    )
    return run_verification(
        bundle, job, engine=engine, compute_units=compute_units, record=record, report=report
    )


def _compare(
    session: Session,
    *,
    checkpoint: StrPath | None,
    adapter: StrPath | None,
    text: str | None,
    positions: int,
) -> Evidence:
    config = read_config(session)
    tokenizer = Tokenizer(session.file(contract.TOKENIZER))
    window, block = config["sliding_window"], config["prefill"]["length"]
    borders = (window, 2 * window, block)
    length = max(positions, PROBE_TOKENS, max(borders) + 2 * _AROUND_A_BORDER)
    ids = _sample(tokenizer, config, text, min(length, config["context_length"]))
    _log.info("Running upstream on %d tokens", len(ids))
    expected = _run_upstream(session, tokenizer, ids, checkpoint, adapter)
    gc.collect()  # peft's wrappers refer to each other, and would keep upstream in memory

    decoder = open_decoder(session, "never")
    judge = partial(_judge, session, decoder, expected)
    comparisons, blocks = [], decoder.blocks
    if blocks and len(blocks.chunks) == contract.CHUNKS and blocks.is_on_disk(blocks.chunks):
        _log.info("Comparing the prefill chain")
        spread = np.linspace(0, len(ids) - 1, positions).astype(int).tolist()
        comparisons.append(judge("prefill chain", by_blocks(blocks, ids, spread)))
        for stage in set(blocks.chunks) - set(blocks.stateful):  # nothing runs them again
            session.release(stage.graph)

    _log.info("Comparing single steps")
    comparisons.append(judge("steps", by_steps(decoder, ids, range(positions))))
    if blocks:
        _log.info("Comparing steps after prefill")
        rows = after_prefill(open_decoder(session, "always"), ids, borders, _AROUND_A_BORDER)
        comparisons.append(judge("prefill, then steps", rows))

    record = partial(compare, reference=expected.name, engine=session.model(HEAD).engine)
    exact = Bound(minimum=1)
    bounds = {"same_tokens": exact, "round_trip": exact}
    comparisons.append(record("tokenizer", expected.tokenizer, bounds))
    if expected.golden is not None:
        figures = _golden_figures(decoder, expected.golden, expected.golden_logits)
        comparisons.append(record("recorded ids", figures, dict.fromkeys(figures, exact)))
    return comparisons, make_probes(decoder, ids, expected.hidden, expected.uncapped)


def _sample(tokenizer: Tokenizer, config: Mapping[str, Any], text: str | None, n: int) -> list[int]:
    """`n` ids: a file's text, repeated if it is short, or a long proofreading conversation."""
    if text is None:
        prompt = config["proofreading"]["prompt"]
        turns = (
            [*request_ids(tokenizer, prompt, s.typed)[1:], *answer_ids(tokenizer, s.corrected)]
            for s in stand_in.sentences()
        )
        body = [id for turn in turns for id in (*turn, *tokenizer.encode("\n"))]
    else:
        body = tokenizer.encode(text[: n * LONGEST_TOKEN])
    return [config["bos_token_id"], *itertools.islice(itertools.cycle(body), n - 1)]


def _run_upstream(
    session: Session,
    tokenizer: Tokenizer,
    ids: list[int],
    checkpoint: StrPath | None,
    adapter: StrPath | None,
) -> _Expected:
    is_tuned = adapter is not None or ADAPTER.role in session.manifest.get("sources", {})
    if is_tuned:
        require_extra(contract.NAME, "verify", "peft")
    from gemma_ru_coreml import reference

    kept = np.array(session.sidecar(contract.NEW_TO_OLD))
    with (
        ADAPTER.reopen(session.manifest, adapter) if is_tuned else nullcontext() as tuning,
        CHECKPOINT.reopen(session.manifest, checkpoint) as source,
    ):
        model = reference.Reference(source.folder, kept, tuning.folder if tuning else None)
        figures = _tokenizer_figures(tokenizer, reference.load_tokenizer(source.folder), kept)
        golden = _golden_ids(session) if upstream.is_pinned(source) and not is_tuned else None
    outputs = model.run(ids)
    return _Expected(
        name=reference.NAME + (", with peft" if is_tuned else ""),
        hidden=outputs.hidden,
        logits=outputs.logits,
        uncapped=model.uncapped(outputs.hidden[:PROBE_TOKENS]),
        tokenizer=figures,
        golden=golden,
        golden_logits=model.run(golden).logits if golden else np.zeros(0),
    )


def _tokenizer_figures(ours: Tokenizer, theirs: Any, kept: Array) -> dict[str, float]:
    """A small vocabulary may split words otherwise, so `same_split` has no bound."""
    texts = [text for each in stand_in.sentences() for text in (each.typed, each.corrected)]
    pieces = theirs.convert_ids_to_tokens(kept.tolist())
    split = partial(theirs.encode, add_special_tokens=False)
    figures = {
        "same_tokens": [ours.piece(new) == piece for new, piece in enumerate(pieces)],
        "same_split": [kept[ours.encode(text)].tolist() == split(text) for text in texts],
        "round_trip": [
            ours.to_bytes(ours.encode(text)) == text.encode()
            for text in (*texts, "日本語 👩‍🔬\tи\u0306▁<turn|>\r\n")
        ],
    }
    return {name: float(np.mean(values)) for name, values in figures.items()}


def _golden_ids(session: Session) -> list[int] | None:
    old_to_new = session.sidecar(contract.OLD_TO_NEW)
    ids = old_to_new[[*upstream.GOLDEN_PROMPT, *upstream.GOLDEN_ANSWER]].tolist()
    if -1 in ids:
        _log.warning("The recorded ids are not checked: the vocabulary lacks one of them.")
        return None
    return ids


def _golden_figures(decoder: Decoder, ids: list[int], logits: Array) -> dict[str, float]:
    """Whether each of the two would write the recorded answer. `logits` are upstream's."""
    theirs, ours = [], []
    for position in range(len(upstream.GOLDEN_PROMPT), len(ids)):
        row, recorded = logits[position - 1], ids[position]
        theirs.append(row.argmax() == recorded)
        chosen = decoder.logits(ids[:position]).argmax()
        ours.append(abs(row[recorded] - row[chosen]) <= _GOLDEN_TIE)
    return {"upstream": float(np.mean(theirs)), "bundle": float(np.mean(ours))}


def _judge(
    session: Session, decoder: Decoder, expected: _Expected, subject: str, rows: dict[int, Array]
) -> Comparison:
    """`rows` has the bundle's hidden states, by position."""
    hidden = np.stack(list(rows.values()))
    logits = np.stack([decoder.head(row) for row in hidden])
    parity = LogitParity()
    parity.add(logits, expected.logits[list(rows)])
    figures, bounds = parity.figures(), {}

    graphs, engine = session.manifest["graphs"], session.model(HEAD).engine
    compression = graphs[graph_name("decode", 0)]["compression"]
    is_rounded = compression == "none" and precision_of(engine) == "fp16"
    overall, worst = HIDDEN_THRESHOLDS["rounded" if is_rounded else compression]
    for name, found, wanted, allowance in (
        ("hidden", hidden, expected.hidden[list(rows)], 0.0),
        ("logit", logits, expected.logits[list(rows)], HEAD_ALLOWANCE[graphs[HEAD]["compression"]]),
    ):
        figures[f"{name}_cosine"] = cosine(found, wanted)
        figures[f"worst_{name}_cosine"] = float(np.min(list(map(cosine, found, wanted))))
        bounds[f"{name}_cosine"] = Bound(minimum=round(overall - allowance, 6))
        bounds[f"worst_{name}_cosine"] = Bound(minimum=round(worst - allowance, 6))
    return compare(subject, figures, bounds, reference=expected.name, engine=engine)
