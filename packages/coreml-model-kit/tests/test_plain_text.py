import pytest

from coreml_model_kit.runtime.plain_text import MAX_CHARACTERS, require_speakable, to_plain_text
from mlprogram import InputError


@pytest.mark.parametrize(
    ("text", "plain"),
    [
        ("# Title\n- one\n- [x] two\n\n1. a\n2. b\n\n> quote", "Title\none\ntwo\na\nb\nquote"),
        ("**Bold**, _it_, ~~gone~~ and `code`", "Bold, it, gone and code"),
        ("See [docs](https://example.com/a_b) ![a cat](c.png)", "See docs a cat"),
        ("```py\nfirst\nsecond\n```\n---\n", "first\nsecond"),
        ("| a | b |\n|---|---|\n| c | d |", "a\nb\nc\nd"),
        ("A wrapped\r\nline.\r\n\r\n    Indented.", "A wrapped line.\nIndented."),
        ("今天\n下雨", "今天下雨"),
        ("\ufeffzero\u200bwidth\x00 \x1b[31mred\x1b[0m soft\xadly", "zerowidth red softly"),
        ("и\u0306 カ\u3099", "й ガ"),
        ("ｶﾞｲﾄﾞ｡", "ガイド。"),
        ("1984. A cold year.", "1984.\nA cold year."),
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
        "می\u200cخواهم",
    ],
)
def test_what_only_looks_like_markup_stays(text):
    assert to_plain_text(text) == text


@pytest.mark.parametrize("text", ["", " \n", "\u200b", "---", "?!", "# "])
def test_text_without_words_is_refused(text):
    with pytest.raises(InputError, match="nothing to speak"):
        require_speakable(to_plain_text(text))


def test_endless_or_broken_text_is_refused():
    with pytest.raises(InputError, match="at most"):
        to_plain_text("a" * (MAX_CHARACTERS + 1))
    with pytest.raises(InputError, match="Unicode"):
        to_plain_text("caf\udce9")
