"""A toy in upstream's file layout. It knows the sentences in `sentences.tsv`, and nothing else."""

import csv
import shutil
from dataclasses import dataclass
from pathlib import Path

_FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Sentence:
    typed: str
    corrected: str


def sentences() -> list[Sentence]:
    with (_FOLDER / "sentences.tsv").open(encoding="utf-8", newline="") as file:
        return [Sentence(**row) for row in csv.DictReader(file, delimiter="\t")]


def write_checkpoint(folder: Path) -> None:
    shutil.copytree(_FOLDER / "checkpoint", folder, dirs_exist_ok=True)
