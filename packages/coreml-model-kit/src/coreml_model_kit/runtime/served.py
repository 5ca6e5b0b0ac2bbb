"""What a model offers to coreml-serve: a class in the entry point group `coreml_serve.runtimes`.

The entry point has its distribution's name. The server's own process imports this module, so it
loads no runtime.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

from mlprogram.types import Array

if TYPE_CHECKING:
    from coreml_model_kit.runtime.llm.generate import Reply, Stream

Capability = Literal["completion", "tools", "thinking", "proofreading", "speech"]
CancelCheck = Callable[[], None]
"""Called before each call of a graph that yields nothing. It raises to abandon the request."""


@dataclass(frozen=True, kw_only=True)
class Description:
    """`voices` are the bundle's own. `voice_files` are the suffixes of the others that it takes.

    `sampling` has only what the checkpoint names. Each protocol has its own defaults for the rest.
    """

    capabilities: tuple[Capability, ...]
    architecture: str
    context: int = 0
    width: int = 0
    sampling: Mapping[str, float] = field(default_factory=dict)
    voices: tuple[str, ...] = ()
    voice_files: tuple[str, ...] = ()
    speech_options: tuple[Literal["speed", "instructions"], ...] = ()


class Runtime(Protocol):
    def __call__(self, folder: Path, check_cancelled: CancelCheck, **options: Any) -> Any:
        """Load the graphs. `options` has `engine` and `compute_units`."""

    def describe(self, folder: Path, **options: Any) -> Description:
        """Check the bundle and the same options, and load no graph."""


class Writer(Protocol):
    """A model with "completion". It gets `tools` and `thinking` only if it lists them."""

    @property
    def computed_tokens(self) -> int: ...

    def prompt_ids(self, messages: Any, **options: Any) -> list[int]: ...

    def stream(self, messages: Any, **options: Any) -> "Stream[Reply]": ...

    def complete(self, prompt: str, **options: Any) -> "Stream[Reply]": ...


class Proofreader(Hashable, Protocol):
    def corrections(self, sentence: str) -> Sequence[tuple[int, int, str]] | None:
        """Each start, end and replacement, in code points. None if it could not be checked."""


class Speaker(Protocol):
    sample_rate: int
    channels: int

    def speak(self, text: str, voice: str | Path | None, **options: Any) -> Iterator[Array]:
        """Blocks [samples, channels]. `options` has a `seed`, and any of its `speech_options`."""
