"""Whose turn it is, and which models are loaded.

A worker does one job at a time. Turns start in the order that they came, as far as their models
have a free worker, so no model waits for ever while another stays busy.
"""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Coroutine
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from coreml_serve import jobs
from coreml_serve.core.affinity import Affinity, fingerprint
from coreml_serve.core.catalog import Model
from coreml_serve.core.process import CrashError, Process
from coreml_serve.errors import MODEL_CHANGED, RequestError
from mlprogram import ComputeUnits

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

    @cached_property
    def prompt(self) -> frozenset[int]:
        return fingerprint(self.job)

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


class Loaded(NamedTuple):
    """A model's process, and the seconds until it is unloaded, which may be infinite."""

    model: Model
    load: jobs.Load
    seconds_left: float


@dataclass(eq=False)
class _Worker:
    load: jobs.Load
    process: Process | None = None
    turn: Turn | None = None
    affinity: Affinity = field(default_factory=Affinity)

    @property
    def is_alive(self) -> bool:
        return bool(self.process and self.process.is_alive)


@dataclass(eq=False)
class _Seat:
    """A model's workers. A second joins once it has loaded, so that no request waits for that."""

    first: _Worker
    keep_alive: float
    second: _Worker | None = None
    second_load: asyncio.Task[None] | None = None  # it stays if it fails, and is not tried again
    idle_since: float = 0
    timer: asyncio.TimerHandle | None = None

    @property
    def workers(self) -> list[_Worker]:
        return [self.first, self.second] if self.second else [self.first]

    @property
    def is_busy(self) -> bool:
        return any(worker.turn for worker in self.workers)

    @property
    def can_use_second(self) -> bool:
        """Not while the first is loading: two loads at once would slow each other."""
        return not self.second_load and bool(self.first.turn and self.first.turn.process)

    def drop_ended_second(self) -> None:
        """Another is loaded as that one was, while requests go on to the first."""
        if self.second and not (self.second.is_alive or self.second.turn):
            self.second = self.second_load = None

    def free_worker(self, turn: Turn) -> _Worker | None:
        """The one that has most of its prompt cached. In a tie, the first."""
        free = [worker for worker in self.workers if not worker.turn]
        if len(free) < 2:
            return free[0] if free else None
        return max(free, key=lambda each: (each.is_alive, each.affinity.shared_with(turn.prompt)))


class Pool:
    """`second_worker` names the compute units of the process that a busy model also gets."""

    def __init__(
        self,
        *,
        max_loaded: int,
        max_queue: int,
        keep_alive: float,
        second_worker: ComputeUnits | None = None,
    ) -> None:
        self._max_loaded, self._max_queue, self._keep_alive = max_loaded, max_queue, keep_alive
        self._second_units = second_worker
        self._seats: dict[Model, _Seat] = {}
        self._waiting: list[Turn] = []
        self._running: set[asyncio.Task[Any]] = set()
        self._stopping: set[asyncio.Task[Any]] = set()
        self._is_closed = False

    def loaded(self) -> list[Loaded]:
        now = time.monotonic()
        return [
            Loaded(
                model, worker.load, seat.keep_alive - (0 if seat.is_busy else now - seat.idle_since)
            )
            for model, seat in self._seats.items()
            for worker in seat.workers
            if worker.is_alive
        ]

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
            if not seat.is_busy:
                self._unload(model)
                await self._stopped()

    async def close(self) -> None:
        self._is_closed = True
        running = (w.turn for seat in self._seats.values() for w in seat.workers if w.turn)
        for turn in [*self._waiting, *running]:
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
                self._seats[turn.model] = _Seat(_Worker(turn.model.load), self._keep_alive)
            if not (seat := self._seats.get(turn.model)):
                continue
            seat.drop_ended_second()
            if worker := seat.free_worker(turn):
                self._waiting.remove(turn)
                worker.turn = turn
                if seat.timer:
                    seat.timer.cancel()
                if turn.keep_alive is not None:
                    seat.keep_alive = turn.keep_alive
                _spawn(self._take(seat, worker, turn), self._running)
            elif self._second_units and turn.job and seat.can_use_second:
                seat.second_load = _spawn(self._add_second(seat, turn.model), self._running)

    def _make_room(self) -> bool:
        if len(self._seats) >= self._max_loaded:
            if not (idle := [model for model, seat in self._seats.items() if not seat.is_busy]):
                return False
            wanted = {turn.model for turn in self._waiting}
            alive = {each.model for each in self.loaded()}
            self._unload(
                min(idle, key=lambda m: (m in alive, m in wanted, self._seats[m].idle_since))
            )
        return True

    async def _add_second(self, seat: _Seat, model: Model) -> None:
        options = {**model.load.options, "compute_units": {"*": self._second_units}}
        worker = _Worker(replace(model.load, options=options))
        try:
            await self._load(worker, f"a second worker for {model.name}")
        except (RequestError, OSError) as error:
            _log.warning("%s goes on without a second worker: %s", model.name, error)
        else:
            seat.second = worker
            self._dispatch()

    async def _take(self, seat: _Seat, worker: _Worker, turn: Turn) -> None:
        outcome: jobs.Done | RequestError
        try:
            was_loaded = worker.process is not None
            try:
                outcome = await self._attempt(worker, turn)
            except CrashError as error:
                if error.had_started or not was_loaded:
                    raise
                outcome = await self._attempt(worker, turn)  # the process died while idle
        except RequestError as error:
            outcome = error
            if error.code == MODEL_CHANGED:  # its process can load no more of the old build
                self._stop(worker)
        except OSError as error:
            message = f"The model's process cannot be started: {error}."
            outcome = RequestError(message, status=500, code="model_failed")
        turn.events.put_nowait(outcome)
        worker.turn, seat.idle_since = None, time.monotonic()
        if not seat.is_busy:
            self._rest(seat, turn.model)
        self._dispatch()

    def _rest(self, seat: _Seat, model: Model) -> None:
        if not any(worker.process for worker in seat.workers):
            self._unload(model)
        elif seat.keep_alive < math.inf:
            seat.timer = asyncio.get_running_loop().call_later(seat.keep_alive, self._unload, model)

    async def _attempt(self, worker: _Worker, turn: Turn) -> jobs.Done:
        try:
            process = worker.process
            if not process or not process.is_alive:
                started, name = time.perf_counter_ns(), turn.model.name
                process = await self._load(worker, name)
                turn.load_ns = time.perf_counter_ns() - started
            if turn.job is None or turn.is_abandoned:
                return jobs.Done()
            turn.process = process
            if self._second_units:
                worker.affinity.note(turn.prompt)
                self._dispatch()  # turns that came during its load may now get a second worker
            return jobs.Done(await process.run(turn.job, turn.events.put_nowait))
        except CrashError as error:
            _log.warning("%s: %s", turn.model.name, error)
            worker.process = None
            raise
        finally:
            turn.process = None

    async def _load(self, worker: _Worker, name: str) -> Process:
        self._stop(worker)
        await self._stopped()  # so that unloaded models have freed their memory
        worker.process = process = await Process.start()
        _log.info("Loading %s in process %d", name, process.pid)
        try:
            await process.run(worker.load)
        except (RequestError, asyncio.CancelledError):
            self._stop(worker)
            raise
        return process

    def _unload(self, model: Model) -> None:
        seat = self._seats.pop(model)
        for pending in (seat.timer, seat.second_load):
            if pending:
                pending.cancel()
        if any(worker.process for worker in seat.workers):
            _log.info("Unloading %s", model.name)
        for worker in seat.workers:
            self._stop(worker)

    def _stop(self, worker: _Worker) -> None:
        if worker.process:
            _spawn(worker.process.stop(), self._stopping)
        worker.process, worker.affinity = None, Affinity()

    async def _stopped(self) -> None:
        if self._stopping:
            await asyncio.wait(self._stopping)


def _spawn(work: Coroutine[Any, Any, Any], among: set[asyncio.Task[Any]]) -> asyncio.Task[Any]:
    among.add(task := asyncio.create_task(work))
    task.add_done_callback(among.discard)
    return task


def _shutting_down() -> RequestError:
    return RequestError("The server is shutting down.", status=503, code="shutting_down")
