from .build import build as build
from .runtime.generation import LimitError as LimitError
from .runtime.pipeline import (
    Chunk as Chunk,
    Pipeline as Pipeline,
    Report as Report,
    Speech as Speech,
)
from .verify import verify as verify
