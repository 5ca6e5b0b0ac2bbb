"""The thoughts, the answer and the tool calls in a reply."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from coreml_model_kit.runtime.llm.generate import Reply, before_any_start
from coreml_model_kit.runtime.llm.tool_calls import BARE_JSON, ToolCall, Tools, read_calls


class ThoughtTags(NamedTuple):
    opening: str
    closing: str


THINK = ThoughtTags("<think>", "</think>")
THOUGHT_TAGS = (
    THINK,
    ThoughtTags("<|channel>thought", "<channel|>"),  # Gemma 4
    ThoughtTags("[THINK]", "[/THINK]"),  # Mistral
)
TOOL_CALL = "<tool_call>"
TAGS = (
    *(tag for pair in THOUGHT_TAGS for tag in pair),
    *("<|channel>", TOOL_CALL, "</tool_call>", "[TOOL_CALLS]", "[ARGS]"),
)
"""The tokens that a reply shows as text, whether or not its template writes them."""


def thought_tags_of(tokens: Collection[str]) -> ThoughtTags:
    """By a tokenizer's added tokens."""
    return next((tags for tags in THOUGHT_TAGS if tags.closing in tokens), THINK)


@dataclass(frozen=True, kw_only=True)
class ChatReply(Reply):
    """`text` is the answer, without the `thinking` before it and the `tool_calls` after it."""

    thinking: str = ""
    tool_calls: tuple[ToolCall, ...] = ()

    @property
    def message(self) -> dict[str, Any]:
        calls = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in self.tool_calls
        ]
        extras = {"reasoning_content": self.thinking, "tool_calls": calls}
        return super().message | {k: v for k, v in extras.items() if v}


def split_reply(
    raw: str, opener: str | None, *, is_whole: bool, tags: ThoughtTags = THINK, tools: Tools = None
) -> tuple[str, str, tuple[ToolCall, ...]]:
    """The thoughts, the answer and the calls. Until `raw` is whole, each only ever grows.

    Calls begin with `opener`. If that is "{", as for Llama, they are the whole answer.
    """
    thinking = ""
    # SmolLM3 may write a second, empty block.
    while (start := raw.lstrip()).startswith(tags.opening):
        thought, end, raw = start.removeprefix(tags.opening).partition(tags.closing)
        if not end and not is_whole:
            thought = thought[: before_any_start(thought, [tags.closing])]
        thinking, raw = f"{thinking}\n{thought.strip()}".strip(), raw.lstrip()
    if not is_whole and tags.opening.startswith(start):
        return thinking, "", ()
    if opener is None:
        return thinking, raw, ()
    at = raw.find(opener)
    if at < 0 or (opener == BARE_JSON and raw[:at].strip()):
        return thinking, raw if is_whole else raw[: before_any_start(raw, [opener])].rstrip(), ()
    calls = read_calls(raw[at:], opener, tools) if is_whole else ()
    # A reply with no readable call is the model's text, and is not lost.
    return thinking, raw if is_whole and not calls else raw[:at].rstrip(), calls
