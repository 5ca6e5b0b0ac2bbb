"""What every request goes through: the checks, its body, its route, and a watch on its client."""

import asyncio
import logging
import traceback
from contextlib import ExitStack

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.routing import compile_path
from starlette.types import Receive, Scope, Send

from coreml_serve.access import Access
from coreml_serve.errors import RequestError
from coreml_serve.protocols import languagetool, ollama, ollama_models, openai, speech
from coreml_serve.protocols.exchange import Exchange, Service, json_response

MAX_BODY = 4 * 2**20

_BODY_SECONDS = 60
_ROUTES = [
    (method, compile_path(path)[0], handler)
    for protocol in (ollama, ollama_models, openai, speech, languagetool)
    for (method, path), handler in protocol.ROUTES.items()
]

_log = logging.getLogger(__name__)


class App:
    def __init__(self, service: Service, access: Access) -> None:
        self._service, self._access = service, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, shared = Request(scope, receive), dict[str, str]()
        with ExitStack() as cleanup:
            try:
                self._access.check_source(request.headers)
                shared = _sharing(request.headers)
                exchange = await self._admit(request, cleanup)
            except RequestError as error:
                return await _send(_refusal(request, error), shared, scope, send)
            except ClientDisconnect:
                return None
            # Once the body is read, all that can still come is word that the client has left.
            answer = asyncio.ensure_future(_answer(exchange, shared, send))
            departure = asyncio.ensure_future(receive())
            try:
                await asyncio.wait([answer, departure], return_when=asyncio.FIRST_COMPLETED)
            finally:
                answer.cancel()
                departure.cancel()
                await asyncio.wait([answer, departure])

    async def _admit(self, request: Request, cleanup: ExitStack) -> Exchange:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        key = key.strip() if scheme.lower() == "bearer" else ""
        is_in_form = not key and request.scope["path"].startswith("/v2/")  # as editors send it
        if request.method != "OPTIONS" and not is_in_form:
            self._access.check_key(key)
        exchange = Exchange(self._service, request, await _body(request), cleanup)
        if request.method != "OPTIONS" and is_in_form:
            self._access.check_key(languagetool.form(exchange).get("apiKey", ""))
        return exchange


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


async def _answer(exchange: Exchange, shared: dict[str, str], send: Send) -> None:
    request = exchange.request
    try:
        response = await _route(exchange)
    except Exception as error:
        response = _refusal(request, _named(error))
    try:
        await _send(response, shared, request.scope, send)
    except Exception as error:
        # Audio has no place for an error. The answer stays unfinished, which a client notices.
        _log.warning("An answer was broken off: %s.", _named(error).code)


async def _route(exchange: Exchange) -> Response:
    request = exchange.request
    if request.method == "OPTIONS":
        return Response(status_code=204)
    # Shielded, or a client that leaves could keep an old model in memory.
    await asyncio.shield(exchange.service.follow_changes())
    path, methods = request.scope["path"], []
    for method, pattern, handler in _ROUTES:
        if found := pattern.match(path):
            if method == request.method.replace("HEAD", "GET"):
                request.scope["path_params"] = found.groupdict()
                return await handler(exchange)
            methods.append(method)
    if methods:
        message = f"{path[:200]} takes {' or '.join(methods)}."
        raise RequestError(message, status=405, code="method_not_allowed")
    raise RequestError(f"This server does not have {path[:200]}.", status=404, code="unknown_url")


def _named(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    traceback.print_tb(error.__traceback__)  # not its message, which may quote a prompt
    message = f"The server failed with {type(error).__name__}."
    return RequestError(message, status=500, code="server_failed")


def _refusal(request: Request, error: RequestError) -> Response:
    """In the form of the protocol that the path belongs to."""
    path = request.scope["path"]
    if path.startswith("/v2/"):
        response: Response = PlainTextResponse(f"Error: {error}", error.status)
    else:
        protocol = openai if path.startswith("/v1/") else ollama
        response = json_response(protocol.error_body(error), error.status)
    if error.code == "model_failed":  # OpenAI's client would meet the same failure twice more
        response.headers["x-should-retry"] = "false"
    return response


def _sharing(headers: Headers) -> dict[str, str]:
    """The headers that let an allowed origin send its request, and read the answer."""
    if "origin" not in headers:
        return {}
    return {
        "access-control-allow-origin": headers["origin"],
        "access-control-allow-methods": "GET, HEAD, POST",
        "access-control-allow-headers": headers.get("access-control-request-headers", "*"),
        "access-control-expose-headers": "*",
        "vary": "Origin",
    }


async def _send(response: Response, shared: dict[str, str], scope: Scope, send: Send) -> None:
    response.headers.update(shared | {"x-content-type-options": "nosniff"})
    if isinstance(response, StreamingResponse):
        await response.stream_response(send)  # without a second watch on the client
    else:
        await response(scope, asyncio.Queue().get, send)
