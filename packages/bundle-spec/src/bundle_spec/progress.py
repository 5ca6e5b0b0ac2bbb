"""How far a long job has come: one bar in a terminal, and a few lines anywhere else."""

import logging
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Protocol, TypeVar

_Item = TypeVar("_Item")
_FIRST_LINE_SECONDS = 5  # each later line comes after twice as long, so an hour takes ten

_may_draw = ContextVar("may_draw", default=False)
_is_shown = ContextVar("is_shown", default=False)
_log = logging.getLogger(__name__)


class Advance(Protocol):
    def __call__(self, steps: float = 1, *, total: float | None = None) -> None:
        """`total` is for a job that learns its size on the way."""


@contextmanager
def drawing_bars() -> Iterator[None]:
    """For a command. A library must not draw on its caller's terminal, so it only logs."""
    token = _may_draw.set(True)
    try:
        yield
    finally:
        _may_draw.reset(token)


@contextmanager
def progress(title: str, total: float | None = None) -> Iterator[Advance]:
    """A job inside another shows nothing, so that there is only ever one bar."""
    if _is_shown.get():
        yield lambda steps=1, *, total=None: None
        return
    _is_shown.set(True)
    try:
        if _may_draw.get() and sys.stderr.isatty():
            with _bar(title, total) as advance:
                yield advance
        else:
            yield _Lines(title, total)
    finally:
        _is_shown.set(False)


def tracked(items: Collection[_Item], title: str) -> Iterator[_Item]:
    """The items, each one step of a job."""
    with progress(title, len(items)) as advance:
        for item in items:
            yield item
            advance()


@contextmanager
def _bar(title: str, total: float | None) -> Iterator[Advance]:
    from rich.console import Console
    from rich.progress import Progress

    # The estimate looks back this far, and one step of a large model can take minutes.
    with Progress(
        console=Console(file=sys.stderr),
        transient=True,
        redirect_stdout=False,
        speed_estimate_period=3600,
    ) as bar:
        task = bar.add_task(title, total=total)
        bar.advance(task, 0)  # so that the first step gives an estimate
        yield lambda steps=1, *, total=None: bar.update(task, advance=steps, total=total)


class _Lines:
    def __init__(self, title: str, total: float | None) -> None:
        self._title, self._total, self._done = title, total, 0.0
        self._start, self._next_line = time.monotonic(), float(_FIRST_LINE_SECONDS)

    def __call__(self, steps: float = 1, *, total: float | None = None) -> None:
        self._done, self._total = self._done + steps, total or self._total
        elapsed = time.monotonic() - self._start
        if elapsed >= self._next_line and self._total and 0 < self._done < self._total:
            self._next_line, share = 2 * elapsed, self._done / self._total
            left = timedelta(seconds=round(elapsed / share - elapsed))
            _log.info("%s: %d%%, %s left", self._title, 100 * share, left)
