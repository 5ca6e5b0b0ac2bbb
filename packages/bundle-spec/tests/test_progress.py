"""One bar in a terminal, and few lines anywhere else."""

import io
import logging
import time

import pytest

from bundle_spec.progress import drawing_bars, tracked


class Terminal(io.StringIO):
    def isatty(self):
        return True


def nested_jobs():
    for _ in tracked(range(3), "Outer"):
        for _ in tracked(range(2), "Inner"):
            time.sleep(0.06)


def test_a_command_draws_one_bar_with_the_time_left(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    nested_jobs()
    assert terminal.getvalue() == ""  # as a library
    with drawing_bars():
        nested_jobs()
    drawn = terminal.getvalue()
    assert ("Outer" in drawn, "0:00:0" in drawn, "Inner" in drawn) == (True, True, False)


@pytest.mark.parametrize(("seconds", "lines"), [(4, 0), (60, 4), (3600, 10)])
def test_off_a_terminal_a_job_says_little(seconds, lines, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    now = 0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    for _ in tracked(range(seconds), "Working"):
        now += 1
    assert len(caplog.messages) == lines
    assert seconds != 60 or caplog.messages[-1] == "Working: 66%, 0:00:20 left"


def test_a_job_that_fails_does_not_silence_the_next(monkeypatch):
    with pytest.raises(ZeroDivisionError):
        sum(1 / each for each in tracked([0], "Failing"))
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    monkeypatch.setenv("TERM", "xterm")
    with drawing_bars():
        list(tracked([1], "Next"))
    assert "Next" in terminal.getvalue()
