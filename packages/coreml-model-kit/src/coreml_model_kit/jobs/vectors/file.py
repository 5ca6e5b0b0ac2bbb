"""The format of `test_vectors.json`, and its writer. docs/app/README.md describes it."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import resources
from typing import Any, NamedTuple

import numpy as np
import regex

from bundle_spec import Draft
from coreml_model_kit.jobs.vectors.dry_run import DryRun
from mlprogram.types import Array

VECTORS = "test_vectors.json"

_SCHEMA, _SHARED_SCHEMA = "schemas/test_vectors.schema.json", "schemas/vector_steps.schema.json"
_HEADER = {"format_version": "1.0", "offset_unit": "unicode_scalar", "tolerance": 0.0001}
_DECIMALS = 6  # so that the last bits of exp and pow, which differ by machine, do not show
_RUNS = {"i": 64, "f": 12}  # how many runs of equal values are listed, for integers and floats
# Escaped, so that a reader sees them and an editor does not compose them.
_INVISIBLE = regex.compile(r"(?![ \n])[\p{C}\p{M}\p{Z}]")


class Vector(NamedTuple):
    """One case of a step. A field that is None is left out, as Swift does with an optional."""

    name: str
    input: Mapping[str, Any]
    expected: Mapping[str, Any]


Steps = Mapping[str, Sequence[Vector]]


def write_vectors(draft: Draft, package: str, compute: Callable[[DryRun], Steps]) -> None:
    """Call it last: `compute` runs the runtime on the draft. `package` has the model's schema."""
    with _without_notices():
        steps = compute(DryRun.of(draft))
    draft.write_text(VECTORS, format_vectors(steps), schema=resources.files(package) / _SCHEMA)
    shared = resources.files("coreml_model_kit") / _SHARED_SCHEMA
    draft.path(_SHARED_SCHEMA).write_bytes(shared.read_bytes())


def format_vectors(steps: Steps) -> str:
    """JSON with a line for each name, input and result. A step with no case is left out."""

    def case(vector: Vector) -> str:
        return (
            f'    {{"name": {_line(vector.name)},\n'
            f'     "input": {_line(vector.input)},\n'
            f'     "expected": {_line(vector.expected, _DECIMALS)}}}'
        )

    members = [f'  "{key}": {_line(value)}' for key, value in _HEADER.items()]
    for step, vectors in steps.items():
        if vectors:
            members.append(f'  "{step}": [\n' + ",\n".join(map(case, vectors)) + "\n  ]")
    return "{\n" + ",\n".join(members) + "\n}\n"


def summarize(tensors: Mapping[str, Array], real: str = "float16") -> list[dict[str, Any]]:
    """Each tensor's digest, and its start as runs of equal values. Floats have the dtype `real`."""
    return [
        _summary(name, np.asarray(array, "int32" if array.dtype.kind == "i" else real))
        for name, array in sorted(tensors.items())
    ]


def _summary(name: str, array: Array) -> dict[str, Any]:
    flat = np.where(array == 0, 0, array).astype(array.dtype.newbyteorder("<")).ravel()  # no -0
    edges = np.flatnonzero(np.r_[True, flat[1:] != flat[:-1], True])[: _RUNS[array.dtype.kind] + 1]
    return {
        "name": name,
        "dtype": array.dtype.name,
        "shape": array.shape,
        "sha256": hashlib.sha256(flat.tobytes()).hexdigest(),
        "values": flat[edges[:-1]],
        "counts": np.diff(edges),
    }


def _line(value: Any, decimals: int | None = None) -> str:
    text = json.dumps(_plain(value, decimals), ensure_ascii=False, allow_nan=False)
    return _INVISIBLE.sub(lambda match: json.dumps(match[0])[1:-1], text)


def _plain(value: Any, decimals: int | None) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item, decimals) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple | bytes):
        return [_plain(item, decimals) for item in value]
    return round(value, decimals) + 0.0 if decimals and isinstance(value, float) else value


@contextmanager
def _without_notices() -> Iterator[None]:
    """The cases have bad input on purpose, and its warnings would confuse whoever builds."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
