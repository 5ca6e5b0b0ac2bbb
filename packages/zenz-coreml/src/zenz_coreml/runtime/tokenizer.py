"""Text to ids, and ids to bytes. A token can be part of a character, so none is decoded alone."""

from collections.abc import Iterable
from pathlib import Path

import tokenizers

from bundle_spec import BundleError
from zenz_coreml.contract import END_TOKEN


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a printable byte as itself, and the others from U+0100 on."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(b): b for b in printable} | {chr(0x100 + n): b for n, b in enumerate(others)}


_BYTE_OF = _byte_alphabet()


class Tokenizer:
    """`end_id` is the bundle's, where it states one."""

    def __init__(self, path: Path, end_id: int | None = None) -> None:
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # tokenizers raises bare Exceptions
            raise BundleError(f"{path}: cannot be read as a tokenizer ({error}).") from error
        self._tokenizer.encode_special_tokens = True  # a typed "</s>" stays four characters
        self._special = set(self._tokenizer.get_added_tokens_decoder())
        has_token = self._tokenizer.token_to_id
        self._known_bytes = {byte for c, byte in _BYTE_OF.items() if has_token(c) is not None}
        self.end_id: int = has_token(END_TOKEN) if end_id is None else end_id
        if self.end_id is None:
            raise BundleError(f"{path}: expected the end token {END_TOKEN}.")

    def can_encode(self, character: str) -> bool:
        """The library silently drops a byte that has no token."""
        is_surrogate = "\ud800" <= character <= "\udfff"
        return not is_surrogate and self._known_bytes.issuperset(character.encode())

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def is_text(self, token: int) -> bool:
        """False for a special token, and for a spare row of the table."""
        return token not in self._special and self._tokenizer.id_to_token(token) is not None

    def to_bytes(self, tokens: Iterable[int]) -> bytes:
        spelled = (self._tokenizer.id_to_token(token) for token in tokens if self.is_text(token))
        return bytes(_BYTE_OF[character] for character in "".join(spelled))
