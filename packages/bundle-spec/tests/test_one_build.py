"""A session reads the build that it opened, or raises, whatever happens to the folder."""

import os
import shutil

import numpy as np
import pytest
from bundle_edits import patch
from toy_bundle import ROWS, WEIGHTS

from bundle_spec import Session, init
from bundle_spec.errors import BundleChangedError
from mlprogram import Error

READS = {
    "model": lambda session: session.model("head").predict({"hidden": ROWS[:1]})["logits"],
    "sidecar": lambda session: session.read_rows("embed.bin", np.arange(4)),
    "config": lambda session: np.array(len(str(session.read_json("config.json")))),
}


@pytest.fixture
def other(toy, tmp_path):
    """Another build, whose files have the same names and sizes."""
    root = shutil.copytree(toy, tmp_path / "other")
    patch(root / "head.mlpackage" / WEIGHTS, 129, b"\x50")
    patch(root / "embed.bin", 0, b"\x11\x22")
    (root / "config.json").write_text('{"other": 1}')
    init(root)
    return root


def swap(bundle, other):
    shutil.rmtree(bundle)
    other.rename(bundle)


def overwrite(bundle, other):
    shutil.copytree(other, bundle, dirs_exist_ok=True, copy_function=shutil.copyfile)


@pytest.mark.parametrize("engine", ["numpy", "auto"])
@pytest.mark.parametrize("was_read", [False, True])
@pytest.mark.parametrize("change", [swap, overwrite, lambda bundle, _: shutil.rmtree(bundle)])
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_it_gives_the_old_build_or_an_error(toy, bundle, other, read, change, was_read, engine):
    old, new = (read(Session(each, engine=engine)) for each in (toy, other))
    assert not np.array_equal(old, new)
    session = Session(bundle, engine=engine)
    if was_read:
        read(session)
    change(bundle, other)
    try:
        found = read(session)
    except Error as error:
        found = "changed" in str(error)
    assert found is True or np.array_equal(found, old)


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_the_same_bytes_written_again_are_the_same_build(toy, bundle, tmp_path, read):
    session = Session(bundle)
    swap(bundle, shutil.copytree(toy, tmp_path / "again", copy_function=shutil.copyfile))
    assert np.array_equal(read(session), read(Session(toy)))


@pytest.mark.parametrize("remembered", [0, 2**20])
def test_a_runtime_refuses_a_folder_that_was_half_overwritten(
    bundle, other, monkeypatch, remembered
):
    monkeypatch.setattr("bundle_spec.one_build._MIN_CACHED_BYTES", remembered)
    READS["model"](Session(bundle, check_hashes=True))
    times = os.stat(weights := bundle / "head.mlpackage" / WEIGHTS)  # noqa: PTH116
    shutil.copyfile(other / "head.mlpackage" / WEIGHTS, weights)
    os.utime(weights, ns=(times.st_atime_ns, times.st_mtime_ns))
    with pytest.raises(BundleChangedError, match="not the file that bundle"):
        READS["model"](Session(bundle, check_hashes=True))
