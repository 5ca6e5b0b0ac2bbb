import re

import pytest
from hypothesis import given, settings, strategies as st

from coreml_model_kit.runtime.text.plain_text import (
    MAX_CHARACTERS,
    require_speakable,
    to_plain_text,
)
from mlprogram import InputError


@pytest.mark.parametrize(
    ("text", "plain"),
    [
        (
            "# Title\n- one\n- [x] two\n\n1. a\n2. b\n\n> quote",
            "Title\none\ntwo\n1. a\n2. b\nquote",
        ),
        ("**Bold**, _it_, ~~gone~~ and `code`", "Bold, it, gone and code"),
        (
            "See [docs](https://example.com/a_b) ![a cat](c.png)",
            "See docs https://example.com/a_b a cat c.png",
        ),
        ("```py\nfirst\nsecond\n```\n---\n", "py\nfirst\nsecond"),
        ("| a | b |\n|---|---|\n| c | d |", "a\nb\nc\nd"),
        ("A wrapped\r\nline.\r\n\r\n    Indented.", "A wrapped line.\nIndented."),
        ("今天\n下雨", "今天下雨"),
        ("\ufeffzero\u200bwidth\x00 \x1b[31mred\x1b[0m soft\xadly", "zerowidth red softly"),
        ("и\u0306 カ\u3099", "й ガ"),
        ("ｶﾞｲﾄﾞ｡", "ガイド。"),
        ("It was in\n1984. A cold year.", "It was in 1984. A cold year."),
        ("| a | b |\n|---|---|\n| c | d | 5 more |", "a\nb\nc\nd\n5 more"),
        ("*a* 2**10 + 2**3 **b**", "a 2**10 + 2**3 b"),
        ("see[1](2)3 <https://a.org/x> &amp; \\*", "see 1 2 3 https://a.org/x & *"),
        ("这是**重点**内容", "这是重点内容"),
        ("## C# ##\nTitle\n===", "C#\nTitle"),
        ("~~~ The End ~~~\nThanks.", "The End\nThanks."),
    ],
)
def test_markup_and_control_characters_go(text, plain):
    assert to_plain_text(text) == plain


@pytest.mark.parametrize(
    "text",
    [
        "2*3*4 and 5 * 6 cost $3.50",
        "snake_case_name, #1 and -5",
        "[laughter] <|im_end|> <s> a < b > c & d",
        "[Ann]: Hello",
        "2**10 is 1024 and 2**3 is 8.",
        "x**2 + y**2, a*b*c, 5~~6~~7, 1`2`3 and 1.**5**0",
        "12. Juni war schön.\n13. Juni war kalt.",
        "1. Preheat to 200\n2. Bake",
        "1. Preheat to 200",
        "[x] is the unknown",
        "می\u200cخواهم",
    ],
)
def test_what_only_looks_like_markup_stays(text):
    assert to_plain_text(text) == text


@pytest.mark.parametrize(
    "nested",
    ["".join(f"{'  ' * depth}- deep\n" for depth in range(50)), ">" * 100 + " deep\n"],
    ids=["list", "quote"],
)
def test_text_in_and_after_deep_nesting_is_kept(nested):
    expected = ["deep"] * nested.count("deep") + ["The end."]
    assert to_plain_text(f"{nested}\nThe end.").split("\n") == expected


WORDS = ["a", "py", "Juni", "é", "я", "1", "12", "007", "3.5", "http://a.b/c"]
MARKS = [*'*_`~[]()<>|#-+!\\:.,="', "**", "__", "~~", "```", "](", "- ", "> ", "# ", ". "]
SPACES = [" ", "    ", "\t", "\n", "\n\n", "\n|-|-|\n", "\n---\n"]


@settings(derandomize=True, max_examples=1500, deadline=None, database=None)
@given(
    st.lists(st.sampled_from(WORDS * 3 + MARKS + SPACES), min_size=5, max_size=40), st.booleans()
)
def test_no_letter_or_digit_is_dropped_or_joined_to_another(pieces, keep_short_lines):
    text = "".join(pieces)
    plain = to_plain_text(text, keep_short_lines=keep_short_lines)
    assert re.findall(r"[^\W_]+", plain) == re.findall(r"[^\W_]+", text)


def test_short_lines_can_be_kept_while_wrapped_ones_are_joined():
    wrapped = "This line is long enough to have been wrapped by\nAnn, and so\nis joined"
    plain = to_plain_text(f"Dear Bo\n{wrapped}", keep_short_lines=True)
    assert plain.split("\n") == ["Dear Bo", wrapped.replace("\n", " ")]


@pytest.mark.parametrize("text", ["", " \n", "\u200b", "---", "?!", "# "])
def test_text_without_words_is_refused(text):
    with pytest.raises(InputError, match="nothing to speak"):
        require_speakable(to_plain_text(text))


def test_endless_or_broken_text_is_refused():
    with pytest.raises(InputError, match="at most"):
        to_plain_text("a" * (MAX_CHARACTERS + 1))
    with pytest.raises(InputError, match="Unicode"):
        to_plain_text("caf\udce9")
