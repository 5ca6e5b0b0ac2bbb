"""A tokenizer's folder as transformers saves it: the tokenizer, its settings and its templates."""

from collections.abc import Callable
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from bundle_spec import FileError
from bundle_spec.strict_json import read_json
from bundle_spec.text_files import read_text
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

    `now` gives the date to a template that writes one. What the folder `tuned` has of these files
    takes the place of `folder`'s, as when a trainer saves the tokenizer beside an adapter.
    """

    def __init__(
        self, folder: Path, tuned: Path | None = None, *, now: Callable[[], datetime] = datetime.now
    ) -> None:
        has_own = tuned is not None and (tuned / "tokenizer.json").is_file()
        self.path = (tuned if tuned and has_own else folder) / "tokenizer.json"
        self.tokenizer = tokenizer = Tokenizer(self.path)
        self.settings, sources = _read_settings(folder)
        if tuned is not None:
            settings, own_sources = _read_settings(tuned)
            self.settings, sources = self.settings | settings, own_sources or sources
        try:
            self.named: dict[str, str] = {
                name: token["content"] if isinstance(token, dict) else token
                for name, token in self.settings.items()
                if name.endswith("_token") and isinstance(token, dict | str)
            }
        except LookupError as error:
            raise _malformed(folder, error) from error
        self._known_tags = tags = tokenizer.added.keys() & TAGS
        self.templates: dict[str, Template] = {}
        for name in sorted(sources.keys() & TEMPLATES):
            self.templates[name] = Template(sources[name], tokenizer, self.named, tags, now)

    @cached_property
    def tags(self) -> set[str]:
        """The markers that a reply shows as text: those of thoughts and of tool calls."""
        tags = self._known_tags.union(*(template.tags for template in self.templates.values()))
        if (template := self.template(tools=True)) and template.traits(tools=True).call_opener:
            call = template.traits(tools=True).written_call
            markers = map(self.tokenizer.piece, self.tokenizer.markers)
            tags |= {marker for marker in markers if marker in call}
        return tags

    def template(self, *, tools: bool) -> Template | None:
        return self.templates.get("tool_use" if tools else "") or self.templates.get("default")

    @property
    def abilities(self) -> list[Literal["tools", "thinking"]]:
        """What works with its templates."""
        found: list[Literal["tools", "thinking"]] = []
        if (template := self.template(tools=True)) and template.traits(tools=True).call_opener:
            found.append("tools")
        if (template := self.template(tools=False)) and template.traits(tools=False).can_think:
            found.append("thinking")
        return found

    @cached_property
    def leading_space(self) -> str:
        """What a SentencePiece tokenizer puts before a text's first word."""
        return self.tokenizer.to_bytes(self.tokenizer.encode("a")).decode().removesuffix("a")


def _read_settings(folder: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """The tokenizer's settings, and the source of each template by its name."""
    settings: dict[str, Any] = {}
    try:
        for path in filter(Path.exists, map(folder.joinpath, _SETTINGS)):
            settings |= {key: value for key, value in read_json(path).items() if value is not None}
        stated = settings.pop("chat_template", [])
        listed = [{"name": "default", "template": stated}] if isinstance(stated, str) else stated
        sources = {each["name"]: each["template"] for each in listed}
    except (AttributeError, LookupError, TypeError) as error:
        raise _malformed(folder, error) from error
    files = {name: folder / path for name, path in TEMPLATES.items()}
    return settings, sources | {
        name: read_text(path) for name, path in files.items() if path.is_file()
    }


def _malformed(folder: Path, error: Exception) -> FileError:
    return FileError(f"{folder}: the tokenizer's settings are malformed ({error}).")
