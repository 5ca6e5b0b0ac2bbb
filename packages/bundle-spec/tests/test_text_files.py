"""Text and JSON files, as people really save them."""

import io
import json
import random
from pathlib import Path

import pytest
from bundle_edits import LFS_POINTER
from hypothesis import given, strategies as st

from bundle_spec.errors import FileError
from bundle_spec.strict_json import MAX_DEPTH, format_json, parse_json
from bundle_spec.text_files import decode, iter_lines, read_text

TEXT = "Ёлка ガ 🎄\r\n\r\nend"


@pytest.mark.parametrize("chosen", [None, "koi8-r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_names_the_encoding(encoding, chosen, caplog):
    assert decode(f"\ufeff{TEXT}".encode(encoding), "file", encoding=chosen)[0] == TEXT
    assert not caplog.messages


@pytest.mark.parametrize(
    ("legacy", "sentence"),
    [
        ("cp1251", "Я думаю, что Ёлка — ЭТО «очень» интересно, а я\nнет: 1. У"),
        ("cp932", "きょうは、いいテンキですね。\n日本語の表 1. 鰯"),
        ("cp1252", "Não sei onde está o café. I don’t know"),
    ],
)
def test_short_texts_are_read_as_utf_8_or_in_the_encoding_that_is_named(legacy, sentence):
    chance = random.Random(0)
    for _ in range(200):
        start = chance.randrange(len(sentence))
        text = sentence[start : start + chance.choice([1, 2, 3, 5, 10, 50])]
        assert decode(text.encode(), "file", likely=[legacy])[0] == text
        assert decode(text.encode(legacy), "file", encoding=legacy)[0] == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1251"])
@pytest.mark.parametrize(
    "text",
    ["", "BMW", "BMW — машина", "MZ", "ID3 тег", "я\n", "Да\x1a", "<meta charset=cp1251>", "1. У"],
)
def test_text_that_starts_or_ends_like_something_else_is_read(text, encoding):
    assert decode(text.encode(encoding), "file", encoding=encoding)[0] == text
    assert decode(text.encode(), "file")[0] == text


def test_the_whole_file_is_looked_at():
    text = 300_000 * " " + "Ёлка"
    with pytest.raises(FileError, match="line 1: not valid utf-8"):
        decode(text.encode("cp1251"), "file")


@pytest.mark.parametrize(
    ("text", "encoding", "legacy"),
    [
        ("Não sei onde está", "cp1252", "cp1251"),
        ("I don’t know", "cp1252", "cp932"),
        ("ПРИВЕТ КАК ДЕЛА", "koi8-r", "cp1251"),
        ("にほんご", "euc_jp", "cp932"),
        ("Привет", "cp1251", "cp1251"),
    ],
)
def test_an_encoding_that_is_not_unicode_is_never_guessed(text, encoding, legacy):
    data = text.encode(encoding)
    assert decode(data, "file", encoding=encoding, likely=[legacy])[0] == text
    with pytest.raises(FileError, match=f"give --encoding {legacy}"):
        decode(data, "file", likely=[legacy])


@pytest.mark.parametrize(
    ("data", "legacy", "message"),
    [
        ("first\nЁлка".encode("cp1251"), [], "file, line 2: not valid utf-8"),
        (b"first\n\x98", ["cp1251"], "file, line 2: not valid utf-8"),
        ("きょうは".encode("iso2022_jp"), ["cp932"], "unexpected encoding"),
        (bytes(range(256)), ["cp1251"], "binary"),
        (b"a long enough line of text with one \0 in it", [], "binary"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_remedy(data, legacy, message):
    with pytest.raises(FileError, match=f"{message}.*--encoding"):
        decode(data, "file", likely=legacy)


@pytest.mark.parametrize("name", ["klingon", "base64", "a\0"])
def test_an_unknown_encoding_is_named(name):
    with pytest.raises(FileError, match="cannot be read as"):
        decode(b"text", "file", encoding=name)


@pytest.mark.parametrize(
    ("data", "kind"),
    [(b"{\\rtf1 Hello}", "RTF"), (b"PK\3\4\0", "docx"), (LFS_POINTER.encode(), "git lfs pull")],
)
def test_a_file_that_is_not_plain_text_is_named(data, kind):
    with pytest.raises(FileError, match=kind):
        decode(data, "file")


def test_a_tilde_is_the_home_folder_only_if_it_stands_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "~draft.txt").write_text("text")
    assert read_text(Path("~/~draft.txt")) == read_text(Path("~draft.txt")) == "text"


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("text", ["Some plain text", "Привет, как дела у тебя?"])
def test_unicode_with_no_mark_is_read(text, encoding):
    assert decode(text.encode(encoding), "file") == (text, encoding)


def test_an_encoding_for_several_files_spares_those_in_utf_8():
    for saved in ("utf-8", "koi8-r"):
        found = decode("Ёлка".encode(saved), "file", encoding="koi8-r", is_one_of_several=True)
        assert found == ("Ёлка", saved)
    assert decode("ﾃｽ".encode("cp932"), "file", encoding="cp932")[0] == "ﾃｽ"  # also valid UTF-8


@given(st.text("aя \n\r\v\f\x1c\x1d\x1e\x1f\x85\u2028\u2029"))
def test_lines_are_those_of_splitlines(text):
    assert list(iter_lines(text)) == text.splitlines()


def test_a_dash_is_stdin_and_has_the_same_limit(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"1234" * 2)))
    with pytest.raises(FileError, match="stdin: expected at most 3 bytes"):
        read_text(Path("-"), limit=3)
    assert read_text(Path("-"), limit=4) == "1234"


def test_a_missing_file_or_a_folder_is_named(tmp_path):
    for path in (tmp_path, tmp_path / "absent.txt"):
        with pytest.raises(FileError, match=path.name):
            read_text(path)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "line 1, column 1: .*Expecting value"),
        ("[1,\n]", r"line \d, column \d: not valid JSON"),
        ('{"a": 1, }', r"line 1, column \d+: not valid JSON"),
        ("[1, // one\n2]", "line 1, column 5: not valid JSON"),
        ("```json\n[]\n```", "line 1, column 1: not valid JSON"),
        ("{“a”: 1}", "double quotes"),
        ("[1,", "Expecting value"),
        ('{"a": [{"b": 1, "b": 2}]}', "'b' appears twice"),
        ("[-Infinity]", "-Infinity is not a number"),
        ("[1e999]", "too large"),
        ("1" * 5000, "too large"),
    ],
    ids=range(11),
)
def test_json_that_an_app_could_not_read_is_refused(text, words):
    with pytest.raises(FileError, match=words):
        parse_json(text, "file")


def test_nesting_is_refused_just_past_the_limit():
    assert parse_json("[" * MAX_DEPTH + "]" * MAX_DEPTH, "file")
    with pytest.raises(FileError, match="levels of nesting"):
        parse_json('{"a":' + "[" * MAX_DEPTH + "]" * MAX_DEPTH + "}", "file")


def test_what_is_written_is_read_back():
    value = {TEXT: ["\0\ud800\\", 1e-320, 2**70, None]}
    assert parse_json(format_json(value), "file") == json.loads(format_json(value)) == value


@pytest.mark.parametrize("padding", range(4))
def test_a_stray_nul_is_named(tmp_path, padding):
    (path := tmp_path / "text").write_bytes(
        b"What is 2 + 2?\0\nAnswer in a word." + b"\n" * padding
    )
    with pytest.raises(FileError, match="NUL character"):
        read_text(path)
