"""A long build's finished steps, on disk, so that a build that was stopped can go on."""

import logging
import shutil
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import numpy as np

from bundle_spec.progress import tracked
from coreml_model_kit.converter.compression.forms import Factored, Matrix, Palettized, Quantized
from coreml_model_kit.converter.compression.rotation import hadamard
from mlprogram import InputError
from mlprogram.types import Array

Arrays = dict[str, Array]
Carried = dict[str, Arrays]
"""What one step hands to the next, in named groups."""

_Step = TypeVar("_Step")

_log = logging.getLogger(__name__)


class Journal:
    """Each entry is a file of arrays, which appears whole or not at all."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __contains__(self, name: str) -> bool:
        return self._path(name).exists()

    def once(self, name: str, compute: Callable[[], Arrays]) -> Arrays:
        if name not in self:
            self._save(name, compute())
        return self._load(name)

    def sweep(
        self,
        title: str,
        steps: Sequence[_Step],
        begin: Callable[[], Carried],
        advance: Callable[[_Step, Carried], Carried],
    ) -> Carried:
        """Carry what `begin` gives through each step, going on after the last finished one."""
        done, state = self._resume(title) if title in self else (0, begin())
        for number in tracked(range(done, len(steps)), title):
            state = advance(steps[number], state)
            flat = {f"{g}/{name}": x for g, group in state.items() for name, x in group.items()}
            self._save(title, flat | {"done": np.array(number + 1)})
        return state

    def save_matrix(self, name: str, matrix: Matrix) -> None:
        """One that `compress` made, whose basis is therefore Hadamard's."""
        core, arrays = matrix, {}
        if isinstance(matrix, Factored):
            core = matrix.core
            arrays["block"] = np.array(1 if matrix.basis is None else len(matrix.basis))
            arrays |= {} if matrix.scales is None else {"row_scales": matrix.scales}
        self._save(name, arrays | vars(core))

    def matrix(self, name: str) -> Matrix:
        saved = self._load(name)
        core: Palettized | Quantized
        if "palette" in saved:
            core = Palettized(saved["indices"], saved["palette"])
        else:
            core = Quantized(saved["values"], saved["scales"], int(saved["bits"]))
        if "block" not in saved:
            return core
        block = int(saved["block"])
        return Factored(core, hadamard(block) if block > 1 else None, saved.get("row_scales"))

    def _resume(self, title: str) -> tuple[int, Carried]:
        saved, state = self._load(title), dict[str, Arrays]()
        done = int(saved.pop("done"))
        for key, values in saved.items():
            group, _, name = key.partition("/")
            state.setdefault(group, {})[name] = values
        return done, state

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.npz"

    def _save(self, name: str, arrays: Arrays) -> None:
        with (partial := self.folder / "partial").open("wb") as file:
            np.savez(file, **arrays)  # type: ignore[arg-type]
        partial.replace(self._path(name))

    def _load(self, name: str) -> Arrays:
        with np.load(self._path(name)) as file:
            return dict(file)


@contextmanager
def open_journal(folder: Path, key: str) -> Iterator[Journal]:
    """If the block is stopped or fails, it stays for a later build with the same `key`.

    Any other build clears it. So does bad input, which the same build would only meet again.
    """
    own = folder / key
    entries = list(own.glob("*.npz"))
    if entries and all(map(_is_whole, entries)):
        _log.info("Going on from where the last build stopped")
    else:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(mode=0o700)  # it has the model's weights, and traces of a person's text
        own.mkdir()
    try:
        yield Journal(own)
    except BaseException as error:
        if any(own.glob("*.npz")) and not isinstance(error, InputError):
            _log.info("The same command will go on from here. Its work so far is in %s", folder)
        else:
            shutil.rmtree(folder, ignore_errors=True)
        raise
    shutil.rmtree(folder)


def _is_whole(path: Path) -> bool:
    """A power cut can leave a file that has its name, but not its bytes."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, OSError, EOFError):
        return False
