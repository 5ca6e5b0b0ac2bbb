"""What an adapter is given for a request, and the forms of its answer."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable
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


def json_response(value: Any, status: int = 200) -> Response:
    return Response(dumps(value), status, media_type="application/json")


def streamed(
    frames: AsyncIterator[Json], on_error: Callable[[RequestError], Json], *, as_events: bool
) -> Response:
    """As lines of JSON, or as server-sent events. The status has gone, so an error is a frame."""
    form = "data: {}\n\n" if as_events else "{}\n"

    async def lines() -> AsyncIterator[str]:
        try:
            async for frame in frames:
                yield form.format(dumps(frame))
        except RequestError as error:
            yield form.format(dumps(on_error(error)))
        if as_events:
            yield form.format("[DONE]")

    kind = "text/event-stream" if as_events else "application/x-ndjson"
    return StreamingResponse(lines(), headers={"cache-control": "no-cache"}, media_type=kind)
