"""Text to ids, and ids to bytes. A token can be part of a character, so none is decoded alone."""

from collections.abc import Iterable
from pathlib import Path

import tokenizers

from bundle_spec import BundleError
from gemma_ru_coreml.contract import BYTE_TOKENS, SPACE
from mlprogram import InputError

LONGEST_TOKEN = 32
"""In characters. It lets a text that no context holds be refused without tokenizing it."""

_BYTE_OF = {piece: bytes([byte]) for byte, piece in enumerate(BYTE_TOKENS)}


class Tokenizer:
    """Any text comes back as it went in, and none becomes a special token."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # tokenizers raises bare Exceptions
            raise BundleError(f"{path}: cannot be read as a tokenizer ({error}).") from error
        self._tokenizer.encode_special_tokens = True
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        added = self._tokenizer.get_added_tokens_decoder()
        self._special = {id for id, token in added.items() if token.special}
        # The sign for a space would come back as a space, so a real one goes as bytes.
        self._space_sign = [self.marker(BYTE_TOKENS[byte]) for byte in SPACE.encode()]

    def marker(self, piece: str) -> int:
        if (id := self._tokenizer.token_to_id(piece)) is None:
            raise BundleError(f"{self._path}: it lacks the token {piece}.")
        return id

    def piece(self, id: int) -> str:
        if (piece := self._tokenizer.id_to_token(id)) is None:
            raise BundleError(f"{self._path}: it has no token {id}. Run `coreml-bundle validate`.")
        return piece

    def encode(self, text: str) -> list[int]:
        require_unicode(text)
        ids: list[int] = []
        for number, part in enumerate(text.split(SPACE)):
            ids += self._space_sign if number else []
            ids += self._tokenizer.encode(part, add_special_tokens=False).ids
        return ids

    def to_bytes(self, ids: Iterable[int]) -> bytes:
        """Special tokens have none."""
        pieces = (self.piece(id) for id in ids if id not in self._special)
        return b"".join(_BYTE_OF.get(p) or p.replace(SPACE, " ").encode() for p in pieces)


def require_unicode(text: str) -> None:
    """Python gives an argument's undecodable bytes as halves of surrogate pairs."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"The text is not valid Unicode at character {error.start}. "
            "Pass it as UTF-8, or in a file."
        ) from error
