"""What an adapter is given for a request, and the forms of its answer."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from coreml_serve import jobs
from coreml_serve.core.catalog import Catalog, Model
from coreml_serve.core.pool import Pool, Turn
from coreml_serve.errors import RequestError
from coreml_serve.protocols.bodies import Body

Json = dict[str, Any]
_Body = TypeVar("_Body", bound=Body)


@dataclass(frozen=True, kw_only=True)
class Service:
    catalog: Catalog
    pool: Pool
    allow_pull: bool

    async def follow_changes(self) -> None:
        """After this, requests go to the bundles as they are now. Running ones end on the old."""
        for model in await self.catalog.refresh():
            await self.pool.unload(model)


@dataclass(frozen=True)
class Exchange:
    """`cleanup` runs when the answer has been sent, or as soon as the client leaves."""

    service: Service
    request: Request
    body: bytes
    cleanup: ExitStack

    @property
    def text(self) -> str:
        try:
            return self.body.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise RequestError(f"byte {error.start} is not UTF-8.", "body") from None

    def read(self, kind: type[_Body]) -> _Body:
        """As JSON, whatever the content type says: `curl -d` declares a form."""
        return kind.parse(self.text)

    def submit(self, model: Model, job: jobs.Job | None, keep_alive: float | None = None) -> Turn:
        turn = self.service.pool.submit(model, job, keep_alive)
        self.cleanup.callback(self.service.pool.abandon, turn)
        return turn


def route(path: str, handler: Callable[[Exchange], Awaitable[Response]], *methods: str) -> Route:
    """By default for GET. The app has put the request's `Exchange` in its scope."""

    async def endpoint(request: Request) -> Response:
        return await handler(request.state.exchange)

    return Route(path, endpoint, methods=methods or ["GET"])


def dumps(value: Any) -> str:
    """In ASCII: some clients also split lines at U+2028."""
    return json.dumps(value, separators=(",", ":"))


def json_response(
    value: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(dumps(value), status, headers, media_type="application/json")


@dataclass(frozen=True)
class Framing:
    """`frame` is a format, with a frame's `json` and its `type`. `end` follows the last frame."""

    media_type: str
    frame: str
    end: str = ""

    def of(self, frame: Json) -> str:
        return self.frame.format(json=dumps(frame), type=frame.get("type"))


LINES = Framing("application/x-ndjson", "{json}\n")
EVENTS = Framing("text/event-stream", "data: {json}\n\n", end="data: [DONE]\n\n")
NAMED_EVENTS = Framing("text/event-stream", "event: {type}\ndata: {json}\n\n")


def streamed(
    frames: AsyncIterator[Json],
    on_error: Callable[[RequestError], Json],
    framing: Framing,
    headers: Mapping[str, str] | None = None,
) -> Response:
    """The status has gone by the time of an error, so that is a frame."""

    async def lines() -> AsyncIterator[str]:
        try:
            async for frame in frames:
                yield framing.of(frame)
        except RequestError as error:
            yield framing.of(on_error(error))
        if framing.end:
            yield framing.end

    sent = {"cache-control": "no-cache", **(headers or {})}
    return StreamingResponse(lines(), headers=sent, media_type=framing.media_type)
