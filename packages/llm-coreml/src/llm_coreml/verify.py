"""Compares the packages with transformers, on each route that a token can take to the cache."""

import gc
import logging
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np

from bundle_spec import Session
from bundle_spec.internal import ComputeUnitsChoice, locate, read_json, read_text
from coreml_model_kit.defaults import COMPRESSION_RECORD
from coreml_model_kit.errors import CheckpointError
from coreml_model_kit.jobs import (
    PROBE_TOKENS,
    Bound,
    Evidence,
    LogitParity,
    Verification,
    blame,
    compare,
    logit_bounds,
    make_probes,
    plan_routes,
    require_extra,
    run_verification,
    stated_stops,
    stop_agreement,
    take_route,
    with_blame,
)
from coreml_model_kit.llm_names import HEAD
from coreml_model_kit.runtime import LONGEST_TOKEN, Vocabulary
from llm_coreml import contract, samples
from llm_coreml.runtime.bundle import open_decoder, read_config
from llm_coreml.upstream import ADAPTER, CHECKPOINT
from mlprogram import Engine, InputError
from mlprogram.types import Array, StrPath

_log = logging.getLogger(__name__)


def verify(
    bundle: StrPath,
    *,
    checkpoint: StrPath | None = None,
    adapter: StrPath | None = None,
    text: StrPath | None = None,
    encoding: str | None = None,
    positions: int = contract.DEFAULT_POSITIONS,
    engine: Engine = "auto",
    compute_units: ComputeUnitsChoice = None,
    record: bool = True,
    report: Path | None = None,
) -> Verification:
    """Compare about `positions` tokens on each route, of a conversation or of the file `text`."""
    require_extra(contract.NAME, "verify")
    if positions < 8:
        raise InputError(f"--positions: expected at least 8, found {positions}.")
    words = None if text is None else read_text(Path(text), encoding=encoding).strip()
    if words == "":
        raise InputError(f"{text}: it holds no text to compare on.")
    job = partial(_compare, checkpoint=checkpoint, adapter=adapter, text=None, count=positions)
    result = run_verification(
        bundle,
        job,
        on_your_text=partial(job, text=words) if words else None,
        engine=engine,
        compute_units=compute_units,
        record=record,
        report=report,
    )
    return with_blame(
        result, lambda failed: blame(failed, read_json(locate(bundle) / COMPRESSION_RECORD))
    )


def _compare(
    session: Session,
    *,
    checkpoint: StrPath | None,
    adapter: StrPath | None,
    text: str | None,
    count: int,
) -> Evidence:
    from llm_coreml.reference import Reference

    config, steps = read_config(session), open_decoder(session, "never")
    bits = session.read_json(COMPRESSION_RECORD)["bits"]
    routes = plan_routes(steps, count)
    wanted = sorted({*range(PROBE_TOKENS)}.union(*routes.values()))
    vocabulary = session.read(contract.TOKENIZER_FOLDER, Vocabulary)
    tokenizer, template = vocabulary.tokenizer, vocabulary.templates.get("default")
    text = text and text[: steps.context * LONGEST_TOKEN]
    ids = samples.for_verify(vocabulary, text, wanted[-1] + 1)

    is_tuned = adapter is not None or ADAPTER.role in session.manifest.get("sources", {})
    if is_tuned:
        require_extra(contract.NAME, "verify", "peft")
    _log.info("Running upstream on %d tokens", len(ids))
    with (
        ADAPTER.reopen(session.manifest, adapter) if is_tuned else nullcontext() as tuning,
        CHECKPOINT.reopen(session.manifest, checkpoint) as source,
    ):
        upstream = Reference(source.folder, tuning.folder if tuning else None)
        stops = stated_stops(source.folder) | (stated_stops(tuning.folder) if tuning else set())
    stops |= {upstream.tokenizer.eos_token_id} - {None}
    if upstream.vocab_size != config["vocab_size"]:
        raise CheckpointError(f"{source.folder}: the bundle is from another checkpoint.")
    name, (hidden, uncapped, logits) = upstream.name, upstream.run(ids, wanted)
    turns = samples.messages()
    same = [
        tokenizer.prefix + tokenizer.encode(t["content"]) == upstream.tokenizer.encode(t["content"])
        for t in turns
    ]
    if template or upstream.tokenizer.chat_template:
        theirs = upstream.prompt_ids(turns) if upstream.tokenizer.chat_template else None
        same.append(template is not None and template.ids(turns) == theirs)
    ends = {
        "same_prefix": float(config["prefix_token_ids"] == upstream.tokenizer.encode("")),
        "same_stops": stop_agreement(config["stop_token_ids"], stops, tokenizer.added.values()),
    }
    del upstream
    gc.collect()  # before the bundle is loaded

    record = partial(compare, reference=name, engine=session.model(HEAD).engine)
    comparisons = [
        record("tokenizer", {"same_ids": float(np.mean(same))}, {"same_ids": Bound(minimum=1)}),
        record("config", ends, dict.fromkeys(ends, Bound(minimum=1))),
    ]
    decoder = open_decoder(session, "always" if steps.blocks else "never")

    def compare_rows(subject: str, rows: Mapping[int, Array], width: float) -> None:
        parity, found = LogitParity(), np.stack([decoder.head(row) for row in rows.values()])
        parity.add(found, logits[np.searchsorted(wanted, list(rows))])
        comparisons.append(record(subject, parity.figures(), logit_bounds(width)))

    compare_rows(HEAD, dict(zip(wanted, hidden, strict=True)), max(bits, 8))
    for subject, positions in routes.items():
        _log.info("Comparing %s", subject)
        compare_rows(subject, take_route(decoder, subject, ids, positions), bits)
    decoder.reset()
    probes = [
        probe
        for context in steps.contexts
        for probe in make_probes(
            open_decoder(session, "never", context), ids, hidden, uncapped, f"_{context}"
        )
    ]
    return comparisons, probes
