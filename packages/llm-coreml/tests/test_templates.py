"""Each template, real or ours, through the conversations that clients hold."""

import json
import re
from typing import NamedTuple

import pytest
import tokenizers
from llm_scripted import refusing, scripted, template

from coreml_model_kit.runtime import Vocabulary
from coreml_model_kit.runtime.llm.turns import for_template, read_turns
from mlprogram import InputError

PARAMETERS = {
    "type": "object",
    "properties": {
        "zip": {"type": "string", "description": "A postcode."},
        "days": {"type": "integer", "description": "How far ahead."},
    },
}
FUNCTION = {"name": "weather", "description": "The forecast.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = {"zip": "150", "days": 2}
JSON = '{"name": "weather", "arguments": {"zip": "150", "days": 2}}'
TAGGED, LISTED = f"<tool_call>\n{JSON}\n</tool_call>", f"[TOOL_CALLS] [{JSON}]"
BARE = JSON.replace("arguments", "parameters")
XML = (
    '<function name="weather"><param name="zip">150</param><param name="days">2</param></function>'
)
THINK = ("<think>", "</think>")


class Row(NamedTuple):
    """`call` and `tags` are what the model would write. Without a `source`, it is in the data."""

    call: str | None = None
    tags: tuple[str, str] | None = None
    source: str | None = None
    markers: tuple[str, ...] = ()


def each_argument(form):
    return (
        f"{{% for k, v in f.arguments.items() %}}{form}{{{{ ',' if not loop.last }}}}{{% endfor %}}"
    )


def in_gemmas_manner(start, quote, end):
    value = f"{{{{ '{quote}' ~ v ~ '{quote}' if v is string else v }}}}"
    return f"{start}call:{{{{ f.name ~ '{{' }}}}{each_argument('{{ k }}:' + value)}}}{end}"


SPOKEN = (
    "messages[:loop.index0] | rejectattr('tool_calls') | rejectattr('role', 'in', 'tool system')"
)
OUT_OF_TURN = (
    "m.role in 'user assistant' and not m.tool_calls and "
    f"(m.role == 'user') == ({SPOKEN} | list | length % 2 == 1)"
)
AS_XML = (
    '<function name="{{ f.name }}">{% for k, v in f.arguments.items() %}'
    '<param name="{{ k }}">{{ v }}</param>{% endfor %}</function>'
)
XML_MARKERS = ("<function", "</function>", "<param", "</param>")
ROWS = {
    "deepseek-r1-distill-qwen": Row(tags=THINK),
    "gemma-3-1b": Row(),
    "llama-3.2-1b": Row(BARE),
    "minicpm5-1b": Row(XML, THINK, markers=XML_MARKERS),
    "mistral-v0.3": Row(LISTED),
    "qwen2.5": Row(TAGGED),
    "qwen3-0.6b": Row(TAGGED, THINK),
    "qwen3-2507": Row(TAGGED),
    "qwen3-2507-unsloth": Row(TAGGED),
    "qwen3-thinking-2507": Row(TAGGED, THINK),
    "strict turns and ids": Row(
        '[TOOL_CALLS]weather[ARGS]{"zip": "150", "days": 2}',
        source=template(
            "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"
            + refusing("c.id | length != 9"),
            check=refusing(
                f"({OUT_OF_TURN}) or (m.role == 'tool' and m.tool_call_id | length != 9)"
            ),
        ),
    ),
    "no system and no tools": Row(
        source=template(check=refusing("m.role != ['user', 'assistant'][loop.index0 % 2]"))
    ),
    "one bare call a turn": Row(
        BARE, source=template("{{ f | tojson }}" + refusing("not loop.first"))
    ),
    "calls only described": Row(TAGGED, source=template(before="Use <tool_call>.")),
    "calls that cannot be read": Row(
        source=template("<call>{{ f.name }} {{ f.arguments.values() | join }}")
    ),
    "calls in XML": Row(XML, source=template(AS_XML), markers=XML_MARKERS),
    "as FunctionGemma": Row(
        "<start_function_call>call:weather{zip:<escape>150<escape>,days:2}<end_function_call>",
        source=template(
            in_gemmas_manner("<start_function_call>", "<escape>", "<end_function_call>")
        ),
    ),
    "as Gemma 4": Row(
        '<|tool_call>call:weather{zip:<|"|>150<|"|>,days:2}<tool_call|>',
        ("<|channel>thought\n", "<channel|>"),
        template(
            in_gemmas_manner("<|tool_call>", '<|"|>', "<tool_call|>"),
            before="{% if enable_thinking %}<|think|>{% endif %}",
        ),
        ("<|channel>", "<channel|>"),
    ),
    "as LFM2": Row(
        '<|tool_call_start|>[weather(zip="150", days=2)]<|tool_call_end|>',
        source=template(
            "<|tool_call_start|>[{{ f.name }}("
            + each_argument("{{ k }}={{ v | tojson }}")
            + ")]<|tool_call_end|>"
        ),
    ),
    "always thinks": Row(tags=THINK, source=template(prompt="<think>\n"), markers=THINK),
    "thinks in tags that are no tokens": Row(
        tags=THINK,
        source=template(prompt="{{ '<' ~ 'think><' ~ '/think>' if enable_thinking is false }}"),
    ),
    "thinks with no known tags": Row(source=template(before="{{ 'Ponder.' if enable_thinking }}")),
    "only tidies thoughts": Row(source=template(check="{% set _ = m.content.split('</think>') %}")),
}


def test_every_template_in_the_data_has_a_row(external_data):
    names = {path.parent.name for path in external_data("templates").glob("*/*.jinja")}
    assert names == {name for name, row in ROWS.items() if row.source is None}


@pytest.fixture(scope="module", params=ROWS)
def model(request, tmp_path_factory):
    """A row, and its template with a token for each byte and for each tag that it names."""
    row, folder = ROWS[request.param], tmp_path_factory.mktemp("template")
    source = row.source
    if source is None:
        find = request.getfixturevalue("external_data")
        source = find(f"templates/{request.param}/chat_template.jinja").read_text("utf-8")
    signs = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    made = tokenizers.Tokenizer(tokenizers.models.BPE({s: i for i, s in enumerate(signs)}, []))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    named = re.findall(r"<[^<>\s']+>|\[/?[A-Z_]{4,}\]", source)
    made.add_special_tokens(sorted({"<s>", "</s>", *named, *row.markers}))
    made.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": source}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return row, Vocabulary(folder)


def turns(*said):
    """Each text begins with its role."""
    return [{"role": text.split()[0], "content": text} for text in said]


def has_in_order(prompt, *texts):
    return bool(re.search(".*".join(map(re.escape, texts)), prompt, re.S))


def test_only_what_works_is_advertised(model):
    row, vocabulary = model
    expected = [name for name, has in (("tools", row.call), ("thinking", row.tags)) if has]
    assert vocabulary.abilities == expected
    for name, value in (("tools", TOOLS), ("thinking", True)):
        if name not in expected:
            with pytest.raises(InputError, match=f"no place for {name}"):
                scripted(vocabulary, "", **{name: value})


@pytest.mark.parametrize(
    "said",
    [
        ("assistant greets", "user asks"),
        ("system rules", "assistant greets", "user asks"),
        ("user one", "user two"),
        ("user one", "assistant two", "assistant three", "user four"),
        ("user one", "assistant two", "system rules", "user three"),
    ],
    ids=["a greeting", "a system's greeting", "two users", "two answers", "a late system"],
)
def test_any_order_of_turns_is_answered_and_no_turn_is_lost(model, said):
    row, vocabulary = model
    for tools in (None, TOOLS) if row.call else (None,):
        reply, prompt = scripted(vocabulary, "Yes.", turns(*said), tools=tools, thinking=False)
        assert reply.text == "Yes."
        assert all(prompt.count(text) == 1 for text in said)
        assert has_in_order(prompt, *(text for text in said if "system" not in text))


@pytest.mark.parametrize("thinking", [None, False, True])
def test_a_last_answer_is_continued(model, thinking):
    row, vocabulary = model
    messages = turns("system rules", "user asks", "assistant says <s> that the capital is")
    thinking = thinking and bool(row.tags)
    reply, prompt = scripted(vocabulary, " Rome.", messages, thinking=thinking)
    assert (reply.text, reply.thinking) == (" Rome.", "")
    _, new_turn = scripted(vocabulary, "", messages[:-1], thinking=False)
    assert re.fullmatch(f"{re.escape(new_turn)} ?{messages[-1]['content']}", prompt)


def test_a_begun_thought_is_continued(model):
    row, vocabulary = model
    if row.tags:
        messages = [*turns("user asks"), {"role": "assistant", "content": f"{row.tags[0]}Well,"}]
        reply, prompt = scripted(vocabulary, f" so.{row.tags[1]}Rome.", messages)
        assert (reply.thinking, reply.text) == ("so.", "Rome.")
        assert (prompt.endswith("Well,"), prompt.count(row.tags[0])) == (True, 1)


@pytest.mark.parametrize("id", [None, "call_0123456789abcdef"])
def test_a_tool_loop_of_two_steps(model, id):
    """The first step makes two calls. A template without tools still takes such a history."""
    row, vocabulary = model
    options = {"tools": TOOLS if row.call else None, "thinking": False}
    messages, results = turns("system rules", "user asks"), []
    for count in (2, 1):
        if row.call:
            reply, _ = scripted(vocabulary, row.call * count, messages, **options)
            found = [(call.name, call.arguments) for call in reply.tool_calls]
            assert (reply.text, found) == ("", [("weather", ARGUMENTS)] * count)
        ids = [id and f"{id}{len(results) + number}" for number in range(count)]
        calls = [{"id": each, "function": json.loads(JSON)} for each in ids]
        calls = [{key: value for key, value in call.items() if value} for call in calls]
        messages.append({"role": "assistant", "tool_calls": calls})
        for each in ids:
            results.append(f"result {len(results)}")
            messages.append({"role": "tool", "content": results[-1], "tool_call_id": each})
    for more in ([], turns("user adds")):
        reply, prompt = scripted(vocabulary, "Rain.", messages + more, **options)
        assert (reply.text, "system rules" in prompt) == ("Rain.", True)
        assert has_in_order(prompt, "user asks", *results, *(each["content"] for each in more))
        assert prompt.count("150") == 3


@pytest.mark.parametrize("thinking", [False, True])
def test_a_schema_with_thinking_on_and_off(model, thinking):
    row, vocabulary = model
    thinking, raw = thinking and bool(row.tags), '"red"'
    if thinking:
        is_open = scripted(vocabulary, "", thinking=True)[1].rstrip().endswith(row.tags[0])
        raw = f"{'' if is_open else row.tags[0]}Not JSON.{row.tags[1]}{raw}"
    reply, _ = scripted(vocabulary, raw, schema={"enum": ["blue", "red"]}, thinking=thinking)
    assert (reply.thinking, reply.text) == ("Not JSON." if thinking else "", '"red"')


def test_thinking_that_is_turned_off_leaves_no_thought_open(model):
    reply, prompt = scripted(model[1], "Yes.", thinking=False)
    assert (reply.thinking, reply.text) == ("", "Yes.")
    assert prompt.count("<think>") == prompt.count("</think>")


@pytest.mark.parametrize("model", ["strict turns and ids"], indirect=True)
def test_a_result_goes_to_the_call_of_its_id_or_else_of_its_tool_or_else_the_first(model):
    calls = [
        {"id": f"call_{number}", "function": {"name": name, "arguments": {}}}
        for number, name in enumerate("fgff")
    ]
    results = [{"tool_call_id": "call_3"}, {"name": "g"}, {}, {}]
    messages = [*turns("user asks"), {"role": "assistant", "tool_calls": calls}]
    messages += [{"role": "tool", "content": ""} | result for result in results]
    _, called, *paired = for_template(
        read_turns(messages)[0], model[1].template(tools=True).traits(tools=True)
    )
    ids = [call["id"] for call in called["tool_calls"]]
    assert [ids.index(result["tool_call_id"]) for result in paired] == [3, 1, 0, 2]
