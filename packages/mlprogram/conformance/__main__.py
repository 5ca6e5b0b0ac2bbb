"""Run Apple's op tests against an engine: `python packages/mlprogram/conformance --help`."""

import argparse
import importlib.metadata
import importlib.util
import sys
from pathlib import Path
from typing import get_args

import causes
import report
import suite
from recorder import record
from records import Cache, Record
from replay import Outcome, replay, run_live

import mlprogram

TARGET = 0.98


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="conformance",
        description="Run Apple's op tests against an engine. Exits 1 if a failure has no known "
        f"cause, or if under {TARGET:.0%} of the whole suite's comparisons pass.",
    )
    add = parser.add_argument
    add("--engine", default="numpy", choices=get_args(mlprogram.Engine))
    add("--cache", type=Path, default=default_cache(), help="where converted tests are kept")
    add("--only", default="", metavar="TEXT", help="only test files with this in their path")
    add("--sample", type=int, metavar="N", help="only N seeded tests of each test function")
    add(
        "--extra-forms",
        type=int,
        default=1,
        metavar="N",
        help="further forms of each test; 9 is all",
    )
    add("--supported", action="store_true", help="leave out the packages that the engine refuses")
    add("--write", type=Path, metavar="PAGE", help="put the results and the op table in this page")
    return parser.parse_args()


def default_cache() -> Path:
    """Some tests skip without TensorFlow, so records made with and without it are kept apart."""
    suffix = "-tensorflow" if importlib.util.find_spec("tensorflow") else ""
    version = importlib.metadata.version("coremltools")
    return Path.home() / ".cache" / "mlprogram" / f"conformance-{version}{suffix}"


def main() -> int:
    options = parse()
    cache, selection = Cache(options.cache), suite.Selection(options.extra_forms, options.sample)
    records: list[Record] = []
    outcomes: list[Outcome] = []
    for file in (file for file in suite.files() if options.only in file):
        print(file, file=sys.stderr)
        for each in record(cache, selection, file):
            records.append(each)
            outcomes += replay(cache, each, options.engine)
    outcomes += run_live([each for each in records if each.live], options.engine)

    if options.supported:
        refused = {outcome.record.test for outcome in outcomes if outcome.cause == causes.REFUSED}
        print(f"Left out: {len(refused):,} test runs that the engine refuses.\n")
        records = [each for each in records if each.test not in refused]
        outcomes = [outcome for outcome in outcomes if outcome.record.test not in refused]
    if not outcomes:
        print("Nothing was compared.", file=sys.stderr)
        return 1

    summary = report.summary(options.engine, records, outcomes)
    print(summary)
    if options.write:
        report.write(options.write, f"{summary}\n\n{report.op_table(outcomes)}")
    unexplained = [outcome for outcome in outcomes if outcome.cause == causes.UNEXPLAINED]
    for outcome in unexplained:
        print(f"\n{outcome.record.test}\n    {outcome.detail}")

    # The known failures lie unevenly, so the share means something only for the whole.
    is_whole = not (options.only or options.sample or options.supported)
    share = sum(outcome.cause is None for outcome in outcomes) / len(outcomes)
    return int(bool(unexplained) or (is_whole and share < TARGET))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        print("Interrupted. The next run carries on from here.", file=sys.stderr)
        sys.exit(130)
