"""Runs Apple's tests, converting each one's model once and keeping what it would compare.

Off macOS the tests pass without comparing anything, so the comparison is replaced here.
"""

import importlib
import os
import shutil
from collections.abc import Generator
from typing import Any

import numpy as np
import pytest
import suite
from judge import fp16_tolerance
from records import Cache, Comparison, Record

from mlprogram.toolchain import import_coremltools


def run_pytest(plugin: object, tests: list[str]) -> None:
    """Run some of Apple's tests. Those marked as failing on Core ML are run like the rest."""
    root = suite.folder()
    options = ["-c", os.devnull, "--noconftest", "--rootdir", str(root), "--runxfail"]
    options += ["--assert=plain", "--disable-plugin-autoload"]
    for name in ("cacheprovider", "terminal", "warnings", "logging"):
        options += ["-p", f"no:{name}"]
    status = pytest.main([*options, *(f"{root}/{test}" for test in tests)], plugins=[plugin])
    if status == pytest.ExitCode.INTERRUPTED:
        raise KeyboardInterrupt
    if status not in (
        pytest.ExitCode.OK,
        pytest.ExitCode.TESTS_FAILED,
        pytest.ExitCode.NO_TESTS_COLLECTED,
    ):
        raise RuntimeError(f"pytest could not run {tests[0]}: {status!r}")


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


class Plugin:
    """What recording and running live have in common."""

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        suite.seed(collector.nodeid)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            raise RuntimeError(f"{report.nodeid} cannot be collected: {report.longrepr}")

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        suite.seed(item.nodeid)


class Recorder(Plugin):
    def __init__(self, cache: Cache, selection: suite.Selection) -> None:
        self.tests: list[str] = []
        self._cache = cache
        self._selection = selection
        self._record: Record
        self._saved: list[Any] = []
        self._patches = pytest.MonkeyPatch()

    def pytest_sessionstart(self) -> None:
        utilities = importlib.import_module(f"{suite.PACKAGE}.testing_utils")
        self._patches.setattr(utilities, "compare_backend", self._compare_backend)
        self._patches.setattr(import_coremltools().models.MLModel, "predict", self._predict)

    def pytest_sessionfinish(self) -> None:
        # Or a test that runs live later would write over the last record's package.
        self._patches.undo()

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        chosen = self._selection.choose(items)
        self.tests = [item.nodeid for item in chosen]
        items[:] = [item for item in chosen if item.nodeid not in self._cache]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        opset, precision = suite.form(item)
        self._record = Record(test=item.nodeid, opset=opset, precision=precision)
        result = yield
        self._cache[item.nodeid] = self._record
        self._saved.clear()
        return result

    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        if call.excinfo and not self._record.live:
            self._record.stopped = describe(call.excinfo.value)

    def _predict(self, *_: Any, **__: Any) -> None:
        self._record.live = True
        pytest.skip("it judges the prediction itself")

    def _compare_backend(
        self,
        *,
        mlmodel: Any,
        input_key_values: dict[str, Any],
        expected_outputs: dict[str, Any],
        atol: float,
        rtol: float,
        also_compare_shapes: bool,
        dtype: str,
        state: Any,
    ) -> None:
        is_new = mlmodel not in self._saved
        self._saved += [mlmodel] * is_new
        package = self._cache.path(self._record.test, f"-{len(self._saved)}.mlpackage")
        if is_new:
            shutil.rmtree(package, ignore_errors=True)
            shutil.copytree(mlmodel.package_path, package)
        if dtype == "fp16":
            atol, rtol = fp16_tolerance(atol, rtol)
        comparison = Comparison(
            package=package.name,
            inputs={name: _as_input(value) for name, value in input_key_values.items()},
            expected={name: np.array(value) for name, value in expected_outputs.items()},
            atol=atol,
            rtol=rtol,
            compare_shapes=also_compare_shapes,
        )
        self._record.comparisons.append(comparison)


def _as_input(value: Any) -> Any:
    """Apple's tests pass everything as float32."""
    return np.atleast_1d(np.array(value, np.float32))


def record(cache: Cache, selection: suite.Selection, file: str) -> list[Record]:
    """The records of one file of tests, made now unless the cache has them."""
    key = f"{file} {selection}"
    if key not in cache or not all(test in cache for test in cache[key]):
        suite.prepare()
        recorder = Recorder(cache, selection)
        run_pytest(recorder, [file])
        cache[key] = recorder.tests
    return [cache[test] for test in cache[key]]
