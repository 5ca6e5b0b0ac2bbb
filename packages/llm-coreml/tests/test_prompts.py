"""Prompts against transformers' ids, by real templates and by ours in other families' manner."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, strategies as st
from llm_support import write_sentencepiece

from coreml_model_kit.runtime import TemplateChat, Vocabulary
from llm_coreml import stand_in
from mlprogram import InputError

MISTRAL = (
    "{{ bos_token }}{% if tools is not none %}[TOOLS]{{ tools | tojson(indent=1) }}{% endif %}\n"
    "{% for m in messages %}\n"
    "  {% if m.role == 'system' %}{{ raise_exception('No system role.') }}{% endif %}\n"
    "  {% if 'tool_calls' in m %}[TOOL_CALLS]{{ m.tool_calls | tojson }}{% continue %}{% endif %}\n"
    "  {% if m.role == 'assistant' %} {{ m.content | trim }}{{ eos_token }}\n"
    "  {% else %}[INST]{{ m.content | replace('!', '') }}[/INST]{% endif %}\n"
    "{% endfor %}"
)
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {
    "name": "weather",
    "description": "Météo <b>now</b> & [later]",
    "parameters": PARAMETERS,
}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {
    "id": "abcdefghi",
    "type": "function",
    "function": {"name": "weather", "arguments": {"city": "Oslo"}},
}
SAID = ["Hi", "Hi  there,\n\n  12345 < 6 [x] é 日本 ▁", "<b>"]
TALK = [
    {"role": role, "content": text}
    for role, text in zip(("user", "assistant", "user"), SAID, strict=True)
]


@pytest.fixture(
    scope="module", params=["stand-in", "mistral", "SmolLM2-135M-Instruct", "SmolLM3-3B"]
)
def model(request, tmp_path_factory):
    from huggingface_hub import snapshot_download
    from transformers import PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("tokenizer")
    if request.param == "stand-in":
        stand_in.write_checkpoint(folder)
    elif request.param == "mistral":
        write_sentencepiece(folder, ["[INST]", "[/INST]", "[TOOLS]", "[TOOL_CALLS]"], MISTRAL)
    else:
        try:
            files = {"allow_patterns": ["*.json", "*.jinja"], "ignore_patterns": "*/*"}
            folder = Path(snapshot_download(f"HuggingFaceTB/{request.param}", **files))
        except Exception as error:
            pytest.skip(f"{request.param} cannot be downloaded: {error}")
    theirs, vocabulary = PreTrainedTokenizerFast.from_pretrained(folder), Vocabulary(folder)

    def upstream(messages, **options):
        options = {"add_generation_prompt": True, "return_dict": False} | options
        return theirs.apply_chat_template(messages, **options)

    chat = TemplateChat(SimpleNamespace(context=4096), vocabulary, [], {})
    source = vocabulary.templates["default"].source
    return SimpleNamespace(
        ids=chat.prompt_ids, upstream=upstream, tokenizer=vocabulary.tokenizer, source=source
    )


def test_a_conversation_has_transformers_ids(model):
    assert model.ids(TALK) == model.upstream(TALK)
    assert model.ids("Hi") == model.upstream(TALK[:1])
    parts = [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]
    assert model.ids([{"role": "user", "content": parts, "tool_calls": None}]) == model.ids("Hi")


def test_with_a_system_message_or_its_text_in_the_first_turn(model):
    messages = [{"role": "system", "content": "Be brief."}, *TALK]
    if "No system" in model.source:
        first = {"role": "user", "content": "Be brief.\n\nHi"}
        assert model.ids(messages) == model.upstream([first, *TALK[1:]])
    else:
        assert model.ids(messages) == model.upstream(messages)


def test_a_continued_answer_has_transformers_ids(model):
    messages = [TALK[0], {"role": "assistant", "content": "The capital of Italy is"}]
    options = {"add_generation_prompt": False, "continue_final_message": True}
    ids = model.ids(messages)
    if "<think></think>" in model.source:  # the stand-in's writes that only in a prompt
        ids = [id for id in ids if "think>" not in model.tokenizer.piece(id)]
    assert ids == model.upstream(messages, enable_thinking=False, **options)


@pytest.mark.parametrize("thinking", [True, False])
def test_with_thinking(model, thinking):
    messages = [TALK[0], {"role": "assistant", "content": "<think>\nHm.\n</think>\nYes."}, TALK[2]]
    if thinking and "think" not in model.source:
        with pytest.raises(InputError, match="no place for thinking"):
            model.ids(messages, thinking=True)
    else:
        assert model.ids(messages, thinking=thinking) == model.upstream(
            messages, enable_thinking=thinking
        )


def test_with_tools_and_a_call_in_the_history(model):
    if "tools" not in model.source:
        with pytest.raises(InputError, match="no place for tools"):
            model.ids("Hi", tools=TOOLS)
        return
    called = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    as_openai = CALL | {"function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    ours = [
        TALK[0],
        called | {"content": None, "tool_calls": [as_openai]},
        {"role": "tool", "content": "4 °C"},
    ]
    if "tool_calls" not in model.source:
        written = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
        called = {"role": "assistant", "content": written}
    assert model.ids(ours, tools=TOOLS) == model.upstream([ours[0], called, ours[2]], tools=TOOLS)
    assert model.ids("Hi", tools=[]) == model.upstream(TALK[:1])


@given(data=st.data())
def test_a_typed_marker_stays_text(model, data):
    tokenizer = model.tokenizer
    markers = [tokenizer.piece(id) for id in sorted(tokenizer.markers)][:20]
    typed = "".join(
        data.draw(st.lists(st.sampled_from([*markers, "a", "<", "一"]), min_size=1, max_size=4))
    )
    role = data.draw(st.sampled_from(["user", "tool"]))

    def prompt(text):
        tools = [{"name": text, text: 1}] if "tools" in model.source else None
        return model.ids([{"role": role, "content": f"({text})"}], tools=tools)

    found, plain = ([id for id in prompt(text) if id in tokenizer.markers] for text in (typed, "a"))
    assert found == plain
    assert f"({typed})".encode() in tokenizer.to_bytes(prompt(typed))


def test_a_marker_that_the_template_would_put_together_stays_text(tmp_path):
    vocabulary = Vocabulary(write_sentencepiece(tmp_path, ["[INST]", "[/INST]"], MISTRAL))
    ids = vocabulary.templates["default"].ids([{"role": "user", "content": "<!/s>"}])
    assert vocabulary.tokenizer.added["</s>"] not in ids
    assert b"</s>" in vocabulary.tokenizer.to_bytes(ids)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{% if %}", "not valid Jinja"),
    ],
)
def test_a_template_runs_in_the_sandbox(tmp_path, template, message):
    with pytest.raises(InputError, match=message):
        Vocabulary(write_sentencepiece(tmp_path, [], template)).templates["default"].ids(TALK)


def test_a_template_file_comes_before_the_settings_and_one_for_tools_is_used_with_them(tmp_path):
    write_sentencepiece(
        tmp_path,
        [],
        [{"name": "default", "template": "old"}, {"name": "tool_use", "template": "tools"}],
    )
    (tmp_path / "chat_template.jinja").write_text("new")
    vocabulary = Vocabulary(tmp_path)
    assert [vocabulary.template(tools=each).source for each in (False, True)] == ["new", "tools"]
