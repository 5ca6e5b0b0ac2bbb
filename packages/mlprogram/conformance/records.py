"""What one of Apple's tests would have asked of Core ML, kept on disk to ask of any engine."""

import hashlib
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """One prediction and what it should give. Those in a row on one package share a state."""

    package: str
    inputs: dict[str, Any]
    expected: dict[str, Any]
    atol: float
    rtol: float
    compare_shapes: bool


@dataclass(kw_only=True)
class Record:
    """One test at one opset and precision.

    A `live` test calls `predict` and judges the result itself, so it is run anew for each engine.
    `stopped` says why a test was skipped or failed by itself, with no engine involved.
    """

    test: str
    opset: str | None
    precision: str | None
    comparisons: list[Comparison] = field(default_factory=list)
    live: bool = False
    stopped: str | None = None

    @property
    def expects_refusal(self) -> bool:
        """The test wanted its prediction to raise, which the recorder's never does."""
        return "DID NOT RAISE" in (self.stopped or "")


class Cache:
    """A folder of records and their packages. An interrupted recording carries on from it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def path(self, key: str, suffix: str = ".pickle") -> Path:
        return self.folder / (hashlib.sha256(key.encode()).hexdigest()[:20] + suffix)

    def __contains__(self, key: str) -> bool:
        """A record that was cut off counts as absent, and so is made again."""
        try:
            self[key]
        except (FileNotFoundError, EOFError, pickle.UnpicklingError):
            return False
        return True

    def __getitem__(self, key: str) -> Any:
        return pickle.loads(self.path(key).read_bytes())

    def __setitem__(self, key: str, value: Any) -> None:
        partial = self.path(key, ".partial")
        partial.write_bytes(pickle.dumps(value))
        partial.replace(self.path(key))
