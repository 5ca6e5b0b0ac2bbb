"""The calls that `verify` leaves in a bundle, for anyone to replay on a device."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

import numpy as np

from bundle_spec import Probe, Tolerance
from bundle_spec.internal import Lookup, Output
from bundle_spec.metrics import cosine
from coreml_model_kit.runtime.llm.chain import Chain, Stage
from coreml_model_kit.runtime.llm.decoder import Decoder
from coreml_model_kit.runtime.llm.inputs import Host, depths_of
from mlprogram.types import Array

PROBE_TOKENS = 6

# A device rounds otherwise than the engine that recorded a probe, and one row is a small sample.
_LEAST_SLACK = 0.01
_MARGIN = 3

_Expected = dict[str, tuple[Array, Tolerance]]


def make_probes(
    decoder: Decoder, ids: Sequence[int], hidden: Array, logits: Array, suffix: str = ""
) -> list[Probe]:
    """`hidden` and `logits`, without any cap, are upstream's rows for the first of `ids`.

    Each probe fills the cache, takes a step, then two wrong ones, and rewinds for the last.
    """
    ids = ids[:PROBE_TOKENS]
    prompt, step, last = ids[:-2], len(ids) - 2, len(ids) - 1
    decoder.cache(prompt)  # so that the decoder picks its shortest context
    steps, blocks = decoder.steps, decoder.blocks
    assert steps.head
    checks: dict[int, dict[Stage, _Expected]] = {}
    for position in (step, last):
        found = decoder.hidden(ids[: position + 1])
        expected = _expect(decoder.host.hidden_out, found, hidden[position], [1, 1, len(found)])
        checks[position] = {steps.chunks[-1]: expected}
    checks[last][steps.head] = _expect_logits(steps, decoder.host, found[None], logits[[last]])
    pad, other_pad, wrong = islice(_fillers(decoder, ids), 3)

    def finish(script: _Script, handed_from: Chain | None = None) -> Probe:
        script.add(steps, [ids[step]], step, checks[step], handed_from)
        for position in (last, last + 1):
            script.add(steps, [wrong], position)
        script.add(steps, [ids[last]], last, checks[last])
        return script.probe

    description = "A short prompt by single steps, two wrong ones, and a rewind."
    script = _Script(Probe(f"steps{suffix}", description), decoder.host)
    for position, id in enumerate(prompt):
        script.add(steps, [id], position)
    probes = [finish(script)]
    if blocks:
        description = "The same prompt by two prefill blocks, with their states handed to decode."
        script = _Script(Probe(f"prefill{suffix}", description), decoder.host)
        # The second block starts where the first one's tokens end, as it does after a cached text.
        split = min(len(prompt) - 1, blocks.tokens, blocks.context - blocks.tokens)
        starts = [0, *range(split, len(prompt), blocks.tokens)] if split else [0]
        for index, (start, end) in enumerate(zip(starts, [*starts[1:], len(prompt)], strict=True)):
            padding = [other_pad if index % 2 else pad] * (blocks.tokens - (end - start))
            script.add(blocks, [*prompt[start:end], *padding], start)
        probes.append(finish(script, blocks))
    every = Decoder(decoder.session, decoder.host, rows="auto", at_least=steps.context)
    for width in sorted(every.widths.keys() - {steps.tokens}):
        probes.append(_tree_probe(every, width, ids, hidden, logits, f"guesses{suffix}_t{width}"))
    return probes


def _tree_probe(
    decoder: Decoder, width: int, ids: Sequence[int], hidden: Array, logits: Array, name: str
) -> Probe:
    """A padded call, and then a tree. Each branch is the same text, so upstream has every row."""
    chain = decoder.widths[width]
    assert chain.head
    start = min(2, chain.context - width)
    positions, parents = [start], [-1]
    while len(positions) < width:  # a branch leaves the first row, and goes as far as the text
        goes_on = positions[-1] + 1 < min(len(ids), start + width - 1)
        parents.append(len(positions) - 1 if goes_on else 0)
        positions.append(positions[-1] + 1 if goes_on else start + 1)
    pad = next(_fillers(decoder, ids))
    first, tree = [*ids[:start], *[pad] * (width - start)], [ids[each] for each in positions]
    chain.run(chain.stateful, first, 0)
    found = chain.run(chain.chunks, tree, start, parents)
    checks = {
        chain.chunks[-1]: _expect(
            decoder.host.hidden_out, found, hidden[positions], [1, *found.shape]
        ),
        chain.head: _expect_logits(chain, decoder.host, found, logits[positions]),
    }
    chain.unload()
    script = _Script(Probe(name, "Two wide calls, the second a tree of tokens."), decoder.host)
    script.add(chain, first, 0)
    script.add(chain, tree, start, checks, parents=parents)
    return script.probe


def _expect_logits(chain: Chain, host: Host, hidden: Array, expected: Array) -> _Expected:
    """`hidden` is the chain's own. Of several outputs, one that ends in fillers is left out."""
    assert chain.head
    found, outputs = chain.logits(hidden), chain.signature(chain.head)["outputs"]
    if len(host.logits) == 1:
        return _expect(host.logits[0], found, expected, outputs[host.logits[0]]["shape"])
    checks, shape = _Expected(), outputs[host.logits[0]]["shape"]
    for index, name in enumerate(host.logits[: host.vocabulary // shape[-1]]):
        part = slice(index * shape[-1], (index + 1) * shape[-1])
        checks |= _expect(name, found[:, part], expected[:, part], shape)
    return checks


def _fillers(decoder: Decoder, ids: Sequence[int]) -> Iterator[int]:
    """Ids whose writes show: their embeddings are not those of `ids`, of each other, or zeros.

    An untrained token, such as the padding at id 0, may have zeros, as a new state does.
    """
    embedding = partial(decoder.host.embedding, decoder.session)
    seen = {embedding(id).tobytes() for id in ids}
    for id in range(decoder.host.vocabulary):
        if (row := embedding(id)).any() and row.tobytes() not in seen:
            seen.add(row.tobytes())
            yield id


def _expect(tensor: str, found: Array, expected: Array, shape: list[int]) -> _Expected:
    slack = max(_LEAST_SLACK, _MARGIN * (1 - cosine(found, expected)))
    # A head that is cut into slices fills the last one with copies of the last token.
    rows = np.atleast_2d(expected)
    filled = np.pad(rows, ((0, 0), (0, math.prod(shape) // len(rows) - rows.shape[1])), mode="edge")
    return {tensor: (filled.reshape(shape), Tolerance(min_cosine=round(1 - slack, 4)))}


class _Script:
    """Adds to a probe the calls that take tokens through a chain."""

    def __init__(self, probe: Probe, host: Host) -> None:
        self.probe, self._host = probe, host

    def add(
        self,
        chain: Chain,
        ids: Sequence[int],
        start: int,
        checks: dict[Stage, _Expected] | None = None,
        handed_from: Chain | None = None,
        parents: Sequence[int] = (),
    ) -> None:
        """With no `checks`, only the chunks that have state run."""
        rows = range(start, start + len(ids))
        arrays = chain.inputs(ids, start, parents)
        positions = (start + depths_of(parents, len(ids))).tolist()
        given: dict[str, Array | Lookup | Output] = {**arrays}
        for tables, indices in ((self._host.embeddings, ids), (self._host.rope, positions)):
            given |= {name: Lookup(arrays[name], path, indices) for name, path in tables.items()}
        handed = dict(zip(chain.stateful, handed_from.stateful, strict=True)) if handed_from else {}
        calls = dict[Stage, int]()
        stages = dict.fromkeys([*chain.chunks, *checks] if checks else chain.stateful)
        # In a probe each chunk has a state of its own, of which it may write only a part.
        writes_all = not self._host.has_one_state or len(chain.stateful) == 1
        for stage in (*chain.lookups, *stages):
            signature, feeds = chain.signature(stage), chain.feeds[stage].items()
            fed = {name: Output(calls[each], out) for name, (each, out) in feeds}
            # The steps between go unwatched, so that a state must also last without being read.
            watched = signature["states"] if writes_all and (checks or chain.tokens > 1) else {}
            calls[stage] = self.probe.call(
                stage.graph,
                {name: (given | fed)[name] for name in signature["inputs"]},
                function=None if stage.function == "main" else stage.function,
                state=_label(stage) if stage in chain.stateful else None,
                state_from=_label(handed[stage]) if stage in handed else None,
                expected=(checks or {}).get(stage),
                writes={name: (len(each["shape"]) - 2, rows) for name, each in watched.items()},
            )


def _label(stage: Stage) -> str:
    return "_".join(stage).removesuffix("_main")
