"""A tokenizer's map from tokens to ids, read without the library that wrote it."""

import re
from pathlib import Path
from typing import Any, Literal

from bundle_spec.errors import FileError
from bundle_spec.strict_json import parse_json
from bundle_spec.text_files import decode, read_bytes
from mlprogram.internal import wire_fields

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
    text, _ = decode(_MERGES.sub(b'"merges": []', read_bytes(path), count=1), str(path))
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
    pieces = (piece for number, piece in wire_fields(read_bytes(path)) if number == 1)
    return {dict(wire_fields(piece))[1].decode(): index for index, piece in enumerate(pieces)}
