from collections import Counter

import pytest
import regex
from hypothesis import given, strategies as st

from coreml_model_kit.runtime.text import sentences
from coreml_model_kit.runtime.text.sentences import pack, split_sentences
from mlprogram import InputError

TEXTS = st.text(st.sampled_from('aB3 .!?,\n\r"»。、日й\u0301\xa0') | st.characters(), max_size=80)


def packed(text, limit):
    return [span.of(text) for span in pack(text, lambda piece: len(piece) <= limit)]


@pytest.mark.parametrize(
    "marked",
    [
        "It rose. |It fell! |Did it?",
        "It cost 3.50 dollars. |See example.com/a.b?c=d now.",
        "Dr. Lee met J. R. Smith of the U.S. Navy, e.g. Tuesday. |Fine.",
        "It took approx. five days, see no. 4. |Then it ended.",
        '"Stay inside!" said the mayor. |"Why?" |Nobody knew... or cared.',
        "1. First item\r\n|2. Second item",
        "А. С. Пушкин жил на ул. Мойки, т. е. в центре. |Это 5 тыс. руб. за год.",
        "— Привет! — сказал он. |«Кто там?» |Никого.",
        "привет! |как дела? |хорошо",
        "今天下雨。|「走吧！」|价格是3.50元，或３．５元。",
        "यह घर है। |वह पेड़ है।",
        "هل أنت هنا؟ |نعم.",
        "မင်္ဂလာပါ။ |နေကောင်းလား။",
        "I can't. |It is 5! |Good.",
    ],
)
def test_sentences_end_at_the_bars(marked):
    text = marked.replace("|", "")
    found = [span.of(text) for span in split_sentences(text)]
    assert found == [sentence.strip() for sentence in marked.split("|")]


def test_whole_sentences_are_packed_greedily():
    assert packed("One. Two. Three. Four. Five.", 16) == ["One. Two. Three.", "Four. Five."]


def test_a_long_sentence_is_cut_at_clauses_before_words():
    assert packed("The road was gone, and the bridge too.", 30) == [
        "The road was gone,",
        "and the bridge too.",
    ]


def test_cutting_at_words_keeps_numbers_and_titles_whole():
    assert packed("pay Dr. Lee 1,000.50 now", 9) == ["pay", "Dr. Lee", "1,000.50", "now"]
    assert packed("价格是3.50元整", 5) == ["价格是", "3.50元", "整"]


def test_a_letter_keeps_its_accent():
    assert packed("и\u0306" * 3, 3) == ["и\u0306"] * 3


def test_a_budget_too_small_for_one_character_is_an_error():
    with pytest.raises(InputError, match="no room"):
        packed("abc", 0)


@given(TEXTS, st.integers(12, 40))
def test_only_whitespace_is_left_out(text, limit):
    for spans in (split_sentences(text), pack(text, lambda piece: len(piece) <= limit)):
        edges = [0, *(edge for span in spans for edge in (span.start, span.end)), len(text)]
        assert edges == sorted(edges)
        assert not "".join(text[a:b] for a, b in zip(edges[::2], edges[1::2], strict=True)).strip()
        assert all(span.of(text) == span.of(text).strip() != "" for span in spans)
    assert all(span.end - span.start <= limit for span in spans)


@pytest.mark.parametrize("unit", ["A short one. ", "word ", "日", "."])
def test_ten_times_the_text_is_ten_times_the_measuring(unit):
    def measured(count):
        lengths = []
        pack(unit * count, lambda piece: lengths.append(len(piece)) or len(piece) <= 50)
        return sum(lengths)

    assert measured(3000) < 11.5 * measured(300)


@pytest.mark.parametrize("unit", ["1. ", "Dr. ", "a. ", "3.50 "])
def test_leading_spaces_are_not_read_again_at_every_stop(monkeypatch, unit):
    class Watched:
        def __init__(self, pattern):
            self.pattern = pattern

        def __getattr__(self, method):
            def call(string, start=0, *end):
                if string is text:
                    starts[self.pattern, start] += 1
                return getattr(self.pattern, method)(string, start, *end)

            return call

    text, starts = " " * 1000 + unit * 100, Counter()
    for name, value in vars(sentences).items():
        if isinstance(value, regex.Pattern):
            monkeypatch.setattr(sentences, name, Watched(value))
    assert [span.of(text) for span in split_sentences(text)] == [text.strip()]
    assert max(starts.values()) == 1
