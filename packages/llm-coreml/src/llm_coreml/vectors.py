"""The test vectors of a chat model's host steps, computed by the runtime."""

import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any

from bundle_spec import BundleError
from coreml_model_kit.jobs import TEXTS, DryRun, Steps, Vector, decoder_vectors, token_vectors
from coreml_model_kit.runtime import TemplateChat, Vocabulary, split_reply
from llm_coreml.contract import TOKENIZER_FOLDER
from llm_coreml.runtime.bundle import open_decoder, read_config
from mlprogram import InputError

_TODAY = datetime(2026, 1, 15)  # some templates write the date
_TOOL = {"name": "now", "description": "The time.", "parameters": {"type": "object"}}
_CALL = '{"name": "add", "arguments": {"a": 1}}'
# What the model wrote, and what its tool calls begin with.
_REPLIES = {
    "thoughts": ("<think>\nEasy.\n</think>\n\nFour.", None),
    "thoughts twice": ("<think>Easy.</think>\n<think>\n\n</think>\nFour.", None),
    "a call in tags": (f"Adding.\n<tool_call>\n{_CALL}\n</tool_call>", "<tool_call>"),
    "Mistral's calls": (f"[TOOL_CALLS][{_CALL}]", "[TOOL_CALLS]"),
    "Llama's call": ('{"name": "add", "parameters": {"a": 1}}', "{"),
    "a broken call stays text": ('<tool_call>{"name": "add"', "<tool_call>"),
}


def compute(session: DryRun) -> Steps:
    config = read_config(session)
    vocabulary = Vocabulary(session.file(TOKENIZER_FOLDER), now=lambda: _TODAY)
    tokenizer, stop_ids = vocabulary.tokenizer, config["stop_token_ids"]
    marker = "".join(tokenizer.piece(id) for id in stop_ids[:1] if id in tokenizer.markers)
    chat = TemplateChat(open_decoder(session), vocabulary, stop_ids, config["sampling"])
    return {
        "tokenize": token_vectors(tokenizer.encode, TEXTS | {"a typed marker": f"Hi{marker}"}),
        "chat_prompt": list(_prompts(chat, marker)),
        **decoder_vectors(session, open_decoder, tokenizer, config),
        "split_reply": list(_split_replies()),
    }


def _prompts(chat: TemplateChat, marker: str) -> Iterator[Vector]:
    def turns(*contents: str) -> list[dict[str, str]]:
        roles = ("user", "assistant")
        return [{"role": roles[n % 2], "content": each} for n, each in enumerate(contents)]

    system = {"role": "system", "content": "Be brief."}
    cases: dict[str, tuple[list[dict[str, str]], dict[str, Any]]] = {
        "one message": (turns("Hello!"), {}),
        "a system message": ([system, *turns("Hello!")], {}),
        "a conversation": (turns("2 + 2?", "4.", " Why?\n"), {}),
        "a typed marker": (turns(f"What is {marker}?"), {}),
        "thinking off": (turns("Hello!"), {"thinking": False}),
        "thinking on": (turns("Hello!"), {"thinking": True}),
        "a tool": (turns("Time?"), {"tools": [{"type": "function", "function": _TOOL}]}),
    }
    for name, (messages, options) in cases.items():
        given = {
            "messages": messages,
            "thinking": options.get("thinking"),
            "tools_json": json.dumps(options["tools"]) if "tools" in options else None,
            "date": _TODAY.date().isoformat(),
        }
        # No case where the template has no place for it, or the context no room.
        with suppress(InputError, BundleError):
            yield Vector(name, given, {"ids": chat.prompt_ids(messages, **options)})


def _split_replies() -> Iterator[Vector]:
    for name, (text, opener) in _REPLIES.items():
        thinking, answer, found = split_reply(text, opener, is_whole=True)
        calls = [{"name": c.name, "arguments_json": json.dumps(c.arguments)} for c in found]
        result = {"thinking": thinking, "answer": answer, "tool_calls": calls}
        yield Vector(name, {"text": text, "opener": opener}, result)
