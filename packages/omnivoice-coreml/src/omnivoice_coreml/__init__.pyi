from .build import build as build
from .runtime.pipeline import Pipeline as Pipeline
from .runtime.results import Chunk as Chunk, Report as Report, Speech as Speech
from .verify import verify as verify
