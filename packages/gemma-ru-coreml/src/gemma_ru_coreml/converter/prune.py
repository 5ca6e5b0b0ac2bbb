"""Which tokens to keep.

The set is closed over merges: with each token it has every piece that BPE passes through on the
way there. So a text whose tokens are all kept is split exactly as upstream splits it.
"""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
import regex

from bundle_spec import FileError
from bundle_spec.text_files import refuse_pointer
from gemma_ru_coreml import contract
from gemma_ru_coreml.converter.tokenizer import Vocabulary
from mlprogram import InputError
from mlprogram.types import Array

_SIGNS = r"\s▁!-@\[-`{-~«»„“”‘’‚‹›‐‑–—―−…№§°·•×±€₽£©®\u0301"  # digits are among them
_RUSSIAN = regex.compile(rf"[а-яёА-ЯЁ{_SIGNS}]+|[a-zA-Z]")
_CYRILLIC = regex.compile(rf"[\p{{Cyrillic}}{_SIGNS}]+|[\p{{Latin}}\p{{P}}]")
_LATIN = regex.compile(rf"[\p{{Latin}}{_SIGNS}]+")
_PLACEHOLDER = regex.compile(r"<unused\d+>")
# A tokenizer takes far more memory than its text, so a long line is cut, before a space.
_PIECE = regex.compile(r".{1,1000}(?= |$)|.{1,1000}")
_PIECES_AT_ONCE = 1000

_log = logging.getLogger(__name__)


def choose(
    vocabulary: Vocabulary, size: int, *, needed: Sequence[str], corpus: Iterable[str] = ()
) -> Array:
    """`size` of upstream's ids, in rising order.

    After the essential ones and those of the `needed` texts come Russian, digits and punctuation;
    then whatever else the corpus uses; other Cyrillic; and Latin. Within each group the corpus's
    most frequent come first, then the lowest ids, which are the most frequent in general.
    """
    if size >= len(vocabulary.pieces):
        if any(corpus):
            _log.warning("Every token is kept, so --corpus has no effect.")
        return np.array(sorted(vocabulary.pieces))
    # With everything up to the last byte kept, stop ids and byte ids stay as upstream has them.
    last_byte = max(vocabulary.ids[piece] for piece in contract.BYTE_TOKENS)
    kept = _essential(vocabulary) | {id for id in vocabulary.pieces if id <= last_byte}
    kept = kept.union(*(_closure(vocabulary, id) for id in vocabulary.encode(needed)))
    if len(kept) > size:
        raise InputError(
            f"--vocab-size: expected at least {len(kept)}, for the special tokens, the bytes and "
            f"the prompt; found {size}."
        )

    counts: Counter[int] = Counter()
    pieces = (piece[0] for line in corpus for piece in _PIECE.finditer(line))
    while batch := list(islice(pieces, _PIECES_AT_ONCE)):
        counts.update(vocabulary.encode(batch))

    def priority(id: int) -> tuple[int, int, int]:
        piece = vocabulary.pieces[id]
        groups = (
            _RUSSIAN.fullmatch(piece),
            counts[id],
            _CYRILLIC.fullmatch(piece),
            _LATIN.fullmatch(piece) and not _PLACEHOLDER.fullmatch(piece),
            True,
        )
        return next(n for n, is_member in enumerate(groups) if is_member), -counts[id], id

    for id in sorted(vocabulary.pieces, key=priority):
        if len(kept) == size:
            break
        if len(new := _closure(vocabulary, id) - kept) <= size - len(kept):
            kept |= new
    return np.array(sorted(kept))


def read_kept(vocabulary: Vocabulary, path: Path) -> Array:
    """An earlier choice: its `new2old.npy`, or the bundle that has it."""
    if path.is_dir():
        path /= contract.NEW_TO_OLD
    refuse_pointer(path)
    try:
        with path.open("rb") as file:
            kept = np.lib.format.read_array(file)
    except (OSError, ValueError) as error:
        raise FileError(f"{path}: cannot be read as a .npy file ({error}).") from error
    if kept.ndim != 1 or kept.dtype.kind not in "iu" or (kept[1:] <= kept[:-1]).any():
        raise FileError(f"{path}: expected token ids in rising order, as in new2old.npy.")
    ids = set(kept.tolist())
    if unknown := ids - vocabulary.pieces.keys():
        raise FileError(f"{path}: this checkpoint has no token {min(unknown)}.")
    if missing := _essential(vocabulary) - ids:
        piece = vocabulary.pieces[min(missing)]
        raise FileError(
            f"{path}: it lacks {piece!r} (id {min(missing)}), which every bundle must keep."
        )
    return kept.astype(np.int64)


def _essential(vocabulary: Vocabulary) -> set[int]:
    """Without these, some text or the turn format could not be spelled."""
    turns = vocabulary.encode(f"{role}\n" for role in contract.ROLES.values())
    pieces = (contract.SPACE, *contract.BYTE_TOKENS)
    plain = {vocabulary.ids[piece] for piece in pieces}
    return plain.union(vocabulary.special, *(_closure(vocabulary, id) for id in turns))


def _closure(vocabulary: Vocabulary, id: int) -> set[int]:
    """A token, its characters, and each piece that BPE makes of them."""
    parts = list(vocabulary.pieces[id])
    seen = set(parts)
    while len(parts) > 1:
        ranks = [vocabulary.ranks.get(pair, math.inf) for pair in pairwise(parts)]
        if (best := min(ranks)) == math.inf:
            break
        at = ranks.index(best)
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
        seen.add(parts[at])
    return {id} | {vocabulary.ids[piece] for piece in seen if piece in vocabulary.ids}
