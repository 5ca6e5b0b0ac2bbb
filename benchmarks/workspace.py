"""The folder of checkpoints and bundles. What it already holds is reused, and the rest is made."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.rows import MissingError
from mlprogram import Engine

ROOT = Path(__file__).parent.parent
_GPT2, _GPT2_REVISION = "openai-community/gpt2", "607a30d783dfa663caf39e06633721c8d4cfcd7e"


@dataclass(frozen=True)
class Workspace:
    """Each model has a folder in `root`, with its `checkpoint` and its `bundle`."""

    root: Path
    threads: int
    engine: Engine

    def gpt2(self) -> Path:
        return self.download(_GPT2, _GPT2_REVISION)

    def download(self, repository: str, revision: str) -> Path:
        from huggingface_hub import snapshot_download

        try:
            wanted = ["*.json", "*.txt", "model.safetensors"]
            folder = snapshot_download(
                repository, revision=revision, allow_patterns=wanted, ignore_patterns="*/*"
            )
        except Exception as error:  # the Hub client's errors share no narrower base
            raise MissingError(f"{repository} cannot be downloaded: {error}") from error
        return Path(folder)

    def random_checkpoint(self, model: str, package: str) -> Path:
        """Random weights at the real size, from the package's own script."""
        folder = self.root / model / "checkpoint"
        if not folder.exists():
            with appearing_whole(folder) as partial:
                run(
                    sys.executable,
                    ROOT / "packages" / package / "scripts/random_checkpoint.py",
                    partial,
                )
        return folder

    def bundle(self, model: str, package: str, *options: str | Path) -> Path:
        folder = self.root / model / "bundle"
        if not (folder / "bundle.json").exists():
            run(Path(sys.executable).with_name(package), "build", "--out", folder, *options)
        return folder


@contextmanager
def appearing_whole(path: Path) -> Iterator[Path]:
    """A path to write to, which becomes `path` at the end. So nothing half made is reused."""
    scratch = path.with_name(f"{path.name}.partial")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    yield scratch / path.name
    (scratch / path.name).rename(path)
    scratch.rmdir()


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=sys.stderr)
