"""Schemas as pydantic and zod write them."""

import enum
import json
from pathlib import Path

import llguidance
import pydantic
import pytest

from coreml_model_kit.runtime import SchemaError, grammar_of

UUID = "12345678-1234-4234-8234-123456789abc"
LOOK_AHEAD = r"^(?!0+$)\d{1,4}$"


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


def of(kind):
    return pydantic.TypeAdapter(kind).json_schema()


def admits(grammar, value):
    tokenizer = llguidance.LLTokenizer("byte")
    matcher = llguidance.LLMatcher(tokenizer, grammar.source, log_level=0)
    return (
        matcher.consume_tokens(tokenizer.tokenize_str(json.dumps(value))) and matcher.is_accepting()
    )


@pytest.mark.parametrize(
    ("schema", "good", "bad", "unenforced"),
    [
        (of(set[str]), ["a"], [1], "uniqueItems"),
        (of(pydantic.UUID4), UUID, UUID.replace("-4", "-1"), None),
        (of(Path), "a/b", 1, "format: path"),
        (of(bytes), "a", 1, "format: binary"),
        (of(dict[Colour, int]), {"blue": 1}, {"green": 1}, None),
        (of(list[pydantic.conint(ge=-(2**63), le=2**63 - 1)]), [-7], [2**63], None),
        (of(pydantic.confloat(ge=-1.7e308, le=1.7e308)), 1.5, "a", None),
        # zod's record
        (of(dict[str, int]) | {"propertyNames": {"type": "string"}}, {"a": 1}, {"a": "b"}, None),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1.5, "a", "oneOf"),
        (
            {
                "type": "object",
                "properties": {"pattern": {"type": "string", "pattern": LOOK_AHEAD}},
            },
            {"pattern": "12"},
            {"pattern": 12},
            "look-ahead",
        ),
        (
            {"type": "object", "patternProperties": {"^a": of(int), "b$": of(int)}},
            {"ab": 1},
            {"ab": "c"},
            "patternProperties",
        ),
    ],
    ids=range(11),
)
def test_what_can_be_enforced_is_and_the_rest_is_named(schema, good, bad, unenforced):
    grammar = grammar_of(schema)
    assert (admits(grammar, good), admits(grammar, bad)) == (True, False)
    assert [unenforced in note for note in grammar.unenforced] == ([True] if unenforced else [])


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "string", "pattern": "("}, "in a pattern, unclosed group"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"type": "nonsense"}, "nonsense"),
    ],
)
def test_a_malformed_schema_is_refused_with_its_cause(schema, cause):
    with pytest.raises(SchemaError, match=cause):
        grammar_of(schema)
