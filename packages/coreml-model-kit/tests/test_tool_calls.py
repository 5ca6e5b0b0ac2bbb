"""Calls as small models really write them."""

import pytest
from hypothesis import given, strategies as st

from coreml_model_kit.runtime.llm.tool_calls import read_calls

PROPERTIES = {"s": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "n": {"type": "array"}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": PROPERTIES}}}]
CALL, X = '{"name": "f", "arguments": {"x": 1}}', {"x": 1}
CASES = [
    (f"<c>{CALL}</c>\nThe result is 4.", [X]),
    (f"<c>{CALL}</c> and <c>{CALL}</c>.", [X, X]),
    (f"<c>{CALL}\n{CALL}</c>", [X, X]),
    (f'<c>{CALL}</c><c>{{"name": "f", "argu', [X]),
    (f"<c>{{oops}}</c><c>{CALL}</c>", [X]),
    (f"<c>```json\n{CALL}\n```</c>", [X]),
    ('<c>{"name": "f", "arguments": "{\\"x\\": 1}"}', [X]),
    (f'<c>{{"type": "function", "function": {CALL}}}', [X]),
    (f'<c>{{"tool_calls": [{{"function": {CALL}}}]}}', [X]),
    ('<c>{"f": {"x": 1}}', [X]),
    ('<c>{"name": "f"}', [{}]),
    ('<c>{"name": "f", "x": 1}', []),
    ('<c>{"name": "f", "arguments": {"x": NaN}}', []),
    ('<c>{"name": "f", "arguments": {"x": "<c>{}"}}', [{"x": "<c>{}"}]),
    (f"<c>{CALL.replace('f', 'g')}", []),
    (f"<c>[{CALL.replace('f', 'g')}, {CALL}]", [X]),
    ('<c>f[CALL_ID]abcdefghi[ARGS]{"x": 1}<c>f[ARGS]{}', [X, {}]),
    (
        '<c>call:f{s:<escape>a:"b"}\n<escape>,n:[1.5,true,{k:<|"|><|"|>}]}',
        [{"s": 'a:"b"}\n', "n": [1.5, True, {"k": ""}]}],
    ),
    ("<c>call:f{x:1", []),
    (
        '<c> name="f"><param name="s"><![CDATA[1</param>]]></param>\n'
        '<param name="n">[True, null, \'a\']</param><param name="z">a b</param></function>',
        [{"s": "1</param>", "n": [True, None, "a"], "z": "a b"}],
    ),
    ('<c> name="f"><param name="s">1', []),
    ("<c>[f(s=')]', n=[-1, true, None]), f()] Done.", [{"s": ")]", "n": [-1, True, None]}, {}]),
    ("<c>[f(x=print(1))]", []),
    ("<c>[f(x={1})]", []),
    ("<c>[f(1)]", []),
]


@pytest.mark.parametrize(("text", "expected"), CASES)
def test_the_calls_of_offered_tools_are_read_whatever_is_beside_them(text, expected):
    calls = read_calls(text, "<c>", TOOLS)
    assert [(call.name, call.arguments) for call in calls] == [("f", each) for each in expected]


@given(st.lists(st.tuples(st.sampled_from(CASES), st.integers(0, 90)), max_size=3))
def test_no_broken_call_is_an_error(starts):
    text = "".join(case[:end] for (case, _), end in starts)
    for opener in ("<c>", "{"):
        assert all(isinstance(call.arguments, dict) for call in read_calls(text, opener, TOOLS))
