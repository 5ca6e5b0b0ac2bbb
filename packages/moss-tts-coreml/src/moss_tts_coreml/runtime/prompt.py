"""From text and a voice to the rows that the global decoder reads."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from bundle_spec import BundleError
from mlprogram.types import Array
from moss_tts_coreml import contract
from moss_tts_coreml.contract import Sizes, Token


class Prompter:
    def __init__(self, tokenizer: Path, sizes: Sizes) -> None:
        from google.protobuf.message import DecodeError
        from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

        try:
            model = sentencepiece_model_pb2.ModelProto.FromString(data := tokenizer.read_bytes())
            self._template = SentencePieceProcessor(model_proto=data)
            # A user's text goes through a copy that never matches a control piece. Filtering the
            # text would miss spellings that the tokenizer normalises, such as full-width ones.
            for piece in model.pieces:
                if piece.type == piece.USER_DEFINED:
                    piece.type = piece.CONTROL
            self._text = SentencePieceProcessor(model_proto=model.SerializeToString())
            self._sizes = sizes
            self.overhead = len(self.rows("", None))
        except (OSError, RuntimeError, DecodeError) as error:
            raise BundleError(f"{tokenizer}: cannot be read as a tokenizer ({error}).") from error

    def encode(self, text: str) -> list[int]:
        """A user's text. A typed `<|im_end|>` stays ten characters."""
        return self._text.encode(text)

    def rows(self, text: str, voice: Array | None) -> Array:
        """voice: codes [frames, codebooks] -> int32 [rows, 1 + codebooks]."""
        if voice is None:
            reference = [self._fixed(contract.NO_REFERENCE)]
        else:
            frames = audio_rows(Token.AUDIO_USER_SLOT, voice)
            reference = [self._fixed([Token.AUDIO_START]), frames, self._fixed([Token.AUDIO_END])]
        return np.concatenate(
            [
                self._fixed(contract.BEFORE_REFERENCE),
                *reference,
                self._fixed(contract.BEFORE_TEXT),
                self._text_rows(self.encode(text)),
                self._fixed(contract.AFTER_TEXT),
            ]
        )

    def _fixed(self, parts: Iterable[str | Token]) -> Array:
        ids = (self._template.encode(part) if isinstance(part, str) else [part] for part in parts)
        return self._text_rows([token for each in ids for token in each])

    def _text_rows(self, ids: Sequence[int]) -> Array:
        rows = np.full((len(ids), 1 + self._sizes.codebooks), self._sizes.codebook_size, np.int32)
        rows[:, 0] = ids
        return rows


def audio_rows(slot: Token, codes: Array) -> Array:
    """[frames, codebooks] -> [frames, 1 + codebooks]."""
    return np.insert(codes.astype(np.int32), 0, slot.value, axis=1)
