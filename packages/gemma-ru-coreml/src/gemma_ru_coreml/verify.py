"""Compares the chain with transformers, token by token, on text that neither of them chose."""

import itertools
import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bundle_spec import ComputeUnitsChoice, Session
from bundle_spec.metrics import cosine
from coreml_model_kit.checkpoint import Checkpoint
from coreml_model_kit.jobs import (
    OTHER_CAUSES,
    Bound,
    Expected,
    Fixes,
    Judgement,
    Verification,
    Verifier,
    all_must_hold,
    build_with,
    least_share,
    logit_bounds,
    logit_figures,
    precision_of,
    stated_stops,
    stop_agreement,
    verify_language_model,
    wider_calibrated_bits,
)
from coreml_model_kit.llm_names import HEAD, Prefill
from coreml_model_kit.runtime import Decoder, Tokenizer
from coreml_model_kit.soft_cap import soft_cap
from gemma_ru_coreml import contract, stand_in, upstream
from gemma_ru_coreml.runtime.bundle import open_decoder, read_config
from gemma_ru_coreml.runtime.prompt import answer_ids, request_ids
from mlprogram import Engine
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

_HEAD_FIXES = {
    "int4": "Build with --head int8.",
    "int8": "Build with --head fp16.",
    "none": OTHER_CAUSES,
}
_GOLDEN_TIE = 1.0  # in logits: compression may swap two tokens that upstream rates this close

_log = logging.getLogger(__name__)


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
    """Compare about `positions` tokens on each route, of proofreading or of the file `text`."""
    return verify_language_model(
        _GemmaVerifier,
        bundle,
        checkpoint=checkpoint,
        adapter=adapter,
        text=text,
        encoding=encoding,
        positions=positions,
        engine=engine,
        compute_units=compute_units,
        record=record,
        report=report,
    )


class _GemmaVerifier(Verifier):
    package, checkpoint, adapter = contract.NAME, upstream.CHECKPOINT, upstream.ADAPTER
    fewest_positions, likely_encodings = 1, contract.LEGACY_ENCODINGS

    _exact_head: Array  # upstream's: [vocabulary, hidden]
    _golden: tuple[list[int], Array] | None = None  # the recorded ids, and upstream's logits

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._config = read_config(session)
        self._tokenizer = session.read(contract.TOKENIZER, Tokenizer)
        graphs = session.manifest["graphs"]
        self._layers = graphs[contract.graph_name("decode", 0)]["compression"]
        self._head = graphs[HEAD]["compression"]

    def open_decoder(self, prefill: Prefill, at_least: int = 0) -> Decoder:
        return open_decoder(self.session, prefill)

    def sample(self, text: str | None, count: int) -> list[int]:
        """A short text repeats. Without one, it is a long proofreading conversation."""
        tokenizer, prompt = self._tokenizer, self._config["proofreading"]["prompt"]
        body = tokenizer.encode(text or "")
        for each in stand_in.sentences() if text is None else ():
            body += request_ids(tokenizer, prompt, each.typed)[1:]
            body += answer_ids(tokenizer, each.corrected) + tokenizer.encode("\n")
        return [self._config["bos_token_id"], *itertools.islice(itertools.cycle(body), count - 1)]

    def run_upstream(
        self, source: Checkpoint, adapter: Path | None, ids: list[int], positions: list[int]
    ) -> Expected:
        from gemma_ru_coreml import reference

        kept = np.array(self.session.sidecar(contract.NEW_TO_OLD))
        model = reference.Reference(source.folder, kept, adapter)
        checks = {
            "tokenizer": self._judge_tokenizer(reference.load_tokenizer(source.folder), kept),
            "config": self._judge_config(stated_stops(source.folder), kept),
        }
        if upstream.is_pinned(source) and not adapter and (golden := _golden_ids(self.session)):
            self._golden = golden, model.run(golden).logits
        outputs, self._exact_head = model.run(ids), model.head
        return Expected(
            name=reference.NAME + (", with peft" if adapter else ""),
            hidden=outputs.hidden[positions],
            uncapped=model.uncapped(outputs.hidden[positions]),
            logits=outputs.logits[positions],
            checks=checks,
        )

    def judge_head(self, logits: Array, expected: Array) -> Judgement:
        bounds = {
            "mean_kl": _most_kl(HEAD_KL[self._head], len(logits)),
            "top1_or_tie": least_share(FIRST_CHOICES[self._head], len(logits)),
        }
        return Judgement(logit_figures(logits, expected), bounds)

    def judge_route(
        self, hidden: Array, logits: Array, expected_hidden: Array, expected_logits: Array
    ) -> Judgement:
        """`layers_kl` is that of the bundle's hidden states under upstream's head."""
        figures, count = logit_figures(logits, expected_logits), len(logits)
        exact = soft_cap(hidden @ self._exact_head.T, self._config["final_logit_softcapping"])
        figures["layers_kl"] = logit_figures(exact, expected_logits)["mean_kl"]

        layers_kl, first_choices = LAYERS_KL.get(self._layers), FIRST_CHOICES[self._head]
        if layers_kl is None:  # built with --bits, so it keeps a chat model's bounds
            most, least = logit_bounds(self.compression["bits"]).values()
            layers_kl, first_choices = most.maximum or 0, min(first_choices, least.minimum or 1)
        bounds = {
            "mean_kl": _most_kl(layers_kl + HEAD_KL[self._head], count),
            "layers_kl": _most_kl(layers_kl, count),
            "top1_or_tie": least_share(first_choices, count),
        }
        is_rounded = self._layers == "none" and precision_of(self.session.engine) == "fp16"
        thresholds = HIDDEN_THRESHOLDS.get("rounded" if is_rounded else self._layers, ())
        for name, found, wanted, allowance in (
            ("hidden", hidden, expected_hidden, 0.0),
            ("logit", logits, expected_logits, HEAD_ALLOWANCE[self._head]),
        ):
            overall, worst = f"{name}_cosine", f"worst_{name}_cosine"
            figures[overall] = cosine(found, wanted)
            figures[worst] = float(np.min(list(map(cosine, found, wanted))))
            for figure, least_cosine in zip((overall, worst), thresholds, strict=False):
                bounds[figure] = Bound(minimum=round(least_cosine - allowance, 6))
        return Judgement(figures, bounds)

    def judge_more(self, decoder: Decoder) -> Mapping[str, Judgement]:
        """Whether upstream and the bundle would each write the recorded answer."""
        if self._golden is None:
            return {}
        (ids, logits), theirs, ours = self._golden, [], []
        for position in range(len(upstream.GOLDEN_PROMPT), len(ids)):
            row, recorded = logits[position - 1], ids[position]
            theirs.append(row.argmax() == recorded)
            chosen = decoder.logits(ids[:position]).argmax()
            ours.append(abs(row[recorded] - row[chosen]) <= _GOLDEN_TIE)
        shares = {"upstream": float(np.mean(theirs)), "bundle": float(np.mean(ours))}
        return {"recorded ids": all_must_hold(**shares)}

    def fixes(self) -> Fixes:
        if self._layers in LAYERS_KL:
            layers = OTHER_CAUSES if self._layers == "none" else build_with("--compression none")
        else:
            layers = wider_calibrated_bits(self.compression)
        cache = "Try other --compute-units, or build with --cache-write blend."
        return Fixes(head=_HEAD_FIXES[self._head], layers=layers, cache=cache)

    def _judge_tokenizer(self, theirs: Any, kept: Array) -> Judgement:
        ours, pieces = self._tokenizer, theirs.convert_ids_to_tokens(kept.tolist())
        texts = [text for each in stand_in.sentences() for text in (each.typed, each.corrected)]
        split = partial(theirs.encode, add_special_tokens=False)
        agreements = {
            "same_tokens": [ours.piece(new) == piece for new, piece in enumerate(pieces)],
            "same_split": [kept[ours.encode(text)].tolist() == split(text) for text in texts],
            "round_trip": [
                ours.to_bytes(ours.encode(text)) == text.encode()
                for text in (*texts, "日本語 👩‍🔬\tи\u0306▁<turn|>\r\n")
            ],
        }
        judgement = all_must_hold(**{n: float(np.mean(each)) for n, each in agreements.items()})
        del judgement.bounds["same_split"]  # a small vocabulary may split words otherwise
        return judgement

    def _judge_config(self, stops: set[int], kept: Array) -> Judgement:
        """`stops` are in upstream's numbering."""
        config, tokenizer = self._config, self._tokenizer
        wanted = {*np.flatnonzero(np.isin(kept, list(stops))).tolist()}
        wanted.add(tokenizer.marker(contract.TURN_END))
        return all_must_hold(
            same_start=float(config["bos_token_id"] == tokenizer.marker(contract.BEGIN)),
            same_stops=stop_agreement(config["stop_token_ids"], wanted, tokenizer.added.values()),
        )


def _golden_ids(session: Session) -> list[int] | None:
    old_to_new = session.sidecar(contract.OLD_TO_NEW)
    ids = old_to_new[[*upstream.GOLDEN_PROMPT, *upstream.GOLDEN_ANSWER]].tolist()
    if -1 in ids:
        _log.warning("The known answer is not checked: the vocabulary lacks one of its tokens.")
        return None
    return ids


def _most_kl(bound: float, count: int) -> Bound:
    """The mean of fewer positions than usual varies more."""
    return Bound(maximum=round(bound * max(contract.DEFAULT_POSITIONS / count, 1) ** 0.5, 4))
