"""A toy bundle, and a loopback Hub that every test here talks to in the real one's place."""

import shutil

import pytest
import toy_bundle

from bundle_spec.cli import app


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """Shared, so a test that changes anything takes `bundle`."""
    root = tmp_path_factory.mktemp("toy") / "toy"
    toy_bundle.build(root, tmp_path_factory.mktemp("scratch"))
    return root


@pytest.fixture
def bundle(toy, tmp_path):
    return shutil.copytree(toy, tmp_path / "my bundle")


@pytest.fixture
def cli(run_cli):
    return lambda *arguments: run_cli(app, *arguments)


@pytest.fixture(autouse=True)
def _never_the_real_hub(hub):
    pass
