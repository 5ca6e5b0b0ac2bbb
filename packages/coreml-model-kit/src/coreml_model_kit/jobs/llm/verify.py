"""`verify` for a language model: each route to the cache, and the head alone, beside upstream."""

import gc
import logging
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from bundle_spec import ComputeUnitsChoice, Session
from bundle_spec.progress import tracked
from coreml_model_kit.checkpoint import Checkpoint, Upstream, read_optional
from coreml_model_kit.defaults import COMPRESSION_RECORD
from coreml_model_kit.jobs.blaming import Fixes, blame_language_model, with_blame
from coreml_model_kit.jobs.extras import require_extra
from coreml_model_kit.jobs.llm.probes import PROBE_TOKENS, make_probes
from coreml_model_kit.jobs.llm.routes import plan_routes, take_route
from coreml_model_kit.jobs.parity import Bound, Judgement, compare
from coreml_model_kit.jobs.verify import Evidence, Verification, run_verification
from coreml_model_kit.llm_names import HEAD, Prefill
from coreml_model_kit.runtime.llm.decoder import Decoder
from coreml_model_kit.runtime.text.plain_text import read_prose
from coreml_model_kit.runtime.text.tokenizer import LONGEST_TOKEN
from mlprogram import Engine, InputError
from mlprogram.types import Array, StrPath

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Expected:
    """Upstream's rows at the positions that were asked for. They outlive upstream's model."""

    name: str
    hidden: Array  # [positions, hidden], after the final norm
    uncapped: Array  # [positions, vocabulary], as the head gives them
    logits: Array  # the same, after any cap
    checks: Mapping[str, Judgement]  # by subject, what needs no graph: the tokenizer, the config


class Verifier(ABC):
    """A model says how to open its bundle, how to run upstream, and what bounds to keep."""

    package: ClassVar[str]
    checkpoint: ClassVar[Upstream]
    adapter: ClassVar[Upstream]
    fewest_positions: ClassVar[int]
    likely_encodings: ClassVar[tuple[str, ...]] = ()

    def __init__(self, session: Session) -> None:
        self.session = session

    @abstractmethod
    def open_decoder(self, prefill: Prefill, at_least: int = 0) -> Decoder: ...

    @abstractmethod
    def sample(self, text: str | None, count: int) -> list[int]:
        """`count` ids of a person's text, or else of the model's own sample."""

    @abstractmethod
    def run_upstream(
        self, source: Checkpoint, adapter: Path | None, ids: list[int], positions: list[int]
    ) -> Expected: ...

    @abstractmethod
    def judge_head(self, logits: Array, expected: Array) -> Judgement:
        """The bundle's head on upstream's hidden states. Both: [positions, vocabulary]."""

    @abstractmethod
    def judge_route(
        self, hidden: Array, logits: Array, expected_hidden: Array, expected_logits: Array
    ) -> Judgement: ...

    @abstractmethod
    def fixes(self) -> Fixes: ...

    def judge_more(self, decoder: Decoder) -> Mapping[str, Judgement]:
        """By subject, any other comparison that runs the graphs."""
        return {}

    @property
    def compression(self) -> Mapping[str, Any]:
        return self.session.read_json(COMPRESSION_RECORD)


def verify_language_model(
    verifier: type[Verifier],
    bundle: StrPath,
    *,
    checkpoint: StrPath | None,
    adapter: StrPath | None,
    text: StrPath | None,
    encoding: str | None,
    positions: int,
    engine: Engine,
    compute_units: ComputeUnitsChoice,
    record: bool,
    report: Path | None,
) -> Verification:
    require_extra(verifier.package, "verify")
    if positions < verifier.fewest_positions:
        least = verifier.fewest_positions
        raise InputError(f"--positions: expected at least {least}, found {positions}.")
    words = None
    if text is not None:
        words = read_prose(Path(text), encoding, verifier.likely_encodings).strip()
        if not words:
            raise InputError(f"{text}: it holds no text to compare on.")
    job = partial(_compare, verifier, checkpoint, adapter, positions)
    result = run_verification(
        bundle,
        partial(job, None),
        on_your_text=partial(job, words) if words else None,
        engine=engine,
        compute_units=compute_units,
        record=record,
        report=report,
    )
    return with_blame(
        result, lambda failed: blame_language_model(failed, verifier(Session(bundle)).fixes())
    )


def _compare(
    verifier: type[Verifier],
    checkpoint: StrPath | None,
    adapter: StrPath | None,
    count: int,
    text: str | None,
    session: Session,
) -> Evidence:
    model = verifier(session)
    steps = model.open_decoder("never")
    routes = plan_routes(steps, count)
    wanted = sorted({*range(PROBE_TOKENS)}.union(*routes.values()))
    ids = model.sample(text and text[: steps.context * LONGEST_TOKEN], wanted[-1] + 1)

    is_tuned = adapter is not None or model.adapter.role in session.manifest.get("sources", {})
    if is_tuned:
        require_extra(model.package, "verify", "peft")
    _log.info("Running upstream on %d tokens", len(ids))
    with (
        model.adapter.reopen(session.manifest, adapter) if is_tuned else nullcontext() as tuning,
        model.checkpoint.reopen(session.manifest, checkpoint) as source,
    ):
        expected = model.run_upstream(source, tuning.folder if tuning else None, ids, wanted)
    gc.collect()  # peft's wrappers refer to each other, and would keep upstream in memory

    decoder = model.open_decoder("always" if steps.blocks else "never")

    alone = np.stack([decoder.head(row) for row in expected.hidden])
    judged = {**expected.checks, HEAD: model.judge_head(alone, expected.logits)}
    for subject in tracked(list(routes), "Comparing routes"):
        found = take_route(decoder, subject, ids, routes[subject])
        hidden, logits = (np.stack(each) for each in zip(*found.values(), strict=True))
        rows = np.searchsorted(wanted, list(found))
        judged[subject] = model.judge_route(
            hidden, logits, expected.hidden[rows], expected.logits[rows]
        )
    judged |= model.judge_more(decoder)
    decoder.reset()

    probes = []
    for context in steps.contexts:
        suffix = f"_{context}" if "buckets" in session.manifest else ""
        fresh = model.open_decoder("never", context)
        probes += make_probes(fresh, ids, expected.hidden, expected.uncapped, suffix)
    record = partial(compare, reference=expected.name, engine=session.engine)
    return [record(subject, *judgement) for subject, judgement in judged.items()], probes


def all_must_hold(**shares: float) -> Judgement:
    """For figures that are the share of cases that agree."""
    return Judgement(shares, dict.fromkeys(shares, Bound(minimum=1)))


def stated_stops(folder: Path) -> set[int]:
    """The ids at which a checkpoint's configs say that a reply ends."""
    configs = (read_optional(folder / name) for name in ("generation_config.json", "config.json"))
    stated = (id for each in configs for id in np.ravel(each.get("eos_token_id", [])).tolist())
    return {id for id in stated if id is not None}


def stop_agreement(found: Collection[int], wanted: set[int], added: Collection[int]) -> float:
    """1 if every `wanted` id is found. An app may stop at other `added` tokens, but at no word."""
    judged = wanted | {id for id in found if id not in added}
    return len(wanted.intersection(found)) / len(judged) if judged else 1.0
