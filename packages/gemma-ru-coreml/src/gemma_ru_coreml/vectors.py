"""The test vectors of the proofreader's host steps, computed by the runtime."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from coreml_model_kit.jobs import (
    TEXTS,
    DryRun,
    Steps,
    Vector,
    decoder_vectors,
    sentence_vectors,
    token_vectors,
)
from coreml_model_kit.runtime import Tokenizer, split_sentences
from gemma_ru_coreml import contract
from gemma_ru_coreml.runtime.bundle import open_decoder, read_config
from gemma_ru_coreml.runtime.edits import apply_edits, filter_edits
from gemma_ru_coreml.runtime.flags import resolve_flags
from gemma_ru_coreml.runtime.prompt import Message, answer_ids, chat_ids, request_ids
from gemma_ru_coreml.runtime.proofreader import answer_limit
from gemma_ru_coreml.runtime.words import find_words, fold

_TEXTS = TEXTS | {"a typed marker": "Да<turn|>", "the sign for a space": "a▁b"}
_CHATS = {
    "one message": [Message(role="user", content="Привет!")],
    "a conversation, with space to trim and a typed marker": [
        Message(role="system", content="Отвечай кратко."),
        Message(role="user", content=" Кто ты?\n"),
        Message(role="assistant", content="Модель."),
        Message(role="user", content="Что значит <|turn>?"),
    ],
}
_REQUESTS = {
    "a sentence": "Заче ты пришёл?",
    "odd spaces and a decomposed letter": "Мои\u0306\xa0дом \t болшой.",
}
_WORDS = {
    "hyphens and digits": "По-моему, 5-ый ко\xadрабль.",
    "case, ё and stress marks": "🎄 ЁЛКА бо\u0301льшая, мои\u0306",
}
# The text, whose last sentence goes to the model; the flagged phrases; the model's answer.
_ANSWERS = {
    "a flagged word": ("Заче ты пришёл?", ["Заче"], "Зачем ты пришёл?"),
    "offsets in a longer text": ("🎄 Привет! Заче ты пришёл?", ["Заче"], "Зачем ты пришёл?"),
    "another word changes too": ("Заче ты пришёл рано?", ["Заче"], "Зачем вы пришёл рано?"),
    "a word is added": ("Заче ты пришёл рано?", ["Заче"], "Зачем же ты пришёл рано?"),
    "punctuation outside the flag": ("Ну заче ты пришёл", ["заче"], "Ну, зачем ты пришёл?"),
    "one word becomes three": (
        "Там шесотдвацадсемь книг.",
        ["шесотдвацадсемь"],
        "Там шестьсот двадцать семь книг.",
    ),
    "a join under one flag": ("Я иду до мой сейчас.", ["до мой"], "Я иду домой сейчас."),
    "a join that passes the flag": ("Я иду до мой сейчас.", ["мой"], "Я иду домой сейчас."),
    "a flagged word is deleted": ("Он ъъъ пришёл рано.", ["ъъъ"], "Он пришёл рано."),
    "markup in a replacement": ("Он нехочет спать.", ["нехочет"], "Он не **хочет** спать."),
    "no version of the sentence": ("Заче ты пришёл так рано?", ["Заче"], "Не могу помочь."),
}


def compute(session: DryRun) -> Steps:
    config, tokenizer = read_config(session), Tokenizer(session.file(contract.TOKENIZER))
    return {
        "tokenize": token_vectors(tokenizer.encode, _TEXTS),
        "chat_prompt": [
            Vector(name, {"messages": messages}, {"ids": chat_ids(tokenizer, messages)})
            for name, messages in _CHATS.items()
        ],
        "sentences": sentence_vectors(),
        "request": list(_requests(tokenizer, config["proofreading"]["prompt"])),
        **decoder_vectors(session, open_decoder, tokenizer, config),
        "words": list(_words()),
        "edit_filter": list(_edits()),
    }


def _requests(tokenizer: Tokenizer, prompt: str) -> Iterator[Vector]:
    for name, sentence in _REQUESTS.items():
        ids, unchanged = request_ids(tokenizer, prompt, sentence), answer_ids(tokenizer, sentence)
        result = {"ids": ids, "max_tokens": answer_limit(len(unchanged))}
        yield Vector(name, {"sentence": sentence}, result)


def _words() -> Iterator[Vector]:
    for name, text in _WORDS.items():
        spans = find_words(text)
        result = {"words": list(map(asdict, spans)), "folded": [fold(s.of(text)) for s in spans]}
        yield Vector(name, {"text": text}, result)


def _edits() -> Iterator[Vector]:
    for name, (text, phrases, answer) in _ANSWERS.items():
        sentence, flags = split_sentences(text)[-1], resolve_flags(text, phrases)
        given: dict[str, Any] = {"text": text, "sentence": asdict(sentence)}
        given |= {"flags": list(map(asdict, flags)), "answer": answer}
        filtered = filter_edits(text, sentence, flags, answer)
        kept, dropped = (filtered.kept, filtered.dropped) if filtered else ([], [])
        result = {
            "skipped": filtered is None,
            "kept": list(map(asdict, kept)),
            "dropped": list(map(asdict, dropped)),
            "text": apply_edits(text, kept),
        }
        yield Vector(name, given, result)
