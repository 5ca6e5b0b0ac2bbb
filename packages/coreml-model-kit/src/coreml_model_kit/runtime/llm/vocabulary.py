"""A tokenizer's folder as transformers saves it: the tokenizer, its settings and its templates."""

from collections.abc import Callable
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from bundle_spec.internal import FileError, read_json, read_text
from coreml_model_kit.runtime.llm.messages import TAGS
from coreml_model_kit.runtime.llm.template import Template
from coreml_model_kit.runtime.text.tokenizer import Tokenizer

TEMPLATES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}
_SETTINGS = ("special_tokens_map.json", "chat_template.json", "tokenizer_config.json")


class Vocabulary:
    """`named` has the tokens that a template knows by name, such as `bos_token`.

    `tags` are the markers that a reply shows as text, such as <think>. `now` gives the date to
    a template that writes one.
    """

    def __init__(self, folder: Path, *, now: Callable[[], datetime] = datetime.now) -> None:
        self.path = folder / "tokenizer.json"
        self.tokenizer = tokenizer = Tokenizer(self.path)
        self.settings: dict[str, Any] = {}
        try:
            for path in filter(Path.exists, map(folder.joinpath, _SETTINGS)):
                self.settings |= {k: v for k, v in read_json(path).items() if v is not None}
            self.named: dict[str, str] = {
                name: token["content"] if isinstance(token, dict) else token
                for name, token in self.settings.items()
                if name.endswith("_token") and isinstance(token, dict | str)
            }
            stated = self.settings.pop("chat_template", [])
            listed = (
                [{"name": "default", "template": stated}] if isinstance(stated, str) else stated
            )
            sources = {each["name"]: each["template"] for each in listed}
        except (AttributeError, LookupError, TypeError) as error:
            raise FileError(
                f"{folder}: the tokenizer's settings are malformed ({error})."
            ) from error
        sources |= {
            n: read_text(folder / p) for n, p in TEMPLATES.items() if (folder / p).is_file()
        }
        self.tags = tokenizer.added.keys() & TAGS
        self.templates: dict[str, Template] = {}
        for name in sorted(sources.keys() & TEMPLATES):
            self.templates[name] = Template(sources[name], tokenizer, self.named, self.tags, now)
        self.tags = self.tags.union(*(template.tags for template in self.templates.values()))

    def template(self, *, tools: bool) -> Template | None:
        return self.templates.get("tool_use" if tools else "") or self.templates.get("default")

    @property
    def abilities(self) -> list[Literal["tools", "thinking"]]:
        """What its templates have a place for."""
        found: list[Literal["tools", "thinking"]] = []
        if (template := self.template(tools=True)) and "tools" in template.source:
            found.append("tools")
        if (template := self.template(tools=False)) and "think" in template.source:
            found.append("thinking")
        return found

    @cached_property
    def leading_space(self) -> str:
        """What a SentencePiece tokenizer puts before a text's first word."""
        return self.tokenizer.to_bytes(self.tokenizer.encode("a")).decode().removesuffix("a")
