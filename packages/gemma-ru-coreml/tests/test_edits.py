"""Flags and the edit filter, with answers that are written here in place of the model's."""

import difflib
import unicodedata

import pytest
import regex
from hypothesis import given, settings, strategies as st

from coreml_model_kit.runtime import compose
from coreml_model_kit.runtime.text.sentences import Span
from gemma_ru_coreml.evaluate import find_corrections
from gemma_ru_coreml.runtime.dictionary import unknown_words
from gemma_ru_coreml.runtime.diff import unified_diff
from gemma_ru_coreml.runtime.edits import apply_edits, filter_edits
from gemma_ru_coreml.runtime.flags import parse_flag, resolve_flags
from gemma_ru_coreml.runtime.words import find_words
from mlprogram import InputError


def run_filter(text, flags, answer):
    return filter_edits(text, Span(0, len(text)), resolve_flags(text, flags), answer)


@pytest.mark.parametrize(
    ("text", "flags", "answer", "expected"),
    [
        ("Заче  ты\tпришёл?!", ["заче"], "Зачем ты пришел?", "Зачем  ты\tпришёл?!"),
        ("Их шесотдвацадсемь.", None, "Их шестьсот двадцать семь", "Их шестьсот двадцать семь."),
        ("Он опоздал изза нас", None, "Он опоздал из-за нас.", "Он опоздал из-за нас"),
        ("Гуляли впарке", None, "Гуляли в парке", "Гуляли в парке"),
        ("скажи заче пришол сюда", ["заче"], "Скажи, зачем пришёл сюда", "скажи зачем пришол сюда"),
        ("Ну заче ты тут стоишь", ["заче"], "Ну зачем же ты тут стоишь", "Ну зачем ты тут стоишь"),
        ("Ну заче же ты стоишь", ["заче"], "Ну зачем ты стоишь", "Ну зачем же ты стоишь"),
        ("заче и заче", [(7, 11)], "зачем и зачем", "заче и зачем"),
        ("Иди по тихоньку", ["по тихоньку"], "Иди потихоньку", "Иди потихоньку"),
        ("Иди по тихоньку", ["тихоньку"], "Иди потихоньку", "Иди по тихоньку"),
        ("Кто-бы знал", ["кто-бы"], "Кто бы знал", "Кто бы знал"),
        ("Скажи ghbdtn маме", ["ghbdtn"], "Скажи привет маме", "Скажи привет маме"),
        ("Это ыыы наш дом", ["ыыы"], "Это наш дом", "Это ыыы наш дом"),
        ("Мои\u0306 чаи\u0306", ["мой"], "Мой чай", "Мои\u0306 чаи\u0306"),
        ("Гуляли впарке", None, "Гуляли в **парке**", "Гуляли впарке"),
        ("«Заче» 🙂 a.ru/заче", None, "Зачем a.ru/зачем", "«Зачем» 🙂 a.ru/заче"),
    ],
)
def test_only_edits_on_flagged_words_are_kept(text, flags, answer, expected):
    assert apply_edits(text, run_filter(text, flags, answer).kept) == expected


def test_dropped_edits_are_listed_with_their_offsets():
    result = run_filter("Заче купил этот зонтик", ["заче"], "Зачем ты купил этот зонт")
    dropped = [(e.start, e.end, e.original, e.replacement) for e in result.dropped]
    assert dropped == [(4, 4, "", "ты"), (16, 22, "зонтик", "зонт")]


@pytest.mark.parametrize("answer", ["Извините, я не понимаю этот вопрос.", "", "Конечно!"])
def test_an_answer_that_is_no_version_of_the_sentence_is_ignored(answer):
    assert run_filter("Заче ты пришёл так рано?", ["заче"], answer) is None


WORDS = st.sampled_from(["заче", "зачем", "ёж", "еж", "и\u0306од", "в", "парке", "впарке", "a1"])
GAPS = st.sampled_from([" ", "  ", ", ", "\t", "\r\n", "-", " 🙂 ", "\xa0", " https://a.ru/?b=1 "])


@settings(max_examples=150)
@given(st.lists(st.tuples(WORDS, GAPS, st.booleans(), st.none() | WORDS | st.text(max_size=6))))
def test_no_unflagged_character_changes_whatever_the_model_says(parts):
    text, answer, flags = "", "", []
    for word, gap, is_flagged, said in parts:
        if is_flagged:
            flags.append((len(text), len(text) + len(word)))
        text += word + gap
        answer += f"{word if said is None else said}{gap.strip()} "
    result = run_filter(text, flags, answer)
    output = apply_edits(text, result.kept if result else [])

    borders = [0, *(offset for flag in flags for offset in flag), len(text)]
    unflagged = [text[start:end] for start, end in zip(borders[::2], borders[1::2], strict=True)]
    assert regex.fullmatch(r"[^\r\n]+".join(map(regex.escape, unflagged)), output)
    for edit in result.kept if result else ():
        assert (edit.start, edit.end) in flags
        assert text[edit.start : edit.end] == edit.original


def test_the_dictionary_flags_only_unknown_russian_words():
    text = (
        "Заче шесотдвацадсемь? Ёлка, елка, мои\u0306, за\u0301мок, пере\xadнос, бело-синий, ЖКХЖ, "
        "iPhone, 5кгг, почта@заче.рф, https://a.ru/заче, #заче, по-моиму."
    )
    flagged = [flag.of(text) for flag in resolve_flags(text, None)]
    assert flagged == ["Заче", "шесотдвацадсемь", "по-моиму"]


@pytest.mark.parametrize(
    ("typed", "mended"),
    [
        ("м\N{LATIN SMALL LETTER O}локо", "молоко"),
        ("\N{LATIN SMALL LETTER C}обака", "собака"),
        ("дорjге", "дороге"),
        ("cc" + "ылка", "ссылка"),
        ("Coo" + "бщение", "Сообщение"),
        ("М\N{LATIN CAPITAL LETTER O}ЛОКО", "МОЛОКО"),
        ("м\N{GREEK SMALL LETTER OMICRON}локо", "молоко"),
        ("вс\N{LATIN SMALL LETTER E WITH DIAERESIS}", "всё"),
        ("прівет", "привет"),
        ("мол0ко", "молоко"),
        ("3автра", "завтра"),
        ("при8ет", "привет"),
        ("кто-т\N{LATIN SMALL LETTER O}", "кто-то"),
        ("IT-компанея", "IT-компания"),
    ],
)
def test_a_word_with_a_stray_character_is_flagged_and_its_mending_kept(typed, mended):
    text, answer = (f"Вот {word} и Linux." for word in (typed, mended))
    assert len(resolve_flags(text, None)) == 1
    assert apply_edits(text, run_filter(text, None, answer).kept) == answer


def test_correct_words_with_other_characters_are_not_flagged():
    text = (
        "Linux café iPhoneом SMSка SMS-ками IT-компания Wi-Fi-роутер α-частица 5-ый 20-летний "
        "1990х 3раза 10х15см 1ч30мин Ту-154М Ту4 МР3 100кВт бóльшая замóк він Україна XIX"
    )
    assert [flag.of(text) for flag in resolve_flags(text, None)] == []


def test_a_long_run_of_marks_is_never_sorted_whole(monkeypatch):
    lengths, normalize = [], unicodedata.normalize

    def counting(form, text):
        lengths.append(len(text))
        return normalize(form, text)

    monkeypatch.setattr(unicodedata, "normalize", counting)
    text = "за" + "\u0301\u0316" * 40_000 + " заче"
    for flags in (None, ["заче"]):
        assert [flag.of(text) for flag in resolve_flags(text, flags)] == ["заче"]
    assert 0 < max(lengths) < 100


@given(st.text("иеa \u0306\u0308\u0301\u0316", max_size=30))
def test_ordinary_text_is_composed_as_nfc(text):
    assert compose(f"я{text}" * 3) == unicodedata.normalize("NFC", f"я{text}" * 3)


@pytest.mark.parametrize("text", ["4:9", " 4 , 9 ", "4-9", "4 -9", "4\t9", "4;9"])
def test_offsets_may_be_written_in_several_ways(text):
    assert parse_flag(text) == (4, 9)


@given(st.integers(1, 40), st.sets(st.integers(0, 39), max_size=6))
def test_the_diff_is_that_of_difflib(count, changed):
    old = [f"{number}\r\n" for number in range(count)]
    new = [f"x{line}" if number in changed else line for number, line in enumerate(old)]
    expected = "".join(difflib.unified_diff(old, new, "name", "name"))
    assert "".join(unified_diff("".join(old), "".join(new), "name")) == expected


def test_flags_that_overlap_are_joined_and_a_missing_word_is_named(caplog):
    spans = resolve_flags("раз два три два", [(0, 7), "ДВА", "пять"])
    assert spans == [Span(0, 7), Span(12, 15)]
    assert "not in the text: пять" in caplog.text


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ((0, 99), "expected 0 <= start < end <= 10"),
        ((-1, 4), "expected 0 <= start"),
        ((4, 4), "expected 0 <= start"),
        ((0, 3), "cuts a word"),
        ((5, 8), "cuts a word"),
        ((0, 4.0), "a start and an end"),
        ("...", "a word or START:END"),
    ],
)
def test_a_bad_flag_is_refused(flag, message):
    with pytest.raises(InputError, match=message):
        resolve_flags("Заче мои\u0306.", [flag])


def test_corrections_ignore_case_punctuation_and_yo():
    found = find_corrections("Всё, ктобы что не говорил!", "все кто бы что ни говорил")
    assert found == {(1, 2, ("кто", "бы")), (3, 4, ("ни",))}


def test_a_perfect_model_gets_nearly_all_of_ruspellru_through_the_filter(external_data):
    paths = (external_data(f"gemma/ruspellru_{name}.txt") for name in ("sources", "corrections"))
    needed = kept = 0
    for typed, corrected in zip(*(p.read_text("utf-8").splitlines() for p in paths), strict=True):
        wanted, words = find_corrections(typed, corrected), find_words(typed)
        flags = [(words[i].start, words[end - 1].end) for i, end, _ in wanted if end > i]
        result = run_filter(typed, flags, corrected)
        needed += len(wanted)
        kept += len(wanted & find_corrections(typed, apply_edits(typed, result.kept)))
    assert needed > 1500
    assert kept / needed > 0.99


@pytest.mark.parametrize(
    "text",
    [
        "Кто\u2011нибудь говорит по\u2011немецки?",
        "Кто\u2010то пришёл из\u2010за угла.",
        "— Х-хорошо, я н-не спорю.",
        "По-по-почему? О-о-очень. Да-а-а!",
    ],
)
def test_typeset_hyphens_stutters_and_drawn_out_words_are_not_flagged(text):
    assert list(unknown_words(text)) == []


@pytest.mark.parametrize("word", ["по\u2011моиму", "х-харашо"])
def test_a_misspelling_in_such_a_word_still_is(word):
    assert [span.of(word) for span in unknown_words(word)] == [word]
