"""What the server and a model's process say to each other.

The server sends a job. The process answers `Started`, then any other events, and last `Done` or a
`RequestError`. Whatever the server sends before that last one abandons the job.
"""

import json
import pickle
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from bundle_spec.internal import Stamp
from bundle_spec.spec import MANIFEST

HEADER = struct.Struct("!Q")

Message = dict[str, Any]
AudioFormat = Literal["mp3", "opus", "flac", "wav", "pcm"]


def framed(value: object) -> bytes:
    data = pickle.dumps(value)
    return HEADER.pack(len(data)) + data


@dataclass(frozen=True)
class Locate:
    """Gives a bundle's folder, after any download."""

    bundle: str
    may_be_folder: bool


@dataclass(frozen=True)
class Describe:
    """Gives a `Description`. `options` has the engine and the compute units."""

    runtime: str
    folder: Path
    options: Mapping[str, Any]


@dataclass(frozen=True)
class Load(Describe):
    """Makes the process that model's, if the bundle still has this `stamp`."""

    stamp: object


@dataclass(frozen=True, kw_only=True)
class Write:
    """Gives `Begun`, then `Text`s and a `Written`. A `prompt` that is text gets no template.

    With `must_call`, the answer is a call of one of `tools`. If a chat does not fit, old turns are
    dropped to get it down to `truncate_to` tokens. The two fields are the request's names for the
    prompt and the schema. If it `is_strict`, a schema that cannot all be enforced is refused.
    """

    prompt: str | Sequence[Message]
    options: Mapping[str, Any]
    tools: Sequence[Message] = ()
    must_call: bool = False
    can_think: bool = False
    thinking: bool | None = None
    schema: Mapping[str, Any] | None = None
    is_strict: bool = False
    truncate_to: int | None = None
    prompt_field: str = "messages"
    schema_field: str = "format"


@dataclass(frozen=True, kw_only=True)
class Speak:
    """Gives the bytes of an audio file."""

    text: str
    voice: str | Path | None
    format: AudioFormat
    options: Mapping[str, Any]


@dataclass(frozen=True)
class Proofread:
    """Gives a list of `Sentence`s."""

    text: str


Job = Locate | Describe | Write | Speak | Proofread


def stamp_of(folder: Path) -> object:
    """It changes whenever a command changes the bundle, or puts another in its place."""
    return Stamp.of(folder / MANIFEST) or Stamp.of(folder)


class Started:
    pass


@dataclass(frozen=True)
class Begun:
    """The request is sound. `unenforced` has the parts of its schema that the answer may break."""

    dropped_messages: int
    unenforced: Sequence[str]


@dataclass(frozen=True)
class Text:
    answer: str = ""
    thinking: str = ""


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: Mapping[str, Any]

    @property
    def arguments_json(self) -> str:
        return json.dumps(self.arguments, ensure_ascii=False)


@dataclass(frozen=True, kw_only=True)
class Written:
    """`stop_string` is the one that ended it, if any. `thinking_tokens` are among the `tokens`."""

    is_cut_short: bool
    stop_string: str
    calls: Sequence[Call]
    prompt_tokens: int
    cached_tokens: int
    tokens: int
    thinking_tokens: int
    prompt_ns: int
    reply_ns: int


@dataclass(frozen=True)
class Sentence:
    """Offsets are code points of the whole text. Each correction is a start, an end and a text."""

    start: int
    end: int
    is_checked: bool
    corrections: Sequence[tuple[int, int, str]] = field(default_factory=list)


@dataclass(frozen=True)
class Done:
    result: Any = None
