"""The steps of every language model that is a chain of chunks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from coreml_model_kit.jobs.vectors.dry_run import Call, DryRun
from coreml_model_kit.jobs.vectors.file import Steps, Vector, summarize
from coreml_model_kit.jobs.vectors.shared import sample_vectors
from coreml_model_kit.llm_names import LOGITS, POSITION
from coreml_model_kit.runtime.llm.chain import Chain, Stage, read_chains
from coreml_model_kit.runtime.llm.decoder import Decoder
from coreml_model_kit.runtime.llm.generate import Generator
from coreml_model_kit.runtime.sampling import Sampler
from coreml_model_kit.runtime.text.tokenizer import Tokenizer
from mlprogram.types import Array

_RAW_LOGITS = [0.0, 1.5, -12.0, 40.0, -250.0]
_TREE = [-1, 0, 1, 0, 3, 1, 2]
_REPLY = "Да, 🎄 café"


def decoder_vectors(
    session: DryRun,
    open_decoder: Callable[..., Decoder],
    tokenizer: Tokenizer,
    config: Mapping[str, Any],
) -> Steps:
    """`config` is the bundle's `model_config.json`."""

    def fresh() -> Decoder:
        return open_decoder(session, share_states=False)  # an app may copy them

    generator = Generator(fresh(), tokenizer, config["stop_token_ids"], config["sampling"])
    return {
        "inputs": list(_inputs(fresh())),
        "tree_inputs": list(_tree_inputs(open_decoder(session, rows="auto"))),
        "calls": list(_calls(session, fresh)),
        "logit_cap": list(_logit_cap(session, fresh())),
        "sample": sample_vectors(Sampler(**config["sampling"])),
        "reply": list(_replies(session, generator)),
    }


def _inputs(decoder: Decoder) -> Iterator[Vector]:
    steps, blocks, last = decoder.steps, decoder.blocks, decoder.host.vocabulary - 1
    cases = [
        ("the first token", steps, [last // 2], 0),
        ("the last id at the last position", steps, [last], steps.context - 1),
    ]
    if blocks:
        start, ids = min(3, blocks.context - blocks.tokens), [last // 3, last // 2, last - 1]
        cases.append(("a padded block", blocks, ids[: blocks.tokens - 1], start))
    for name, chain, ids, position in cases:
        yield _input_vector(name, chain, ids, position)


def _tree_inputs(decoder: Decoder) -> Iterator[Vector]:
    last = decoder.host.vocabulary - 1
    for width, chain in decoder.widths.items():
        parents = _TREE[:width]
        ids = [last // (row + 1) for row in range(len(parents))]
        for position in sorted({0, chain.context - width}) if width > 1 else ():
            yield _input_vector(f"{width} rows at {position}", chain, ids, position, parents)


def _input_vector(
    name: str, chain: Chain, ids: list[int], position: int, parents: list[int] | None = None
) -> Vector:
    taken = {tensor for stage in chain.chunks for tensor in chain.signature(stage)["inputs"]}
    tensors = {k: v for k, v in chain.inputs(ids, position, parents or ()).items() if k in taken}
    given = {"ids": ids, "position": position, "length": chain.tokens, "context": chain.context}
    return Vector(name, given | {"parents": parents}, {"tensors": summarize(tensors)})


def _calls(session: DryRun, fresh: Callable[[], Decoder]) -> Iterator[Vector]:
    decoder = fresh()
    chains, context = read_chains(session, decoder.host), decoder.contexts[0]
    block, least = decoder.blocks.tokens if decoder.blocks else 1, decoder.host.min_prefill
    # Tokens that are cached, how many of them the new sequence begins with, and its length.
    cases = {
        "a short prompt": (0, 0, 2),
        "two blocks, the second one padded": (0, 0, block + least + 1),
        "a block, and a rest that is too short for another": (0, 0, block + 2),
        "the next token": (5, 5, 6),
        "a rewind": (7, 3, 5),
        "a block that would pass the context": (context - least - 1, context - least - 1, context),
        "a move to the next context": (context, context, context + 1),
    }
    for name, (cached, shared, length) in cases.items():
        if cached < 0 or max(cached, length) > decoder.context:
            continue
        decoder, actions = fresh(), list[dict[str, Any] | None]()
        decoder.cache([0] * cached)
        session.answer = lambda call, log=actions: log.append(_action(call, chains))  # type: ignore[misc]
        decoder.logits([0] * shared + [1] * (length - shared))
        session.answer = lambda call: None
        calls = [action for action, _ in groupby(filter(None, actions))]  # one copy for all states
        yield Vector(name, {"cached": cached, "shared": shared, "length": length}, {"calls": calls})


def _action(call: Call, chains: Sequence[Chain]) -> dict[str, Any] | None:
    """A pass through the chunks is told by its first one."""
    stage = Stage(call.graph, call.function)
    chain = next((each for each in chains if stage in each.chunks), None)
    if chain is None:
        return {"action": "head"}
    role = "decode" if chain.tokens == 1 else "prefill"
    if call.inputs is None:
        return {"action": f"copy_to_{role}", "context": chain.context}
    if stage != chain.chunks[0]:
        return None
    return {"action": role, "context": chain.context, "position": call.inputs[POSITION][0]}


def _logit_cap(session: DryRun, decoder: Decoder) -> Iterator[Vector]:
    if decoder.host.logit_cap:
        _script(session, decoder, [dict(enumerate(_RAW_LOGITS))])
        capped = decoder.logits([0])[: len(_RAW_LOGITS)]
        # Four decimals, since float32's tanh differs by machine.
        rounded = capped.astype(np.float64).round(4)
        yield Vector("small and large logits", {"logits": _RAW_LOGITS}, {"logits": rounded})


def _replies(session: DryRun, generator: Generator) -> Iterator[Vector]:
    ids = generator.tokenizer.encode(_REPLY)
    drawable = min(generator.tokenizer.size, generator.decoder.host.vocabulary)
    cases = {f"stop id {id}": [*ids, id, *ids[:1]] for id in generator.stop_ids if id < drawable}
    for name, chosen in (cases | {"the token limit": ids}).items():
        if len(chosen) < generator.decoder.context:
            _script(session, generator.decoder, [{id: 20.0} for id in chosen])
            stream = generator.generate([0], temperature=0, max_tokens=len(chosen))
            pieces = list(stream)
            result = {"pieces": pieces, "stop_reason": stream.finish().stop_reason}
            yield Vector(name, {"chosen": chosen, "max_tokens": len(chosen)}, result)


def _script(session: DryRun, decoder: Decoder, rows: Sequence[Mapping[int, float]]) -> None:
    """Make the head give these logits, a row for each call, and 0 for the ids left out."""
    remaining = iter(rows)

    def answer(call: Call) -> dict[str, Array] | None:
        head = decoder.steps.head
        if head is None or call.graph != head.graph:
            return None
        logits = np.zeros(decoder.steps.signature(head)["outputs"][LOGITS]["shape"], np.float32)
        row = next(remaining)
        logits.flat[list(row)] = list(row.values())
        return {LOGITS: logits}

    session.answer = answer
