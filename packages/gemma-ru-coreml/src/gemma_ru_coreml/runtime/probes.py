"""The calls that `verify` leaves in a bundle, for anyone to replay on a device."""

from collections.abc import Mapping, Sequence
from typing import Any

from bundle_spec import Probe, Session
from bundle_spec.internal import Output, Tolerance, cosine
from gemma_ru_coreml.contract import HEAD, HIDDEN, HIDDEN_OUT, LOGITS, input_for
from gemma_ru_coreml.runtime.decoder import Chain, Decoder
from gemma_ru_coreml.runtime.inputs import Inputs
from mlprogram.types import Array

PROBE_TOKENS = 6

# A device rounds otherwise than the engine that recorded a probe, and one row is a small sample.
_LEAST_SLACK = 0.01
_MARGIN = 3


def make_probes(
    session: Session, config: dict[str, Any], ids: Sequence[int], hidden: Array, uncapped: Array
) -> list[Probe]:
    """`hidden` and `uncapped` are upstream's rows for the first of `ids`."""
    ids = ids[:PROBE_TOKENS]
    last, inputs, decoder = len(ids) - 1, Inputs(session, config), Decoder(session, config, "never")
    steps, blocks = Chain(session, config, "decode"), Chain(session, config, "prefill")
    found = {HIDDEN_OUT: decoder.hidden(ids)[None, None]}
    found |= session.model(HEAD).predict({HIDDEN: found[HIDDEN_OUT]})

    def expect(tensor: str, rows: Array) -> dict[str, tuple[Array, Tolerance]]:
        slack = max(_LEAST_SLACK, _MARGIN * (1 - cosine(found[tensor], rows[last])))
        return {tensor: (rows[last][None, None], Tolerance(min_cosine=round(1 - slack, 4)))}

    def add_calls(
        probe: Probe,
        graphs: Sequence[str],
        given: Mapping[str, Array],
        handed: Mapping[str, str] | None = None,
    ) -> None:
        values: dict[str, Array | Output] = dict(given)
        checks = {steps.graphs[-1]: expect(HIDDEN_OUT, hidden), HEAD: expect(LOGITS, uncapped)}
        for graph in graphs:
            main = session.manifest["graphs"][graph]["functions"]["main"]
            call = probe.call(
                graph,
                {name: values[name] for name in main["inputs"]},
                state=graph if main["states"] else None,
                state_from=(handed or {}).get(graph),
                expected=checks.get(graph),
            )
            values |= {input_for(name): Output(call, name) for name in main["outputs"]}

    final = inputs.for_block(ids[last:], last, 1)
    by_steps = Probe("steps", "A short prompt by single steps, and the logits after it.")
    for position, id in enumerate(ids[:last]):
        add_calls(by_steps, steps.stateful, inputs.for_block([id], position, 1))
    add_calls(by_steps, [*steps.graphs, HEAD], final)
    if not decoder.can_prefill:
        return [by_steps]

    by_block = Probe("prefill", "The same prompt by prefill, with its states handed to decode.")
    length = config["prefill"]["length"]
    for start in range(0, last, length):
        block = inputs.for_block(ids[start : min(start + length, last)], start, length)
        add_calls(by_block, blocks.stateful, block)
    handed = dict(zip(steps.stateful, blocks.stateful, strict=True))
    add_calls(by_block, [*steps.graphs, HEAD], final, handed)
    return [by_steps, by_block]
