"""The calls that `verify` leaves in a bundle, for anyone to replay on a device."""

import math
from collections.abc import Sequence

import numpy as np

from bundle_spec import Probe
from bundle_spec.internal import Output, Tolerance, cosine
from coreml_model_kit.llm_names import HIDDEN_OUT, LOGITS
from coreml_model_kit.runtime.llm.chain import Chain, Stage
from coreml_model_kit.runtime.llm.decoder import Decoder
from mlprogram.types import Array

PROBE_TOKENS = 6

# A device rounds otherwise than the engine that recorded a probe, and one row is a small sample.
_LEAST_SLACK = 0.01
_MARGIN = 3

_Expected = dict[str, tuple[Array, Tolerance]]


def make_probes(
    decoder: Decoder, ids: Sequence[int], hidden: Array, logits: Array, suffix: str = ""
) -> list[Probe]:
    """`hidden` and `logits`, without any cap, are upstream's rows for the first of `ids`."""
    *prompt, last = ids = ids[:PROBE_TOKENS]
    decoder.cache(prompt)  # it moves to its shortest context
    steps, blocks, position = decoder.steps, decoder.blocks, len(prompt)
    assert steps.head
    found, output = decoder.hidden(ids), steps.signature(steps.head)["outputs"][LOGITS]["shape"]
    checks = {
        steps.chunks[-1]: _expect(HIDDEN_OUT, found, hidden[position], [1, 1, len(found)]),
        steps.head: _expect(LOGITS, steps.logits(found[None])[0], logits[position], output),
    }

    def probe(name: str, description: str, chain: Chain) -> Probe:
        result = Probe(name + suffix, description)
        for start in range(0, position, chain.tokens):
            _add(result, chain, chain.stateful, prompt[start : start + chain.tokens], start, {}, {})
        handed = {} if chain is steps else dict(zip(steps.stateful, chain.stateful, strict=True))
        _add(
            result,
            steps,
            list(dict.fromkeys([*steps.chunks, *checks])),
            [last],
            position,
            checks,
            handed,
        )
        return result

    probes = [probe("steps", "A short prompt by single steps, and the logits after it.", steps)]
    if blocks:
        description = "The same prompt by prefill, with its states handed to decode."
        probes.append(probe("prefill", description, blocks))
    return probes


def _expect(tensor: str, found: Array, expected: Array, shape: list[int]) -> _Expected:
    slack = max(_LEAST_SLACK, _MARGIN * (1 - cosine(found, expected)))
    # A head that is cut into slices fills the last one with copies of the last token.
    filled = np.pad(expected, (0, math.prod(shape) - len(expected)), mode="edge")
    return {tensor: (filled.reshape(shape), Tolerance(min_cosine=round(1 - slack, 4)))}


def _add(
    probe: Probe,
    chain: Chain,
    stages: Sequence[Stage],
    ids: Sequence[int],
    start: int,
    checks: dict[Stage, _Expected],
    handed: dict[Stage, Stage],
) -> None:
    given, calls = chain.inputs(ids, start), dict[Stage, int]()
    for stage in stages:
        fed = {name: Output(calls[each], out) for name, (each, out) in chain.feeds[stage].items()}
        calls[stage] = probe.call(
            stage.graph,
            {name: (given | fed)[name] for name in chain.signature(stage)["inputs"]},
            function=None if stage.function == "main" else stage.function,
            state=_label(stage) if stage in chain.stateful else None,
            state_from=_label(handed[stage]) if stage in handed else None,
            expected=checks.get(stage),
        )


def _label(stage: Stage) -> str:
    return "_".join(stage).removesuffix("_main")
