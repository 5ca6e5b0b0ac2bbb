from .build import build as build
from .runtime.edits import Edit as Edit
from .runtime.pipeline import Pipeline as Pipeline
from .runtime.prompt import Message as Message
from .runtime.proofreader import Proofreading as Proofreading
from .runtime.results import Reply as Reply
from .verify import verify as verify
