"""A toy in upstream's file layout. It knows the phrases in `phrases.tsv`, and nothing else."""

import csv
import shutil
from dataclasses import dataclass
from pathlib import Path

_FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Phrase:
    left_context: str
    reading: str
    text: str


def phrases() -> list[Phrase]:
    with (_FOLDER / "phrases.tsv").open(encoding="utf-8", newline="") as file:
        return [Phrase(**row) for row in csv.DictReader(file, delimiter="\t")]


def write_checkpoint(folder: Path) -> None:
    shutil.copytree(_FOLDER / "checkpoint", folder, dirs_exist_ok=True)
    (folder / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
