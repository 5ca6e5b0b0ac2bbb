"""Text to ids, and ids to bytes. A token can be part of a character, so none is decoded alone."""

from collections.abc import Collection, Iterable
from pathlib import Path

import tokenizers

from bundle_spec import BundleError
from bundle_spec.text_files import read_text
from mlprogram import InputError

LONGEST_TOKEN = 32
"""In characters. It lets a text that no context holds be refused without tokenizing it."""

_SPACE = "▁"
_BYTE_TOKENS = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}
# Byte-level BPE spells a printable byte as itself, and the others from U+0100 on.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + n): byte for n, byte in enumerate(sorted({*range(256)} - _PRINTABLE))
}


class Tokenizer:
    """A `tokenizer.json`, of byte-level BPE or in SentencePiece's manner.

    Its markers are the special tokens, and any that `reserve` adds. No text becomes a marker.
    """

    def __init__(self, path: Path) -> None:
        self._path, self.source = path, read_text(path)
        try:
            self._tokenizer = tokenizer = tokenizers.Tokenizer.from_str(self.source)
        except Exception as error:  # tokenizers raises bare Exceptions
            raise BundleError(f"{path}: cannot be read as a tokenizer ({error}).") from error
        tokenizer.encode_special_tokens = True
        tokenizer.no_padding()
        tokenizer.no_truncation()
        added = tokenizer.get_added_tokens_decoder()
        self.added: dict[str, int] = {token.content: id for id, token in added.items()}
        self.markers: set[int] = {id for id, token in added.items() if token.special}
        self.size: int = tokenizer.get_vocab_size()
        # What it puts before a plain text. One that was saved for training puts an end token after.
        probe = tokenizer.encode("a")
        self.prefix: list[int] = probe.ids[: [*probe.special_tokens_mask, 0].index(0)]
        self._is_byte_level = not tokenizer.decoder or tokenizer.decoder.decode(["Ġ"]) == " "
        self._known_bytes = {byte for sign, byte in _BYTE_OF.items() if self.has(sign)}

    def reserve(self, pieces: Collection[str]) -> None:
        """Make markers of these added tokens."""
        tokens = self._tokenizer.get_added_tokens_decoder()
        for piece in pieces:
            token = tokens[self.added[piece]]
            token.special = True
            self._tokenizer.add_special_tokens([token])
            self.markers.add(self.added[piece])

    def marker(self, piece: str) -> int:
        if (id := self._tokenizer.token_to_id(piece)) is None:
            raise BundleError(f"{self._path}: it lacks the token {piece}.")
        return id

    def piece(self, id: int) -> str:
        if (piece := self._tokenizer.id_to_token(id)) is None:
            raise BundleError(f"{self._path}: it has no token {id}. Run `coreml-bundle validate`.")
        return piece

    def is_text(self, id: int) -> bool:
        """False for a marker, and for a spare row of the model's table."""
        return id not in self.markers and self._tokenizer.id_to_token(id) is not None

    def can_encode(self, character: str) -> bool:
        """In byte-level BPE, the library silently drops a byte that has no token."""
        is_surrogate = "\ud800" <= character <= "\udfff"
        return not is_surrogate and self._known_bytes.issuperset(character.encode())

    def encode(self, text: str) -> list[int]:
        require_unicode(text)
        # The sign for a space would come back as a space, so a real one goes as bytes.
        first, *others = text.split(_SPACE) if self.has("<0xE2>") else [text]
        ids = self._tokenizer.encode(first, add_special_tokens=False).ids
        for part in others:
            ids += [self.marker(f"<0x{byte:02X}>") for byte in _SPACE.encode()]
            ids += self._tokenizer.encode(part, add_special_tokens=False).ids
        return ids

    def encode_marked(self, prompt: str) -> list[int]:
        """For text that is known to spell a marker only where it means one."""
        require_unicode(prompt)
        self._tokenizer.encode_special_tokens = False
        try:
            return self._tokenizer.encode(prompt, add_special_tokens=False).ids
        finally:
            self._tokenizer.encode_special_tokens = True

    def to_bytes(self, ids: Iterable[int]) -> bytes:
        """Only text has any."""
        return b"".join(self._bytes(self.piece(id)) for id in ids if self.is_text(id))

    def _bytes(self, piece: str) -> bytes:
        if not self._is_byte_level:
            return _BYTE_TOKENS.get(piece) or piece.replace(_SPACE, " ").encode()
        return piece.encode() if piece in self.added else bytes(map(_BYTE_OF.__getitem__, piece))

    def has(self, piece: str) -> bool:
        return self._tokenizer.token_to_id(piece) is not None


def require_unicode(text: str) -> None:
    """Python gives an argument's undecodable bytes as halves of surrogate pairs."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"The text is not valid Unicode at character {error.start}. "
            "Pass it as UTF-8, or in a file."
        ) from error
