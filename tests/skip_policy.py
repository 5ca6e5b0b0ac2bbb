"""`--fail-on-skip`: a test that lacks data, a download, a program or a library fails.

Only a skip that no install can cure stays one. Its reason says so, by starting with "platform: ".
"""

import pytest

PLATFORM = "platform: "


def pytest_addoption(parser):
    parser.addoption(
        "--fail-on-skip",
        action="store_true",
        help=f"fail each test that skips, unless its reason starts with {PLATFORM!r}",
    )


@pytest.hookimpl(wrapper=True, tryfirst=True)  # outermost, so that it sees the final outcome
def pytest_runtest_makereport(item):
    return _judged((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """A whole file can skip too, as it is imported."""
    return _judged((yield), collector.config)


def _judged(report, config):
    if config.getoption("fail_on_skip") and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not reason.startswith(PLATFORM):
            report.outcome = "failed"
            report.longrepr = (
                f"Would skip: {reason}\n--fail-on-skip allows only a skip for the system or the "
                f"processor, whose reason starts with {PLATFORM!r}."
            )
    return report
