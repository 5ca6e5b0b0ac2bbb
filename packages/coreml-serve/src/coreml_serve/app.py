"""What every request goes through: the checks, its body, its route, and a watch on its client."""

import asyncio
import logging
import traceback
from contextlib import ExitStack

from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from coreml_serve.access import Access
from coreml_serve.errors import RequestError
from coreml_serve.protocols import (
    anthropic,
    languagetool,
    ollama,
    ollama_models,
    openai,
    responses,
    speech,
)
from coreml_serve.protocols.exchange import Exchange, Service, json_response

MAX_BODY = 4 * 2**20

_BODY_SECONDS = 60
_PROTOCOLS = (ollama, ollama_models, openai, responses, anthropic, speech, languagetool)
_ROUTER = Router(
    [each for protocol in _PROTOCOLS for each in protocol.ROUTES], redirect_slashes=False
)

_log = logging.getLogger(__name__)


def make_app(service: Service, access: Access) -> ASGIApp:
    return CORSMiddleware(
        _Gate(service, access),
        allow_origin_regex=access.origin_pattern,
        allow_methods=["GET", "HEAD", "POST"],
        allow_headers=["*"],
        expose_headers=["*"],
    )


class _Gate:
    def __init__(self, service: Service, access: Access) -> None:
        self._service, self._access = service, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(
            {**scope, "app": self}, receive
        )  # under an app, the router raises its 404
        with ExitStack() as cleanup:
            try:
                request.state.exchange = await self._admit(request, cleanup)
            except RequestError as error:
                return await _refusal(request, error)(scope, receive, _Sender(send))
            except ClientDisconnect:
                return None
            # Once the body is read, all that can still come is word that the client has left.
            answer = asyncio.ensure_future(self._answer(request, _Sender(send)))
            departure = asyncio.ensure_future(receive())
            try:
                await asyncio.wait([answer, departure], return_when=asyncio.FIRST_COMPLETED)
            finally:
                answer.cancel()
                departure.cancel()
                await asyncio.wait([answer, departure])

    async def _admit(self, request: Request, cleanup: ExitStack) -> Exchange:
        self._access.check_source(request.headers)
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        key = key.strip() if scheme.lower() == "bearer" else ""
        key = key or request.headers.get("x-api-key", "")  # as Anthropic's clients send it
        is_in_form = not key and request.scope["path"].startswith("/v2/")  # as editors send it
        if not is_in_form:
            self._access.check_key(key)
        exchange = Exchange(self._service, request, await _body(request), cleanup)
        if is_in_form:
            self._access.check_key(languagetool.form(exchange).get("apiKey", ""))
        return exchange

    async def _answer(self, request: Request, send: "_Sender") -> None:
        silence = asyncio.Queue[Message]().get  # the client is being watched already
        try:
            # Shielded, or a client that leaves could keep an old model in memory.
            await asyncio.shield(self._service.follow_changes())
            await _ROUTER(request.scope, silence, send)
        except Exception as error:
            refused = _named(request, error)
            if send.has_begun:
                # Audio has no place for an error. It stays unfinished, which a client notices.
                _log.warning("An answer was broken off: %s.", refused.code)
            else:
                await _refusal(request, refused)(request.scope, silence, send)


class _Sender:
    def __init__(self, send: Send) -> None:
        self._send, self.has_begun = send, False

    async def __call__(self, message: Message) -> None:
        if not self.has_begun:
            message["headers"] = [*message["headers"], (b"x-content-type-options", b"nosniff")]
            self.has_begun = True
        await self._send(message)


async def _body(request: Request) -> bytes:
    too_large = RequestError(f"expected at most {MAX_BODY} bytes.", "body", 413, "too_large")
    if int(request.headers.get("content-length", 0)) > MAX_BODY:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > MAX_BODY:
                    raise too_large
    except TimeoutError:
        raise RequestError(f"it took over {_BODY_SECONDS} s.", "body", 408, "timeout") from None
    return bytes(body)


def _named(request: Request, error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    if isinstance(error, HTTPException):
        path = request.scope["path"][:200]
        if error.status_code == 405 and error.headers:
            message = f"{path} takes {error.headers['Allow']}."
            return RequestError(message, status=405, code="method_not_allowed")
        return RequestError(f"This server does not have {path}.", status=404, code="unknown_url")
    traceback.print_tb(error.__traceback__)  # not its message, which may quote a prompt
    message = f"The server failed with {type(error).__name__}."
    return RequestError(message, status=500, code="server_failed")


def _refusal(request: Request, error: RequestError) -> Response:
    """In the form of the protocol that the path belongs to."""
    path = request.scope["path"]
    if path.startswith("/v2/"):
        response: Response = PlainTextResponse(f"Error: {error}", error.status)
    elif path.startswith(anthropic.PATH):
        response = json_response(anthropic.error_body(error), error.status)
    else:
        protocol = openai if path.startswith("/v1/") else ollama
        response = json_response(protocol.error_body(error), error.status)
    if error.code == "model_failed":  # OpenAI's client would meet the same failure twice more
        response.headers["x-should-retry"] = "false"
    return response
