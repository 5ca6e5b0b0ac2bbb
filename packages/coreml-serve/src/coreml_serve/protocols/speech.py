"""OpenAI's speech, and the two lists that Open WebUI asks for beside it."""

import re
import unicodedata
from base64 import b64encode
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_validator
from starlette.responses import Response, StreamingResponse

from coreml_serve.core.catalog import Catalog, Model
from coreml_serve.errors import RequestError, unsupported
from coreml_serve.jobs import AudioFormat, Speak
from coreml_serve.protocols.bodies import Body, String, Whole
from coreml_serve.protocols.exchange import EVENTS, Exchange, Json, json_response, route, streamed
from coreml_serve.protocols.openai import error_body

_LONGEST_INPUT = 4096
_MEDIA_TYPES: dict[AudioFormat, str] = {
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
    "flac": "audio/flac",
    "wav": "audio/wav",
    "pcm": "audio/pcm",
}
_STOCK_MODEL = re.compile(r"(?:tts-1|gpt-4o-mini-tts)(?:-[\w-]+)?")
# By the first letter of the voices that stand in for them, if a bundle has the likes of f1 and m2.
_STOCK = {
    "f": ("alloy", "coral", "nova", "sage", "shimmer", "marin"),
    "m": ("ash", "ballad", "echo", "fable", "onyx", "verse", "cedar"),
}
_STOCK_VOICES = [*_STOCK["f"], *_STOCK["m"]]


class _Request(Body):
    model: String
    input: String = Field(max_length=_LONGEST_INPUT)
    voice: String = ""
    response_format: AudioFormat = "mp3"
    stream_format: Literal["audio", "sse"] = "audio"
    seed: Whole | None = Field(default=None, ge=0)
    speed: float = Field(default=1, ge=0.25, le=4)
    instructions: String = ""

    @field_validator("voice", mode="before")
    @classmethod
    def _by_id(cls, given: Any) -> Any:
        return given.get("id") if isinstance(given, dict) else given


async def _speech(exchange: Exchange) -> Response:
    async def audio() -> AsyncIterator[bytes]:
        yield first
        async for data in turn:
            yield data

    async def events() -> AsyncIterator[Json]:
        async for data in audio():
            yield {"type": "speech.audio.delta", "audio": b64encode(data).decode()}
        yield {"type": "speech.audio.done"}

    request = exchange.read(_Request)
    model = _speaker(exchange.service.catalog, request.model)
    voice, seed = _voice(request.voice, model)
    options = {"seed": seed if request.seed is None else request.seed} | _style(request, model)
    job = Speak(text=request.input, voice=voice, format=request.response_format, options=options)
    turn = exchange.submit(model, job)
    first = await turn.next()
    if request.stream_format == "sse":
        return streamed(events(), error_body, EVENTS)
    return StreamingResponse(audio(), media_type=_MEDIA_TYPES[request.response_format])


def _speaker(catalog: Catalog, name: str) -> Model:
    if name not in catalog and _STOCK_MODEL.fullmatch(name) and (able := catalog.able("speech")):
        return able[0]
    model = catalog.find(name)
    model.require("speech")
    return model


def _style(request: _Request, model: Model) -> Json:
    speed = None if request.speed == 1 else request.speed
    given = {"speed": speed, "instructions": request.instructions}
    for key, value in given.items():
        if value and key not in model.description.speech_options:
            raise unsupported(key, f"{model.name} does not support it.")
    return {key: value for key, value in given.items() if value}


def _voice(name: str, model: Model) -> tuple[str | Path | None, int]:
    """With a seed. A model that has no voices picks a speaker by it."""
    key, voices = _key(name or _STOCK_VOICES[0]), {_key(n): v for n, v in model.voices.items()}
    if key in voices:
        return voices[key], 0
    for letter, stock in _STOCK.items():
        if key in stock:
            alike = [n for n in voices if re.fullmatch(rf"{letter}\d+", n)] or list(voices)
            if not alike:
                return None, _STOCK_VOICES.index(key)
            return voices[alike[stock.index(key) % len(alike)]], 0
    known = ", ".join([*model.voices, *_STOCK_VOICES])
    raise RequestError(f"{model.name} has no voice {key[:40]!r}. It has: {known}.", "voice")


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name).lower()


async def _models(exchange: Exchange) -> Response:
    models = exchange.service.catalog.able("speech")
    return json_response({"models": [{"id": model.name} for model in models]})


async def _voices(exchange: Exchange) -> Response:
    own = [name for model in exchange.service.catalog for name in model.voices]
    names = dict.fromkeys([*own, *_STOCK_VOICES])
    return json_response({"voices": [{"id": name, "name": name} for name in names]})


ROUTES = [
    route("/v1/audio/speech", _speech, "POST"),
    route("/v1/audio/models", _models),
    route("/v1/audio/voices", _voices),
]
