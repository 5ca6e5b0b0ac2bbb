"""LanguageTool's protocol, over the Gemma stand-in."""

import json

import language_tool_python
import pytest

from coreml_serve.worker.proofreading import proofread

TYPED = "Заче нам столько хлеба?"


def check(server, **form):
    return server.http.post("/v2/check", data={"language": "auto"} | form).json()


def test_a_client_corrects_a_text(server):
    text = f"🎄\r\n{TYPED} Закрой окно, пажалуста."
    with language_tool_python.LanguageTool("ru-RU", remote_server=server.url) as tool:
        assert tool.correct(text) == "🎄\r\nЗачем нам столько хлеба? Закрой окно, пожалуйста."
        assert [match.category for match in tool.check(text)] == ["TYPOS", "TYPOS"]
        tool.disabled_rules = {"OTHER", "COREML_RU_SPELLING"}
        assert tool.check(text) == []


@pytest.mark.parametrize(
    ("parts", "offsets"),
    [
        ([{"markup": "<p title='🎄'>"}, {"text": TYPED}], [14]),
        ([{"text": "Да"}, {"markup": "<br>", "interpretAs": "\n"}, {"text": TYPED}], [6]),
        ([{"text": TYPED[:4]}, {"markup": "</b>"}, {"text": TYPED[4:]}], [0]),
        # Replacing these would delete markup.
        ([{"text": TYPED[:2]}, {"markup": "<b>"}, {"text": TYPED[2:]}], []),
        ([{"markup": "&#1047;", "interpretAs": "З"}, {"text": TYPED[1:]}], []),
    ],
)
def test_offsets_count_the_markup(server, parts, offsets):
    matches = check(server, data=json.dumps({"annotation": parts}))["matches"]
    assert [(match["offset"], match["length"]) for match in matches] == [(at, 4) for at in offsets]


@pytest.mark.parametrize(
    ("enabled", "count"),
    [
        ({"enabledRules": "OTHER"}, 0),
        ({"enabledRules": "OTHER,COREML_RU_SPELLING"}, 1),
        ({"enabledCategories": "TYPOS"}, 1),
    ],
)
def test_with_enabled_only_no_other_rule_runs(server, enabled, count):
    assert len(check(server, text=TYPED, enabledOnly="true", **enabled)["matches"]) == count


def test_the_answer_has_each_field_that_languagetool_rust_requires(server):
    answer = check(server, text=TYPED)
    kinds = {key: type(value) for key, value in answer["software"].items()}
    texts = dict.fromkeys(["name", "version", "buildDate", "status"], str)
    assert kinds == texts | {"apiVersion": int, "premium": bool}
    assert answer["matches"][0].keys() > {"contextForSureMatch", "ignoreForIncompleteSentence"}


def test_a_sentence_that_cannot_be_checked_spoils_no_other(server):
    answer = check(server, text=f"Заче {'да ' * 500}так.\n{TYPED}")
    assert (answer["warnings"], len(answer["matches"])) == ({"incompleteResults": True}, 1)
    assert answer["sentenceRanges"] == [[0, 1509], [1510, 1510 + len(TYPED)]]


@pytest.mark.parametrize("text", ["", "Nothing Russian here."])
def test_other_text_has_no_matches(server, text):
    answer = check(server, text=text)
    assert (answer["matches"], answer["language"]["detectedLanguage"]["confidence"]) == ([], 0)


def test_as_one_types_only_the_changed_sentence_reaches_the_model():
    seen = []
    model = type("Model", (), {"corrections": lambda _, words: seen.append(words) or []})()
    for text in ("Раз. Два", "Раз. Два три", "Ноль. Раз. Два три"):
        proofread(model, text)
    assert seen == ["Раз.", "Два", "Два три", "Ноль."]


@pytest.mark.parametrize(
    ("form", "status", "start"),
    [
        ({"text": "a"}, 400, "language:"),
        ({"language": "en-US", "text": "a"}, 400, "language:"),
        ({"language": "ru"}, 400, "text:"),
        ({"language": "ru", "text": "a", "data": "{}"}, 400, "text:"),
        ({"language": "ru", "text": "a", "enabledOnly": "true"}, 400, "enabledOnly:"),
        ({"language": "ru", "data": "{"}, 400, "data:"),
        ({"language": "ru", "data": '{"annotation": [{}]}'}, 400, "data.annotation[0]:"),
        ({"language": "ru", "data": '{"text": "\\ud800"}'}, 400, "data.text:"),
        ({"language": "ru", "text": "a" * 100_001}, 413, "text:"),
    ],
)
def test_a_bad_request_gets_plain_text_that_names_the_field(server, form, status, start):
    answer = server.http.post("/v2/check", data=form)
    assert (answer.status_code, answer.text[: len(start) + 7]) == (status, f"Error: {start}")
