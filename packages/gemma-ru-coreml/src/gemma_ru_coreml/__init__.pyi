from .build import build as build
from .runtime.edits import Edit as Edit
from .runtime.pipeline import Pipeline as Pipeline, Reply as Reply
from .runtime.prompt import Message as Message
from .runtime.proofreader import Proofreading as Proofreading
from .verify import verify as verify
