"""From a file's bytes to its text. What would decode to the wrong letters is refused by name."""

import re
from collections.abc import Iterable, Sequence

from bundle_spec.errors import FileError
from mlprogram.reader.files import LFS_POINTER

# UTF-32 comes first, since its little-endian mark begins with UTF-16's.
_MARKED = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")
MARK = "\ufeff"

NOT_PLAIN_TEXT = {
    LFS_POINTER: "a Git LFS pointer, not the file. Run `git lfs pull`",
    b"{\\rtf": "rich text (RTF). Save it as plain text",
    b"%PDF-": "a PDF. Save it as plain text",
    b"PK\3\4": "a zip archive, or a document such as .docx. Save it as plain text",
    b"\x1f\x8b": "compressed with gzip. Unpack it",
}

_RUSSIAN, _KANA = re.compile("[оеаинтср]", re.IGNORECASE), re.compile("[ぁ-ヶ]")
# Each older encoding's usual name, and the commonest letters of what is written in it.
_LEGACY = {
    "cp1251": ("Windows-1251", _RUSSIAN),
    "koi8-r": ("koi8-r", _RUSSIAN),
    "cp866": ("cp866", _RUSSIAN),
    "cp932": ("Shift JIS", _KANA),
    "euc_jp": ("EUC-JP", _KANA),
}
# Nearly any bytes are valid in these two, so the letters have to tell.
_MISTAKEN_FOR = {"cp1251": ("koi8-r", "cp866", "cp932", "euc_jp"), "cp932": ("euc_jp",)}
_WORD = re.compile("[а-яёぁ-ヶ]{3}", re.IGNORECASE)
_NOT_ASCII = re.compile(rb"[\x80-\xff]")
_SAMPLE = 2**16


def marked_encoding(data: bytes) -> str | None:
    """The encoding that a byte order mark names."""
    return next((name for name in _MARKED if data.startswith(MARK.encode(name))), None)


def decode(data: bytes, where: str, *, legacy: Sequence[str] = ()) -> str:
    """As its byte order mark says, or UTF-8, or failing that the first of `legacy` that fits."""
    for start, cause in NOT_PLAIN_TEXT.items():
        if data.startswith(start):
            raise FileError(f"{where}: {cause}.")
    marked = marked_encoding(data)
    if not marked and b"\0" in data:
        raise FileError(f"{where}: binary, or UTF-16 with no byte order mark. Save it as UTF-8.")
    if not marked and b"\x1b$B" in data:
        raise FileError(f"{where}: this looks like ISO-2022-JP. Save the file as UTF-8.")
    encoding = marked or "utf-8"
    try:
        return data.decode(encoding).removeprefix(MARK)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding).count("\n") + 1

    if not marked and not _WORD.search(data.decode(errors="replace")):  # else damaged UTF-8
        for encoding in legacy:
            try:
                text = data.decode(encoding)
            except UnicodeDecodeError:
                continue
            _refuse_lookalikes(data, where, _MISTAKEN_FOR.get(encoding, ()), chosen=encoding)
            return text
        _refuse_lookalikes(data, where, (each for each in _LEGACY if each not in legacy))
    raise FileError(f"{where}, line {line}: not valid {marked or 'utf-8'}. Save the file as UTF-8.")


def _refuse_lookalikes(data: bytes, where: str, others: Iterable[str], chosen: str = "") -> None:
    first = _NOT_ASCII.search(data)
    sample = data[first.start() if first else 0 :][:_SAMPLE]

    def common(encoding: str) -> int:
        """How many of the bytes spell common letters."""
        letters = _LEGACY[encoding][1].findall(sample.decode(encoding, "replace"))
        return len("".join(letters).encode(encoding))

    if likeliest := max(others, key=common, default=None):
        least = max(len(_NOT_ASCII.findall(sample)) / 3, 1.3 * common(chosen) if chosen else 0)
        if common(likeliest) > least + 2:
            name = _LEGACY[likeliest][0]
            raise FileError(f"{where}: this looks like {name}. Save the file as UTF-8.")
