"""The socket, and the server's life from start to shutdown."""

import asyncio
import logging
import socket

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from coreml_serve.access import Access
from coreml_serve.app import make_app
from coreml_serve.core.pool import Pool
from coreml_serve.protocols.exchange import Service
from mlprogram import InputError

_HEADER_SECONDS = 20

_log = logging.getLogger(__name__)


def listen(host: str, port: int) -> socket.socket:
    address = "127.0.0.1" if host == "localhost" else host
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((address, port), family=family)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. If Ollama or another server "
            "has the port, stop it or give --port."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or tokens would come in bursts
    return listener


async def serve(
    listener: socket.socket, bundles: list[str], service: Service, access: Access
) -> None:
    """Until SIGINT or SIGTERM."""
    await service.catalog.add(bundles)
    config = uvicorn.Config(
        make_app(service, access),
        http=_Connection,
        lifespan="off",
        ws="none",
        log_level="warning",
        access_log=False,  # a query can hold the text to check
        proxy_headers=False,
        timeout_graceful_shutdown=2,
    )
    host, port = listener.getsockname()[:2]
    names = ", ".join(model.name for model in service.catalog)
    _log.info("Serving %s at http://%s:%d", names, f"[{host}]" if ":" in host else host, port)
    await _Server(config, service.pool).serve([listener])


class _Connection(H11Protocol):
    """Closes if a request's headers take too long. Uvicorn would wait for them for ever."""

    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_headers()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._await_headers()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._timer:
            self._timer.cancel()

    def _await_headers(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self.loop.call_later(_HEADER_SECONDS, self._close_unless_answering)

    def _close_unless_answering(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, pool: Pool) -> None:
        super().__init__(config)
        self._pool = pool

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self._pool.close()  # first, so that open requests end with an error of their own
        await super().shutdown(sockets)
