"""Apple's op tests, as the coremltools wheel ships them, and the choice of which forms to run.

Apple runs a test once for each `backend`, which is an opset and a precision. Each is a "form".
"""

import importlib.util
import os
import random
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytest

import mlprogram
from mlprogram.toolchain import import_coremltools

PACKAGE = "coremltools.converters.mil.mil.ops.tests"


def folder() -> Path:
    spec = importlib.util.find_spec("coremltools")
    assert spec is not None
    assert spec.origin is not None
    return Path(spec.origin).parent.joinpath(*PACKAGE.split(".")[1:])


def files() -> list[str]:
    return sorted(path.relative_to(folder()).as_posix() for path in folder().glob("*/test_*.py"))


@cache
def prepare() -> None:
    """Make the tests collect every form from iOS 15 to 26, as on the newest macOS."""
    os.environ["PYMIL_TEST_TARGETS"] = "mlprogram"
    os.environ["INCLUDE_MIL_FP32_UNIT_TESTS"] = "1"
    os.environ["RUN_BACKWARD_COMPATIBILITY"] = "1"
    # Their parameters are iterators, which would be empty when a test is collected again.
    parametrize = pytest.mark.parametrize
    vars(pytest.mark)["parametrize"] = lambda argnames, argvalues: parametrize(
        argnames, list(argvalues)
    )

    ct = import_coremltools()
    mlprogram.patch_coremltools(engine="numpy")
    settings: Any = importlib.import_module("coremltools.converters.mil.testing_reqs")
    settings._SUPPORTED_OPSET_VERSIONS_MLPROGRAM += (ct.target.iOS26,)
    settings.backends_internal += [
        settings.BackendConfig("mlprogram", precision, ct.target.iOS26)
        for precision in ("fp16", "fp32")
    ]
    utilities: Any = importlib.import_module("coremltools.converters.mil.testing_utils")
    utilities.IOS_TO_MINIMUM_MACOS_VERSION[ct.target.iOS26] = 26
    # These take most of the time that a tiny model needs, and change nothing in its package.
    converter: Any = importlib.import_module("coremltools.converters._converters_entry")
    converter.gc = SimpleNamespace(collect=lambda: 0)
    mil = ct.converters.mil.mil
    mil.passes.pass_pipeline.tqdm = lambda items, **_: items
    mil.Program.validate = lambda *_, **__: None


def seed(name: str) -> None:
    """Give a test the same random data whichever tests ran before it."""
    number = zlib.crc32(name.encode())
    random.seed(number)
    np.random.seed(number)
    importlib.import_module("torch").default_generator.manual_seed(number)


def form(item: pytest.Item) -> tuple[str | None, str | None]:
    """The opset and the precision, for a test that has them."""
    backend: Any = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
    if not hasattr(backend, "opset_version"):
        return None, None
    return backend.opset_version.name, backend.precision


@dataclass(frozen=True)
class Selection:
    """Which forms of which tests to run.

    Every test runs at the opset that Apple wrote it for, in fp32 if it has that form, and in
    `extra_forms` others drawn with a fixed seed. With `sample`, only that many of the tests of
    each test function run.
    """

    extra_forms: int = 1
    sample: int | None = None

    def choose(self, items: Iterable[pytest.Item]) -> list[pytest.Item]:
        functions: defaultdict[str, defaultdict[int, list[pytest.Item]]]
        functions = defaultdict(lambda: defaultdict(list))
        seen: Counter[Any] = Counter()
        for item in items:
            function = item.nodeid.partition("[")[0]
            functions[function][seen[function, form(item)]].append(item)
            seen[function, form(item)] += 1

        chosen = []
        for function, tests in functions.items():
            draw = random.Random(function)
            for forms in draw.sample(list(tests.values()), len(tests))[: self.sample]:
                first, *rest = sorted(forms, key=lambda item: (form(item)[1] != "fp32", form(item)))
                draw.shuffle(rest)
                chosen += [first, *rest[: self.extra_forms]]
        return chosen
