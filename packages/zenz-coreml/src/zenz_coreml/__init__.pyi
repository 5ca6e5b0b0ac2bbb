from .build import build as build
from .runtime.drafts import DraftCheck as DraftCheck
from .runtime.pipeline import Pipeline as Pipeline
from .runtime.search import Conversion as Conversion
from .verify import verify as verify
