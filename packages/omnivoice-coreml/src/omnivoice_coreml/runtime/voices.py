"""A voice is a few seconds of speech as codes, with what is said in them."""

import shlex
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bundle_spec import BundleError
from bundle_spec.paths import user_path
from bundle_spec.spec import MANIFEST, PRIVATE, indexed_names, read_manifest
from coreml_model_kit.runtime import compose, is_speakable, read_checked_json
from mlprogram import InputError
from mlprogram.types import Array, StrPath
from omnivoice_coreml import contract
from omnivoice_coreml.runtime.bundle import Settings
from omnivoice_coreml.runtime.style import suggest

_MAX_BYTES = 2**20  # a minute of speech takes a seventh of it


@dataclass(frozen=True, kw_only=True, eq=False)
class Voice:
    """`codes` is int32 [codebooks, frames]."""

    name: str
    text: str
    rms: float
    codes: Array
    source: Mapping[str, Any]

    @classmethod
    def read(cls, path: Path, *, codebooks: int, mask_id: int) -> "Voice":
        document = read_checked_json(path, contract.VOICE_SCHEMA, limit=_MAX_BYTES)
        rows = document["tokens"]
        if len(rows) != codebooks or len(set(map(len, rows))) > 1:
            raise BundleError(
                f"{path}#/tokens: expected {codebooks} lists of one length, "
                f"found lengths {[len(row) for row in rows[:16]]}."
            )
        if (highest := max(map(max, rows))) >= mask_id:
            raise BundleError(f"{path}#/tokens: expected codes below {mask_id}, found {highest}.")
        if not is_speakable(document["text"]):
            raise BundleError(f"{path}#/text: expected the words that are said in the voice.")
        return cls(
            name=path.stem,
            text=" ".join(compose(document["text"]).split()),  # as an editor may have left it
            rms=document["rms"],
            codes=np.array(rows, np.int32),
            source=document["source"],
        )

    @property
    def frames(self) -> int:
        return self.codes.shape[1]

    def document(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "text": self.text,
            "rms": self.rms,
            "tokens": self.codes.tolist(),
            "source": dict(self.source),
        }


def voice_files(folder: Path) -> dict[str, Path]:
    """The voices in a folder, by name. A Mac leaves `._` files on other file systems."""
    paths = (path for path in folder.glob("*.json") if not path.name.startswith("."))
    return dict(sorted((path.stem, path) for path in paths))


def private_voices(bundle: Path) -> dict[str, Path]:
    return voice_files(bundle / PRIVATE / contract.VOICES)


def all_voices(bundle: Path) -> dict[str, Path]:
    """The published and the private voices. Of two with one name, the private one wins."""
    return dict(sorted((voice_files(bundle / contract.VOICES) | private_voices(bundle)).items()))


def published_voices(bundle: Path) -> set[str]:
    """Those that the manifest lists or, if there is no manifest, all in `voices/`."""
    names = list(voice_files(bundle / contract.VOICES))
    if (bundle / MANIFEST).exists():
        names = indexed_names(read_manifest(bundle), contract.VOICE_INDEX)
    return {*names} - private_voices(bundle).keys()


def match_name(name: str, names: Iterable[str]) -> str | None:
    """The one of `names` that equals `name` in NFC. Either may have й as two code points."""
    return next((each for each in names if compose(each) == compose(name)), None)


def find_voice(bundle: Path, voice: StrPath, settings: Settings) -> Voice:
    """One of the bundle's by its name, or any by the path of its file."""
    files = all_voices(bundle)
    path = files[name] if (name := match_name(str(voice), files)) else user_path(voice)
    if path.suffix.lower() != ".json":
        known = f"It has: {', '.join(files)}." if files else "It has none."
        raise InputError(f"{bundle}: no voice {str(voice)[:40]!r}. {known} {_advice(voice, files)}")
    return Voice.read(path, codebooks=settings.codebooks, mask_id=settings.mask_id)


def defaults_advice(bundle: StrPath | None = None) -> str:
    """The command needs the user's own folder: not a repository, or its copy in the cache."""
    folder = str(bundle) if bundle and user_path(bundle).is_dir() else "FOLDER"
    command = shlex.join([contract.NAME, "voice", "defaults", folder])
    return f"To make the default voices ({', '.join(contract.DEFAULT_VOICES)}), run: {command}"


def _advice(voice: StrPath, names: Collection[str]) -> str:
    name = str(voice)
    if name.lower() in contract.DEFAULT_VOICES and name.lower() not in names:
        return defaults_advice()
    if Path(name).suffix.lower() in (".wav", ".flac", ".mp3", ".ogg"):
        return "`voice add --recording` makes a voice from a recording and its transcript."
    return (
        f"{suggest(name, names)} `voice add` makes one from a recording or a description.".strip()
    )
