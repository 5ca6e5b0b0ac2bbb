"""Whose turn it is, and which models are loaded.

A model does one job at a time. Turns start in the order that they came, as far as their models are
free, so no model waits for ever while another stays busy.
"""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Coroutine
from dataclasses import dataclass, field
from typing import Any

from coreml_serve import jobs
from coreml_serve.core.catalog import Model
from coreml_serve.core.process import CrashError, Process
from coreml_serve.errors import MODEL_CHANGED, RequestError

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class Turn:
    """One request's place. Without a `job` it only loads the model.

    Its events wait here, so a client that reads slowly does not hold the model up.
    """

    model: Model
    job: jobs.Job | None
    keep_alive: float | None
    since_ns: int = field(default_factory=time.perf_counter_ns)
    load_ns: int = 0
    is_abandoned: bool = False
    process: Process | None = None  # while it runs the job
    events: asyncio.Queue[Any] = field(default_factory=asyncio.Queue)
    result: Any = None

    async def __aiter__(self) -> AsyncIterator[Any]:
        """The events that are left. Then `result` is set."""
        while not isinstance(event := await self.next(), jobs.Done):
            yield event

    async def next(self) -> Any:
        if isinstance(event := await self.events.get(), RequestError):
            raise event
        if isinstance(event, jobs.Done):
            self.result = event.result
        return event


@dataclass(eq=False)
class _Seat:
    keep_alive: float
    process: Process | None = None
    turn: Turn | None = None
    idle_since: float = 0
    timer: asyncio.TimerHandle | None = None


class Pool:
    def __init__(self, *, max_loaded: int, max_queue: int, keep_alive: float) -> None:
        self._max_loaded, self._max_queue, self._keep_alive = max_loaded, max_queue, keep_alive
        self._seats: dict[Model, _Seat] = {}
        self._waiting: list[Turn] = []
        self._running: set[asyncio.Task[Any]] = set()
        self._stopping: set[asyncio.Task[Any]] = set()
        self._is_closed = False

    def loaded(self) -> dict[Model, float]:
        """With the seconds until each is unloaded, which may be infinite."""
        now = time.monotonic()
        return {
            model: seat.keep_alive - (0 if seat.turn else now - seat.idle_since)
            for model, seat in self._seats.items()
            if seat.process and seat.process.is_alive
        }

    def submit(self, model: Model, job: jobs.Job | None, keep_alive: float | None = None) -> Turn:
        if self._is_closed:
            raise _shutting_down()
        if sum(turn.model is model for turn in self._waiting) >= self._max_queue:
            message = f"{model.name} has {self._max_queue} requests waiting. Try again later."
            raise RequestError(message, status=503, code="queue_full")
        self._waiting.append(turn := Turn(model, job, keep_alive))
        self._dispatch()
        return turn

    def abandon(self, turn: Turn) -> None:
        """A load goes on, since the next request would need it too."""
        turn.is_abandoned = True
        if turn in self._waiting:
            self._waiting.remove(turn)
        elif turn.process:
            turn.process.abandon()

    async def unload(self, model: Model) -> None:
        """At once, or when the requests that it has are done."""
        if seat := self._seats.get(model):
            seat.keep_alive = 0
            if not seat.turn:
                self._unload(model)
                await self._stopped()

    async def close(self) -> None:
        self._is_closed = True
        for turn in [*self._waiting, *(s.turn for s in self._seats.values() if s.turn)]:
            turn.events.put_nowait(_shutting_down())
        self._waiting.clear()
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
        for model in list(self._seats):
            self._unload(model)
        await self._stopped()

    def _dispatch(self) -> None:
        for turn in list(self._waiting):
            if turn.model not in self._seats and self._make_room():
                self._seats[turn.model] = _Seat(self._keep_alive)
            if (seat := self._seats.get(turn.model)) and not seat.turn:
                self._waiting.remove(turn)
                seat.turn = turn
                if seat.timer:
                    seat.timer.cancel()
                if turn.keep_alive is not None:
                    seat.keep_alive = turn.keep_alive
                _spawn(self._take(seat, turn), self._running)

    def _make_room(self) -> bool:
        if len(self._seats) >= self._max_loaded:
            if not (idle := [model for model, seat in self._seats.items() if not seat.turn]):
                return False
            wanted, alive = {turn.model for turn in self._waiting}, self.loaded()
            self._unload(
                min(idle, key=lambda m: (m in alive, m in wanted, self._seats[m].idle_since))
            )
        return True

    async def _take(self, seat: _Seat, turn: Turn) -> None:
        outcome: jobs.Done | RequestError
        try:
            was_loaded = seat.process is not None
            try:
                outcome = await self._attempt(seat, turn)
            except CrashError as error:
                if error.had_started or not was_loaded:
                    raise
                outcome = await self._attempt(seat, turn)  # the process had died while idle
        except RequestError as error:
            outcome = error
            if error.code == MODEL_CHANGED:  # its process can load no more of the old build
                self._stop(seat)
        except OSError as error:
            message = f"The model's process cannot be started: {error}."
            outcome = RequestError(message, status=500, code="model_failed")
        turn.events.put_nowait(outcome)
        seat.turn, seat.idle_since = None, time.monotonic()
        if not seat.process:
            self._unload(turn.model)
        elif seat.keep_alive < math.inf:
            loop = asyncio.get_running_loop()
            seat.timer = loop.call_later(seat.keep_alive, self._unload, turn.model)
        self._dispatch()

    async def _attempt(self, seat: _Seat, turn: Turn) -> jobs.Done:
        try:
            process = seat.process
            if not process or not process.is_alive:
                process = await self._load(seat, turn)
            if turn.job is None or turn.is_abandoned:
                return jobs.Done()
            turn.process = process
            return jobs.Done(await process.run(turn.job, turn.events.put_nowait))
        except CrashError as error:
            _log.warning("%s: %s", turn.model.name, error)
            seat.process = None
            raise
        finally:
            turn.process = None

    async def _load(self, seat: _Seat, turn: Turn) -> Process:
        started = time.perf_counter_ns()
        self._stop(seat)
        await self._stopped()  # so that unloaded models have freed their memory
        seat.process = process = await Process.start()
        _log.info("Loading %s in process %d", turn.model.name, process.pid)
        try:
            await process.run(turn.model.load)
        except RequestError:
            self._stop(seat)
            raise
        turn.load_ns = time.perf_counter_ns() - started
        return process

    def _unload(self, model: Model) -> None:
        seat = self._seats.pop(model)
        if seat.timer:
            seat.timer.cancel()
        if seat.process:
            _log.info("Unloading %s", model.name)
        self._stop(seat)

    def _stop(self, seat: _Seat) -> None:
        if seat.process:
            _spawn(seat.process.stop(), self._stopping)
        seat.process = None

    async def _stopped(self) -> None:
        if self._stopping:
            await asyncio.wait(self._stopping)


def _spawn(work: Coroutine[Any, Any, Any], among: set[asyncio.Task[Any]]) -> None:
    among.add(task := asyncio.create_task(work))
    task.add_done_callback(among.discard)


def _shutting_down() -> RequestError:
    return RequestError("The server is shutting down.", status=503, code="shutting_down")
