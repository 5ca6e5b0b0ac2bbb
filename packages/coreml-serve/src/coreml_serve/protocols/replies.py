"""How every chat protocol starts a reply, and reads it as it comes."""

import logging
from collections.abc import AsyncIterator
from typing import Literal, NamedTuple

from coreml_serve.core.catalog import Model
from coreml_serve.core.pool import Turn
from coreml_serve.jobs import Begun, Text, Write
from coreml_serve.protocols.exchange import Exchange

_LONGEST_HEADER = 1000  # characters

_log = logging.getLogger(__name__)


class BlockStep(NamedTuple):
    """A block is a run of thoughts, or of the answer. At its end, `text` is all of it."""

    is_thinking: bool
    stage: Literal["start", "piece", "end"]
    text: str = ""


async def begin(
    exchange: Exchange, model: Model, job: Write, keep_alive: float | None = None, dropped: int = 0
) -> tuple[Turn, dict[str, str]]:
    """Wait until the model takes the job. The headers say what it leaves out, as does the log.

    `dropped` counts the messages that are missing from the job already.
    """
    turn, headers = exchange.submit(model, job, keep_alive), {}
    begun: Begun = await turn.next()
    if dropped:
        _log.warning(
            "%s: %d messages were only referred to, and are left out.", model.name, dropped
        )
    if oldest := begun.dropped_messages:
        _log.warning("%s: the oldest %d messages of a chat did not fit.", model.name, oldest)
    if dropped or oldest:
        headers["x-dropped-messages"] = str(dropped + oldest)
    if begun.unenforced:
        notes = ascii("; ".join(begun.unenforced))[1:-1][:_LONGEST_HEADER].strip()
        _log.warning("%s: a part of a JSON schema is not enforced. %s", model.name, notes)
        headers["x-unenforced-schema"] = notes
    return turn, headers


async def whole_text(turn: Turn) -> Text:
    pieces: list[Text] = [piece async for piece in turn]
    return Text("".join(p.answer for p in pieces), "".join(p.thinking for p in pieces))


async def blocks(turn: Turn) -> AsyncIterator[BlockStep]:
    is_thinking, pieces = False, list[str]()
    async for text in turn:
        if not (piece := text.thinking or text.answer):
            continue
        if pieces and is_thinking != bool(text.thinking):
            yield BlockStep(is_thinking, "end", "".join(pieces))
            pieces = []
        is_thinking = bool(text.thinking)
        if not pieces:
            yield BlockStep(is_thinking, "start")
        pieces.append(piece)
        yield BlockStep(is_thinking, "piece", piece)
    if pieces:
        yield BlockStep(is_thinking, "end", "".join(pieces))
