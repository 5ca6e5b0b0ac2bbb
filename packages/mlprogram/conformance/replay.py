"""Asks an engine what the records hold, and judges its answers as Apple's tests would."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import pytest
import suite
from causes import NeuralNetworkError, NotRefusedError, cause
from judge import judge
from recorder import Plugin, describe, run_pytest
from records import Cache, Record

import mlprogram
from mlprogram.coremltools_patch import replace_core_ml
from mlprogram.reader.mlpackage import proto
from mlprogram.reader.mlpackage.package import Package
from mlprogram.toolchain import import_coremltools
from mlprogram.types import StrPath


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """One comparison. `ops` are those in the saved package, and `cause` is None for a pass."""

    record: Record
    ops: frozenset[str]
    cause: str | None = None
    detail: str = ""
    is_eased: bool = False  # an fp32 form that passed only as fp16 values


def replay(cache: Cache, record: Record, engine: Any) -> Iterator[Outcome]:
    for name, calls in groupby(record.comparisons, lambda comparison: comparison.package):
        path, model, state = cache.folder / name, None, None
        ops, has_fp16 = _contents(path)
        may_ease = has_fp16 and record.precision != "fp16"
        for comparison in calls:
            try:
                if model is None:
                    model = mlprogram.load(path, engine=engine)
                    state = model.make_state()
                outputs = model.predict(comparison.inputs, state)
                is_eased = judge(comparison, outputs, has_fp16=may_ease)
                if record.expects_refusal:
                    raise NotRefusedError
            except Exception as error:
                is_wanted = record.expects_refusal and isinstance(error, mlprogram.InputError)
                yield _outcome(record, ops, None if is_wanted else error)
            else:
                yield Outcome(record=record, ops=ops, is_eased=is_eased)


def run_live(records: list[Record], engine: Any) -> list[Outcome]:
    """Run the tests that call `predict` themselves. Each counts as one comparison."""
    if not records:
        return []
    suite.prepare()
    plugin = _Live({record.test: record for record in records}, engine)
    run_pytest(plugin, sorted({record.test.partition("[")[0] for record in records}))
    return plugin.outcomes


class _Live(Plugin):
    def __init__(self, records: dict[str, Record], engine: Any) -> None:
        self.outcomes: list[Outcome] = []
        self._records = records
        self._engine = engine
        self._ops: set[str] = set()

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if item.nodeid in self._records]

    def pytest_sessionstart(self) -> None:
        if not mlprogram.uses_core_ml(self._engine):
            replace_core_ml(self._engine)
        model = import_coremltools().models.MLModel
        predict = model.predict

        def noting_ops(mlmodel: Any, *arguments: Any, **options: Any) -> Any:
            if mlmodel.package_path is None:
                raise NeuralNetworkError
            self._ops |= _contents(mlmodel.package_path)[0]
            return predict(mlmodel, *arguments, **options)

        model.predict = noting_ops

    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        if call.when == "call":
            failure = call.excinfo.value if call.excinfo else None
            record = self._records[item.nodeid]
            self.outcomes.append(_outcome(record, frozenset(self._ops), failure))
            self._ops.clear()


def _outcome(record: Record, ops: frozenset[str], failure: BaseException | None) -> Outcome:
    if failure is None:
        return Outcome(record=record, ops=ops)
    return Outcome(record=record, ops=ops, cause=cause(record, failure), detail=describe(failure))


def _contents(path: StrPath) -> tuple[frozenset[str], bool]:
    """The op types in a package, and whether any gives fp16. It need not be one that loads."""
    functions = Package(path).spec.mlProgram.functions.values()
    blocks = [block for each in functions for block in each.block_specializations.values()]
    ops = []
    while blocks:
        for op in blocks.pop().operations:
            ops.append(op)
            blocks += op.blocks
    dtypes = {output.type.tensorType.dataType for op in ops for output in op.outputs}
    return frozenset(op.type for op in ops), proto.module("MIL").FLOAT16 in dtypes
