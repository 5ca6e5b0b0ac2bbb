"""What comes before the target in the conditional sequence."""

import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from bundle_spec import BundleError
from coreml_model_kit.jobs import require_extra
from coreml_model_kit.runtime import Speller, Tokenizer, require_speakable, to_plain_text
from omnivoice_coreml import contract
from omnivoice_coreml.runtime.style import HAN

NONVERBAL_TAGS = (
    "laughter",
    "sigh",
    "confirmation-en",
    *(f"question-{sound}" for sound in ("en", "ah", "oh", "ei", "yi")),
    *(f"surprise-{sound}" for sound in ("ah", "oh", "wa", "yo")),
    "dissatisfaction-hnn",
)


@dataclass(frozen=True)
class Style:
    """A language id and a voice description, both resolved."""

    language: str | None = None
    instruct: str | None = None


def clean_text(text: str) -> str:
    """One line of plain text. Upstream would delete a line break, and so glue two words."""
    *lines, last = require_speakable(to_plain_text(text)).split("\n")
    return " ".join([*map(with_final_stop, lines), last])


def number_speller(text: str, language: str | None) -> Speller:
    """It leaves tags and pronunciations alone: text in brackets, and pinyin such as ZHE2."""
    require_extra(contract.NAME, "normalize", "wetext")
    is_chinese = language == "zh" or (language is None and re.search(HAN, text))
    tone = r"|(?<![A-Z])[A-Z]++[1-5](?![0-9])" if is_chinese else ""
    return Speller(text, language, keep=r"\[[^\[\]]*+\]" + tone)


def with_final_stop(text: str) -> str:
    if unicodedata.category(text[-1]).startswith("P"):
        return text
    return text + ("。" if re.search(HAN, text) else ".")


def join_texts(transcript: str | None, text: str) -> str:
    """A voice's transcript and the text to speak, tidied as in training."""
    joined = f"{transcript.strip()} {text.strip()}" if transcript else text.strip()
    joined = joined.translate(str.maketrans("（）", "()", "\r\n"))
    return re.sub(rf"(?<={HAN})\s+|\s+(?={HAN})", "", re.sub("[ \t]+", " ", joined))


class Prompter:
    def __init__(self, path: Path, special_tokens: dict[str, int]) -> None:
        self._tokenizer = Tokenizer(path)
        self._tokenizer.reserve(self._tokenizer.added)
        for token in contract.SPECIAL_TOKENS:
            if special_tokens[token] != (known := self._tokenizer.marker(token)):
                raise BundleError(
                    f"{path.with_name(contract.CONFIG)}#/special_tokens: expected {token} to be "
                    f"{known}, as in {path.name}; found {special_tokens[token]}."
                )
        self._special = special_tokens

    def encode(self, text: str) -> list[int]:
        """A tag is tokenized apart from its neighbours, as in training."""
        pieces = re.split(rf"(\[(?:{'|'.join(NONVERBAL_TAGS)})\])", text)
        return [id for piece in pieces for id in self._tokenizer.encode(piece)]

    def ids(self, text: str, style: Style, transcript: str | None = None) -> list[int]:
        """Every text position. With a `transcript`, the voice's codes are to follow."""
        ids = [self._special[contract.DENOISE]] if transcript else []
        for (start, end), content in (
            (contract.LANGUAGE_MARKS, style.language or "None"),
            (contract.INSTRUCT_MARKS, style.instruct or "None"),
            (contract.TEXT_MARKS, join_texts(transcript, text)),
        ):
            ids += [self._special[start], *self.encode(content), self._special[end]]
        return ids
