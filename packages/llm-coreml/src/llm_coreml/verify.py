"""Compares the packages with transformers, on each route that a token can take to the cache.

A text's first token is not compared. In SmolLM2-1.7B its residual stream falls from 20,000 to 360
in the last two layers, so simply rounded 8-bit weights give a KL of 2.7 there, and 0.004 elsewhere.
"""

from pathlib import Path

import numpy as np

from bundle_spec import ComputeUnitsChoice
from coreml_model_kit.checkpoint import Checkpoint
from coreml_model_kit.errors import CheckpointError
from coreml_model_kit.jobs import (
    Expected,
    Fixes,
    Judgement,
    Verification,
    Verifier,
    all_must_hold,
    logit_bounds,
    logit_figures,
    stated_stops,
    stop_agreement,
    verify_language_model,
    wider_calibrated_bits,
)
from coreml_model_kit.llm_names import LM_HEAD, Prefill
from coreml_model_kit.runtime import Decoder, Vocabulary
from llm_coreml import contract, samples
from llm_coreml.runtime.bundle import open_decoder, read_config, read_vocabulary
from llm_coreml.upstream import ADAPTER, CHECKPOINT
from mlprogram import Engine
from mlprogram.types import Array, StrPath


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
    return verify_language_model(
        _ChatVerifier,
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


class _ChatVerifier(Verifier):
    package, checkpoint, adapter = contract.NAME, CHECKPOINT, ADAPTER
    fewest_positions = 8

    def open_decoder(self, prefill: Prefill, at_least: int = 0) -> Decoder:
        return open_decoder(self.session, prefill, at_least=at_least)

    def sample(self, text: str | None, count: int) -> list[int]:
        return samples.for_verify(self._vocabulary, text, count)

    def run_upstream(
        self, source: Checkpoint, adapter: Path | None, ids: list[int], positions: list[int]
    ) -> Expected:
        from llm_coreml.reference import Reference

        config, upstream = read_config(self.session), Reference(source.folder, adapter)
        if upstream.vocab_size != config["vocab_size"]:
            raise CheckpointError(f"{source.folder}: the bundle is from another checkpoint.")
        ours, theirs, turns = self._vocabulary.tokenizer, upstream.tokenizer, samples.messages()
        texts = [turn["content"] for turn in turns]
        same = [(ours.prefix, ours.encode(text)) == upstream.plain_ids(text) for text in texts]
        template = self._vocabulary.templates.get("default")
        if template and theirs.chat_template:
            same.append(template.ids(turns) == upstream.prompt_ids(turns))
        elif template or theirs.chat_template:
            same.append(False)
        stops = stated_stops(source.folder) | (stated_stops(adapter) if adapter else set())
        stops |= {theirs.eos_token_id} - {None}
        checks = {
            "tokenizer": all_must_hold(same_ids=float(np.mean(same))),
            "config": all_must_hold(
                same_prefix=float(config["prefix_token_ids"] == upstream.plain_ids(texts[0])[0]),
                same_stops=stop_agreement(config["stop_token_ids"], stops, ours.added.values()),
            ),
        }
        hidden, uncapped, logits = upstream.run(ids, positions)
        return Expected(
            name=upstream.name, hidden=hidden, uncapped=uncapped, logits=logits, checks=checks
        )

    def judge_head(self, logits: Array, expected: Array) -> Judgement:
        bits = max(self.compression["bits"], 8)
        if "size" in self.compression:  # which alone may have narrowed the head
            bits = int(self.compression["weights"][LM_HEAD]["form"][-1])
        return Judgement(logit_figures(logits, expected), logit_bounds(bits))

    def judge_route(
        self, hidden: Array, logits: Array, expected_hidden: Array, expected_logits: Array
    ) -> Judgement:
        bits = self.compression["bits"]
        return Judgement(logit_figures(logits, expected_logits), logit_bounds(bits))

    def fixes(self) -> Fixes:
        return Fixes(
            head=wider_calibrated_bits(self.compression, 16),
            layers=wider_calibrated_bits(self.compression),
            cache="Try other --compute-units, or build with --separate or a single --context.",
        )

    @property
    def _vocabulary(self) -> Vocabulary:
        return read_vocabulary(self.session)
