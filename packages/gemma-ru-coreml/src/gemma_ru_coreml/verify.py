"""Compares the chain with transformers, token by token, on text that neither of them chose."""

import gc
import itertools
import logging
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bundle_spec import Session
from bundle_spec.internal import ComputeUnitsChoice, cosine, locate
from bundle_spec.spec import Comparison, Manifest, read_manifest
from coreml_model_kit.jobs import (
    OTHER_CAUSES,
    PROBE_TOKENS,
    Bound,
    Evidence,
    LogitParity,
    Verification,
    after_prefill,
    by_blocks,
    by_steps,
    compare,
    failed_figures,
    fault_in,
    least_share,
    make_probes,
    precision_of,
    require_extra,
    run_verification,
    stated_stops,
    stop_agreement,
    with_blame,
)
from coreml_model_kit.llm_names import HEAD
from coreml_model_kit.runtime import LONGEST_TOKEN, Decoder, Tokenizer
from gemma_ru_coreml import contract, stand_in, upstream
from gemma_ru_coreml.contract import graph_name
from gemma_ru_coreml.runtime.bundle import open_decoder, read_config
from gemma_ru_coreml.runtime.document import read_document
from gemma_ru_coreml.runtime.prompt import answer_ids, request_ids
from gemma_ru_coreml.upstream import ADAPTER, CHECKPOINT
from mlprogram import Engine, Finding, InputError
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

# The mean KL that each part may add, and the share of first choices that are upstream's or tie
# with it. They come from a trained model under the same recipe: see benchmarks/recipes.py.
LAYERS_KL = {"none": 0.002, "palette8": 0.02}
HEAD_KL = {"none": 0.001, "int8": 0.015, "int4": 0.12}
FIRST_CHOICES = {"none": 0.95, "int8": 0.95, "int4": 0.85}

_HEAD_POSITIONS = 128
_HEAD_CURES = {
    "int4": "Build with --head int8.",
    "int8": "Build with --head fp16.",
    "none": OTHER_CAUSES,
}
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
    head: Array  # [vocabulary, hidden]
    tokenizer: dict[str, float]
    ends: dict[str, float]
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
    job = partial(_compare, checkpoint=checkpoint, adapter=adapter, text=None, positions=positions)
    result = run_verification(
        bundle,
        job,
        on_your_text=partial(job, text=sample) if sample else None,
        engine=engine,
        compute_units=compute_units,
        record=record,
        report=report,
    )
    return with_blame(result, partial(_blame, bundle))


def _compare(
    session: Session,
    *,
    checkpoint: StrPath | None,
    adapter: StrPath | None,
    text: str | None,
    positions: int,
) -> Evidence:
    config = read_config(session)
    tokenizer = session.read(contract.TOKENIZER, Tokenizer)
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
    comparisons.append(record(HEAD, *_head_alone(session, decoder, expected)))
    exact = Bound(minimum=1)
    bounds = {"same_tokens": exact, "round_trip": exact}
    comparisons.append(record("tokenizer", expected.tokenizer, bounds))
    comparisons.append(record("config", expected.ends, dict.fromkeys(expected.ends, exact)))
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
        ends = _config_figures(read_config(session), tokenizer, stated_stops(source.folder), kept)
        golden = _golden_ids(session) if upstream.is_pinned(source) and not is_tuned else None
    outputs = model.run(ids)
    return _Expected(
        name=reference.NAME + (", with peft" if is_tuned else ""),
        hidden=outputs.hidden,
        logits=outputs.logits,
        uncapped=model.uncapped(outputs.hidden[:PROBE_TOKENS]),
        head=model.head,
        tokenizer=figures,
        ends=ends,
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


def _config_figures(
    config: Mapping[str, Any], tokenizer: Tokenizer, stops: set[int], kept: Array
) -> dict[str, float]:
    """`stops` are in upstream's numbering."""
    wanted = {*np.flatnonzero(np.isin(kept, list(stops))).tolist()}
    wanted.add(tokenizer.marker(contract.TURN_END))
    return {
        "same_start": float(config["bos_token_id"] == tokenizer.marker(contract.BEGIN)),
        "same_stops": stop_agreement(config["stop_token_ids"], wanted, tokenizer.added.values()),
    }


def _golden_ids(session: Session) -> list[int] | None:
    old_to_new = session.sidecar(contract.OLD_TO_NEW)
    ids = old_to_new[[*upstream.GOLDEN_PROMPT, *upstream.GOLDEN_ANSWER]].tolist()
    if -1 in ids:
        _log.warning("The known answer is not checked: the vocabulary lacks one of its tokens.")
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
    # Nothing is ever drawn after the start token alone, where rounding can move logits far.
    drawn = [index for index, position in enumerate(rows) if position] or [0]
    wanted_logits = expected.logits[list(rows)][drawn]
    figures = _parity(logits[drawn], wanted_logits)
    exact, cap = hidden[drawn] @ expected.head.T, decoder.host.logit_cap
    exact = cap * np.tanh(exact / cap) if cap else exact
    figures["layers_kl"] = _parity(exact, wanted_logits)["mean_kl"]

    (compression, head), engine = _compressions(session.manifest), session.model(HEAD).engine
    bounds = {
        "mean_kl": _most_kl(LAYERS_KL[compression] + HEAD_KL[head], len(drawn)),
        "layers_kl": _most_kl(LAYERS_KL[compression], len(drawn)),
        "top1_or_tie": least_share(FIRST_CHOICES[head], len(drawn)),
    }
    is_rounded = compression == "none" and precision_of(engine) == "fp16"
    overall, worst = HIDDEN_THRESHOLDS["rounded" if is_rounded else compression]
    for name, found, wanted, allowance in (
        ("hidden", hidden, expected.hidden[list(rows)], 0.0),
        ("logit", logits, expected.logits[list(rows)], HEAD_ALLOWANCE[head]),
    ):
        figures[f"{name}_cosine"] = cosine(found, wanted)
        figures[f"worst_{name}_cosine"] = float(np.min(list(map(cosine, found, wanted))))
        bounds[f"{name}_cosine"] = Bound(minimum=round(overall - allowance, 6))
        bounds[f"worst_{name}_cosine"] = Bound(minimum=round(worst - allowance, 6))
    return compare(subject, figures, bounds, reference=expected.name, engine=engine)


def _head_alone(
    session: Session, decoder: Decoder, expected: _Expected
) -> tuple[dict[str, float], dict[str, Bound]]:
    """Figures and bounds for the bundle's head on upstream's hidden states."""
    rows = np.unique(np.linspace(0, len(expected.hidden) - 1, _HEAD_POSITIONS).astype(int))
    logits = np.stack([decoder.head(row) for row in expected.hidden[rows]])
    _, head = _compressions(session.manifest)
    return _parity(logits, expected.logits[rows]), {
        "mean_kl": _most_kl(HEAD_KL[head], len(rows)),
        "top1_or_tie": least_share(FIRST_CHOICES[head], len(rows)),
    }


def _parity(found: Array, expected: Array) -> dict[str, float]:
    parity = LogitParity()
    parity.add(found, expected)
    return parity.figures()


def _most_kl(bound: float, count: int) -> Bound:
    """The mean of fewer positions than usual varies more."""
    return Bound(maximum=round(bound * max(contract.DEFAULT_POSITIONS / count, 1) ** 0.5, 4))


def _compressions(manifest: Manifest) -> tuple[str, str]:
    """Of the layers, and of the head."""
    graphs = manifest["graphs"]
    return graphs[graph_name("decode", 0)]["compression"], graphs[HEAD]["compression"]


def _blame(bundle: StrPath, failed: list[Comparison]) -> Iterator[Finding]:
    layers, head = _compressions(read_manifest(locate(bundle)))
    head_cure = _HEAD_CURES[head]
    layers_cure = OTHER_CAUSES
    if layers != "none":
        layers_cure = "Build with --compression none. If that fails too: " + OTHER_CAUSES
    is_head_wrong = any(row["subject"] == HEAD for row in failed)
    for row in failed:
        of_layers = [name for name in failed_figures(row) if "layers" in name or "hidden" in name]
        if row["subject"] == HEAD:
            yield fault_in("head", row, head_cure)
        elif of_layers:
            yield fault_in("layers", row, layers_cure, *of_layers)
        elif "layers_kl" in row["figures"] and not is_head_wrong:
            yield fault_in("head", row, head_cure)  # since the layers keep their bounds
