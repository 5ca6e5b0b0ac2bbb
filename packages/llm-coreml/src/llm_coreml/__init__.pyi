from .build import build as build
from .runtime.pipeline import Pipeline as Pipeline
from .runtime.results import Reply as Reply, ToolCall as ToolCall
from .verify import verify as verify
