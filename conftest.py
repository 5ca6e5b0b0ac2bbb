"""Fixtures that every package's tests share."""

import gc
import io
import os
import resource
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

from mlprogram.engines.native import kernels

pytest_plugins = ["hub_fixtures", "pytester", "skip_policy"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

# Imports and graphs make millions of small objects. By default Python collects after every 700.
gc.set_threshold(50_000)


@pytest.fixture(scope="session", autouse=True)
def _own_caches(tmp_path_factory):
    """Keeps the tests out of the user's caches, apart from the Hub's."""
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", f"{cache}/huggingface"))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("MLPROGRAM_CACHE", str(tmp_path_factory.mktemp("compiled")))
        kernels.library()  # so that no test sees the notice of the first compile
        yield


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """coremltools ends each conversion with a collection, which would walk all of torch again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def external_data():
    """Finds third-party data, which is not in this repository, or skips the test.

    The data is read-only. Copy a package before coremltools opens it: it rewrites the manifest.
    """
    default = Path(__file__).parent.parent / "shared" / "data"
    root = Path(os.environ.get("COREML_TEST_DATA", default))

    def find(relative):
        if not (root / relative).exists():
            pytest.skip(f"third-party data {relative} is absent; set COREML_TEST_DATA")
        return root / relative

    return find


@pytest.fixture(scope="session")
def hub_model():
    """Downloads a public model's configs, tokenizer and safetensors, or skips the test."""

    def download(repository):
        from huggingface_hub import snapshot_download

        wanted = ["*.json", "*.txt", "model.safetensors"]
        try:
            return Path(snapshot_download(repository, allow_patterns=wanted, ignore_patterns="*/*"))
        except Exception as error:
            pytest.skip(f"{repository} cannot be downloaded: {error}")

    return download


@pytest.fixture(scope="session")
def smollm2_bundle(hub_model, tmp_path_factory):
    """Trained SmolLM2-135M-Instruct in 16 bits, built once for all workers. Do not change it."""
    from filelock import FileLock

    import llm_coreml

    hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    base = tmp_path_factory.getbasetemp()
    bundle = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "smollm2"
    with FileLock(bundle.with_suffix(".building")):
        return bundle if bundle.exists() else llm_coreml.build(bundle, bits=16)


@pytest.fixture
def run_cli(capsys, monkeypatch):
    """Runs a command in this process: `run_cli(app, "validate", path, stdin=b"")`."""

    def run(app, *arguments, stdin=b""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            app([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=stop.value.code, out=out, err=err)

    return run


@pytest.fixture
def full_disk():
    """`with full_disk(size):` lets no file of this process grow past `size` bytes."""

    @contextmanager
    def limited(size):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    return limited


@pytest.fixture
def fake_mac(monkeypatch, tmp_path_factory):
    """Makes the engines believe in a Mac, whose Core ML is a double. See `core_ml_double`."""
    from core_ml_double import FakeMac

    return FakeMac(monkeypatch, tmp_path_factory.mktemp("mac"))


def pytest_configure(config):
    config.addinivalue_line("markers", "gemma_tokenizer: run by `nox -s gemma-tokenizer` alone")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Groups tests by package, for `--dist=loadgroup`."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group(item.path.parent.parent.name))
