"""A checkpoint's chat template, rendered as transformers renders it, to ids."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from coreml_model_kit.runtime.llm.traits import Traits
from coreml_model_kit.runtime.text.tokenizer import Tokenizer
from mlprogram import InputError

_BRACKETED = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
# It only tells a trainer which text is the model's own.
_GENERATION_TAG = re.compile(r"({%[-+]?\s*(?:end)?)generation(\s*[-+]?%})")
_GUARDS = range(0x4E00, 0xA000)  # printable, so that neither `repr` nor JSON escapes one


class Template:
    """Only the template writes markers: one that is spelled in a message or a tool stays text.

    The added tokens that it names, such as <think>, become markers too, and join its `tags`.
    `variables` are the tokenizer's named tokens, such as `bos_token`.
    """

    def __init__(
        self,
        source: str,
        tokenizer: Tokenizer,
        variables: Mapping[str, str],
        tags: Collection[str] = (),
        now: Callable[[], datetime] = datetime.now,
    ) -> None:
        self.source, self._tokenizer, self._variables = source, tokenizer, variables
        named = {*_BRACKETED.findall(source), *variables.values()} & tokenizer.added.keys()
        self.tags = {*tags} | {tag for tag in named if tokenizer.is_text(tokenizer.added[tag])}
        tokenizer.reserve(self.tags)
        markers = sorted(map(tokenizer.piece, tokenizer.markers), key=len, reverse=True)
        self._starts = {marker[0] for marker in markers}
        self._markers = re.compile(f"({'|'.join(map(re.escape, markers)) or '(?!)'})")
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = lambda form: now().strftime(form)
        try:
            self._template = environment.from_string(_GENERATION_TAG.sub(r"\1with\2", source))
        except jinja2.TemplateError as error:
            raise InputError(f"The chat template is not valid Jinja: {error}.") from error
        self._traits = {
            each: Traits(self.render, tokenizer.added, has_tools=each) for each in (False, True)
        }

    def traits(self, *, tools: bool) -> Traits:
        return self._traits[tools]

    def ids(self, messages: list[dict[str, Any]], ending: str = "", **options: Any) -> list[int]:
        """The conversation, and the start of the model's turn, up to the model's own `ending`.

        An option of None is left out.
        """
        options = {name: value for name, value in options.items() if value is not None}
        prompt = self.render(messages, options) + ending
        # Render again with a guard inside whatever could become a marker, even once the template
        # has cut or joined it. The markers that are left are the template's own.
        used = {*prompt, *json.dumps([messages, options], ensure_ascii=False)}
        guard = next((chr(code) for code in _GUARDS if chr(code) not in used), "\ufdd0")
        spoken = [
            self._guarded(each, guard, self.tags if each["role"] == "assistant" else ())
            for each in messages
        ]
        guarded = self.render(spoken, self._guarded(options, guard, ()))
        parts = self._markers.split(guarded + self._guarded(ending, guard, self.tags))
        if parts[1::2] == self._markers.findall(prompt):
            return self._tokenizer.encode_marked(prompt)
        ids = self._tokenizer.encode(parts[0].replace(guard, ""))
        for marker, text in zip(parts[1::2], parts[2::2], strict=True):
            ids += [self._tokenizer.added[marker], *self._tokenizer.encode(text.replace(guard, ""))]
        return ids

    def _guarded(self, value: Any, guard: str, allowed: Collection[str]) -> Any:
        if isinstance(value, Mapping):
            return dict(self._guarded(item, guard, allowed) for item in value.items())
        if isinstance(value, list | tuple):
            return [self._guarded(item, guard, allowed) for item in value]
        if isinstance(value, str):
            table = {ord(start): start + guard for start in self._starts}
            value = value.translate(table)
            for tag in allowed:
                value = value.replace(tag.translate(table), tag)
        return value

    def render(self, messages: list[dict[str, Any]], options: Mapping[str, Any]) -> str:
        given = {"tools": None, "documents": None, "add_generation_prompt": True}
        try:
            return self._template.render({**given, **self._variables, **options}, messages=messages)
        except Exception as error:  # a template can fail in any way that Python can
            raise InputError(f"The chat template refuses this conversation: {error}") from error


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own would sort the keys, and escape for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
