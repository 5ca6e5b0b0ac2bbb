"""Text and JSON files, as people really save them."""

import io
import json
from pathlib import Path

import pytest
from bundle_edits import LFS_POINTER

from bundle_spec.charsets import decode
from bundle_spec.errors import FileError
from bundle_spec.textfile import MAX_DEPTH, format_json, parse_json, read_text

TEXT = "Ёлка ガ 🎄\r\n\r\nend"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_names_the_encoding(encoding):
    assert decode(f"\ufeff{TEXT}".encode(encoding), "file") == TEXT


@pytest.mark.parametrize(("encoding", "text"), [("cp1251", "Ёлка"), ("shift_jis", "ｶﾞ日本")])
def test_a_legacy_encoding_is_used_only_on_request(encoding, text):
    data = f"first\n{text}".encode(encoding)
    assert decode(data, "file", legacy=[encoding]) == f"first\n{text}"
    assert decode(text.encode(), "file", legacy=[encoding]) == text
    with pytest.raises(FileError, match=r"Save the file as UTF-8"):
        decode(data, "file")


RUSSIAN, JAPANESE = "Спасибо за помощь, это очень интересно.", "きょうは\nいいテンキですね"


@pytest.mark.parametrize("legacy", [[], ["cp1251"], ["cp932"]])
@pytest.mark.parametrize(
    ("text", "encoding", "name"),
    [
        (RUSSIAN, "cp1251", "Windows-1251"),
        (JAPANESE, "cp932", "Shift JIS"),
        (JAPANESE, "euc_jp", "EUC-JP"),
        (JAPANESE, "iso2022_jp", "ISO-2022-JP"),
    ],
)
def test_another_encoding_is_named_and_never_read_as_other_letters(text, encoding, name, legacy):
    data = (text := 70_000 * " " + text).encode(encoding)
    if encoding in legacy:
        assert decode(data, "file", legacy=legacy) == text
    else:
        with pytest.raises(FileError, match=f"file: this looks like {name}"):
            decode(data, "file", legacy=legacy)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [(RUSSIAN.upper(), "cp1251"), ("Ну и ну", "cp1251"), ("ﾆﾎﾝｺﾞ､ｶﾞｯｺｳ､ﾊｼ､ﾃﾞﾝｼｬ", "cp932")],
)
def test_capitals_and_half_width_kana_are_not_taken_for_another_encoding(text, encoding):
    assert decode(text.encode(encoding), "file", legacy=[encoding]) == text


@pytest.mark.parametrize(("text", "legacy"), [("Привет", "cp1251"), ("にほんご", "cp932")])
def test_damaged_utf_8_is_not_taken_for_a_legacy_encoding(text, legacy):
    with pytest.raises(FileError, match="file, line 2: not valid utf-8"):
        decode(f"{text}\n".encode() + b"\xb1", "file", legacy=[legacy])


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


def test_utf_16_with_no_mark_is_named_as_the_cause():
    with pytest.raises(FileError, match="UTF-16 with no byte order mark"):
        decode("text".encode("utf-16-le"), "file")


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
        ("", "line 1, column 1: .*it is empty"),
        ("[1,\n]", "trailing comma"),
        ('{"a": 1, }', "trailing comma"),
        ("[1, // one\n2]", "a comment"),
        ("```json\n[]\n```", "a Markdown fence"),
        ("{“a”: 1}", "the wrong kind of quotes"),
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
