"""A tokenizer's map from tokens to ids, read without the library that wrote it."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from bundle_spec.errors import FileError
from bundle_spec.textfile import decode, parse_json, read_bytes

TokenizerFormat = Literal["huggingface", "sentencepiece"]

# Merges are most of a tokenizer.json, and would take hundreds of megabytes as Python objects.
_STRING = rb'"(?:[^"\\]++|\\.)*+"'
_MERGES = re.compile(
    rb'"merges"\s*:\s*\[(?:[\s,]++|%b|\[(?:[\s,]++|%b)*+\])*+\]' % (_STRING, _STRING)
)


def guess_format(relative: str) -> TokenizerFormat | None:
    """By the names that the libraries give their files."""
    name = relative.rpartition("/")[2]
    if name in ("tokenizer.json", "vocab.json"):
        return "huggingface"
    return "sentencepiece" if name.endswith(".model") else None


def read_tokens(path: Path, format: TokenizerFormat | None = None) -> dict[str, int]:
    format = format or ("huggingface" if path.suffix == ".json" else "sentencepiece")
    try:
        tokens = _from_json(path) if format == "huggingface" else _from_sentencepiece(path)
    except (LookupError, TypeError, ValueError, AttributeError):
        tokens = {}
    if not tokens or any(type(each) is not int for each in tokens.values()):
        raise FileError(
            f"{path}: expected a {format} tokenizer, but found no map of tokens to ids."
        )
    return tokens


def _from_json(path: Path) -> dict[str, Any]:
    text = decode(_MERGES.sub(b'"merges": []', read_bytes(path), count=1), str(path))
    document = parse_json(text, str(path))
    if not isinstance(document.get("model"), dict):
        return document  # a vocab.json
    tokens = document["model"]["vocab"]
    if isinstance(tokens, list):  # a unigram model's pieces and scores
        tokens = {piece: index for index, (piece, _) in enumerate(tokens)}
    tokens.update({token["content"]: token["id"] for token in document.get("added_tokens", [])})
    return tokens


def _from_sentencepiece(path: Path) -> dict[str, int]:
    """Field 1 of the model holds the pieces in order, and field 1 of a piece holds its text."""
    pieces = (piece for number, piece in _fields(read_bytes(path)) if number == 1)
    return {dict(_fields(piece))[1].decode(): index for index, piece in enumerate(pieces)}


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """The fields of a protobuf message, other than its integers."""
    position = 0

    def varint() -> int:
        nonlocal position
        value = 0
        for shift in range(0, 70, 7):
            byte = message[position]
            position += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                break
        return value

    while position < len(message):
        number, wire_type = divmod(varint(), 8)
        if wire_type == 0:
            varint()
            continue
        length = varint() if wire_type == 2 else {1: 8, 5: 4}[wire_type]
        position += length
        if position > len(message):
            raise ValueError("cut off")
        yield number, message[position - length : position]
