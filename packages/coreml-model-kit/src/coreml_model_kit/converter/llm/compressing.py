"""A language model's build from calibration to its last file: within a size, and resumable."""

import copy
import hashlib
import json
import logging
import math
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from bundle_spec import Draft
from bundle_spec.spec import variant_files
from bundle_spec.strict_json import format_json
from coreml_model_kit.converter.compression.journal import Arrays, Journal, open_journal
from coreml_model_kit.converter.compression.recipe import Recipe, SizedRecipe
from coreml_model_kit.converter.llm.architecture import Architecture
from coreml_model_kit.converter.llm.calibration import Compressor
from coreml_model_kit.llm_names import LM_HEAD
from mlprogram import InputError

Write = Callable[[Draft, Compressor], None]
"""Adds the packages to a draft, and every other file that it still lacks."""

# What a bundle may gain over its trial, besides its matrices.
_RECORD_BYTES = 4096  # longer records
_BYTES_FOR_EACH_MATRIX = 256  # a palette's header, and alignment
_CHUNK_SHARE = 0.002  # of the matrices' further bytes, for the further chunks that hold them

_log = logging.getLogger(__name__)


def write_compressed(
    draft: Draft,
    architecture: Architecture,
    recipe: Recipe,
    *,
    calibrate: Callable[[Compressor], None],
    write: Write,
    settings: object,
    is_tied: bool = False,
    variant: str | None = None,
) -> None:
    """Calibrate, and write. Finished steps wait beside the bundle until both are done.

    They serve a later build with the same sources, tools and `settings`, whose `str` must
    have all else that the result depends on. A size counts the `variant`, if one is given.
    """
    key = json.dumps([draft.manifest["sources"], draft.manifest["tools"], str(settings)])
    folder = draft.folder.with_suffix(".progress")
    with open_journal(folder, hashlib.sha256(key.encode()).hexdigest()) as journal:
        if isinstance(recipe, SizedRecipe):
            _make_room(draft, architecture, recipe, journal, write, variant)
        compressor = Compressor(architecture, recipe, journal, is_tied=is_tied)
        calibrate(compressor)
        write(draft, compressor)
        if isinstance(recipe, SizedRecipe) and (found := _size(draft, variant)) > recipe.limit:
            raise InputError(
                f"--size: the bundle came to {found:,} bytes, {found - recipe.limit:,} too many. "
                "Ask for that much less."
            )


def _make_room(
    draft: Draft,
    architecture: Architecture,
    recipe: SizedRecipe,
    journal: Journal,
    write: Write,
    variant: str | None,
) -> None:
    """Write the narrowest bundle, uncalibrated, to learn what it holds besides its matrices."""

    def measure() -> Arrays:
        _log.info("Measuring the smallest bundle")
        compressor = Compressor(architecture, recipe, journal)
        # A calibrated head has a basis, which takes bytes.
        compressor.hidden = np.eye(architecture.weights.shapes[LM_HEAD][1], dtype=np.float32)
        with tempfile.TemporaryDirectory(dir=journal.folder) as scratch:
            folder = shutil.copytree(draft.folder, Path(scratch, "trial"))
            write(trial := Draft(folder, copy.deepcopy(draft.manifest)), compressor)
            total = _size(trial, variant)
        total += _RECORD_BYTES + _BYTES_FOR_EACH_MATRIX * sum(compressor.copies.values())
        if total > recipe.limit:
            raise InputError(
                f"--size: with these options the least is {_megabytes(total)}; "
                f"found {_megabytes(recipe.limit)}."
            )
        return {name: np.array(n) for name, n in (compressor.copies | {"total": total}).items()}

    measured = {name: int(n) for name, n in journal.once("trial", measure).items()}
    spare = recipe.limit - measured.pop("total")
    recipe.copies = measured
    recipe.room = recipe.least + int(spare * (1 - _CHUNK_SHARE))
    recipe.choose(dict.fromkeys(recipe.shapes, 1.0))


def _size(draft: Draft, variant: str | None) -> int:
    draft.measure_files()
    files = draft.manifest["files"]
    paths = variant_files(draft.manifest, variant) if variant else files
    return sum(files[path]["size"] for path in paths) + len(format_json(draft.manifest).encode())


def _megabytes(count: int) -> str:
    """Rounded up, in a form that `--size` takes."""
    digits = 1 if count >= 10**7 else 3
    return f"{math.ceil(count / 10 ** (6 - digits)) / 10**digits:.{digits}f}MB"
