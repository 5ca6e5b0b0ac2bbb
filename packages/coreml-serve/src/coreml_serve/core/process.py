"""A worker, seen from the server.

Core ML holds the GIL through a load of minutes, can abort, and does not survive a fork. So each
model gets a new interpreter.
"""

import asyncio
import os
import pickle
import signal
import socket
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self

from coreml_serve import jobs
from coreml_serve.errors import RequestError

_GRACE_SECONDS = 1


class CrashError(RequestError):
    """The process has ended. Unless it `had_started` the job, another can safely be given it."""

    had_started = False


@dataclass(eq=False)
class Process:
    _child: asyncio.subprocess.Process
    _reader: asyncio.StreamReader
    _writer: asyncio.StreamWriter

    @classmethod
    async def start(cls) -> Self:
        ours, theirs = socket.socketpair()
        with theirs:
            reader, writer = await asyncio.open_unix_connection(sock=ours)
            # In a group of its own, so that Ctrl-C reaches the server alone.
            command = (sys.executable, "-P", "-m", "coreml_serve.worker")
            child = await asyncio.create_subprocess_exec(
                *command, stdin=theirs.fileno(), stdout=2, process_group=0
            )
        return cls(child, reader, writer)

    @property
    def pid(self) -> int:
        return self._child.pid

    @property
    def is_alive(self) -> bool:
        return self._child.returncode is None

    async def run(self, job: jobs.Job, on_event: Callable[[Any], None] = lambda _: None) -> Any:
        """The job's result."""
        has_started = False
        self._send(job)
        try:
            while True:
                (size,) = jobs.HEADER.unpack(await self._reader.readexactly(jobs.HEADER.size))
                match event := pickle.loads(await self._reader.readexactly(size)):
                    case jobs.Started():
                        has_started = True
                    case jobs.Done():
                        return event.result
                    case RequestError():
                        raise event
                    case _:
                        on_event(event)
        except (asyncio.IncompleteReadError, ConnectionError):
            status = await self.stop()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            message = f"The model's process ended ({cause}). The next request starts it again."
            error = CrashError(message, status=500, code="model_crashed")
            error.had_started = has_started
            raise error from None

    def abandon(self) -> None:
        """`run` then ends at the model's next token or block."""
        self._send(None)

    async def stop(self) -> int:
        """Its exit status. One that is deep in a call is killed, with any compiler it started."""
        self._writer.transport.abort()
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._child.wait(), _GRACE_SECONDS)
        finally:
            if self.is_alive:
                with suppress(ProcessLookupError, PermissionError):  # it has just ended
                    os.killpg(self.pid, signal.SIGKILL)
        return await self._child.wait()

    def _send(self, job: jobs.Job | None) -> None:
        if not self._writer.is_closing():
            self._writer.write(jobs.framed(job))


@asynccontextmanager
async def temporary_process() -> AsyncIterator[Process]:
    process = await Process.start()
    try:
        yield process
    finally:
        await process.stop()
